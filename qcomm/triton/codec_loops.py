"""The codec kernels' loads and stores. `elements.py` has the arithmetic between them.

A program owns a tile of GROUPS groups, one in each row of LANES values. LANES is a power of two,
so a row may have lanes to spare, and a group too large for one takes several passes. Every access
is masked by `count`, the number of real values in each group.

An argument that is None is compiled out. Sizes are int64 and exempt from Triton's specialisation,
so that a new size needs no new kernel. Factors arrive as their fp32 bits.
"""

import triton
import triton.language as tl

from qcomm.triton import elements
from qcomm.triton.floats import from_bits, narrow, to_bits, widen
from qcomm.triton.payloads import load_groups, load_values, store_codes, store_scales
from qcomm.triton.strides import divide, pointers

_kernel = triton.jit(
    do_not_specialize=[
        *("first_program", "groups", "short", "row_groups", "payload", "payload_stride", "k"),
        *("out_payload", "factor", "divisor", "residual_scale", "seed"),
    ]
)


@_kernel
def encode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short,
    row_groups: tl.int64,
    row_divider,
    row_padding,
    input,
    step,
    between,
    within,
    factor,
    out_payload,
    residual,
    residual_between,
    residual_within,
    residual_scale,
    seed,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
):
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = (input, step, between, within), factor
    feedback = (residual, 1, residual_between, residual_within), residual_scale
    if short is not None and start + GROUPS >= groups:
        tile = _locate(start, groups, short, None, None, None, F, GROUPS)
        _encode_tile(source, tile, out_payload, feedback, seed, None, F, LANES, True)
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_padding, F, GROUPS)
        _encode_tile(
            source, tile, out_payload, feedback, seed, None, F, LANES, row_padding is not None
        )


@_kernel
def decode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short,
    row_groups: tl.int64,
    row_divider,
    row_padding,
    payload,
    payload_stride: tl.int64,
    k: tl.int64,
    factor,
    divisor,
    out,
    step,
    between,
    within,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
):
    PIECES: tl.constexpr = (F.group_size + LANES - 1) // LANES  # each gets its own program
    program = first_program + tl.program_id(0).to(tl.int64)
    start = program // PIECES * GROUPS
    base = (program % PIECES).to(tl.int32) * LANES
    source = payload, payload_stride, k, factor, divisor
    if short is not None and start + GROUPS >= groups:
        tile = _locate(start, groups, short, None, None, None, F, GROUPS)
        _decode_tile(source, tile, base, (out, step, between, within), F, LANES)
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_padding, F, GROUPS)
        _decode_tile(source, tile, base, (out, step, between, within), F, LANES)


@_kernel
def recode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short,
    payload,
    payload_stride: tl.int64,
    k: tl.int64,
    factor,
    divisor,
    out_payload,
    residual,
    residual_scale,
    seed,
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
):
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = payload, payload_stride, k, factor, divisor
    feedback = (residual, 1, None, None), residual_scale
    if short is not None and start + GROUPS >= groups:
        tile = _locate(start, groups, short, None, None, None, F, GROUPS)
        _encode_tile(source, tile, out_payload, feedback, seed, SOURCE, F, LANES, True)
    else:
        tile = _locate(start, groups, None, None, None, None, F, GROUPS)
        _encode_tile(source, tile, out_payload, feedback, seed, SOURCE, F, LANES, False)


@triton.jit
def _locate(
    start,
    groups,
    short,
    row_groups,
    row_divider,
    row_padding,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Columns of each group's number, the index of its first value, and its count of values.

    Either the very last group lacks `short` values, or the last of each row lacks `row_padding`.
    Only the last program pays for the former, with narrow accesses; the others take a branch in
    which Triton can see that groups are whole.
    """
    place = tl.arange(0, GROUPS)[:, None]
    group = start + place
    first = group * F.group_size
    count = tl.where(place < tl.minimum(groups - start, GROUPS).to(tl.int32), F.group_size, 0)
    if short is not None:
        count -= tl.where(group == groups - 1, short, 0)
    if row_padding is not None:
        row = divide(group, row_divider)
        first -= row * row_padding
        count -= tl.where(group + 1 == (row + 1) * row_groups, row_padding, 0)
    return group, first, count


@triton.jit
def _decode_tile(source, tile, base, view, F: tl.constexpr, LANES: tl.constexpr):
    _, first, count = tile
    lane = base + tl.arange(0, LANES)[None, :]
    total = _sum_payloads(source, tile, base, F, F.group_size, LANES)
    tl.store(pointers(view, first, lane), narrow(total, view[0].dtype.element_ty), lane < count)


@triton.jit
def _sum_payloads(source, tile, base, F: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr):
    """The sum of k payloads in F, in order, for a tile of groups of SIZE values."""
    payload, stride, k, factor, divisor = source
    group, first, count = tile
    total = from_bits(tl.full((group.shape[0], LANES), -0x80000000, tl.int32))  # -0.0 + x is x
    rank = 0
    while rank < k:
        start = payload + rank.to(tl.int64) * stride
        if F.group_size == SIZE:
            codes, scales = load_groups(start, group, count, base, LANES, F)
            total += elements.decode(codes, scales, F)
        elif F.mixing:
            total += _decode_window(start, first + base, count - base, F, LANES)
        else:
            lane = base + tl.arange(0, LANES)[None, :]
            codes, scales = load_values(start, first + lane, lane < count, F)
            total += elements.decode(codes, scales, F)
        rank += 1
    if factor is not None:
        total *= from_bits(factor)
    if divisor is not None:
        total = tl.div_rn(total, from_bits(divisor))
    return total


@triton.jit
def _decode_window(payload, first, count, F: tl.constexpr, LANES: tl.constexpr):
    """Values from each index in `first` on, picked out of the whole groups that cover them."""
    ROWS: tl.constexpr = first.shape[0]
    SPAN: tl.constexpr = 2 * max(LANES // F.group_size, 1)
    group = first // F.group_size + tl.arange(0, SPAN)[None, :]
    needed = (count > 0) & (group * F.group_size < first + count)
    group = tl.reshape(group, (ROWS * SPAN, 1))
    needed = tl.reshape(needed, (ROWS * SPAN, 1)).to(tl.int32)
    codes, scales = load_groups(payload, group, needed, 0, F.group_size, F)
    window = tl.reshape(elements.decode(codes, scales, F), (ROWS, SPAN * F.group_size))
    return tl.gather(window, (first % F.group_size).to(tl.int32) + tl.arange(0, LANES)[None, :], 1)


@triton.jit
def _encode_tile(
    source,
    tile,
    out,
    feedback,
    seed,
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Encode values from a tensor, or from payloads in SOURCE. PADDED: a group may be short."""
    group, _, count = tile
    SPARE: tl.constexpr = PADDED or F.group_size % LANES != 0
    if seed is not None:
        seed = tl.load(seed)
    x, extent, filler = _read(source, tile, 0, feedback, SOURCE, F, LANES, SPARE, PADDED)
    if F.group_size <= LANES:
        scales = _write(x, extent, filler, tile, 0, out, feedback, seed, F, SPARE)
    else:
        for base in range(LANES, F.group_size, LANES):
            _, piece, last = _read(source, tile, base, feedback, SOURCE, F, LANES, SPARE, PADDED)
            extent = elements.merge(extent, piece)
            filler |= last
        scales = _write(x, extent, filler, tile, 0, out, feedback, seed, F, SPARE)
        for base in range(LANES, F.group_size, LANES):
            x, _, _ = _read(source, tile, base, feedback, SOURCE, F, LANES, SPARE, PADDED)
            _write(x, extent, filler, tile, base, out, feedback, seed, F, SPARE)
    if F.scale_bytes > 0:
        store_scales(out, group, count, scales, F)


@triton.jit
def _read(
    source,
    tile,
    base,
    feedback,
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
    SPARE: tl.constexpr,
    PADDED: tl.constexpr,
):
    """The values to send, their extent, and the bits to pad with, if they lie in this piece."""
    _, first, count = tile
    lane = base + tl.arange(0, LANES)[None, :]
    valid = lane < count
    if SOURCE is None:
        view, factor = source
        x = widen(tl.load(pointers(view, first, lane), valid))
        if factor is not None:
            x *= from_bits(factor)
    else:
        x = _sum_payloads(source, tile, base, SOURCE, F.group_size, LANES)

    residual, residual_scale = feedback
    if residual[0] is not None:
        carried = tl.load(pointers(residual, first, lane), valid)
        x += carried if residual_scale is None else carried * tl.load(residual_scale)

    if PADDED and F.pads_with_last:
        filler = tl.sum(tl.where(lane == count - 1, to_bits(x), 0), 1)[:, None]
    else:
        filler = tl.zeros_like(count)
    # Neither kind of padding changes the part of the extent that its formats use.
    return x, elements.measure(x, valid if SPARE else None), filler


@triton.jit
def _write(
    x, extent, filler, tile, base, out, feedback, seed, F: tl.constexpr, SPARE: tl.constexpr
):
    """Store the codes and the new residual, and return the scales."""
    group, first, count = tile
    lane = base + tl.arange(0, x.shape[1])[None, :]
    if SPARE:
        x = tl.where(lane < count, x, from_bits(filler))
    codes, scales, finite = elements.encode(x, extent, group, lane, seed, F)
    if F.scale_bytes > 0:
        scales = tl.where(finite, scales, F.poison)
        codes = tl.where(finite & (lane < F.group_size), codes, 0)
    store_codes(out, group, count, base, codes, F)

    residual, residual_scale = feedback
    if residual[0] is not None:
        error = x - elements.decode(codes, scales, F)
        if residual_scale is not None:
            error = tl.div_rn(error, tl.load(residual_scale))
        error = tl.where(tl.abs(error) < float("inf"), error, 0.0)
        tl.store(pointers(residual, first, lane), error, lane < count)
    return scales

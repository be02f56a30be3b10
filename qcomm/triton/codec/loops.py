"""The codec kernels' loads and stores. `elements.py` has the arithmetic between them.

A program owns a tile of GROUPS groups, one in each row of LANES values. LANES is a power of two,
so a row may have lanes to spare, and a larger group is taken in pieces, each from a lane `base`.
Every access is masked by the tile's `bounds`: a column that says which groups exist, and how many
real values each holds.

An argument that is None is compiled out. Sizes are exempt from Triton's specialisation, so a new
size needs no new kernel. Offsets are int64. A `factor` or a `divisor` arrives as its fp32 bits.
"""

from typing import Any

import triton
import triton.language as tl

from qcomm.triton.codec import elements
from qcomm.triton.codec.elements import Extent
from qcomm.triton.codec.payloads import (
    find_groups,
    load_groups,
    load_values,
    store_codes,
    store_scales,
)
from qcomm.triton.codec.strides import Bounds, View, Wraps, divide, load_tile, store_tile
from qcomm.triton.floats import from_bits, narrow, to_bits, widen

# Triton evaluates annotations in its own dialect of Python, so kernels quote these.
Tile = tuple[tl.tensor, tl.tensor, Bounds]  # see `_locate`
Source = tuple[Any, ...]  # a view and a factor; or payloads, their stride, k, a factor, a divisor
Feedback = tuple[View, tl.tensor]  # the residual, and its scale

_SIZES = ["first_program", "groups", "short", "row_groups", "payload_stride", "k"]
_SCALARS = ["factor", "divisor", "residual_scale", "seed"]
_kernel = triton.jit(do_not_specialize=[*_SIZES, *_SCALARS, "payload", "out_payload"])


@_kernel
def encode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    row_groups: tl.int64,
    row_divider: "tl.tensor | None",
    row_padding: "tl.tensor | None",
    input: tl.tensor,
    step: tl.tensor,
    between: "Wraps",
    within: "Wraps",
    factor: "tl.tensor | None",
    out_payload: tl.tensor,
    residual: "tl.tensor | None",
    residual_between: "Wraps",
    residual_within: "Wraps",
    residual_scale: "tl.tensor | None",
    seed: "tl.tensor | None",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = (input, step, between, within), factor
    feedback = (residual, 1, residual_between, residual_within), residual_scale
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        _encode_tile(source, last, out_payload, feedback, seed, None, F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_padding, F, GROUPS)
        _encode_tile(source, tile, out_payload, feedback, seed, None, F, LANES)


@_kernel
def decode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    row_groups: tl.int64,
    row_divider: "tl.tensor | None",
    row_padding: "tl.tensor | None",
    payload: tl.tensor,
    payload_stride: tl.int64,
    k: tl.int32,
    factor: "tl.tensor | None",
    divisor: "tl.tensor | None",
    out: tl.tensor,
    step: tl.tensor,
    between: "Wraps",
    within: "Wraps",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (F.group_size + LANES - 1) // LANES  # each has a program of its own
    program = first_program + tl.program_id(0).to(tl.int64)
    start = program // PIECES * GROUPS
    base = (program % PIECES).to(tl.int32) * LANES
    source = payload, payload_stride, k, factor, divisor
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        _decode_tile(source, last, base, (out, step, between, within), F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_padding, F, GROUPS)
        _decode_tile(source, tile, base, (out, step, between, within), F, LANES)


@_kernel
def recode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    payload: tl.tensor,
    payload_stride: tl.int64,
    k: tl.int32,
    factor: "tl.tensor | None",
    divisor: "tl.tensor | None",
    out_payload: tl.tensor,
    residual: "tl.tensor | None",
    residual_scale: "tl.tensor | None",
    seed: "tl.tensor | None",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = payload, payload_stride, k, factor, divisor
    feedback = (residual, 1, (), ()), residual_scale
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        _encode_tile(source, last, out_payload, feedback, seed, SOURCE, F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, None, None, None, F, GROUPS)
        _encode_tile(source, tile, out_payload, feedback, seed, SOURCE, F, LANES)


@triton.jit
def _locate(
    start: tl.tensor,
    groups: tl.tensor,
    short: "tl.tensor | None",
    row_groups: "tl.tensor | None",
    row_divider: "tl.tensor | None",
    row_padding: "tl.tensor | None",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
) -> "Tile":
    """The tile from group `start` on: that number, each group's first value, and the bounds.

    The very last group may lack `short` values, or the last of each row its padding. Otherwise the
    count of values is a scalar, which lets Triton use wide accesses. That is why the kernels give
    their last program a branch of its own. The barrier that ends it only makes the two branches
    differ: Triton would merge equal ones, and with them their masks.
    """
    place = tl.arange(0, GROUPS)[:, None]
    group = start + place
    first = group * F.group_size
    count = F.group_size
    if short is not None:
        count -= tl.where(group == groups - 1, short, 0)
    if row_padding is not None:
        row = divide(group, row_divider)
        first -= row * row_padding
        count -= tl.where(group + 1 == (row + 1) * row_groups, row_padding, 0)
    return start, first, (place < tl.minimum(groups - start, GROUPS).to(tl.int32), count)


@triton.jit
def _decode_tile(
    source: "Source",
    tile: "Tile",
    base: tl.tensor,
    view: "View",
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    _, first, bounds = tile
    total = _sum_payloads(source, tile, base, F, F.group_size, LANES)
    store_tile(view, first, bounds, base, narrow(total, view[0].dtype.element_ty), 1)


@triton.jit
def _sum_payloads(
    source: "Source",
    tile: "Tile",
    base: tl.tensor,
    F: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Sum k payloads in F, in order, and divide. The tile's groups have SIZE values."""
    payload, stride, k, factor, divisor = source
    start, first, bounds = tile
    exists, count = bounds
    GROUPS: tl.constexpr = first.shape[0]
    total = from_bits(tl.full((GROUPS, LANES), -0x80000000, tl.int32))  # -0.0 + x is always x
    tl.assume(k > 0)
    while k > 0:
        if F.group_size == SIZE:
            at = find_groups(payload, start, F, GROUPS)
            codes, scales = load_groups(at, bounds, base, LANES, F)
            total += elements.decode(codes, scales, F)
        elif F.mixing:
            total += _decode_window(payload, first, bounds, base, F, SIZE, LANES)
        else:
            lane = base + tl.arange(0, LANES)[None, :]
            codes, scales = load_values(payload, first + lane, exists & (lane < count), F)
            total += elements.decode(codes, scales, F)
        payload += stride
        k -= 1
    if factor is not None:
        total *= from_bits(factor)
    if divisor is not None:
        total = tl.div_rn(total, from_bits(divisor))
    return total


@triton.jit
def _decode_window(
    payload: tl.tensor,
    first: tl.tensor,
    bounds: "Bounds",
    base: tl.tensor,
    F: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """A tile's values, from the whole groups of F that cover each of its rows."""
    exists, count = bounds
    ROWS: tl.constexpr = first.shape[0]
    NESTED: tl.constexpr = SIZE % F.group_size == 0
    SPAN: tl.constexpr = LANES // F.group_size if NESTED else 2
    tl.static_assert(NESTED or F.group_size >= LANES)
    group = (first + base) // F.group_size + tl.arange(0, SPAN)[None, :]
    needed = tl.reshape(exists & (group * F.group_size < first + count), (ROWS * SPAN, 1))
    at = payload + tl.reshape(group, (ROWS * SPAN, 1)) * F.group_bytes
    whole = tl.full((), F.group_size, tl.int32)
    codes, scales = load_groups(at, (needed, whole), 0, F.group_size, F)
    x = tl.reshape(elements.decode(codes, scales, F), (ROWS, SPAN * F.group_size))
    if not NESTED:
        skipped = ((first + base) % F.group_size).to(tl.int32)
        x = tl.gather(x, skipped + tl.arange(0, LANES)[None, :], 1)
    return x


@triton.jit
def _encode_tile(
    source: "Source",
    tile: "Tile",
    out: tl.tensor,
    feedback: "Feedback",
    seed: "tl.tensor | None",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Encode the values of a tensor, or else the sum of payloads in the format SOURCE."""
    start, first, bounds = tile
    at = find_groups(out, start, F, first.shape[0])
    if seed is not None:
        seed = tl.load(seed)
    x, extent, filler = _read(source, tile, 0, feedback, SOURCE, F, LANES)
    if F.group_size > LANES:
        for base in range(LANES, F.group_size, LANES):
            piece = _read(source, tile, base, feedback, SOURCE, F, LANES)
            extent = elements.merge(extent, piece[1])
            filler |= piece[2]
        for base in range(LANES, F.group_size, LANES):
            rest = _read(source, tile, base, feedback, SOURCE, F, LANES)[0]
            _write(rest, extent, filler, tile, base, at, feedback, seed, F)
    scales = _write(x, extent, filler, tile, 0, at, feedback, seed, F)
    if F.scale_bytes > 0:
        store_scales(at, bounds, scales, F)


@triton.jit
def _read(
    source: "Source",
    tile: "Tile",
    base: tl.tensor,
    feedback: "Feedback",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> "tuple[tl.tensor, Extent, tl.tensor]":
    """The values to send, their extent, and the bits to pad with if they lie in this piece."""
    _, first, bounds = tile
    if SOURCE is None:
        view, factor = source
        x = widen(load_tile(view, first, bounds, base, LANES, F.share))
        if factor is not None:
            x *= from_bits(factor)
    else:
        x = _sum_payloads(source, tile, base, SOURCE, F.group_size, LANES)

    residual, residual_scale = feedback
    if residual[0] is not None:
        carried = load_tile(residual, first, bounds, base, LANES, F.share)
        x += carried if residual_scale is None else carried * tl.load(residual_scale)

    lane = base + tl.arange(0, LANES)[None, :]
    count = bounds[1]
    PADDED: tl.constexpr = len(count.shape) > 0
    if PADDED and F.pads_with_last:
        filler = tl.sum(tl.where(lane == count - 1, to_bits(x), 0), 1)[:, None]
    else:
        filler = tl.full(first.shape, 0, tl.int32)
    # Neither kind of padding would change the part of the extent that its formats use.
    return x, elements.measure(x, lane < count if PADDED or F.group_size % LANES else None), filler


@triton.jit
def _write(
    x: tl.tensor,
    extent: "Extent",
    filler: tl.tensor,
    tile: "Tile",
    base: tl.tensor,
    at: tl.tensor,
    feedback: "Feedback",
    seed: "tl.tensor | None",
    F: tl.constexpr,
) -> tl.tensor:
    """Pad and encode values, store their codes and their new residual, and return the scales."""
    start, first, bounds = tile
    group = start + tl.arange(0, x.shape[0])[:, None]
    lane = base + tl.arange(0, x.shape[1])[None, :]
    x = tl.where(lane < bounds[1], x, from_bits(filler))
    codes, scales, finite = elements.encode(x, extent, group, lane, seed, F)
    if F.scale_bytes > 0:
        scales = tl.where(finite, scales, F.poison)
        codes = tl.where(finite & (lane < F.group_size), codes, 0)
    store_codes(at, bounds, base, codes, F)

    residual, residual_scale = feedback
    if residual[0] is not None:
        error = x - elements.decode(codes, scales, F)
        if residual_scale is not None:
            error = tl.div_rn(error, tl.load(residual_scale))
        error = tl.where(tl.abs(error) < float("inf"), error, 0.0)
        tl.debug_barrier()  # Triton may have had several warps read the residual that one writes
        store_tile(residual, first, bounds, base, error, F.share)
    return scales

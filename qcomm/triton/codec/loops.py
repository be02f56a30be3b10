"""Load, convert and store one tile. `elements.py` and `rot.py` hold each format's arithmetic.

A tile has one group per row of LANES values. LANES is a power of two, so some lanes may be unused.
A group larger than LANES is processed in pieces, each starting at lane `base`. A field that is None
is compiled out. A `factor` or a `divisor` is an fp32 number passed as its int32 bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qcomm.triton.codec import elements, rot
from qcomm.triton.codec.elements import Extent
from qcomm.triton.codec.payloads import (
    find_groups,
    load_groups,
    load_values,
    store_codes,
    store_scales,
)
from qcomm.triton.codec.strides import Bounds, Firsts, Strided, load_tile, store_tile
from qcomm.triton.codec.words import load_staged, pack, store_staged
from qcomm.triton.floats import NEGATIVE_ZERO, from_bits, narrow, to_bits, widen

# Triton's compiler evaluates annotations, so kernels quote the names of these NamedTuples.


class Tile(NamedTuple):
    start: tl.tensor  # the index of the tile's first group
    count: tl.tensor  # the number of groups in bounds
    firsts: Firsts
    bounds: Bounds


class Payloads(NamedTuple):
    """k payloads to sum, then multiply or divide. Launchers unpack this into kernel arguments."""

    payload: Any
    stride: Any
    k: Any
    factor: Any
    divisor: Any


class Scaled(NamedTuple):
    """A tensor and its multiplier: the input and `factor`, or the residual and its scale."""

    strided: Strided
    by: Any


Source = Any  # a `Scaled` input, or `Payloads`


class Piece(NamedTuple):
    """LANES values of each group, ready to encode."""

    x: tl.tensor
    extent: Extent
    filler: tl.tensor  # the bits of the padding value, if that lies in this piece; else zero


@triton.jit
def decode_tile(
    source: "Payloads",
    tile: "Tile",
    base: tl.tensor,
    out: "Strided",
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    total = _sum_payloads(source, tile, base, F, F.group_size, LANES)
    store_tile(
        out, tile.firsts, tile.bounds, base, narrow(total, out.tensor.dtype.element_ty), 1, False
    )


@triton.jit
def _sum_payloads(
    source: "Payloads",
    tile: "Tile",
    base: tl.tensor,
    F: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Sum k payloads of format F in order, then scale. The tile's groups have SIZE values."""
    payload, stride, k, factor, divisor = source
    start, count, firsts, bounds = tile
    exists, length = bounds
    first = firsts.origin + firsts.offset
    GROUPS: tl.constexpr = first.shape[0]
    total = from_bits(tl.full((GROUPS, LANES), NEGATIVE_ZERO, tl.int32))  # -0.0 + x is always x
    tl.assume(k > 0)
    while k > 0:
        if F.group_size == SIZE and F.staged and F.codec == "rot":
            total += rot.decode_staged(payload + start * F.group_bytes, count, GROUPS, F)
        elif F.group_size == SIZE and F.codec == "rot":
            block = tl.arange(0, 8 * GROUPS)
            x = rot.decode_blocks(payload, 8 * start + block, block < 8 * count, F)
            total += tl.reshape(x, total.shape)
        elif F.group_size == SIZE and F.staged and SIZE <= LANES:
            codes, scales = load_staged(payload + start * F.group_bytes, count, GROUPS, LANES, F)
            total += elements.decode(codes, scales, F)
        elif F.group_size == SIZE:
            at = find_groups(payload, start, F, GROUPS)
            codes, scales = load_groups(at, bounds, base, LANES, F)
            total += elements.decode(codes, scales, F)
        elif F.rotates:
            total += _decode_window(payload, first, bounds, base, F, SIZE, LANES)
        else:
            lane = base + tl.arange(0, LANES)[None, :]
            codes, scales = load_values(payload, first + lane, exists & (lane < length), F)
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
    """Decode a tile of a rotated format from the whole blocks of 32 that cover each row."""
    exists, length = bounds
    ROWS: tl.constexpr = first.shape[0]
    NESTED: tl.constexpr = SIZE % 32 == 0
    SPAN: tl.constexpr = LANES // 32 if NESTED else 2
    tl.static_assert(NESTED or LANES <= 32)
    block = (first + base) // 32 + tl.arange(0, SPAN)[None, :]
    needed = tl.reshape(exists & (block * 32 < first + length), (ROWS * SPAN,))
    block = tl.reshape(block, (ROWS * SPAN,))
    if F.codec == "rot":
        x = rot.decode_blocks(payload, block, needed, F)
    else:
        whole = Bounds(needed[:, None], tl.full((), 32, tl.int32))
        codes, scales = load_groups(payload + block[:, None] * F.group_bytes, whole, 0, 32, F)
        x = elements.decode(codes, scales, F)
    x = tl.reshape(x, (ROWS, SPAN * 32))
    if not NESTED:
        skipped = ((first + base) % 32).to(tl.int32)
        x = tl.gather(x, skipped + tl.arange(0, LANES)[None, :], 1)
    return x


@triton.jit
def encode_tile(
    source: "Source",
    tile: "Tile",
    out: tl.tensor,
    feedback: "Scaled",
    seed: "tl.tensor | None",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Encode one tile of a tensor or, if SOURCE is a `Wire`, of a sum of payloads in it."""
    if seed is not None and not F.numbered:
        seed = tl.load(seed)
    x, extent, filler = _read(source, tile, 0, feedback, SOURCE, F, LANES)
    if F.group_size > LANES:
        for base in range(LANES, F.group_size, LANES):
            piece = _read(source, tile, base, feedback, SOURCE, F, LANES)
            extent = elements.merge(extent, piece.extent)
            filler |= piece.filler
        for base in range(LANES, F.group_size, LANES):
            rest = _read(source, tile, base, feedback, SOURCE, F, LANES).x
            _write(rest, extent, filler, tile, base, out, feedback, seed, F)
    _write(x, extent, filler, tile, 0, out, feedback, seed, F)


@triton.jit
def _read(
    source: "Source",
    tile: "Tile",
    base: tl.tensor,
    feedback: "Scaled",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    LANES: tl.constexpr,
) -> "Piece":
    _, _, firsts, bounds = tile
    if SOURCE is None:
        input, factor = source
        x = widen(load_tile(input, firsts, bounds, base, LANES, F.per_thread, F.rotates))
        if factor is not None:
            x *= from_bits(factor)
    else:
        x = _sum_payloads(source, tile, base, SOURCE, F.group_size, LANES)

    residual, residual_scale = feedback
    if residual.tensor is not None:
        carried = load_tile(residual, firsts, bounds, base, LANES, F.per_thread, F.rotates)
        x += carried if residual_scale is None else carried * tl.load(residual_scale)

    lane = base + tl.arange(0, LANES)[None, :]
    length = bounds.length
    PADDED: tl.constexpr = len(length.shape) > 0
    if PADDED and F.pads_with_last:
        filler = tl.sum(tl.where(lane == length - 1, to_bits(x), 0), 1)[:, None]
    else:
        filler = tl.full(firsts.offset.shape, 0, tl.int32)
    # Padding can be left out: zeros do not change amax, nor does a repeated value change the range.
    extent = elements.measure(x, lane < length if PADDED or F.group_size % LANES else None)
    return Piece(x, extent, filler)


@triton.jit
def _write(
    x: tl.tensor,
    extent: "Extent",
    filler: tl.tensor,
    tile: "Tile",
    base: tl.tensor,
    out: tl.tensor,
    feedback: "Scaled",
    seed: "tl.tensor | None",
    F: tl.constexpr,
) -> None:
    """Pad and encode values, and store their codes, their scales and their new residual."""
    start, count, firsts, bounds = tile
    group = start + tl.arange(0, x.shape[0])[:, None]
    if F.numbered:
        group, seed = tl.load(seed + group, bounds.exists), tl.zeros((), tl.int64)
    lane = base + tl.arange(0, x.shape[1])[None, :]
    x = tl.where(lane < bounds.length, x, from_bits(filler))
    IS_ROT: tl.constexpr = F.codec == "rot"
    if IS_ROT:
        codes, scales, finite = rot.encode(x, F)
    else:
        codes, scales, finite = elements.encode(x, extent, group, lane, seed, F)
    if F.scale_bytes > 0:
        scales = tl.where(finite, scales, F.poison)
        codes = tl.where(lane < F.group_size, codes, 0)
    if F.staged and F.group_size <= x.shape[1]:
        words = tl.where(finite, rot.pack(codes, F) if IS_ROT else pack(codes, F), 0)
        store_staged(out + start * F.group_bytes, count, words, scales, F)
    else:
        at = find_groups(out, start, F, x.shape[0])
        if IS_ROT:
            rot.store_words(at, bounds.exists, tl.where(finite, rot.pack(codes, F), 0), F)
        else:
            store_codes(at, bounds, base, tl.where(finite, codes, 0), F)
        if F.scale_bytes > 0 and base == 0:
            store_scales(at, bounds, scales, F)

    residual, residual_scale = feedback
    if residual.tensor is not None:
        error = x - (rot.decode(codes, scales, F) if IS_ROT else elements.decode(codes, scales, F))
        if residual_scale is not None:
            error = tl.div_rn(error, tl.load(residual_scale))
        error = tl.where(tl.abs(error) < float("inf"), error, 0.0)
        tl.debug_barrier()  # Triton may have had several warps read the residual that one writes
        store_tile(residual, firsts, bounds, base, error, F.per_thread, F.rotates)

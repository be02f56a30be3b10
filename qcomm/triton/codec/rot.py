"""The rot formats: their arithmetic, with the conventions of `elements.py`, and their bit planes.

A tile has one group per row. A group is eight blocks of 32 values, and each block stays on one or
two threads. `F` is a `wire.Wire`.
"""

import triton
import triton.language as tl

from qcomm.formats import tables
from qcomm.triton.codec.elements import Encoded, butterflies, signs
from qcomm.triton.codec.payloads import load_integers, store_integers
from qcomm.triton.codec.words import join_parts, load_words, log2, pick_words, power_of_two, spread
from qcomm.triton.floats import INFINITY, MAGNITUDE, fma, from_bits, to_bits

_FLOAT32_MAX = tl.constexpr(tables.FLOAT32_MAX)
_LEAST_PEAK = tl.constexpr(tables.LEAST_PEAK)
_HALVES, _HALVES_BITS = tl.constexpr(2.0**22), tl.constexpr(0x4A800000)  # the ulp of 2**22 is 0.5


@triton.jit
def encode(x: tl.tensor, F: tl.constexpr) -> "Encoded":
    GROUPS: tl.constexpr = x.shape[0]
    MIDDLE: tl.constexpr = 2 ** (F.code_bits - 1)
    factors = signs(tl.arange(0, 32)[None, :], F) * 2.0**-5
    y = tl.reshape(butterflies(tl.reshape(x, (8 * GROUPS, 32)) * factors), (GROUPS, 8, 32))

    peak = from_bits(tl.max(to_bits(y) & MAGNITUDE, 2))
    inverse_peak, rounder, middle = F.inverse_peak, 2**19, tl.full((), MIDDLE, tl.float32)
    if F.keep_zeros:
        blocks = tl.reshape(x, y.shape)
        blurred = (tl.min(to_bits(blocks) & MAGNITUDE, 2) == 0) & (peak >= _LEAST_PEAK)
        unrotated = tl.max(blurred.to(tl.int32), 1)[:, None]
        y = tl.where(unrotated[:, :, None] == 1, blocks, y)
        peak = from_bits(tl.max(to_bits(y) & MAGNITUDE, 2))
        inverse_peak = tl.where(unrotated == 1, F.inverse_unrotated_peak, inverse_peak)
        rounder += unrotated * (2**19 - 1)
        middle += 0.5 * unrotated[:, :, None].to(tl.float32)
    visible = ~(peak < _LEAST_PEAK)
    eighths = tl.where(visible, (to_bits(peak * inverse_peak) + rounder) >> 20, 0)
    exponent = tl.max(tl.where(to_bits(peak) < INFINITY, eighths, 255 * 8), 1)[:, None] >> 3
    if F.keep_zeros:  # an even exponent marks an unrotated group
        exponent = ((exponent + unrotated) | 1) - unrotated
    below = 8 * exponent + 7 - eighths
    fields = tl.where(visible, tl.maximum(127 - tl.minimum(below, (below >> 2) + 48), 0), 0)
    packed = tl.sum(fields.to(tl.int64) << (7 * tl.arange(0, 8)[None, :]), 1)[:, None]

    t = y * tl.where(fields > 0, tl.div_rn(1.0, _steps(fields, exponent)), 0.0)[:, :, None]
    thirds = tl.fma(t, 2.0, tl.clamp(t, -1.0 * F.knee, 1.0 * F.knee))
    cells = fma(thirds, tl.full((), 1 / 3, tl.float32), middle)
    highest = tl.where(fields > 0, 2 * MIDDLE - 1.0, 0.0)[:, :, None]
    codes = tl.minimum(tl.maximum(cells, 0.0), highest).to(tl.int32)
    return tl.reshape(codes, x.shape), packed | (exponent.to(tl.int64) << 56), exponent < 255


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Dequantize the codes and the [groups, 1] scales that `encode` returned."""
    BLOCKS: tl.constexpr = 8 * codes.shape[0]
    half_steps = tl.reshape(_half_steps(scales, tl.arange(0, 8)[None, :], F), (BLOCKS,))
    return tl.reshape(_decode(tl.reshape(codes, (BLOCKS, 32)), half_steps, F), codes.shape)


@triton.jit
def _steps(fields: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    below = 127 - fields
    eighths = tl.maximum(8 * exponent + 7 - tl.maximum(below, 4 * below - 192), 0)
    return from_bits(tl.where(fields > 0, eighths, 0) << 20)


@triton.jit
def _half_steps(scales: tl.tensor, place: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Return half the step of block `place` of each group, negated if the group is unrotated."""
    exponent, fields = (scales >> 56).to(tl.int32) & 255, (scales >> (7 * place)).to(tl.int32) & 127
    half = tl.where(exponent & 1 == 0, -0.5, 0.5) if F.keep_zeros else 0.5
    return tl.where(exponent < 255, _steps(fields, exponent) * half, float("nan"))


@triton.jit
def _decode(codes: tl.tensor, half_steps: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Dequantize [blocks, 32] codes. Every product and sum is exact, unless it overflows."""
    v = from_bits((codes << 1) | _HALVES_BITS) - (_HALVES + 2 ** (F.code_bits - 1) - 0.5)
    unrotated = half_steps[:, None] < 0
    if F.keep_zeros:
        v -= tl.where(unrotated, 0.5, 0.0)
    levels = tl.fma(v, 3.0, -tl.clamp(v, -1.0 * F.knee, 1.0 * F.knee))
    x = tl.fma(butterflies(levels), half_steps[:, None] * signs(tl.arange(0, 32)[None, :], F), 0.0)
    if F.keep_zeros:
        x = tl.where(unrotated, tl.fma(levels, -half_steps[:, None], 0.0), x)
    return tl.clamp(x, -_FLOAT32_MAX, _FLOAT32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def decode_staged(
    payload: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """Decode `count` groups starting at `payload`, with the 128-bit loads of `words.py`."""
    words, skew = load_words(payload, count, GROUPS * F.group_bytes, F)
    block = tl.arange(0, 8 * GROUPS) + tl.reshape(spread(GROUPS, 8), (8 * GROUPS,))
    group = (skew >> 2) + (block >> 3) * (F.group_bytes // 4)
    index = _count_up(group + (block & 7), 8, power_of_two(F.code_bits))
    index = tl.minimum(index, words.numel - 1)  # columns past `code_bits` are unused
    low, high = tl.split(pick_words(words, _count_up(group + F.code_bytes // 4, 1, 2)))
    scales = (high.to(tl.int64) << 32) | low.to(tl.int64)
    codes = _unpack(pick_words(words, index).to(tl.int32), F)
    return tl.reshape(_decode(codes, _half_steps(scales, block & 7, F), F), (GROUPS, 256))


@triton.jit
def decode_blocks(
    payload: tl.tensor, block: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Decode the blocks with indices `block` into [blocks, 32], at any payload alignment."""
    group, place = payload + (block >> 3) * F.group_bytes, (block & 7).to(tl.int32)
    word = tl.arange(0, power_of_two(F.code_bits))[None, :]
    at = (group + 4 * place)[:, None] + 32 * word
    words = load_integers(at, mask[:, None] & (word < F.code_bits), 4, F.code_alignment)
    scales = load_integers(group + F.code_bytes, mask, 8, F.code_alignment)
    return _decode(_unpack(words, F), _half_steps(scales, place, F), F)


@triton.jit
def store_words(start: tl.tensor, exists: tl.tensor, words: tl.tensor, F: tl.constexpr) -> None:
    """Store the words from `pack` at any alignment. `start` holds [groups, 1] pointers."""
    byte = 4 * tl.arange(0, words.shape[1])[None, :]
    store_integers(start + byte, words, exists & (byte < F.code_bytes), 4, F.code_alignment)


@triton.jit
def pack(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pack each group's codes into 32-bit words in payload order, padded to a power of two."""
    GROUPS: tl.constexpr = codes.shape[0]
    ROOM: tl.constexpr = power_of_two(F.code_bits)
    quads = join_parts(tl.reshape(codes, (8 * GROUPS, 32)).to(tl.uint32), 8)
    words = tl.zeros((8 * GROUPS, ROOM), tl.uint32)
    for level in tl.static_range(3, -1, -1):
        if F.code_bits & (1 << level):
            plane = _pack_plane(quads, F.code_bits & -(2 << level), 1 << level, ROOM)
            words = tl.where(
                tl.arange(0, ROOM)[None, :] < F.code_bits & -(2 << level), words, plane
            )
    return tl.reshape(
        tl.permute(tl.reshape(words, (GROUPS, 8, ROOM)), (0, 2, 1)), (GROUPS, 8 * ROOM)
    )


@triton.jit
def _pack_plane(
    quads: tl.tensor, LOW: tl.constexpr, WIDTH: tl.constexpr, ROOM: tl.constexpr
) -> tl.tensor:
    """Pack bits LOW to LOW + WIDTH of each code into words, repeated to fill ROOM columns.

    `quads` holds one code per byte. For WIDTH < 4, one multiply gathers all four fields at the top.
    """
    parts = quads & (0x01010101 * (2**WIDTH - 1) << LOW)
    if WIDTH == 4:
        parts = (parts | (parts >> 4)) & 0x00FF00FF
        parts = (parts | (parts >> 8)) & 0xFFFF
    elif WIDTH < 4:
        parts = (parts * ((0x10204080 if WIDTH == 1 else 0x01041040) >> LOW)) >> (32 - 4 * WIDTH)
    words = join_parts(parts, 4 * WIDTH)
    for _ in tl.static_range(log2(ROOM // WIDTH)):
        words = tl.reshape(
            tl.permute(tl.join(words, words), (0, 2, 1)), (words.shape[0], 2 * words.shape[1])
        )
    return words


@triton.jit
def _unpack(words: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Unpack each block's row of bit-plane words into [blocks, 32] codes."""
    codes = tl.zeros((words.shape[0], 32), tl.int32)
    for level in tl.static_range(3, -1, -1):
        if F.code_bits & (1 << level):
            plane = _columns(words, F.code_bits & -(2 << level), 1 << level)
            for step in tl.static_range(5 - level):
                plane = tl.interleave(plane, plane >> (16 >> step))
            codes |= (plane & (2 ** (1 << level) - 1)) << (F.code_bits & -(2 << level))
    return codes


@triton.jit
def _columns(words: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`words[:, FIRST : FIRST + COUNT]`, where COUNT divides FIRST."""
    if words.shape[1] == COUNT:
        some = words
    else:
        halves = tl.reshape(words, (words.shape[0], 2, words.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        if left.shape[1] > FIRST:
            some = _columns(left, FIRST, COUNT)
        else:
            some = _columns(right, -left.shape[1] + FIRST, COUNT)
    return some


@triton.jit
def _count_up(first: tl.tensor, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`first[:, None] + STEP * arange(COUNT)`, built so that each row stays on one thread."""
    numbers = tl.join(first, first + STEP * COUNT // 2)
    for level in tl.static_range(2, log2(COUNT) + 1):
        numbers = tl.interleave(numbers, numbers + (STEP * COUNT >> level))
    return numbers

"""The loops of the rot formats, as staged code. `ref/elements.py` is the specification.

Each of a group's eight blocks has a lane, and *column* j holds value j of every block. So the
rotation needs no shuffles. Codes and levels fit 16 bits, so columns j and j + 16 share a vector, a
*pair*, which halves the work on them. Under `keep_zeros`, each group branches on whether it is
unrotated.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import cast

from qcomm.cpu.codec.wire import Wire
from qcomm.cpu.simd.floats import INFINITY, bits_of, magnitude_bits
from qcomm.cpu.simd.flow import Pointer, loop, stack, when
from qcomm.cpu.simd.vector import (
    F32,
    I16,
    I32,
    U8,
    U16,
    U64,
    Vector,
    any_lane,
    constant,
    dot_pairs,
    fma,
    maximum,
    minimum,
    multiply_add,
    pack,
    reduce,
    shuffle,
    where,
)
from qcomm.formats import FLOAT32_MAX
from qcomm.formats.elements import Companded
from qcomm.formats.rotations import Hadamard
from qcomm.formats.tables import LEAST_PEAK

_BLOCKS, _BLOCK, _GROUP = 8, 32, 256
_RUN = 2  # groups whose steps are computed before any is used, to hide that latency
_WIDE = 16  # lanes of neighbouring columns that are worked on together
_PLACES = [7 * block for block in range(_BLOCKS)]  # each block's bit offset in the scale


def encode(
    wire: Wire, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    element, signs = cast(Companded, wire.element), cast(Hadamard, wire.rotation).signs
    rotated, peaks = stack(F32, _RUN * _GROUP), stack(I32, _RUN * _BLOCKS)
    inverses, marks = stack(F32, _RUN * _BLOCKS), stack(U8, _RUN)
    for run in loop(0, count, _RUN):
        filled = minimum(count - run, _RUN)
        for slot in loop(0, filled):
            source, out = Pointer(values, F32) + (run + slot) * _GROUP, rotated + slot * _GROUP
            peak, has_zero = _rotate(source, out, signs)
            peaks.store(slot * _BLOCKS, peak)
            if wire.keep_zeros:
                blurred = any_lane(has_zero & (peak >= bits_of(LEAST_PEAK)))
                marks.store(slot, blurred.to(U8))
                with when(blurred):
                    peaks.store(slot * _BLOCKS, _copy_columns(source, out))
        for slot in loop(0, filled):
            for unrotated in _branches(wire, marks.load(slot) != 0):
                scale, inverse = _plan(peaks.load(slot * _BLOCKS, _BLOCKS), wire, unrotated)
                _scale(payload, run + slot, element).store(0, scale)
                inverses.store(slot * _BLOCKS, inverse)
        for slot in loop(0, filled):
            inverse = inverses.load(slot * _BLOCKS, _BLOCKS)
            wanted = Pointer(ahead, F32) + (run + slot) * _GROUP
            pairs = stack(U16, _GROUP)
            for unrotated in _branches(wire, marks.load(slot) != 0):
                _quantize(rotated + slot * _GROUP, pairs, inverse, element, wanted, unrotated)
            codes = [pairs.load(j * 16, 16) for j in range(16)]
            _store_codes(_codes(payload, run + slot, element), codes, element)


def _branches(wire: Wire, unrotated: Vector) -> Iterator[bool]:
    """Emit a `for` body for rotated groups, and under `keep_zeros` again for unrotated ones."""
    if not wire.keep_zeros:
        yield False
        return
    for kind in (False, True):
        with when(unrotated if kind else ~unrotated):
            yield kind


def _rotate(source: Pointer, out: Pointer, signs: Sequence[int]) -> tuple[Vector, Vector]:
    """Write a group's columns to `out`, rotated except for the last butterflies (j with j + 16).

    Returns the bits of each block's peak, and whether the block holds a zero. The peak needs no
    last butterfly, since max(|a + b|, |a - b|) is exactly |a| + |b|.
    """
    zeros = []
    for first in (0, 16):
        columns = [x for j in range(first, first + 16, 4) for x in _load_columns(source + j)]
        zeros += [where(x == 0, constant(-1, I32), 0) for x in columns]
        flipped = [x * (signs[j] * 2**-5) for j, x in enumerate(columns, first)]
        for j, column in enumerate(_butterflies(flipped), first):
            out.store(j * _BLOCKS, column)
    sums = [
        magnitude_bits(out.load(at, _WIDE)).view(F32)
        + magnitude_bits(out.load(at + _GROUP // 2, _WIDE)).view(F32)
        for at in range(0, _GROUP // 2, _WIDE)
    ]
    peaks = reduce(functools.reduce(maximum, [x.view(I32) for x in sums]), maximum, _BLOCKS)
    return peaks, functools.reduce(operator.or_, zeros) < 0


def _copy_columns(source: Pointer, out: Pointer) -> Vector:
    """Write a group's columns to `out` unrotated, and return the bits of each block's peak."""
    columns = [x for j in range(0, _BLOCK, 4) for x in _load_columns(source + j)]
    for j, column in enumerate(columns):
        out.store(j * _BLOCKS, column)
    return functools.reduce(maximum, map(magnitude_bits, columns))


def _plan(peaks: Vector, wire: Wire, unrotated: bool) -> tuple[Vector, Vector]:
    """Return the group's scale, and 1 / step for each block (0 for a block sent as zeros)."""
    element = cast(Companded, wire.element)
    finite = reduce(peaks, maximum) < INFINITY
    visible = peaks >= bits_of(LEAST_PEAK)
    peak, rounder = (element.unrotated_peak, 2**20 - 1) if unrotated else (element.peak, 2**19)
    wanted = peaks.view(F32) * (1 / constant(peak, F32))
    eighths = where(visible, wanted.view(I32) + rounder >> 20, 0)  # keeps 3 mantissa bits
    exponent = reduce(eighths, maximum) >> 3
    if wire.keep_zeros:  # an even exponent marks an unrotated group
        exponent = exponent + 1 & -2 if unrotated else exponent | 1
    below = 8 * exponent + 7 - eighths
    fields = where(visible & finite, maximum(127 - minimum(below, (below >> 2) + 48), 0), 0)
    packed = reduce(fields.to(U64) << constant(_PLACES, U64), operator.or_)
    scale = packed | where(finite, exponent, 255).to(U64) << 56
    return scale, where(fields > 0, 1 / _steps(fields, exponent), 0)


def _steps(fields: Vector, exponent: Vector) -> Vector:
    below = 127 - fields
    eighths = maximum(8 * exponent + 7 - maximum(below, 4 * below - 192), 0)
    return (where(fields > 0, eighths, 0) << 20).view(F32)


def _quantize(
    columns: Pointer,
    pairs: Pointer,
    inverse: Vector,
    element: Companded,
    ahead: Pointer,
    unrotated: bool,
) -> None:
    """Write the 16 pairs of codes, each in the lane order that `pack` gives."""
    middle, knee = 2 ** (element.bits - 1), element.knee
    tops = where(inverse > 0, constant(2 * middle - 1, I32), 0)  # the highest code of each block
    factors = inverse[[lane % _BLOCKS for lane in range(_WIDE)]]

    def cells(y: Vector) -> Vector:
        t = y * factors  # NaN only in a non-finite group, whose codes `tops` clears
        within = minimum(maximum(t, -knee), knee)
        return fma(multiply_add(t, 2, within), 1 / 3, middle + 0.5 * unrotated).to(I32)

    for at in loop(0, _GROUP // 2, _WIDE):
        for offset in range(0, 2 * _WIDE, 16):  # fp32 values in a cache line
            ahead.prefetch(2 * at + offset)
        a, b = columns.load(at, _WIDE), columns.load(at + _GROUP // 2, _WIDE)
        low, high = (cells(a), cells(b)) if unrotated else (cells(a + b), cells(a - b))
        for lane in range(0, _WIDE, _BLOCKS):
            pair = pack(low[lane : lane + _BLOCKS], high[lane : lane + _BLOCKS])
            pairs.store(2 * (at + lane), minimum(pair, pack(tops, tops)))


def _store_codes(out: Pointer, pairs: Sequence[Vector], element: Companded) -> None:
    """Pack codes into planes. `halves[low + h]` pairs a plane's half-words h and h + width."""
    halves = [constant(0, U16)] * element.bits
    for j, pair in enumerate(pairs):
        for low, width in element.planes:
            part = pair >> low if low + width == element.bits else pair >> low & 2**width - 1
            halves[low + j * width // 16] |= part << j * width % 16
    lanes = [0, 1, 2, 3, 8, 9, 10, 11]  # each block's first lane in a pair; its second is 4 later
    for low, width in element.planes:
        for word in range(width):
            (upper0, h0), (upper1, h1) = divmod(2 * word, width), divmod(2 * word + 1, width)
            picks = [at for lane in lanes for at in (lane + 4 * upper0, 16 + lane + 4 * upper1)]
            out.store((low + word) * 16, shuffle(halves[low + h0], halves[low + h1], picks))


def decode(
    wire: Wire, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    element, signs = cast(Companded, wire.element), cast(Hadamard, wire.rotation).signs
    for group in loop(0, count):
        out = Pointer(values, F32) + group * _GROUP
        scale = _scale(payload, group, element).load()
        exponent, fields = (scale >> 56).to(I32), (scale >> constant(_PLACES, U64)).to(I32) & 127
        units = where(exponent < 255, _steps(fields, exponent) * 0.25, float("nan"))

        _prefetch_half(Pointer(ahead, F32) + group * _GROUP)
        pairs = _load_codes(_codes(payload, group, element), element)
        for unrotated in _branches(wire, exponent & 1 == 0):
            if unrotated:
                sums = [_centred_levels(pair, element) for pair in pairs]
                mixes = [(1, 0)] * 16 + [(0, 1)] * 16
            else:
                sums = _butterflies([_levels(pair, element) for pair in pairs])
                sums[0] -= 16 * 2 * (2**element.bits - 1)  # removes the offset of `_levels`
                # The last butterflies are within each pair. They also flip signs.
                mixes = [(sign, sign if j < 16 else -sign) for j, sign in enumerate(signs)]
            _prefetch_half(Pointer(ahead, F32) + (group * _GROUP + _GROUP // 2))
            _store_values(out, sums, mixes, units)
        with when(exponent >= 127 + 110, likely=False):  # may overflow: a sum is under 2**15 units
            for at in loop(0, _GROUP, _BLOCK):
                out.store(at, maximum(minimum(out.load(at, _BLOCK), FLOAT32_MAX), -FLOAT32_MAX))


def _store_values(
    out: Pointer, pairs: Sequence[Vector], mixes: Sequence[tuple[int, int]], units: Vector
) -> None:
    """Store value j of each block: the dot of pair j % 16 with `mixes[j]`, times `units`."""
    for first in (0, 8):
        for block, row in enumerate(_rows([x.view(I32) for x in pairs[first : first + 8]])):
            for start in (first, first + 16):
                weights = [weight for mix in mixes[start : start + 8] for weight in mix]
                whole = dot_pairs(row.view(I16), weights).to(F32)
                # The product is exact, and adding 0 removes -0.
                out.store(block * _BLOCK + start, multiply_add(whole, units[block], 0.0))


def _load_codes(source: Pointer, element: Companded) -> list[Vector]:
    """Load the 16 pairs of codes, times 2. Each block's two codes are in adjacent lanes."""
    pairs = [constant(0, U16)] * 16
    for low, width in element.planes:
        for h in range(width):
            (word0, upper0), (word1, upper1) = divmod(h, 2), divmod(h + width, 2)
            picks = [at for lane in range(0, 16, 2) for at in (lane + upper0, 16 + lane + upper1)]
            first, second = (source.load((low + word) * 16, 16) for word in (word0, word1))
            half = shuffle(first, second, picks)
            for j in range(16 // width):
                pairs[h * 16 // width + j] |= (half >> j * width & 2**width - 1) << low + 1
    return [pair.view(I16) for pair in pairs]


def _levels(doubled: Vector, element: Companded) -> Vector:
    """Return the levels as whole quarter steps, each offset by twice the highest code."""
    highest, knee = 2**element.bits - 1, 2 * element.knee
    return 3 * doubled - minimum(maximum(doubled, highest - knee), highest + knee)


def _centred_levels(doubled: Vector, element: Companded) -> Vector:
    """An unrotated group's levels, in quarters of a step. The middle code is zero."""
    v, knee = doubled - 2**element.bits, 2 * element.knee
    return 3 * v - minimum(maximum(v, -knee), knee)


def _butterflies(columns: Sequence[Vector]) -> list[Vector]:
    """The Walsh-Hadamard transform across vectors, nearest neighbours first."""
    if len(columns) == 1:
        return list(columns)
    half = len(columns) // 2
    both = list(zip(_butterflies(columns[:half]), _butterflies(columns[half:]), strict=True))
    return [a + b for a, b in both] + [a - b for a, b in both]


def _transpose(rows: Sequence[Vector]) -> Sequence[Vector]:
    """Transpose four vectors within their 128-bit halves, where AVX2 shuffles are cheap."""
    zips = ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
    for _ in range(2):
        rows = [shuffle(rows[i], rows[i + 2], picks) for i in (0, 1) for picks in zips]
    return rows


def _load_columns(source: Pointer) -> Sequence[Vector]:
    """Load four adjacent columns, starting at `source`."""
    rows = [source.load(block * _BLOCK, 4) for block in range(_BLOCKS)]
    return _transpose([shuffle(rows[i], rows[i + 4], range(8)) for i in range(4)])


def _rows(columns: Sequence[Vector]) -> list[Vector]:
    """Transpose eight columns into one vector for each block."""
    both = list(zip(_transpose(columns[:4]), _transpose(columns[4:]), strict=True))
    halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    return [shuffle(left, right, picks) for picks in halves for left, right in both]


def _codes(payload: Vector, group: Vector, element: Companded) -> Pointer:
    return (Pointer(payload, U8) + group * (32 * element.bits + 8)).view(U16)


def _scale(payload: Vector, group: Vector, element: Companded) -> Pointer:
    return (_codes(payload, group, element) + 16 * element.bits).view(U64)


def _prefetch_half(values: Pointer) -> None:
    for offset in range(0, _GROUP // 2, 16):  # fp32 values in a cache line
        values.prefetch(offset)

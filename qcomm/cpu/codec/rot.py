"""The loops of the rot formats, as staged code. `ref/elements.py` is the specification.

A *batch* is one group of eight blocks, or two groups with AVX-512. Each of its blocks has a lane,
and *column* j holds value j of every block, so the rotation needs no shuffles. Codes and levels are
narrower than a lane, so columns share vectors, which divides the work on them. When encoding,
*quad* j holds columns j, j + 8, j + 16 and j + 24 as bytes. When decoding, *pair* j holds columns j
and j + 16 in 16 bits each.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from qcomm.cpu.codec.wire import Wire
from qcomm.cpu.simd.caches import LINE, NEAR_LEVEL
from qcomm.cpu.simd.floats import INFINITY, bits_of, clamp, magnitude_bits, peak
from qcomm.cpu.simd.flow import Pointer, loop, scratch, when
from qcomm.cpu.simd.vector import (
    BOOL,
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
    has_feature,
    interleave,
    lookup_words,
    maximum,
    minimum,
    multiply_add,
    pack_bytes,
    reduce,
    shuffle,
    where,
)
from qcomm.formats import FLOAT32_MAX
from qcomm.formats.elements import Companded
from qcomm.formats.rotations import Hadamard
from qcomm.formats.tables import LEAST_PEAK

_BLOCKS, _BLOCK, _GROUP = 8, 32, 256
_BATCH = 2 if has_feature("avx512bw") else 1  # groups
_LANES = _BATCH * _BLOCKS
_RUN = 4  # groups whose steps are computed before any is used, to hide that latency
_PLACES = [7 * block for block in range(_BLOCKS)] * _BATCH  # each block's bit offset in its scale
_PAYLOAD_LEAD = 2048  # bytes of payload to prefetch ahead


def encode(
    wire: Wire, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    """Make three passes over each run of groups: rotate, compute the steps, and quantize."""
    element, signs = cast(Companded, wire.element), cast(Hadamard, wire.rotation).signs
    columns, peaks = scratch(F32, _RUN * _GROUP), scratch(I32, _RUN * _BLOCKS)
    inverses, marks = scratch(F32, _RUN * _BLOCKS), scratch(I32, _RUN * _BLOCKS)

    def is_unrotated(slot: Vector) -> Vector:
        if wire.keep_zeros:
            return marks.load(slot * _BLOCKS, _LANES) != 0
        return constant([0] * _LANES, BOOL)

    for run in loop(0, count, _RUN):
        filled = minimum(count - run, _RUN)
        for slot in loop(0, filled, _BATCH):
            sources = [Pointer(values, F32) + group * _GROUP for group in _batch(run + slot, count)]
            out, wanted = columns + slot * _GROUP, Pointer(ahead, F32) + (run + slot) * _GROUP
            largest, has_zero = _rotate(sources, out, signs, wanted)
            peaks.store(slot * _BLOCKS, largest)
            if wire.keep_zeros:
                blurred = has_zero & (largest >= bits_of(LEAST_PEAK))
                marks.store(slot * _BLOCKS, _over_groups(blurred.to(I32), operator.or_))
                with when(any_lane(blurred)):
                    peaks.store(slot * _BLOCKS, _unrotate(sources, out, is_unrotated(slot)))
        for slot in loop(0, filled, _BATCH):
            scales, inverse = _plan(peaks.load(slot * _BLOCKS, _LANES), wire, is_unrotated(slot))
            inverses.store(slot * _BLOCKS, inverse)
            for group, scale in zip(_batch(run + slot, count), scales, strict=True):
                _scale(payload, group, element).store(0, scale)
        for slot in loop(0, filled, _BATCH):
            source, wanted = columns + slot * _GROUP, Pointer(ahead, F32) + (run + slot) * _GROUP
            inverse = inverses.load(slot * _BLOCKS, _LANES)
            quads = _quantize(source, inverse, element, is_unrotated(slot), wanted)
            outs = [_codes(payload, group, element) for group in _batch(run + slot, count)]
            _store_codes(outs, quads, element)
            _prefetch_payload(outs[0], element)


def _batch(first: Vector, count: Vector) -> list[Vector]:
    """Return the groups of a batch. If too few are left, the last one is converted twice."""
    return [first, *(minimum(first + k, count - 1) for k in range(1, _BATCH))]


def _rotate(
    sources: Sequence[Pointer], out: Pointer, signs: Sequence[int], ahead: Pointer
) -> tuple[Vector, Vector]:
    """Write the rotated columns. Return the bits of each block's peak, and whether it holds a zero.

    The butterflies take two passes, each of which fits AVX2's 16 registers. They spread NaN or Inf
    to every value of a block, so `peak` cannot miss either. Each pass prefetches a quarter of a
    batch from `ahead`.
    """
    zeros, peaks = [], []
    for first in range(0, _BLOCK, 8):
        _prefetch_values(ahead, first // 8, 16)
        columns = _load_columns(sources, first)
        zeros += [where(x == 0, constant(-1, I32), 0) for x in columns]
        flipped = [x * (signs[j] * 2**-5) for j, x in enumerate(columns, first)]
        for j, column in enumerate(_butterflies(flipped), first):
            out.store(j * _LANES, column)
    for first in range(8):
        _prefetch_values(ahead, 8 + first, 32)
        places = range(first * _LANES, _BLOCK * _LANES, 8 * _LANES)
        columns = _butterflies([out.load(at, _LANES) for at in places])
        for at, column in zip(places, columns, strict=True):
            out.store(at, column)
        peaks.append(peak(columns).view(I32))
    return functools.reduce(maximum, peaks), functools.reduce(operator.or_, zeros) < 0


def _unrotate(sources: Sequence[Pointer], out: Pointer, unrotated: Vector) -> Vector:
    """Put the input back in the lanes `unrotated`, and return the bits of each block's peak."""
    magnitudes = []
    for first in range(0, _BLOCK, 8):
        for j, x in enumerate(_load_columns(sources, first), first):
            column = where(unrotated, x, out.load(j * _LANES, _LANES)) if _BATCH > 1 else x
            out.store(j * _LANES, column)
            magnitudes.append(magnitude_bits(column))
    return functools.reduce(maximum, magnitudes)


def _plan(peaks: Vector, wire: Wire, unrotated: Vector) -> tuple[list[Vector], Vector]:
    """Return each group's scale, and 1 / step for each block (0 for a block sent as zeros)."""
    element = cast(Companded, wire.element)
    finite = _over_groups(peaks, maximum) < INFINITY
    visible = peaks >= bits_of(LEAST_PEAK)
    shares = [1 / constant(steps, F32) for steps in (element.unrotated_peak, element.peak)]
    wanted = peaks.view(F32) * where(unrotated, *shares)
    rounder = where(unrotated, constant(2**20 - 1, I32), 2**19)
    eighths = where(visible, wanted.view(I32) + rounder >> 20, 0)  # keeps 3 mantissa bits
    exponent = _over_groups(eighths, maximum) >> 3
    if wire.keep_zeros:  # an even exponent marks an unrotated group
        exponent = where(unrotated, exponent + 1 & -2, exponent | 1)
    below = 8 * exponent + 7 - eighths
    fields = where(visible & finite, maximum(127 - minimum(below, (below >> 2) + 48), 0), 0)
    placed, stored = fields.to(U64) << constant(_PLACES, U64), where(finite, exponent, 255)
    scales = [
        reduce(placed[first : first + _BLOCKS], operator.or_) | stored[first].to(U64) << 56
        for first in range(0, _LANES, _BLOCKS)
    ]
    return scales, where(fields > 0, 1 / _steps(fields, exponent), 0)


def _over_groups(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Reduce each group's lanes, and leave the result in all of them."""
    for distance in (4, 2, 1):
        x = combine(x, x[[lane ^ distance for lane in range(_LANES)]])
    return x


def _steps(fields: Vector, exponent: Vector) -> Vector:
    below = 127 - fields
    eighths = maximum(8 * exponent + 7 - maximum(below, 4 * below - 192), 0)
    return (where(fields > 0, eighths, 0) << 20).view(F32)


def _quantize(
    columns: Pointer, inverse: Vector, element: Companded, unrotated: Vector, ahead: Pointer
) -> list[Vector]:
    """Return the eight quads of codes, each in the order that `pack_bytes` gives.

    The second half of a batch from `ahead` is prefetched meanwhile.
    """
    middle = 2 ** (element.bits - 1) + where(unrotated, constant(0.5, F32), 0)
    tops = where(inverse > 0, constant(2**element.bits - 1, I32), 0)  # each block's highest code

    def cells(j: Vector) -> Vector:
        t = columns.load(j * _LANES, _LANES) * inverse  # `tops` clears a non-finite group's NaN
        return fma(multiply_add(t, 2, clamp(t, element.knee)), 1 / 3, middle).to(I32)

    quads = scratch(I32, 8 * _LANES)
    for j in loop(0, 8):
        _prefetch_values(ahead + j * (_BATCH * _GROUP // 16), 8, 16)  # sixteenth 8 + j
        quad = pack_bytes(*(cells(j + k) for k in range(0, _BLOCK, 8)))
        quads.store(j * _LANES, minimum(quad, pack_bytes(tops, tops, tops, tops)).view(I32))
    return [quads.load(j * _LANES, _LANES) for j in range(8)]


def _store_codes(outs: Sequence[Pointer], quads: Sequence[Vector], element: Companded) -> None:
    """Pack codes into planes. A byte of a plane takes its bits from adjacent quads."""
    for low, width in element.planes:
        parts = [constant(0, U16)] * width  # x86 cannot shift single bytes
        for j, quad in enumerate(x.view(U16) for x in quads):
            part, at = divmod(j * width, 8)
            bits = quad << at - low if at > low else quad >> low - at
            parts[part] |= bits & 0x101 * (2**width - 1 << at) if width < element.bits else bits
        for word, x in enumerate(_words([part.view(U8) for part in parts]), low):
            for k, out in enumerate(outs):
                out.store(word * _BLOCKS * 2, x.view(U16)[16 * k : 16 * k + 16])


def _words(parts: Sequence[Vector]) -> list[Vector]:
    """Gather each block's bytes of a plane into 32-bit words, and return a vector for each word.

    `parts[i]` holds bytes i, i + width, i + 2 * width and i + 3 * width, in the order of a quad.
    """
    width = len(parts)
    if width == 8:
        return [x for both in zip(_words(parts[:4]), _words(parts[4:]), strict=True) for x in both]
    if width == 4:
        (a, b), (c, d) = (interleave(parts[i], parts[i + 1], 1, 16) for i in (0, 2))
        return [*interleave(a, c, 2, 16), *interleave(b, d, 2, 16)]
    zipped = interleave(parts[0], parts[1], 1, 16) if width == 2 else parts
    # Each 16 bytes now hold four blocks' words, as runs of `width` bytes that take turns by block.
    within = [(byte // width * 4 + i) * width + byte % width for i in range(4) for byte in range(4)]
    order = [start + at for start in range(0, 4 * _LANES, 16) for at in within]
    return [x[order] for x in zipped]


def decode(
    wire: Wire, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    """Make two passes over each run of groups: compute the steps, and then the values."""
    element, units = cast(Companded, wire.element), scratch(F32, _RUN * _BLOCKS)
    for run in loop(0, count, _RUN):
        filled = minimum(count - run, _RUN)
        for slot in loop(0, filled, _BATCH):
            scales = [_scale(payload, group, element).load() for group in _batch(run + slot, count)]
            units.store(slot * _BLOCKS, _units(scales))
        for slot in loop(0, filled, _BATCH):
            groups, wanted = _batch(run + slot, count), Pointer(ahead, F32) + (run + slot) * _GROUP
            _decode_batch(wire, values, payload, groups, units + slot * _BLOCKS, wanted)


def _units(scales: Sequence[Vector]) -> Vector:
    """Return a quarter of each block's step, or NaN in a group that was not finite."""
    spread = _join([scale[[0] * _BLOCKS] for scale in scales])
    exponent = _join([(scale >> 56).to(I32)[[0] * _BLOCKS] for scale in scales])
    fields = (spread >> constant(_PLACES, U64)).to(I32) & 127
    return where(exponent < 255, _steps(fields, exponent) * 0.25, float("nan"))


def _decode_batch(
    wire: Wire,
    values: Vector,
    payload: Vector,
    groups: Sequence[Vector],
    units: Pointer,
    ahead: Pointer,
) -> None:
    element, signs = cast(Companded, wire.element), cast(Hadamard, wire.rotation).signs
    sources = [_codes(payload, group, element) for group in groups]
    outs = [Pointer(values, F32) + group * _GROUP for group in groups]
    exponents = [_scale(payload, group, element).load() >> 56 for group in groups]
    _prefetch_payload(sources[0], element)
    _prefetch_values(ahead, 0, 2)
    pairs = _load_codes(sources, element)
    for unrotated, targets in _branches(wire, exponents, outs):
        if unrotated:
            sums = [_centred_levels(pair, element) for pair in pairs]
            mixes = [(1, 0)] * 16 + [(0, 1)] * 16
        else:
            sums = _butterflies([_levels(pair, element) for pair in pairs])
            sums[0] -= 16 * 2 * (2**element.bits - 1)  # removes the offset of `_levels`
            # The last butterflies are within each pair. They also flip signs.
            mixes = [(sign, sign if j < 16 else -sign) for j, sign in enumerate(signs)]
        _store_values(targets, sums, mixes, units, ahead)
    for out, exponent in zip(outs, exponents, strict=True):
        with when(exponent >= 127 + 110, likely=False):  # may overflow: a sum is under 2**15 units
            for at in loop(0, _GROUP, _BLOCK):
                out.store(at, maximum(minimum(out.load(at, _BLOCK), FLOAT32_MAX), -FLOAT32_MAX))


def _branches(
    wire: Wire, exponents: Sequence[Vector], outs: Sequence[Pointer]
) -> Iterator[tuple[bool, Sequence[Pointer]]]:
    """Emit a `for` body for rotated groups, and under `keep_zeros` again for unrotated ones.

    Yields whether the body is for unrotated groups, and where to store each group. A batch with
    both kinds runs both bodies, and each discards the group of the other kind.
    """
    if not wire.keep_zeros:
        yield False, outs
        return
    discard = scratch(F32, _GROUP)
    for unrotated in (False, True):
        fits = [exponent & 1 == (0 if unrotated else 1) for exponent in exponents]
        with when(functools.reduce(operator.or_, fits)):
            yield unrotated, [out.where(fit, discard) for out, fit in zip(outs, fits, strict=True)]


def _store_values(
    outs: Sequence[Pointer],
    pairs: Sequence[Vector],
    mixes: Sequence[tuple[int, int]],
    units: Pointer,
    ahead: Pointer,
) -> None:
    """Store value j of each block: the dot of pair j % 16 with `mixes[j]`, times its unit.

    The second half of a batch from `ahead` is prefetched meanwhile.
    """
    for first in range(0, 16, _LANES):
        rows = _transpose([x.view(I32) for x in pairs[first : first + _LANES]])
        for lane, row in enumerate(rows):
            _prefetch_values(ahead, 16 + first + lane, 32)
            out = outs[lane // _BLOCKS] + lane % _BLOCKS * _BLOCK
            unit = units.load(lane)
            for start in (first, first + 16):
                weights = [weight for mix in mixes[start : start + _LANES] for weight in mix]
                whole = dot_pairs(row.view(I16), weights).to(F32)
                # The product is exact, and adding 0 removes -0.
                out.store(start, multiply_add(whole, unit, 0.0))


def _load_codes(sources: Sequence[Pointer], element: Companded) -> list[Vector]:
    """Load the 16 pairs of codes, times 2. Each block's two codes are in adjacent lanes."""
    words = [_join([at.load(word * 16, 16) for at in sources]) for word in range(element.bits)]
    pairs = [constant(0, U16)] * 16
    for low, width in element.planes:
        for h in range(width):
            (word0, upper0), (word1, upper1) = divmod(h, 2), divmod(h + width, 2)
            picks = [2 * i + at for i in range(_LANES) for at in (upper0, 2 * _LANES + upper1)]
            half = shuffle(words[low + word0], words[low + word1], picks)
            for j in range(16 // width):
                pairs[h * 16 // width + j] |= (half >> j * width & 2**width - 1) << low + 1
    return [pair.view(I16) for pair in pairs]


def _levels(doubled: Vector, element: Companded) -> Vector:
    """Return the levels as whole quarter steps, each offset by twice the highest code."""
    highest, knee = 2**element.bits - 1, 2 * element.knee
    if element.bits <= 5 and has_feature("avx512bw"):
        table = [3 * x - min(max(x, highest - knee), highest + knee) for x in range(0, 64, 2)]
        return lookup_words(table, (doubled.view(U16) >> 1).view(I16))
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
    """Transpose each square of lanes in 4, 8 or 16 vectors, starting with the cheap 128 bits."""
    half = len(rows) // 2
    if half == 2:
        for _ in range(2):
            rows = [x for i in (0, 1) for x in interleave(rows[i], rows[i + 2], 1, 4)]
        return rows
    both = zip(_transpose(rows[:half]), _transpose(rows[half:]), strict=True)
    upper, lower = zip(*(interleave(a, b, half, 2 * half) for a, b in both), strict=True)
    return upper + lower


def _load_columns(sources: Sequence[Pointer], first: int) -> list[Vector]:
    """Load eight adjacent columns. Loading half a vector at a time saves a round of shuffles."""
    blocks = [source + block * _BLOCK for source in sources for block in range(_BLOCKS)]
    half = _LANES // 2
    columns: list[Vector] = []
    for j in range(first, first + 8, half):
        rows = [block.load(j, half) for block in blocks]
        columns += _transpose([_join(rows[i::half]) for i in range(half)])
    return columns


def _join(parts: Sequence[Vector]) -> Vector:
    """Concatenate one or two vectors."""
    return shuffle(parts[0], parts[-1], range(len(parts) * parts[0].lanes))


def _codes(payload: Vector, group: Vector, element: Companded) -> Pointer:
    return (Pointer(payload, U8) + group * (32 * element.bits + 8)).view(U16)


def _scale(payload: Vector, group: Vector, element: Companded) -> Pointer:
    return (_codes(payload, group, element) + 16 * element.bits).view(U64)


def _prefetch_values(batch: Pointer, part: int, parts: int) -> None:
    """Prefetch one of some equal parts of a batch. A whole batch at once would stall the loop."""
    lines = _BATCH * _GROUP * 4 // LINE
    for line in range(lines * part // parts, lines * (part + 1) // parts):
        batch.view(U8).prefetch(line * LINE, NEAR_LEVEL)


def _prefetch_payload(batch: Pointer, element: Companded) -> None:
    """Prefetch a later batch's payload. A store that misses holds up all the stores after it."""
    for offset in range(0, _BATCH * (32 * element.bits + 8), LINE):
        batch.view(U8).prefetch(_PAYLOAD_LEAD + offset, NEAR_LEVEL)

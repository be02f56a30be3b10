"""Staged loops that convert whole groups between fp32 and bytes, with any element codec.

Each loop becomes a routine of (values, payload, ahead, groups, group_size, first_group, seed). The
first three are addresses, and the last two only select the noise. For each value, a routine
prefetches four bytes from `ahead`, which its caller will need next. One compiled routine serves
every group size with the same `Wire`.

`combine` and `keep_error` are the fp32 arithmetic between decoding and encoding.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from qcomm.cpu.codec import rot
from qcomm.cpu.codec.elements import CODECS, Codec
from qcomm.cpu.codec.payloads import Groups
from qcomm.cpu.codec.wire import LANES, Wire
from qcomm.cpu.simd.floats import INFINITY, MANTISSA, bits_of, magnitude_bits
from qcomm.cpu.simd.flow import Pointer, Variable, loop, scratch, when
from qcomm.cpu.simd.vector import (
    F32,
    U8,
    U32,
    Vector,
    constant,
    minimum,
    reduce,
    shuffle,
    where,
)
from qcomm.formats.tables import NOISE_MIXERS, NOISE_STEP

_BATCH = 8  # groups whose scales are worked out together, one in each lane
_RUN = 32  # groups whose scales are computed before any is used, to hide that latency


def encode(wire: Wire, *args: Vector) -> None:
    if wire.codec == "rot":
        rot.encode(wire, *args)
    else:
        (_encode_scaled if wire.scale else _encode_unscaled)(CODECS[wire.codec](wire), *args)


def decode(wire: Wire, *args: Vector) -> None:
    if wire.codec == "rot":
        rot.decode(wire, *args)
    else:
        (_decode_scaled if wire.scale else _decode_unscaled)(CODECS[wire.codec](wire), *args)


def _encode_scaled(
    codec: Codec,
    values: Vector,
    payload: Vector,
    ahead: Vector,
    count: Vector,
    size: Vector,
    first_group: Vector,
    seed: Vector,
) -> None:
    """Make two passes over each run of groups: compute their scales, then quantize."""
    groups = Groups(codec.wire, codec.scale, values, payload, size)
    lanes = groups.lanes
    rotates = codec.wire.rotation is not None
    rotated = scratch(F32, _RUN * lanes)  # a format that rotates has one vector to a group
    partials = [scratch(lane, _BATCH * _BATCH) for lane, _ in codec.extremes]

    for run in loop(0, count, _RUN):
        filled = minimum(count - run, _RUN)
        for batch in loop(0, filled, _BATCH):
            for slot in loop(0, _BATCH):
                source = groups.values(run + minimum(batch + slot, filled - 1))
                first = codec.rotate(source.load(0, lanes))
                if rotates:
                    rotated.store((batch + slot) * lanes, first)
                measured = _measure(codec, groups, source, first)
                for partial, extreme in zip(partials, measured, strict=True):
                    partial.store(slot * _BATCH, extreme)

            extremes = [
                _fold_rows([partial.load(row * _BATCH, _BATCH) for row in range(_BATCH)], pick)
                for partial, (_, pick) in zip(partials, codec.extremes, strict=True)
            ]
            noise = functools.partial(_noise, ~seed, first_group + run + batch, _BATCH)
            plan = codec.plan(extremes, noise)
            poison = int.from_bytes(codec.scale.poison, "little")
            scales = _spill(where(plan.finite, plan.scale, poison), batch)
            kept = _spill(where(plan.finite, constant(0xFF, U8), 0), batch)
            factors = [_spill(factor, batch) for factor in plan.factors]

        for slot in loop(0, filled):
            group = run + slot
            source = rotated + slot * lanes if rotates else groups.values(group)
            groups.clear_gap(group)
            own_factors, keep = [factor.load(slot) for factor in factors], kept.load(slot)
            for column in groups.columns():
                _prefetch(Pointer(ahead, F32) + (group * groups.size + column), lanes)
                position = (first_group + group) * groups.size + column
                noise = functools.partial(_noise, seed, position, lanes)
                codes = codec.quantize(source.load(column, lanes), own_factors, noise)
                groups.store_codes(group, column, where(keep != 0, codes, 0))
            groups.scale(group).store(0, scales.load(slot))


def _measure(codec: Codec, groups: Groups, source: Pointer, first: Vector) -> list[Vector]:
    """Reduce a group to `_BATCH` candidates for each of `codec.extremes`."""

    def candidates(x: Vector, rotated: Vector) -> list[Vector]:
        lanes = [lane % x.lanes for lane in range(max(x.lanes, _BATCH))]
        measured = zip(codec.measure(x, rotated), codec.extremes, strict=True)
        return [reduce(bits[lanes].view(lane), pick, _BATCH) for bits, (lane, pick) in measured]

    of_first = candidates(source.load(0, groups.lanes), first)
    if groups.one_vector:
        return of_first
    best = [Variable(candidate) for candidate in of_first]
    for column in loop(groups.lanes, groups.size, groups.lanes):
        x = source.load(minimum(column, groups.size - groups.lanes), groups.lanes)
        more = candidates(x, x)
        for variable, candidate, (_, pick) in zip(best, more, codec.extremes, strict=True):
            variable.set(pick(variable.get(), candidate))
    return [variable.get() for variable in best]


def _fold_rows(rows: Sequence[Vector], pick: Callable[[Vector, Vector], Vector]) -> Vector:
    """Reduce eight vectors at once: lane i of the result is `rows[i]` reduced by `pick`.

    Each round folds two vectors into one. The first two rounds stay inside 128-bit halves, where
    AVX2 shuffles are cheap, and the last joins the halves.
    """
    neighbours = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for left, right in (neighbours, neighbours, halves):
        pairs = zip(rows[0::2], rows[1::2], strict=True)
        rows = [pick(shuffle(a, b, left), shuffle(a, b, right)) for a, b in pairs]
    return rows[0]


def _decode_scaled(
    codec: Codec,
    values: Vector,
    payload: Vector,
    ahead: Vector,
    count: Vector,
    size: Vector,
    *_: Vector,
) -> None:
    groups = Groups(codec.wire, codec.scale, values, payload, size)
    for group in loop(0, count):
        stored = groups.scale(group).load()
        for column in groups.columns():
            _prefetch(Pointer(ahead, F32) + (group * groups.size + column), groups.lanes)
            decoded = codec.dequantize(groups.load_codes(group, column), stored)
            groups.values(group).store(column, decoded)


def _encode_unscaled(
    codec: Codec, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    source, target = Pointer(values, F32), Pointer(payload, codec.code_lane)
    for index, lanes in _vectors(count):
        _prefetch(Pointer(ahead, F32) + index, lanes)
        target.store(index, codec.quantize(source.load(index, lanes), (), _no_noise))


def _decode_unscaled(
    codec: Codec, values: Vector, payload: Vector, ahead: Vector, count: Vector, *_: Vector
) -> None:
    source, target = Pointer(payload, codec.code_lane), Pointer(values, F32)
    for index, lanes in _vectors(count):
        _prefetch(Pointer(ahead, F32) + index, lanes)
        target.store(index, codec.dequantize(source.load(index, lanes), constant(0, U8)))


def combine(
    out: Vector,
    values: Vector,
    addend: Vector,
    residual: Vector,
    count: Vector,
    scale: Vector,
    divisor: Vector,
    residual_scale: Vector,
) -> None:
    """out = (values + addend) * scale / divisor + residual * residual_scale, in fp32.

    `addend` and `residual` may be null, and `out` may be `values`.
    """
    for index, lanes in _vectors(count):
        x = Variable(Pointer(values, F32).load(index, lanes))
        with when(addend != 0):
            x.set(x.get() + Pointer(addend, F32).load(index, lanes))
        x.set(x.get() * scale)
        _divide(x, divisor)
        with when(residual != 0):
            x.set(x.get() + Pointer(residual, F32).load(index, lanes) * residual_scale)
        Pointer(out, F32).store(index, x.get())


def keep_error(out: Vector, sent: Vector, decoded: Vector, count: Vector, scale: Vector) -> None:
    """out = (sent - decoded) / scale, or zero where that is not finite."""
    for index, lanes in _vectors(count):
        minuend, subtrahend = (Pointer(at, F32).load(index, lanes) for at in (sent, decoded))
        error = Variable(minuend - subtrahend)
        _divide(error, scale)
        Pointer(out, F32).store(
            index, where(magnitude_bits(error.get()) < INFINITY, error.get(), 0)
        )


def _divide(x: Variable, divisor: Vector) -> None:
    """Divide `x`. If 1 / divisor is a normal power of two, multiplying is exact and faster."""
    bits = magnitude_bits(divisor)
    exact = (bits & MANTISSA == 0) & (bits > 0) & (bits < bits_of(2.0**127))
    dividend = x.get()
    x.set(dividend * (1 / divisor))
    with when(~exact, likely=False):
        x.set(dividend / divisor)


def _vectors(count: Vector) -> Iterator[tuple[Vector, int]]:
    """Yield (index, lanes) over `count` values: whole vectors, then the rest one by one."""
    rest = count - count % LANES
    for index in loop(0, rest, LANES):
        yield index, LANES
    for index in loop(rest, count):
        yield index, 1


def _prefetch(source: Pointer, lanes: int) -> None:
    if lanes > 1:
        for offset in range(0, lanes, 16):  # fp32 values in a cache line
            source.prefetch(offset)


def _spill(x: Vector, batch: Vector) -> Pointer:
    """Store a batch's lanes in a stack array that has a slot for each group of the run."""
    memory = scratch(x.lane, _RUN)
    memory.store(batch, x)
    return memory


def _noise(seed: Vector, position: Vector, lanes: int, bits: int) -> Vector:
    """Return `bits` random bits for `lanes` consecutive positions: the hash of `ref/noise.py`."""
    state = position.to(U32) * NOISE_STEP + seed.to(U32)
    state += constant([lane * NOISE_STEP % 2**32 for lane in range(lanes)], U32)
    state = (state ^ state >> 16) * NOISE_MIXERS[0]
    state = (state ^ state >> 13) * NOISE_MIXERS[1]
    return state >> 32 - bits


def _no_noise(bits: int) -> Vector:
    raise NotImplementedError("only scaled formats are stochastic")

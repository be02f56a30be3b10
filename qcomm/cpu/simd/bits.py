"""Staged operations on masks of 64 bits, with a portable form of each x86 instruction."""

from collections.abc import Iterator

from numba.core.registry import cpu_target

from qcomm.cpu.simd.flow import Pointer, Variable, as_long_as
from qcomm.cpu.simd.vector import (
    BOOL,
    I64,
    U8,
    U32,
    U64,
    Vector,
    builder,
    constant,
    has_feature,
    intrinsic,
    where,
)

# These processors have BMI2, but take hundreds of cycles for its `pext` and `pdep`.
_MICROCODED = ("bdver4", "znver1", "znver2")


def count_ones(x: Vector) -> Vector:
    """Count the set bits in each lane of 64."""
    return intrinsic(f"llvm.ctpop.{f'v{x.lanes}' if x.lanes > 1 else ''}i64", x).view(I64)


def bit_length(x: Vector) -> Vector:
    return 64 - Vector(builder().ctlz(x.value, constant(0, BOOL).value), I64)


def lowest_bits(count: Vector) -> Vector:
    """Return a mask of `count` bits: none if `count` is negative, and all from 64 up."""
    some = (constant(1, U64) << (count & 63).view(U64)) - 1
    return where(count >= 64, 2**64 - 1, where(count > 0, some, 0))


def shift_pair(high: Vector, low: Vector, count: Vector) -> Vector:
    """Return the low half of the 128 bits `high, low`, shifted right by `count` modulo 64."""
    return intrinsic("llvm.fshr.i64", high, low, count.view(U64))


def as_lanes(mask: Vector) -> Vector:
    """Turn a mask into 64 lanes of `BOOL`. The reverse is `view(U64)`."""
    if has_feature("avx512bw"):
        return mask.view(BOOL)
    spread = mask.view(U8)[[lane // 8 for lane in range(64)]]
    bits = constant([1 << lane % 8 for lane in range(64)], U8)
    return spread & bits == bits


def has_bit_moves() -> bool:
    """Whether `extract` and `deposit` are one fast instruction on a scalar."""
    processor = cpu_target.target_context.codegen().magic_tuple()[1]
    return has_feature("bmi2") and processor not in _MICROCODED


def extract(x: Vector, mask: Vector) -> Vector:
    """In each lane, move the bits of `x` under `mask` to the low end, as `pext` does."""
    if x.lanes == 1 and has_bit_moves():
        return intrinsic("llvm.x86.bmi.pext.64", x, mask)
    x &= mask
    for distance, movers in _moves(mask):
        x = x & ~movers | (x & movers) >> distance
    return x


def deposit(x: Vector, mask: Vector) -> Vector:
    """In each lane, move the low bits of `x` to the set bits of `mask`, as `pdep` does."""
    if x.lanes == 1 and has_bit_moves():
        return intrinsic("llvm.x86.bmi.pdep.64", x, mask)
    for distance, movers in reversed(_moves(mask)):
        x = x & ~movers | x << distance & movers
    return x & mask


def _moves(mask: Vector) -> list[tuple[int, Vector]]:
    """Return the six steps of `extract`, each as a distance and the bits that move so far.

    A bit moves down by the number of gaps below it, one binary digit of that number at a time.
    The lowest digit is a running XOR of the gaps. Dropping every other gap halves the number.
    """
    distances = [2**digit for digit in range(6)]
    steps, gaps = [], ~mask
    for distance in distances:
        is_odd = gaps
        for reach in distances:
            is_odd ^= is_odd << reach
        movers = mask & is_odd
        steps.append((distance, movers))
        mask, gaps = mask ^ movers | movers >> distance, gaps & ~is_odd
    return steps


def compress(source: Pointer, mask: Vector, packed: Pointer) -> None:
    """Of 64 words, copy those under `mask` to the start of `packed`, which has room for 64."""
    if has_feature("avx512vbmi2"):
        for start, half, before in _halves(mask):
            words, zeros = source.load(start, 32), constant([0] * 32, source.lane)
            name = "llvm.x86.avx512.mask.compress.v32i16"
            packed.store(before, intrinsic(name, words, zeros, half))
    else:
        for rank, place in _set_bits(mask):
            packed.store(rank, source.load(place))


def expand(packed: Pointer, mask: Vector, target: Pointer) -> None:
    """Undo `compress`: of 64 words in `target`, replace those under `mask`."""
    if has_feature("avx512vbmi2"):
        for start, half, before in _halves(mask):
            words, others = packed.load(before, 32), target.load(start, 32)
            name = "llvm.x86.avx512.mask.expand.v32i16"
            target.store(start, intrinsic(name, words, others, half))
    else:
        for rank, place in _set_bits(mask):
            target.store(place, packed.load(rank))


def _halves(mask: Vector) -> list[tuple[int, Vector, Vector | int]]:
    """Return each half's first lane, its 32 lanes of `BOOL`, and the set bits before it."""
    low, high = (half.to(U32).view(BOOL) for half in (mask, mask >> 32))
    return [(0, low, 0), (32, high, count_ones(mask & 2**32 - 1))]


def _set_bits(mask: Vector) -> Iterator[tuple[Vector, Vector]]:
    """Loop over a mask's set bits, and yield the rank and the place of each."""
    left, rank = Variable(mask), Variable(constant(0, I64))
    with as_long_as(lambda: left.get() != 0):
        yield rank.get(), Vector(builder().cttz(left.get().value, constant(1, BOOL).value), I64)
        left.set(left.get() & left.get() - 1)
        rank.set(rank.get() + 1)

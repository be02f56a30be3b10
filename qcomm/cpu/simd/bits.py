"""Staged operations on masks of bits. All but `compress` and `expand` run on any processor."""

from qcomm.cpu.simd.vector import (
    BOOL,
    I64,
    U8,
    U64,
    Vector,
    builder,
    constant,
    has_feature,
    intrinsic,
    processor,
    where,
)

# These processors have BMI2, but take hundreds of cycles for its `pext` and `pdep`.
_MICROCODED = ("bdver4", "znver1", "znver2")


def count_ones(x: Vector) -> Vector:
    return _on_64_bits("ctpop", x).view(I64)


def trailing_zeros(x: Vector) -> Vector:
    return Vector(builder().cttz(x.value, constant(0, BOOL).value), I64)


def bit_length(x: Vector) -> Vector:
    return 64 - Vector(builder().ctlz(x.value, constant(0, BOOL).value), I64)


def lowest_bits(count: Vector) -> Vector:
    """Return a mask of `count` bits: none if `count` is negative, and all from 64 up."""
    some = (constant(1, U64) << (count & 63).view(U64)) - 1
    return where(count >= 64, 2**64 - 1, where(count > 0, some, 0))


def shift_pair(high: Vector, low: Vector, count: Vector) -> Vector:
    """Return the low half of the 128 bits `high, low`, shifted right by `count` modulo 64."""
    return _on_64_bits("fshr", high, low, count.view(U64))


def rotate_left(x: Vector, count: Vector) -> Vector:
    return _on_64_bits("fshl", x, x, count.view(U64))


def _on_64_bits(name: str, x: Vector, *others: Vector) -> Vector:
    return intrinsic(f"llvm.{name}.{f'v{x.lanes}' if x.lanes > 1 else ''}i64", x, *others)


def mask_lanes() -> int:
    """Return the number of bytes that one comparison turns into a mask."""
    return 64 if has_feature("avx512bw") else 32


def as_lanes(mask: Vector) -> Vector:
    """Turn a mask into a lane of `BOOL` for each bit. `view` turns those back."""
    if has_feature("avx512bw"):
        return mask.view(BOOL)
    lanes = range(mask.lane.bits)
    bits = constant([1 << lane % 8 for lane in lanes], U8)
    return mask.view(U8)[[lane // 8 for lane in lanes]] & bits == bits


def has_bit_moves() -> bool:
    """Whether `extract` and `deposit` are one fast instruction on a scalar."""
    return has_feature("bmi2") and processor() not in _MICROCODED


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
    for digit, distance in enumerate(distances):
        # The gaps that are left are at least `distance` apart, so subtracting extends them.
        is_odd = (gaps << distance) - gaps
        for reach in distances[digit:]:
            is_odd ^= is_odd << reach
        movers = mask & is_odd
        steps.append((distance, movers))
        mask, gaps = mask ^ movers | movers >> distance, gaps & ~is_odd
    return steps


def compress(x: Vector, mask: Vector) -> Vector:
    """Move the words under `mask` to the start. Only for processors with "avx512vbmi2"."""
    name = f"llvm.x86.avx512.mask.compress.v{x.lanes}i{x.lane.bits}"
    return intrinsic(name, x, constant([0] * x.lanes, x.lane), mask)


def expand(packed: Vector, mask: Vector, others: Vector) -> Vector:
    """Undo `compress`. Lanes that are not under `mask` come from `others`."""
    name = f"llvm.x86.avx512.mask.expand.v{packed.lanes}i{packed.lane.bits}"
    return intrinsic(name, packed, others, mask)

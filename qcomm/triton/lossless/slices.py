"""Bit-sliced arithmetic, in which one instruction works on all 32 of a thread's words.

*Slices* are a tuple of uint32, the least significant first: bit i of slice b is bit b of the
thread's number i. A *mask* is one uint32 with a bit for each number. Results wrap around, and the
compiler drops the slices that are constant or unused.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from qcomm.triton import INTERPRETED

Slices: TypeAlias = tl.tuple

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def transpose(rows: Slices) -> Slices:
    """Turn 16 registers, where number i holds words i and i + 16, into 16 slices, or back.

    Each step exchanges a bit of the row's number with that bit of the column's. It puts the even
    rows first, so that the next step's pairs are neighbours too.
    """
    distance, low = tl.full((), 1, tl.uint32), tl.full((), 0x55555555, tl.uint32)
    for _ in range(4):
        evens: Slices = ()
        odds: Slices = ()
        for row in tl.static_range(0, 16, 2):
            differ = (rows[row] >> distance ^ rows[row + 1]) & low
            evens += (rows[row] ^ differ << distance,)
            odds += (rows[row + 1] ^ differ,)
        rows, distance = evens + odds, distance * 2
        low = 0xFFFFFFFF // ((1 << distance) + 1)  # 0x33333333, 0x0F0F0F0F, 0x00FF00FF
    return rows


@triton.jit
def blend(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Take the bits of `ones` where `mask` has a one, and those of `zeros` elsewhere."""
    return zeros ^ (zeros ^ ones) & mask


@triton.jit
def mask_of(condition: tl.tensor) -> tl.tensor:
    return (-condition.to(tl.int32)).to(tl.uint32)


@triton.jit
def invert(mask: tl.tensor) -> tl.tensor:
    """`~mask`, which Triton's interpreter cannot do for an unsigned type."""
    return mask ^ 0xFFFFFFFF


@triton.jit
def popcount(mask: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        pairs = mask - (mask >> 1 & 0x55555555)
        nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
        count = (nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24
    else:
        count = _ctpop(mask)
    return count.to(tl.int32)


@tl.core.extern
def _ctpop(mask: tl.tensor, _semantic: object = None) -> tl.tensor:
    """LLVM's intrinsic. Before version 3.8, Triton's `libdevice.popc` serves only NVIDIA."""
    symbols = {(tl.uint32,): ("llvm.ctpop.i32", tl.uint32)}
    return tl.core.extern_elementwise("", "", [mask], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def repeat(mask: tl.tensor, COUNT: tl.constexpr) -> Slices:
    result: Slices = ()
    for _ in tl.static_range(COUNT):
        result += (mask,)
    return result


@triton.jit
def constant(number: tl.tensor, COUNT: tl.constexpr) -> Slices:
    """Return COUNT slices in which all 32 numbers are the int32 `number`."""
    result: Slices = ()
    for bit in tl.static_range(COUNT):
        result += ((number << 31 - bit >> 31).to(tl.uint32),)
    return result


@triton.jit
def field(a: Slices, FIRST: tl.constexpr, COUNT: tl.constexpr) -> Slices:
    """Return COUNT slices of `a >> FIRST`. A negative FIRST shifts left."""
    zero = tl.full(a[0].shape, 0, tl.uint32)
    result: Slices = ()
    for bit in tl.static_range(FIRST, FIRST + COUNT):
        result += (a[bit] if bit >= 0 and bit < len(a) else zero,)
    return result


@triton.jit
def select(mask: tl.tensor, a: Slices, b: Slices) -> Slices:
    result: Slices = ()
    for bit in tl.static_range(len(a)):
        result += (blend(mask, a[bit], b[bit]),)
    return result


@triton.jit
def keep(a: Slices, mask: tl.tensor) -> Slices:
    """Zero the numbers outside `mask`."""
    result: Slices = ()
    for bit in tl.static_range(len(a)):
        result += (a[bit] & mask,)
    return result


@triton.jit
def xor(a: Slices, b: Slices) -> Slices:
    result: Slices = ()
    for bit in tl.static_range(len(a)):
        result += (a[bit] ^ b[bit],)
    return result


@triton.jit
def flip(a: Slices, mask: tl.tensor) -> Slices:
    """Invert the numbers in `mask`."""
    return xor(a, repeat(mask, len(a)))


@triton.jit
def nonzero(a: Slices) -> tl.tensor:
    mask = a[0]
    for bit in tl.static_range(1, len(a)):
        mask |= a[bit]
    return mask


@triton.jit
def add(a: Slices, b: Slices, carry: tl.tensor) -> Slices:
    """Return `a + b`, plus one for the numbers in the mask `carry`."""
    result: Slices = ()
    for bit in tl.static_range(len(a)):
        differ = a[bit] ^ b[bit]
        result += (differ ^ carry,)
        carry = blend(differ, carry, a[bit])
    return result


@triton.jit
def subtract(a: Slices, b: Slices) -> Slices:
    every = tl.full(a[0].shape, 0xFFFFFFFF, tl.uint32)
    return add(a, flip(b, every), every)


@triton.jit
def decrement(a: Slices, mask: tl.tensor) -> Slices:
    """Subtract one from the numbers in `mask`."""
    result: Slices = ()
    for bit in tl.static_range(len(a)):
        result += (a[bit] ^ mask,)
        mask &= result[bit]
    return result


@triton.jit
def shift(a: Slices, by: Slices, DIRECTION: tl.constexpr) -> Slices:
    """Shift each number by its own amount: right if DIRECTION is 1, and left if it is -1."""
    for bit in tl.static_range(len(by)):
        a = select(by[bit], field(a, DIRECTION * 2**bit, len(a)), a)
    return a


@triton.jit
def total(a: Slices) -> tl.tensor:
    """Return the sum of the 32 numbers, in a type that also holds the sum over a group."""
    result = tl.full(a[0].shape, 0, tl.int32 if len(a) <= 20 else tl.int64)
    for bit in tl.static_range(len(a)):
        result += popcount(a[bit]).to(result.dtype) << bit
    return result


@triton.jit
def largest(a: Slices) -> tl.tensor:
    """Return the largest of the 32 numbers."""
    result = tl.full(a[0].shape, 0, tl.int32)
    leaders = tl.full(a[0].shape, 0xFFFFFFFF, tl.uint32)
    for bit in tl.static_range(len(a) - 1, -1, -1):
        is_set = leaders & a[bit] != 0
        leaders = tl.where(is_set, leaders & a[bit], leaders)
        result |= is_set.to(tl.int32) << bit
    return result


@triton.jit
def pick(a: Slices, mask: tl.tensor) -> tl.tensor:
    """Return the number at the only one of `mask`, or zero if it has none."""
    result = tl.full(mask.shape, 0, tl.uint32)
    for bit in tl.static_range(len(a)):
        result |= (a[bit] & mask != 0).to(tl.uint32) << bit
    return result

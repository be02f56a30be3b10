"""What the encoder and the decoder both work out for a group, as `ref/lossless.py` defines it.

Words are 16 slices. M is the number of mantissa bits in a value's top word. The mask `floats` is
all ones in a group of such words, and zero in a group of integers.
"""

import triton
import triton.language as tl

from qcomm.formats import lossless
from qcomm.triton.lossless import slices
from qcomm.triton.lossless.slices import Slices, invert, mask_of
from qcomm.triton.lossless.tiles import thread_in_group

ESCAPE, INTEGER = tl.constexpr(lossless.ESCAPE), tl.constexpr(lossless.INTEGER)
SIZE, SPARSE, FRESH = map(tl.constexpr, (lossless.SIZE, lossless.SPARSE, lossless.FRESH))
SCALE, SCALE_SHIFT = tl.constexpr(lossless.SCALE), tl.constexpr(lossless.SCALE_SHIFT)

# A level of a sparse group's bitmap has its bit for a span of words at the first of them.
SIXTEENS, FOURS = tl.constexpr(0x00010001), tl.constexpr(0x11111111)


@triton.constexpr_function
def widest(places: int, mantissa: int) -> int:
    """Return the most bits that a remainder has, in any group of a dtype."""
    return min(mantissa + 1, 15) if places == 1 else 15


@triton.jit
def describe(
    count: tl.tensor, place: tl.tensor, PLACES: tl.constexpr, M: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """For group `place` of a tile of `count` words, return (its words, their mask, `floats`)."""
    count = (count + (PLACES - 1 - place)) // PLACES
    own = tl.minimum(tl.maximum(count - 32 * thread_in_group(count), 0), 32)
    real = ((tl.full(own.shape, 1, tl.int64) << own) - 1).to(tl.uint32)
    floats = mask_of(tl.zeros_like(count) + place == PLACES - 1) * (M != INTEGER)
    return count, real, floats


@triton.jit
def raw_size(count: tl.tensor) -> tl.tensor:
    return count + 1 >> 1


@triton.jit
def ordinals(words: Slices, floats: tl.tensor) -> Slices:
    return slices.flip(words[:15], words[15] & floats) + words[15:]


@triton.jit
def exponents(words: Slices, floats: tl.tensor, M: tl.constexpr) -> Slices:
    """Return them in enough slices for a signed difference from any scale."""
    return slices.field(slices.keep(words[:15], floats), M, max(15 - M, 4) + 2)


@triton.jit
def scales(entry: tl.tensor, COUNT: tl.constexpr) -> Slices:
    return slices.constant(entry >> SCALE_SHIFT & SCALE, COUNT)


@triton.jit
def widths(base: Slices, entry: tl.tensor, floats: tl.tensor, M: tl.constexpr) -> Slices:
    """Return the width of each word's remainder, in 4 slices."""
    old = exponents(base, floats, M)
    gap = slices.subtract(scales(entry, len(old)), old)
    most = slices.constant(tl.where(floats != 0, M + 1, 15), len(old))
    is_narrow = slices.subtract(gap, most)[len(old) - 1] & mask_of(entry & FRESH == 0)
    return slices.select(is_narrow, slices.keep(gap[:4], invert(gap[len(old) - 1])), most)

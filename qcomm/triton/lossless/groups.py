"""What the encoder and the decoder both work out for a group, as `ref/lossless.py` defines it.

A value has PLACES words, and its top word has M bits of mantissa. Words are 16 slices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from qcomm.formats import lossless
from qcomm.triton.lossless import slices
from qcomm.triton.lossless.planes import Body, pair_max
from qcomm.triton.lossless.slices import Slices, invert, mask_of

GROUP, ESCAPE, INTEGER = map(tl.constexpr, (lossless.GROUP, lossless.ESCAPE, lossless.INTEGER))
SIZE, SPARSE, FRESH = map(tl.constexpr, (lossless.SIZE, lossless.SPARSE, lossless.FRESH))
SCALE, SCALE_SHIFT = map(tl.constexpr, (lossless.SCALE, lossless.SCALE_SHIFT))
WEIGHT_BITS = tl.constexpr(lossless.WEIGHT_BITS)

# A level of a sparse group's bitmap has its bit for a span of words at the first of them.
SIXTEENS, FOURS = tl.constexpr(0x00010001), tl.constexpr(0x11111111)


class Group(NamedTuple):
    """Where a thread's group lies. A thread past the launch's last group gets one with no words."""

    exists: tl.tensor
    row: tl.tensor
    number: tl.tensor  # in the row's table
    place: tl.tensor  # of its words in their values, from the lowest
    offset: tl.tensor  # of its first value in the row, in words
    rest: tl.tensor  # the words from `offset` on, up to those of 1,024 values
    numel: tl.tensor  # the number of its own words
    real: tl.tensor  # a mask of the thread's words that lie inside the row
    floats: tl.tensor  # a mask that is all ones if the words have exponents, and else zero


@triton.jit
def locate(
    first: tl.tensor,
    total: tl.tensor,
    length: tl.tensor,
    PLACES: tl.constexpr,
    M: tl.constexpr,
    GROUPS: tl.constexpr,
) -> Group:
    """The launch starts at group `first` of `total`, and a row has `length` words."""
    index = first + tl.program_id(0) * GROUPS + tl.arange(0, 32 * GROUPS) // 32
    exists, per_row = index < total, table_length(length, PLACES).to(tl.uint32)
    row, number = index.to(tl.uint32) // per_row, index.to(tl.uint32) % per_row
    place, offset = (number % PLACES).to(tl.int32), (number - number % PLACES).to(tl.int64) * GROUP
    rest = tl.where(exists, tl.minimum(length - offset, GROUP * PLACES).to(tl.int32), 0)
    count = (rest + (PLACES - 1) - place) // PLACES
    own = tl.minimum(tl.maximum(count - 32 * thread_in_group(count), 0), 32)
    real = ((tl.full(own.shape, 1, tl.int64) << own) - 1).to(tl.uint32)
    floats = mask_of(place == PLACES - 1) * (M != INTEGER)
    row, number = row.to(tl.int64), number.to(tl.int64)
    return Group(exists, row, number, place, offset, rest, count, real, floats)


@triton.jit
def table_length(length: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, GROUP * PLACES) * PLACES


@triton.jit
def thread_in_group(like: tl.tensor) -> tl.tensor:
    return tl.arange(0, like.numel) % 32


@triton.jit
def sixty_fours(like: tl.tensor) -> tl.tensor:
    """Return the top level's bits. Two threads share 64 words, and the first has their bit."""
    return (thread_in_group(like) & 1 ^ 1).to(tl.uint32)


@triton.jit
def parts_of(spans: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Given the ones of a level of the bitmap, return the bits that are present in the next."""
    lower = spans * tl.where(level == 1, 0x1111, tl.where(level == 2, 0xF, 1)).to(tl.uint32)
    return tl.where(level == 0, pair_max(spans) * SIXTEENS, lower)


@triton.jit
def raw_size(group: Group) -> tl.tensor:
    return group.numel + 1 >> 1


@triton.jit
def bodies(
    buffer: tl.tensor, room: tl.tensor, end: tl.tensor, entry: tl.tensor, group: Group
) -> "tuple[Body, Body]":
    """Return the body that ends at `end` as (raw, coded), of which at least one is empty.

    Only its part within the `room` int32 of `buffer` counts.
    """
    size = entry & SIZE
    start = end - size
    inside = tl.maximum(tl.minimum(room - start, size), 0).to(tl.int32)
    raw = tl.where(size >= raw_size(group), inside, 0)
    return (buffer + start, raw), (buffer + start, inside - raw)


@triton.constexpr_function
def widest(places: int, mantissa: int) -> int:
    """Return the most bits that a remainder has, in any group of a dtype."""
    return min(mantissa + 2, 15) if places == 1 else 15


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
    old, is_fresh = exponents(base, floats, M), entry & FRESH != 0
    gap = slices.subtract(scales(entry, len(old)), old)
    most = slices.constant(tl.where(floats != 0, M + 1 + is_fresh.to(tl.int32), 15), len(old))
    is_narrow = slices.subtract(gap, most)[len(old) - 1] & invert(mask_of(is_fresh))
    return slices.select(is_narrow, slices.keep(gap[:4], invert(gap[len(old) - 1])), most)

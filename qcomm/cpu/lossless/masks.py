"""Masks of a group's words: one of 64 bits for each *block* of 64 words."""

from collections.abc import Iterator

from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.simd import bits
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, until
from qcomm.cpu.simd.vector import (
    BOOL,
    I64,
    U16,
    U32,
    U64,
    Operand,
    Vector,
    broadcast,
    constant,
    has_feature,
)
from qcomm.formats.lossless import GROUP

BLOCK = 64
BLOCKS = GROUP // BLOCK

_BATCH = 4  # set bits that are listed between two branches


def changes(group: Group, prefetches: bool) -> Pointer:
    """Return the masks of the words that differ from the base."""
    masks = stack(U64, BLOCKS)
    for block in loop(0, BLOCKS):
        for line in range(0, BLOCK, LANES) if prefetches else ():
            group.prefetch(block * BLOCK + line)
        words, base = (each.load(block * BLOCK, BLOCK) for each in (group.words, group.base))
        masks.store(block, (words != base).view(U64))
    return masks


def any_in_spans(masks: Vector, span: int) -> Vector:
    """Return a level of the bitmap. Each span is marked at its first word."""
    for digit in range(span.bit_length() - 1):
        masks |= masks >> 2**digit
    return masks & _firsts(span, BLOCK)


def parts_of(spans: Vector, span: int, part: int) -> Vector:
    """Mark every part of the spans that are marked."""
    return spans * _firsts(part, span)


def _firsts(span: int, length: int) -> int:
    return sum(1 << word for word in range(0, length, span))


class Selection:
    """The words under some masks. Without an instruction to pack words, it lists their places."""

    def __init__(self) -> None:
        self._masks, self._places = stack(U64, BLOCKS), stack(U16, GROUP + _BATCH)
        self._blocks, self._count = Variable(constant(0, I64)), Variable(constant(0, I64))
        self._packs = has_feature("avx512vbmi2")

    def select(self, masks: Pointer, blocks: Operand) -> Vector:
        """Select the words under `masks`, and return their number."""
        self._blocks.set(broadcast(blocks, I64))
        self._count.set(constant(0, I64))
        for block in loop(0, blocks):
            mask = masks.load(block)
            end = self._count.get() + bits.count_ones(mask)
            if self._packs:
                self._masks.store(block, mask)
            else:
                self._list(block, mask, end)
            self._count.set(end)
        return self._count.get()

    def gather(self, words: Pointer, packed: Pointer) -> None:
        """Copy the selected words to the start of `packed`, which has room for a group."""
        if self._packs:
            for place, rank, mask in self._vectors():
                packed.store(rank, bits.compress(words.load(place, LANES), mask))
        else:
            for rank in loop(0, self._count.get()):
                packed.store(rank, words.load(self._places.load(rank).to(I64)))

    def scatter(self, packed: Pointer, words: Pointer) -> None:
        if self._packs:
            for place, rank, mask in self._vectors():
                others = words.load(place, LANES)
                words.store(place, bits.expand(packed.load(rank, LANES), mask, others))
        else:
            for rank in loop(0, self._count.get()):
                words.store(self._places.load(rank).to(I64), packed.load(rank))

    def _list(self, block: Vector, mask: Vector, end: Vector) -> None:
        """List a block's places. Most blocks need exactly one batch, so its branch is predicted."""
        left, rank = Variable(mask), Variable(self._count.get())
        with until(lambda: rank.get() >= end):
            for i in range(_BATCH):
                place = block * BLOCK + bits.trailing_zeros(left.get())
                self._places.store(rank.get() + i, place.to(U16))
                left.set(left.get() & left.get() - 1)
            rank.set(rank.get() + _BATCH)

    def _vectors(self) -> Iterator[tuple[Vector, Vector, Vector]]:
        """Loop over vectors of words. Yield each one's place, its packed place, and its mask."""
        rank = Variable(constant(0, I64))
        for i in loop(0, self._blocks.get() * (BLOCK // LANES)):
            mask = self._masks.view(U32).load(i)
            yield i * LANES, rank.get(), mask.view(BOOL)
            rank.set(rank.get() + bits.count_ones(mask.to(U64)))

"""How the staged kernels of `channels_last.py` walk over rows, and where they keep their sums."""

from collections.abc import Iterator
from typing import NamedTuple

from qcomm.cpu.norm.blocks import (
    Block,
    Blocks,
    add_at,
    float64_sums,
)
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    BOOL,
    F64,
    I64,
    Vector,
    constant,
    minimum,
    where,
)

JOINED = 256  # the most values in a run that joins several narrow rows

_AHEAD = 2048  # values to fetch ahead while applying
_TILE = 64  # rows over which a block of columns is summed in registers


class Slab(NamedTuple):
    sample: Vector
    is_new: Vector  # whether this is the call's first slab of its sample
    origin: Vector  # the offset of the sample's first value
    start: Vector  # the slab is rows `start` to `stop` of the sample
    stop: Vector
    part: Pointer
    first_part: Pointer  # the `part` of the sample's first slab


class Tile(NamedTuple):
    """One block of columns in some rows."""

    block: Block
    first: Vector  # offset of the top block
    height: Vector
    ahead: Vector  # where to start fetching


class Layout(NamedTuple):
    blocks: Blocks
    parts: Vector
    rows: Vector
    groups: Vector
    width: Vector  # channels in a group
    slabs: Vector

    @property
    def channels(self) -> Vector:
        return self.groups * self.width

    @property
    def span(self) -> Vector:
        """The values in one run of `across`. Narrow rows of whole blocks are joined."""
        joins = (self.channels < JOINED) & (self.channels % self.blocks.lanes == 0)
        return where(joins, JOINED - constant(JOINED, I64) % self.channels, self.channels)

    def walk(self, start: Vector, stop: Vector, backwards: Vector) -> Iterator[Slab]:
        """Yield the slabs. Going `backwards` after summing starts with those still in cache."""
        for step in loop(start, stop):
            item = where(backwards, start + stop - 1 - step, step)
            sample, slab = item // self.slabs, item % self.slabs
            origin = sample * self.rows * self.channels
            ends = [self.rows * (slab + n) // self.slabs for n in (0, 1)]
            parts = [Pointer(self.parts, F64) + n * 2 * self.channels for n in (item, item - slab)]
            is_new = (slab == where(backwards, self.slabs - 1, 0)) | (step == start)
            yield Slab(sample, is_new, origin, *ends, *parts)

    def tiles(self, slab: Slab) -> Iterator[Tile]:
        for row in loop(slab.start, slab.stop, _TILE):
            height = minimum(slab.stop - row, _TILE)
            first = slab.origin + row * self.channels
            for block in self.blocks.covering(self.channels):
                ahead = first + (self.channels + block.slot) * height
                yield Tile(block, first + block.at, height, ahead)

    def down(self, tile: Tile, *fetched: Pointer) -> Iterator[tuple[int, Vector]]:
        """Yield (bank, offset) for each row of a tile, and prefetch as many values below it."""
        pairs = tile.height & -2  # the rows that fill both banks
        for row in loop(0, pairs, 2):
            for bank in range(2):
                for tensor in fetched:
                    ahead = tile.ahead + (row + bank) * self.blocks.lanes
                    self.blocks.prefetch(tensor, ahead, bank)
                yield bank, tile.first + (row + bank) * self.channels
        with when(pairs < tile.height):
            yield 0, tile.first + pairs * self.channels

    def across(
        self, slab: Slab, tables: list[Pointer], *fetched: Pointer
    ) -> Iterator[tuple[Vector, list[Vector]]]:
        """Yield each block's offset, in memory order, with its columns' entries in `tables`."""
        start, stop = (slab.origin + row * self.channels for row in (slab.start, slab.stop))
        span = self.span
        for first in loop(start, stop, span):
            for block in self.blocks.along(0, minimum(stop - first, span)):
                for tensor in fetched:
                    self.blocks.prefetch(tensor + first + _AHEAD, block.at, block.bank)
                entries = [table.load(block.slot, self.blocks.lanes) for table in tables]
                yield first + block.at, entries

    def members(self, group: Vector) -> Iterator[Vector]:
        return loop(group * self.width, (group + 1) * self.width)

    def clear(self, slab: Slab) -> None:
        for index in loop(0, 2 * self.channels):
            slab.part.store(index, constant(0.0, F64))

    def add(self, slab: Slab, tile: Tile, *sums: Vector) -> None:
        for row, values in enumerate(sums):
            add_at(slab.part + self.channels * row, tile.block.at, values)

    def totals(self, slab: Slab, channel: Vector) -> list[Vector]:
        """A channel's two sums over all the slabs of the sample."""
        sums = float64_sums()
        for index in loop(channel, self.slabs * 2 * self.channels, 2 * self.channels):
            for row, total in enumerate(sums):
                total.set(total.get() + slab.first_part.load(index + self.channels * row))
        return [total.get() for total in sums]

    def tables(self, scratch: Vector, count: int) -> list[Pointer]:
        return self.blocks.tables(scratch, self.span, count)

    def arrange(self, plain: list[Pointer], arranged: list[Pointer]) -> Vector:
        """Fill the tables that `across` reads. Return whether any mean (table 0) is non-zero."""
        for values, table in zip(plain, arranged, strict=True):
            for first in loop(0, self.span, self.channels):
                self.blocks.arrange(values, table + first, self.channels)
        shifts = Variable(constant(False, BOOL))
        for channel in loop(0, self.channels):
            shifts.set(shifts.get() | (plain[0].load(channel) != 0.0))
        return shifts.get()

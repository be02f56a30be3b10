"""How the staged kernels of `channels_last.py` walk over rows, and where they keep their sums.

A pass takes a band of rows at a time, and goes down the band one block of columns at a time, so
that those columns' sums or coefficients stay in registers. Meanwhile it prefetches later rows in
memory order. The band and the prefetched rows fit the first-level cache, unless rows are very wide.
The sizes below were tuned on Zen 5.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcomm.cpu.norm.blocks import WIDEST, Block, Blocks, add, add_at, merged
from qcomm.cpu.simd.caches import LINE, prefetch_page
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import BOOL, F64, I64, Operand, Vector, constant, maximum, minimum, where

_STRETCH = 64  # rows that are summed in fp32
_BAND_ROWS = 8  # the fewest rows in a band
_WIDE_ROW_BYTES = 1024  # wider rows compete for the same cache sets, so a band has half as many
_BAND_BYTES = {1: 8192, 2: 2048, 3: 2048}  # of each tensor, by the number of tensors in a pass
_AHEAD_BYTES = {1: 16384, 2: 7168, 3: 5120}  # the least distance from a band to its prefetches
_LINEAR_BYTES = 2048  # walked in memory order between two calls of `prefetch_page`
_LINEAR_AHEAD = 2048  # values to prefetch ahead when walking in memory order


class Sample(NamedTuple):
    number: Vector
    origin: Vector  # the offset of its first value
    parts: Pointer  # the sums of all its slabs
    start: Vector  # this call covers its slabs `start` to `stop`
    stop: Vector


class Rows(NamedTuple):
    """Consecutive rows: slabs, a stretch or a band."""

    first: Vector  # the offset of its first value
    height: Vector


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

    def members(self, group: Vector) -> Iterator[Vector]:
        return loop(group * self.width, (group + 1) * self.width)

    def columns(self) -> Iterator[Block]:
        return self.blocks.covering(self.channels)

    def samples(self, start: Vector, stop: Vector) -> Iterator[Sample]:
        """Yield each sample that has any of the slabs `start` to `stop`."""
        for number in loop(start // self.slabs, (stop - 1) // self.slabs + 1):
            first = number * self.slabs
            parts = Pointer(self.parts, F64) + first * 2 * self.channels
            ends = maximum(start - first, 0), minimum(stop - first, self.slabs)
            yield Sample(number, number * self.rows * self.channels, parts, *ends)

    def stretches(self, sample: Sample) -> Iterator[tuple[Rows, Pointer]]:
        """Yield the rows to sum in fp32, each with its slab's part, which starts at zero."""
        for number in loop(sample.start, sample.stop):
            part = sample.parts + number * 2 * self.channels
            part.clear(2 * self.channels)
            for stretch in self._cut(self._slabs(sample, number, number + 1), _STRETCH):
                yield stretch, part

    def add_up(
        self,
        stretch: Rows,
        centers: Pointer,
        room: list[Pointer],
        terms: Callable[[Vector, Vector], tuple[Vector, Vector]],
        *fetched: Pointer,
    ) -> Iterator[tuple[Block, Vector, Vector]]:
        """Yield each block of columns with sum(u) and sum(u * v), for (u, v) = terms(at, center).

        `centers` is a table in block order, and `room` is two tables to overwrite.
        """
        blocks = self.blocks
        for block in self.columns():
            for table in room:
                table.store(block.slot, blocks.zeros())
        # fp32 has so little arithmetic for each cache line that short bands only slow it down.
        height = self._band_height(fetched) if self._is_16_bit else _STRETCH
        for band in self._cut(stretch, height):
            for block in self.columns():
                center = centers.load(block.slot, blocks.lanes)
                sums, products = blocks.sums(), blocks.sums()
                for bank, offset in self._down(band, block, fetched):
                    u, v = terms(offset, center)
                    add(sums[bank], u)
                    add(products[bank], u, v)
                for table, banks in zip(room, (sums, products), strict=True):
                    add_at(table, block.slot, merged(banks))
        for block in self.columns():
            total, product = (table.load(block.slot, blocks.lanes) for table in room)
            yield block, total, product

    def add(self, part: Pointer, block: Block, *sums: Vector) -> None:
        for row, values in enumerate(sums):
            add_at(part + self.channels * row, block.at, values)

    def add_slabs(self, sample: Sample, totals: Pointer) -> None:
        """Fill `totals`, which is float64 [2, channels], with the sum of a sample's parts."""
        size = 2 * self.channels
        totals.copy_from(sample.parts, size)
        for first in loop(size, self.slabs * size, size):
            for index in loop(0, size):
                add_at(totals, index, sample.parts.load(first + index))

    def across(
        self, sample: Sample, tables: list[Pointer], out: Pointer, *inputs: Pointer
    ) -> Iterator[tuple[Vector, list[Vector]]]:
        """Yield each block's offset, with its columns' entries in `tables`.

        Ordinary stores read their cache line first, so `out` is prefetched unless it is streamed.
        Memory order is faster than keeping the entries in registers for wide blocks of fp32, and
        for streamed blocks that fill only part of a cache line.
        """
        blocks = self.blocks
        rows = self._slabs(sample, sample.start, sample.stop)
        fetched = inputs if blocks.streams else (*inputs, out)
        splits_lines = blocks.streams and blocks.lanes < self._values(LINE)
        if splits_lines or (blocks.lanes == WIDEST and not self._is_16_bit):
            yield from self._along(rows, tables, (*inputs, out), fetched)
            return
        for band in self._cut(rows, self._band_height(fetched)):
            for block in self.columns():
                if blocks.streams:
                    prefetch_page(out + band.first + block.slot * band.height)
                entries = [table.load(block.slot, blocks.lanes) for table in tables]
                for _, offset in self._down(band, block, fetched):
                    yield offset, entries

    def arrange(self, plain: list[Pointer], arranged: list[Pointer]) -> Vector:
        """Fill the tables that `across` reads. Return whether any mean (table 0) is non-zero."""
        for values, table in zip(plain, arranged, strict=True):
            self.blocks.arrange(values, table, self.channels)
        shifts = Variable(constant(False, BOOL))
        for channel in loop(0, self.channels):
            shifts.set(shifts.get() | (plain[0].load(channel) != 0.0))
        return shifts.get()

    def _slabs(self, sample: Sample, start: Vector, stop: Vector) -> Rows:
        top, bottom = (self.rows * number // self.slabs for number in (start, stop))
        return Rows(sample.origin + top * self.channels, bottom - top)

    def _band_height(self, fetched: tuple[Pointer, ...]) -> Vector:
        fitting = constant(self._values(_BAND_BYTES[len(fetched)]), I64) // self.channels
        is_wide = self.channels > self._values(_WIDE_ROW_BYTES)
        fewest = where(is_wide, _BAND_ROWS // 2, constant(_BAND_ROWS, I64))
        return maximum(minimum(fitting & -2, _STRETCH), fewest)

    def _cut(self, rows: Rows, height: Operand) -> Iterator[Rows]:
        for row in loop(0, rows.height, height):
            yield Rows(rows.first + row * self.channels, minimum(rows.height - row, height))

    def _down(
        self, band: Rows, block: Block, fetched: tuple[Pointer, ...]
    ) -> Iterator[tuple[int, Vector]]:
        """Yield (bank, offset) for a block in each row of a band, and prefetch as many values."""
        position = band.first + block.slot * band.height  # as far as if reading in memory order
        if self.blocks.streams:  # a smaller tensor has too few pages to repay this
            for tensor in fetched:
                prefetch_page(tensor + position)
        least = self._values(_AHEAD_BYTES[len(fetched)])
        ahead = position + maximum(self.channels * band.height, least)
        top, pairs = band.first + block.at, band.height & -2  # the rows that fill both banks
        for row in loop(0, pairs, 2):
            for bank in range(2):
                for tensor in fetched:
                    self.blocks.prefetch(tensor, ahead + (row + bank) * self.blocks.lanes, bank)
                yield bank, top + (row + bank) * self.channels
        with when(pairs < band.height):
            yield 0, top + pairs * self.channels

    def _along(
        self,
        rows: Rows,
        tables: list[Pointer],
        paged: tuple[Pointer, ...],
        fetched: tuple[Pointer, ...],
    ) -> Iterator[tuple[Vector, list[Vector]]]:
        """Yield what `across` does, in memory order, from one loop over all the rows' blocks."""
        blocks, step = self.blocks, self._values(_LINEAR_BYTES)
        padded = (self.channels + (blocks.lanes - 1)) & -blocks.lanes
        row, column = Variable(rows.first), Variable(constant(0, I64))
        for done in loop(0, rows.height * padded, step):
            first = row.get() + column.get()
            for tensor in paged:
                prefetch_page(tensor + first)
            for block in blocks.along(0, minimum(rows.height * padded - done, step)):
                for tensor in fetched:
                    blocks.prefetch(tensor + first + _LINEAR_AHEAD, block.at, block.bank)
                slot = column.get()
                entries = [table.load(slot, blocks.lanes) for table in tables]
                if blocks.streams:  # rows are whole blocks
                    yield rows.first + done + block.at, entries
                else:
                    yield row.get() + minimum(slot, self.channels - blocks.lanes), entries
                is_last = slot + blocks.lanes == padded
                column.set(where(is_last, 0, slot + blocks.lanes))
                row.set(row.get() + where(is_last, self.channels, 0))

    @property
    def _is_16_bit(self) -> bool:
        return self.blocks.dtype.itemsize == 2

    def _values(self, size: int) -> int:
        return size // self.blocks.dtype.itemsize

"""Staged kernels for batch and group norm in NHWC, where each channel is a column.

The input is samples of `rows` rows; batch norm sees all its rows as one sample. A sample is cut
into `slabs`, which threads share, and a call covers slabs `start` to `stop` of all the samples.
Each slab's sums by channel go to float64 `parts`, which is [samples * slabs, 2, channels]. Applying
needs all of a sample's sums, so one call may do both only if a sample is one slab.

`scratch` holds fp32 tables of one value for each channel of the current sample.
"""

from collections.abc import Iterator
from typing import NamedTuple

from qcomm.cpu.norm.blocks import Block, Blocks, add, add_at, merged, table_size
from qcomm.cpu.norm.statistics import Statistics
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    F32,
    F64,
    I64,
    Vector,
    constant,
    maximum,
    minimum,
    multiply_add,
    where,
)

_TABLES = 10  # backward's: three of statistics, three of terms, and four arranged for blocks
_JOINED = 256  # values in the longest run that is made of several rows

_AHEAD = 2048  # values to fetch ahead while applying
_TILE = 64  # rows that a block of columns stays in registers for


def scratch_size(channels: int) -> int:
    return _TABLES * table_size(max(channels, _JOINED))


class _Slab(NamedTuple):
    sample: Vector
    is_new: Vector  # this call has not yet seen its sample
    origin: Vector  # the sample's first value
    start: Vector  # rows
    stop: Vector
    part: Pointer
    first_part: Pointer  # the sample's


class _Tile(NamedTuple):
    """One block of columns in some rows."""

    block: Block
    first: Vector  # offset of the top block
    height: Vector
    ahead: Vector  # where to start fetching


class _Layout(NamedTuple):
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
        """Values that `across` takes in one run: narrow rows are joined, if blocks tile them."""
        joins = (self.channels < _JOINED) & (self.channels % self.blocks.lanes == 0)
        return where(joins, _JOINED - constant(_JOINED, I64) % self.channels, self.channels)

    def walk(self, start: Vector, stop: Vector, backwards: Vector) -> Iterator[_Slab]:
        """Going `backwards` after summing starts with the slabs that are still in cache."""
        for step in loop(start, stop):
            item = where(backwards, start + stop - 1 - step, step)
            sample, slab = item // self.slabs, item % self.slabs
            origin = sample * self.rows * self.channels
            ends = [self.rows * (slab + n) // self.slabs for n in (0, 1)]
            parts = [Pointer(self.parts, F64) + n * 2 * self.channels for n in (item, item - slab)]
            is_new = (slab == where(backwards, self.slabs - 1, 0)) | (step == start)
            yield _Slab(sample, is_new, origin, *ends, *parts)

    def tiles(self, slab: _Slab) -> Iterator[_Tile]:
        for row in loop(slab.start, slab.stop, _TILE):
            height = minimum(slab.stop - row, _TILE)
            first = slab.origin + row * self.channels
            for block in self.blocks.covering(self.channels):
                ahead = first + (self.channels + block.slot) * height
                yield _Tile(block, first + block.at, height, ahead)

    def down(self, tile: _Tile, *fetched: Pointer) -> Iterator[tuple[int, Vector]]:
        """A bank and an offset for each row, while fetching as much of the rows below the tile."""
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
        self, slab: _Slab, tables: list[Pointer], *fetched: Pointer
    ) -> Iterator[tuple[Vector, list[Vector]]]:
        """Each block's offset, in memory's order, with its columns' entries in the tables."""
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

    def clear(self, slab: _Slab) -> None:
        for index in loop(0, 2 * self.channels):
            slab.part.store(index, constant(0.0, F64))

    def add(self, slab: _Slab, tile: _Tile, *sums: Vector) -> None:
        for row, values in enumerate(sums):
            add_at(slab.part + self.channels * row, tile.block.at, values)

    def totals(self, slab: _Slab, channel: Vector) -> list[Vector]:
        """A channel's two sums over all the slabs of the sample."""
        sums = _zeros()
        for index in loop(channel, self.slabs * 2 * self.channels, 2 * self.channels):
            for row, total in enumerate(sums):
                total.set(total.get() + slab.first_part.load(index + self.channels * row))
        return [total.get() for total in sums]

    def tables(self, scratch: Vector, count: int) -> list[Pointer]:
        return self.blocks.tables(scratch, self.span, count)

    def arrange(self, plain: list[Pointer], arranged: list[Pointer]) -> None:
        for values, table in zip(plain, arranged, strict=True):
            for first in loop(0, self.span, self.channels):
                self.blocks.arrange(values, table + first, self.channels)


def forward(
    blocks: Blocks,
    eps: Vector,
    x_address: Vector,
    out_address: Vector,
    weight: Vector,
    bias: Vector,
    statistics_address: Vector,
    parts: Vector,
    sets: Vector,
    groups: Vector,
    width: Vector,
    rows: Vector,
    slabs: Vector,
    summing: Vector,
    applying: Vector,
    scratch: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, worked out as (x - mean) * a + b.

    If `summing`, sum x and its square about the sample's first row. If `applying`, turn the
    sums into statistics, unless `parts` is null, and then normalize, unless `out` is.

    A tile is summed in fp32 about the median of three of its rows, so one outlier cancels nothing,
    and more cost at most 5 bits. Calls that share a sample each store the same statistics.
    """
    layout = _Layout(blocks, parts, rows, groups, width, slabs)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    statistics = Statistics(statistics_address, sets, eps)
    tables = layout.tables(scratch, 6)
    plain, arranged = tables[:3], tables[3:]

    def wide(tile: _Tile, values: Vector) -> Vector:
        return blocks.in_memory_order(tile.block.fresh(values)).to(F64)

    def add_up(slab: _Slab) -> None:
        layout.clear(slab)
        for tile in layout.tiles(slab):
            sampled = (0, tile.height >> 1, tile.height - 1)
            pivot = _median(*(blocks.load(x, tile.first + layout.channels * n) for n in sampled))
            sums, squares = blocks.sums(), blocks.sums()
            for bank, offset in layout.down(tile, x):
                shifted = blocks.load(x, offset) - pivot
                add(sums[bank], shifted)
                add(squares[bank], shifted, shifted)
            distance = wide(tile, pivot) - wide(tile, blocks.load(x + slab.origin, tile.block.at))
            total, square = (wide(tile, merged(each)) for each in (sums, squares))
            layout.add(slab, tile, *_move_pivot(total, square, tile.height, distance))

    def finish(slab: _Slab, group: Vector) -> None:
        def first_value(channel: Vector) -> Vector:
            return Blocks(blocks.dtype, 1).load(x + slab.origin, channel).to(F64)

        pivot, totals = first_value(group * width), _zeros()
        for channel in layout.members(group):
            sums, squares = layout.totals(slab, channel)
            _add(totals, *_move_pivot(sums, squares, rows, first_value(channel) - pivot))
        means = (total.get() / (rows * width).to(F64) for total in totals)
        statistics.store(slab.sample * groups + group, pivot, *means)

    def tabulate(slab: _Slab, group: Vector) -> None:
        standardizer = statistics.load(slab.sample * groups + group)
        for channel in layout.members(group):
            parameters = (Pointer(address, F32).load(channel) for address in (weight, bias))
            _store(plain, channel, standardizer.mean, *standardizer.affine(*parameters))

    for slab in layout.walk(start, stop, summing == 0):
        with when(summing != 0):
            add_up(slab)
        with when((applying != 0) & slab.is_new):
            for group in loop(0, groups):
                with when(parts != 0):
                    finish(slab, group)
                tabulate(slab, group)
            layout.arrange(plain, arranged)
        with when((applying != 0) & (out_address != 0)):
            for offset, (mean, a, b) in layout.across(slab, arranged, x):
                blocks.store(out, offset, multiply_add(blocks.load(x, offset) - mean, a, b))
    blocks.finish()


def backward(
    blocks: Blocks,
    eps: Vector,
    grad_address: Vector,
    x_address: Vector,
    grad_input_address: Vector,
    weight: Vector,
    statistics_address: Vector,
    means: Vector,
    parts: Vector,
    sets: Vector,
    groups: Vector,
    width: Vector,
    rows: Vector,
    slabs: Vector,
    summing: Vector,
    applying: Vector,
    scratch: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """dx = (g - mean(g) - x_hat * mean(g * x_hat)) / sqrt(variance + eps), with g = dy * weight.

    If `summing`, find each slab's grad_weight = sum(dy * x_hat) and grad_bias = sum(dy). If
    `applying`, write dx = dy * gain + (x - mean) * a + b, from `means`, or if null from those sums.
    """
    layout = _Layout(blocks, parts, rows, groups, width, slabs)
    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))
    statistics, weights = Statistics(statistics_address, sets, eps), Pointer(weight, F32)
    remainders, scales, centers, *tables = layout.tables(scratch, _TABLES)
    terms, arranged = tables[:3], tables[3:]

    def add_up(slab: _Slab) -> None:
        layout.clear(slab)
        for tile in layout.tiles(slab):
            at = tile.block.at
            mean = blocks.operand(centers.load(at, blocks.lanes))
            products, sums = blocks.sums(), blocks.sums()
            for bank, offset in layout.down(tile, x, grad):
                dy = blocks.load(grad, offset)
                add(products[bank], dy, blocks.load(x, offset) - mean)
                add(sums[bank], dy)
            product, total = (
                blocks.in_memory_order(tile.block.fresh(merged(each))) for each in (products, sums)
            )
            remainder, scale = (table.load(at, blocks.lanes) for table in (remainders, scales))
            layout.add(slab, tile, ((product - remainder * total) * scale).to(F64), total.to(F64))

    def tabulate(slab: _Slab, group: Vector) -> None:
        standardizer, averages = statistics.load(slab.sample * groups + group), _zeros()
        with when(means == 0):
            for channel in layout.members(group):
                gain = weights.load(channel).to(F64) / (rows * width).to(F64)
                _add(averages, *(gain * total for total in layout.totals(slab, channel)))
        with when(means != 0):
            given = (Pointer(means, F32).load(group + sets * row).to(F64) for row in range(2))
            _add(averages, *(weights.load(group).to(F64) * value for value in given))
        a, b = standardizer.correction(*(average.get() for average in averages))
        for channel in layout.members(group):
            _store(terms, channel, weights.load(channel).to(F64) * standardizer.scale, a, b)

    for slab in layout.walk(start, stop, summing == 0):
        with when(slab.is_new):
            for group in loop(0, groups):
                standardizer = statistics.load(slab.sample * groups + group)
                for channel in layout.members(group):
                    _store([centers, remainders, scales], channel, *standardizer)
        with when(summing != 0):
            add_up(slab)
        with when((applying != 0) & (grad_input_address != 0)):
            with when(slab.is_new):
                for group in loop(0, groups):
                    tabulate(slab, group)
                layout.arrange([centers, *terms], arranged)
            for offset, (mean, gain, a, b) in layout.across(slab, arranged, x, grad):
                rest = multiply_add(blocks.load(x, offset) - mean, a, b)
                blocks.store(
                    grad_input, offset, multiply_add(blocks.load(grad, offset), gain, rest)
                )
    blocks.finish()


def _median(a: Vector, b: Vector, c: Vector) -> Vector:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def _move_pivot(
    sums: Vector, squares: Vector, count: Vector, distance: Vector
) -> tuple[Vector, Vector]:
    """From sums of `count` values d and of their squares, those of d + distance."""
    moved = sums + count.to(F64) * distance
    return moved, squares + distance * (sums + moved)


def _zeros() -> list[Variable]:
    return [Variable(constant(0.0, F64)) for _ in range(2)]


def _add(totals: list[Variable], *values: Vector) -> None:
    for total, value in zip(totals, values, strict=True):
        add(total, value)


def _store(tables: list[Pointer], channel: Vector, *values: Vector) -> None:
    for table, value in zip(tables, values, strict=True):
        table.store(channel, value.to(F32))

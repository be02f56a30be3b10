"""Staged kernels for batch and group norm in NHWC, where each channel is a column.

The input is samples of `rows` rows; batch norm sees all its rows as one sample. A sample is cut
into `slabs`, which threads share, and a call covers slabs `start` to `stop` of all the samples.
Each slab's sums by channel go to float64 `parts`, which is [samples * slabs, 2, channels]. Applying
needs all of a sample's sums, so one call may do both only if a sample is one slab.

`scratch` holds fp32 tables of one value for each channel of the current sample.
"""

from collections.abc import Iterator
from typing import NamedTuple

from qcomm.cpu.flow import Pointer, Variable, loop, when
from qcomm.cpu.norm_blocks import Blocks, add_to
from qcomm.cpu.norm_statistics import Statistics
from qcomm.cpu.vector import F32, F64, Vector, constant, minimum, multiply_add

TABLES = 6

_TILE = 64  # rows that a block of columns stays in registers for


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

    slot: Vector  # these two as `Blocks.covering` gives them
    at: Vector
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

    def walk(self, start: Vector, stop: Vector) -> Iterator[_Slab]:
        for item in loop(start, stop):
            sample, slab = item // self.slabs, item % self.slabs
            origin = sample * self.rows * self.channels
            ends = [self.rows * (slab + n) // self.slabs for n in (0, 1)]
            parts = [Pointer(self.parts, F64) + n * 2 * self.channels for n in (item, item - slab)]
            yield _Slab(sample, (slab == 0) | (item == start), origin, *ends, *parts)

    def tiles(self, slab: _Slab) -> Iterator[_Tile]:
        for row in loop(slab.start, slab.stop, _TILE):
            height = minimum(slab.stop - row, _TILE)
            first = slab.origin + row * self.channels
            for slot, at in self.blocks.covering(self.channels):
                yield _Tile(slot, at, first + at, height, first + (self.channels + slot) * height)

    def offsets(self, tile: _Tile, *fetched: Pointer) -> Iterator[Vector]:
        """Walk down a tile, while fetching as much of the rows below it in memory's order."""
        for row in loop(0, tile.height):
            for tensor in fetched:
                self.blocks.prefetch(tensor, tile.ahead + row * self.blocks.lanes)
            yield tile.first + row * self.channels

    def members(self, group: Vector) -> Iterator[Vector]:
        return loop(group * self.width, (group + 1) * self.width)

    def clear(self, slab: _Slab) -> None:
        for index in loop(0, 2 * self.channels):
            slab.part.store(index, constant(0.0, F64))

    def add(self, slab: _Slab, tile: _Tile, *sums: Vector) -> None:
        for row, block in enumerate(sums):
            fresh = self.blocks.unrepeated(tile.slot, tile.at, block)
            add_to(slab.part + self.channels * row, tile.at, fresh)

    def totals(self, slab: _Slab, channel: Vector) -> list[Vector]:
        """A channel's two sums over all the slabs of the sample."""
        sums = _zeros()
        for index in loop(channel, self.slabs * 2 * self.channels, 2 * self.channels):
            for row, total in enumerate(sums):
                total.set(total.get() + slab.first_part.load(index + self.channels * row))
        return [total.get() for total in sums]

    def tables(self, scratch: Vector, count: int) -> list[Pointer]:
        return [Pointer(scratch, F32) + self.channels * index for index in range(count)]

    def operands(self, tile: _Tile, *tables: Pointer) -> list[Vector]:
        return [self.blocks.operand(table.load(tile.at, self.blocks.lanes)) for table in tables]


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
    """If `summing`, sum x and its square about the sample's first row. If `applying`, turn the
    sums into statistics, unless `parts` is null, and then normalize, unless `out` is.

    A tile is summed in fp32 about its own first row, so cancellation costs at most 6 bits. Calls
    that share a sample each store its statistics, and store the same bits.
    """
    layout = _Layout(blocks, parts, rows, groups, width, slabs)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    statistics = Statistics(statistics_address, sets, eps)
    tables = layout.tables(scratch, 3)

    def wide(block: Vector) -> Vector:
        return blocks.in_memory_order(block).to(F64)

    def add_up(slab: _Slab) -> None:
        layout.clear(slab)
        for tile in layout.tiles(slab):
            pivot = blocks.load(x, tile.first)
            sums, squares = Variable(blocks.zeros()), Variable(blocks.zeros())
            for offset in layout.offsets(tile, x):
                shifted = blocks.load(x, offset) - pivot
                sums.set(sums.get() + shifted)
                squares.set(multiply_add(shifted, shifted, squares.get()))
            distance = wide(pivot) - wide(blocks.load(x + slab.origin, tile.at))
            moved = _move_pivot(wide(sums.get()), wide(squares.get()), tile.height, distance)
            layout.add(slab, tile, *moved)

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
            _store(tables, channel, standardizer.mean, *standardizer.affine(*parameters))

    for slab in layout.walk(start, stop):
        with when(summing != 0):
            add_up(slab)
        with when((applying != 0) & slab.is_new):
            for group in loop(0, groups):
                with when(parts != 0):
                    finish(slab, group)
                tabulate(slab, group)
        with when((applying != 0) & (out_address != 0)):
            for tile in layout.tiles(slab):
                mean, a, b = layout.operands(tile, *tables)
                for offset in layout.offsets(tile, x, out):
                    blocks.store(out, offset, multiply_add(blocks.load(x, offset) - mean, a, b))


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
    """If `summing`, sum each slab's share of the parameters' gradients. If `applying`, write
    `grad_input` from `means`, or from those sums if it is null.
    """
    layout = _Layout(blocks, parts, rows, groups, width, slabs)
    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))
    statistics, weights = Statistics(statistics_address, sets, eps), Pointer(weight, F32)
    centers, remainders, scales, *terms = layout.tables(scratch, TABLES)

    def add_up(slab: _Slab) -> None:
        layout.clear(slab)
        for tile in layout.tiles(slab):
            (mean,) = layout.operands(tile, centers)
            products, sums = Variable(blocks.zeros()), Variable(blocks.zeros())
            for offset in layout.offsets(tile, x, grad):
                dy = blocks.load(grad, offset)
                products.set(multiply_add(dy, blocks.load(x, offset) - mean, products.get()))
                sums.set(sums.get() + dy)
            product, total = (blocks.in_memory_order(each.get()) for each in (products, sums))
            remainder, scale = (table.load(tile.at, blocks.lanes) for table in (remainders, scales))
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

    for slab in layout.walk(start, stop):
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
            for tile in layout.tiles(slab):
                mean, gain, a, b = layout.operands(tile, centers, *terms)
                for offset in layout.offsets(tile, x, grad, grad_input):
                    rest = multiply_add(blocks.load(x, offset) - mean, a, b)
                    dx = multiply_add(blocks.load(grad, offset), gain, rest)
                    blocks.store(grad_input, offset, dx)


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
        total.set(total.get() + value)


def _store(tables: list[Pointer], channel: Vector, *values: Vector) -> None:
    for table, value in zip(tables, values, strict=True):
        table.store(channel, value.to(F32))

"""Staged kernels for batch and group norm in NHWC, where each channel is a column.

The input is samples of `rows` rows; batch norm sees all its rows as one sample. A sample is cut
into `slabs`, which threads share, and a call covers slabs `start` to `stop` of all the samples.
Each slab's sums by channel go to float64 `parts`, which is [samples * slabs, 2, channels]. Applying
needs all of a sample's sums, so one call may do both only if a sample is one slab.

`scratch` holds fp32 tables of one value for each channel of the current sample.
"""

from qcomm.cpu.norm.blocks import Blocks, add, add_each, float64_sums, merged, table_size
from qcomm.cpu.norm.slabs import JOINED, Layout, Slab, Tile
from qcomm.cpu.norm.statistics import Statistics, centerings
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    BOOL,
    F32,
    F64,
    Vector,
    constant,
    maximum,
    minimum,
    multiply_add,
)

_TABLES = 11  # for backward: 3 of statistics, 4 of terms, and those 4 in block order


def scratch_size(channels: int) -> int:
    return _TABLES * table_size(max(channels, JOINED))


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

    If `summing`, sum x and its square relative to the sample's first row. If `applying`, turn the
    sums into statistics, unless `parts` is null, and then normalize, unless `out` is null.

    A tile is summed in fp32 relative to the median of three of its rows, so one outlier costs no
    precision, and more cost at most 5 bits. Calls that share a sample store the same statistics.
    """
    layout = Layout(blocks, parts, rows, groups, width, slabs)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    statistics = Statistics(statistics_address, sets, eps)
    tables = layout.tables(scratch, 6)
    plain, arranged = tables[:3], tables[3:]
    shifts = Variable(constant(True, BOOL))

    def wide(tile: Tile, values: Vector) -> Vector:
        return blocks.in_memory_order(tile.block.fresh(values)).to(F64)

    def add_up(slab: Slab) -> None:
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

    def finish(slab: Slab, group: Vector) -> None:
        def first_value(channel: Vector) -> Vector:
            return Blocks(blocks.dtype, 1).load(x + slab.origin, channel).to(F64)

        pivot, totals = first_value(group * width), float64_sums()
        for channel in layout.members(group):
            sums, squares = layout.totals(slab, channel)
            add_each(totals, *_move_pivot(sums, squares, rows, first_value(channel) - pivot))
        means = (total.get() / (rows * width).to(F64) for total in totals)
        statistics.store(slab.sample * groups + group, pivot, *means)

    def tabulate(slab: Slab, group: Vector) -> None:
        standardizer = statistics.load(slab.sample * groups + group).folded(blocks)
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
            shifts.set(layout.arrange(plain, arranged))
        with when((applying != 0) & (out_address != 0)):
            for center in centerings(blocks, shifts.get()):
                for offset, (mean, a, b) in layout.across(slab, arranged, x):
                    blocks.store(
                        out, offset, multiply_add(center(blocks.load(x, offset), mean), a, b)
                    )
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
    `applying`, write dx = dy * gain + (x - mean) * a + b, from `means` or else from those sums.
    """
    layout = Layout(blocks, parts, rows, groups, width, slabs)
    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))
    statistics, weights = Statistics(statistics_address, sets, eps), Pointer(weight, F32)
    remainders, scales, centers, *tables = layout.tables(scratch, _TABLES)
    terms, arranged = tables[:4], tables[4:]
    shifts = Variable(constant(True, BOOL))

    def add_up(slab: Slab) -> None:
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

    def tabulate(slab: Slab, group: Vector) -> None:
        standardizer = statistics.load(slab.sample * groups + group).folded(blocks)
        averages = float64_sums()
        with when(means == 0):
            for channel in layout.members(group):
                gain = weights.load(channel).to(F64) / (rows * width).to(F64)
                add_each(averages, *(gain * total for total in layout.totals(slab, channel)))
        with when(means != 0):
            given = (Pointer(means, F32).load(group + sets * row).to(F64) for row in range(2))
            add_each(averages, *(weights.load(group).to(F64) * value for value in given))
        a, b = standardizer.correction(*(average.get() for average in averages))
        for channel in layout.members(group):
            gain = weights.load(channel).to(F64) * standardizer.scale
            _store(terms, channel, standardizer.mean, gain, a, b)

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
                shifts.set(layout.arrange(terms, arranged))
            for center in centerings(blocks, shifts.get()):
                for offset, (mean, gain, a, b) in layout.across(slab, arranged, x, grad):
                    rest = multiply_add(center(blocks.load(x, offset), mean), a, b)
                    dx = multiply_add(blocks.load(grad, offset), gain, rest)
                    blocks.store(grad_input, offset, dx)
    blocks.finish()


def _median(a: Vector, b: Vector, c: Vector) -> Vector:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def _move_pivot(
    sums: Vector, squares: Vector, count: Vector, distance: Vector
) -> tuple[Vector, Vector]:
    """Given sum(d) and sum(d**2) over `count` values, return the same for d + distance."""
    moved = sums + count.to(F64) * distance
    return moved, squares + distance * (sums + moved)


def _store(tables: list[Pointer], channel: Vector, *values: Vector) -> None:
    for table, value in zip(tables, values, strict=True):
        table.store(channel, value.to(F32))

"""Staged kernels for batch and group norm in NHWC, where each channel is a column.

The input is samples of `rows` rows; batch norm sees all its rows as one sample. A sample is cut
into `slabs`, which threads share, and a call covers slabs `start` to `stop` of all the samples.
Each slab's sums by channel go to float64 `parts`, which is [samples * slabs, 2, channels]. Applying
needs all of a sample's sums, so one call may do both only if it covers whole samples.

`scratch` holds fp32 tables of one value for each channel of the current sample.
"""

from qcomm.cpu.norm.blocks import Block, Blocks, add_each, float64_sums, table_size
from qcomm.cpu.norm.slabs import Layout, Rows, Sample
from qcomm.cpu.norm.statistics import Statistics, centerings
from qcomm.cpu.simd.flow import Pointer, loop, when
from qcomm.cpu.simd.vector import F32, F64, Vector, maximum, minimum, multiply_add

# Backward needs the most tables: 3 of statistics, 4 of terms, those 4 in block order, and the room
# of 4 for the sample's float64 totals. Summing borrows some of those in block order.
_TABLES = 15


def scratch_size(channels: int) -> int:
    return _TABLES * table_size(channels)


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

    A stretch of rows is summed in fp32 relative to the median of three of them, so one outlier
    costs no precision, and more cost at most 5 bits.

    Calls that share a sample store the same statistics.
    """
    layout = Layout(blocks, parts, rows, groups, width, slabs)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    statistics = Statistics(statistics_address, sets, eps)
    channels = layout.channels
    tables = blocks.tables(scratch, channels, 7)
    plain, arranged, totals = tables[:3], tables[3:6], tables[6].view(F64)
    pivots, *room = arranged

    def wide(block: Block, values: Vector) -> Vector:
        return blocks.in_memory_order(block.fresh(values)).to(F64)

    def shifted_twice(offset: Vector, pivot: Vector) -> tuple[Vector, Vector]:
        shifted = blocks.load(x, offset) - pivot
        return shifted, shifted

    def add_up(sample: Sample, stretch: Rows, part: Pointer) -> None:
        top, height = stretch
        sampled = [x + top + channels * row for row in (0, height >> 1, height - 1)]
        for block in layout.columns():
            pivots.store(block.slot, _median(*(blocks.load(row, block.at) for row in sampled)))
        for block, total, square in layout.add_up(stretch, pivots, room, shifted_twice, x):
            first = blocks.load(x + sample.origin, block.at)
            distance = wide(block, pivots.load(block.slot, blocks.lanes)) - wide(block, first)
            moved = _move_pivot(wide(block, total), wide(block, square), height, distance)
            layout.add(part, block, *moved)

    def finish(sample: Sample, group: Vector) -> None:
        def first_value(channel: Vector) -> Vector:
            return Blocks(blocks.dtype, 1).load(x + sample.origin, channel).to(F64)

        pivot, moments = first_value(group * width), float64_sums()
        for channel in layout.members(group):
            sums, squares = totals.load(channel), totals.load(channels + channel)
            add_each(moments, *_move_pivot(sums, squares, rows, first_value(channel) - pivot))
        means = (moment.get() / (rows * width).to(F64) for moment in moments)
        statistics.store(sample.number * groups + group, pivot, *means)

    def tabulate(sample: Sample, group: Vector) -> None:
        standardizer = statistics.load(sample.number * groups + group).folded(blocks)
        for channel in layout.members(group):
            parameters = (Pointer(address, F32).load(channel) for address in (weight, bias))
            _store(plain, channel, standardizer.mean, *standardizer.affine(*parameters))

    def write(sample: Sample) -> None:
        for center in centerings(blocks, layout.arrange(plain, arranged)):
            for offset, (mean, a, b) in layout.across(sample, arranged, out, x):
                blocks.store(out, offset, multiply_add(center(blocks.load(x, offset), mean), a, b))

    for sample in layout.samples(start, stop):
        with when(summing != 0):
            for stretch, part in layout.stretches(sample):
                add_up(sample, stretch, part)
        with when((applying != 0) & (parts != 0)):
            layout.add_slabs(sample, totals)
            for group in loop(0, groups):
                finish(sample, group)
        with when((applying != 0) & (out_address != 0)):
            for group in loop(0, groups):
                tabulate(sample, group)
            write(sample)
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
    channels = layout.channels
    remainders, scales, centers, *tables = blocks.tables(scratch, channels, 12)
    terms, arranged, totals = tables[:4], tables[4:8], tables[8].view(F64)

    def factors(offset: Vector, mean: Vector) -> tuple[Vector, Vector]:
        return blocks.load(grad, offset), blocks.load(x, offset) - mean

    def add_up(sample: Sample) -> None:
        for group in loop(0, groups):
            standardizer = statistics.load(sample.number * groups + group)
            for channel in layout.members(group):
                _store([centers, remainders, scales], channel, *standardizer)
        shifts, *room = arranged[:3]
        blocks.arrange(centers, shifts, channels)
        for stretch, part in layout.stretches(sample):
            for block, *sums in layout.add_up(stretch, shifts, room, factors, x, grad):
                total, product = (blocks.in_memory_order(block.fresh(each)) for each in sums)
                centered = product - remainders.load(block.at, blocks.lanes) * total
                grad_weight = centered * scales.load(block.at, blocks.lanes)
                layout.add(part, block, grad_weight.to(F64), total.to(F64))

    def tabulate(sample: Sample, group: Vector) -> None:
        standardizer = statistics.load(sample.number * groups + group).folded(blocks)
        averages = float64_sums()
        with when(means == 0):
            for channel in layout.members(group):
                gain = weights.load(channel).to(F64) / (rows * width).to(F64)
                sums = totals.load(channel), totals.load(channels + channel)
                add_each(averages, *(gain * total for total in sums))
        with when(means != 0):
            given = (Pointer(means, F32).load(group + sets * row).to(F64) for row in range(2))
            add_each(averages, *(weights.load(group).to(F64) * value for value in given))
        a, b = standardizer.correction(*(average.get() for average in averages))
        for channel in layout.members(group):
            gain = weights.load(channel).to(F64) * standardizer.scale
            _store(terms, channel, standardizer.mean, gain, a, b)

    def write(sample: Sample) -> None:
        for center in centerings(blocks, layout.arrange(terms, arranged)):
            for offset, (mean, gain, a, b) in layout.across(sample, arranged, grad_input, x, grad):
                rest = multiply_add(center(blocks.load(x, offset), mean), a, b)
                dx = multiply_add(blocks.load(grad, offset), gain, rest)
                blocks.store(grad_input, offset, dx)

    for sample in layout.samples(start, stop):
        with when(summing != 0):
            add_up(sample)
        with when((applying != 0) & (grad_input_address != 0)):
            with when(means == 0):
                layout.add_slabs(sample, totals)
            for group in loop(0, groups):
                tabulate(sample, group)
            write(sample)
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

"""Staged kernels for layer and RMS norm: each row is a set, and each column a channel.

A row is read twice, the second time from cache and while a later one is fetched. `scratch` holds
`Blocks.tables` of one value for each column. `slope` is mean(g * x_hat), and `level` mean(g).
"""

from collections.abc import Iterable, Iterator

from qcomm.cpu.norm.blocks import Blocks, Total, add, add_at
from qcomm.cpu.norm.statistics import Load, Standardizer, Statistics, measure, stretches
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, when
from qcomm.cpu.simd.vector import F32, F64, I64, Vector, constant, maximum, minimum, multiply_add

_BATCH_VALUES, _BATCH_ROWS = 2048, 16  # the most that a batch of several rows holds
_ROWS_IN_FP32 = 64  # rows whose parameter gradients are summed before moving to float64


def forward(
    blocks: Blocks,
    centered: bool,
    eps: Vector,
    x_address: Vector,
    out_address: Vector,
    weight: Vector,
    bias: Vector,
    statistics_address: Vector,
    rows: Vector,
    width: Vector,
    scratch: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, with a mean of 0 unless `centered`.

    It covers rows `start` to `stop`. `scratch` has room for two tables.
    """
    statistics = Statistics(statistics_address, rows, eps)
    weights, biases = tables = blocks.tables(scratch, width, 2)
    blocks.arrange(Pointer(weight, F32), weights, width)
    if centered:
        blocks.arrange(Pointer(bias, F32), biases, width)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    for first, last, ahead in _batches(start, stop, width):
        for row in loop(first, last):
            statistics.store(row, *measure(blocks, x + row * width, width, 1, 0, centered))
        for row in loop(first, last):
            for standardizer, load in _cases(blocks, statistics.load(row), centered):
                standardize = _standardizing(blocks, standardizer, load, centered)
                for block in blocks.along(0, width):
                    blocks.prefetch(x + (row * width + ahead), block.at, block.bank)
                    y = standardize(x + row * width, block.at)
                    gain, shift = (table.load(block.slot, blocks.lanes) for table in tables)
                    y = multiply_add(y, gain, shift) if centered else y * gain
                    blocks.store(out + row * width, block.at, y)
    blocks.finish()


def backward(
    blocks: Blocks,
    centered: bool,
    eps: Vector,
    grad_address: Vector,
    x_address: Vector,
    grad_input_address: Vector,
    weight: Vector,
    statistics_address: Vector,
    parts: Vector,
    rows: Vector,
    width: Vector,
    slabs: Vector,
    scratch: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """dx = (g - mean(g) - x_hat * mean(g * x_hat)) / sqrt(variance + eps), with g = dy * weight.

    grad_weight = sum(dy * x_hat) and grad_bias = sum(dy), down each column. Unless `centered`,
    mean(g) is left out.

    It covers slabs `start` to `stop` of the rows. Each leaves its two sums in float64 `parts`, of
    [slabs, 2, width]. `scratch` has room for three tables, and `grad_input_address` may be null.
    """
    statistics = Statistics(statistics_address, rows, eps)
    weights, grad_weights, grad_biases = blocks.tables(scratch, width, 3)
    sums = (grad_weights, grad_biases)
    blocks.arrange(Pointer(weight, F32), weights, width)
    inverse_count = 1.0 / width.to(F64)

    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))
    means = stack(F64, 2 * _BATCH_ROWS)

    def add_up(
        row: Vector, place: Vector, ahead: Vector, standardizer: Standardizer, load: Load
    ) -> None:
        standardize = _standardizing(blocks, standardizer, load, centered)
        total_slope, total_level = Total(blocks), Total(blocks)
        for first, last in stretches(width):
            slope, level = Variable(blocks.zeros()), Variable(blocks.zeros())
            for block in blocks.along(first, last):
                blocks.prefetch(x + (row * width + ahead), block.at, block.bank)
                dy = block.fresh(blocks.load(grad + row * width, block.at))
                gain = weights.load(block.slot, blocks.lanes)
                if centered:
                    add(level, dy, gain)
                    add_at(grad_biases, block.slot, dy)
                product = dy * standardize(x + row * width, block.at)
                add(slope, product, gain)
                add_at(grad_weights, block.slot, product)
            total_slope.add([slope])
            total_level.add([level])
        means.store(place * 2, total_slope.get() * inverse_count)
        means.store(place * 2 + 1, total_level.get() * inverse_count)

    def apply(
        row: Vector, place: Vector, ahead: Vector, standardizer: Standardizer, load: Load
    ) -> None:
        terms = standardizer.correction(means.load(place * 2), means.load(place * 2 + 1))
        a, b, scale = map(blocks.operand, (*terms, standardizer.scale))
        first = row * width
        for block in blocks.along(0, width):
            blocks.prefetch(grad + (first + ahead), block.at, block.bank)
            values = load(x + first, block.at)
            rest = multiply_add(values, a, b) if centered else values * a
            g = blocks.load(grad + first, block.at) * weights.load(block.slot, blocks.lanes)
            blocks.store(grad_input + first, block.at, multiply_add(g, scale, rest))

    for slab in loop(start, stop):
        part = Pointer(parts, F64) + slab * 2 * width
        for index in loop(0, 2 * width):
            part.store(index, constant(0.0, F64))
        end = rows * (slab + 1) // slabs
        for first_row in loop(rows * slab // slabs, end, _ROWS_IN_FP32):
            for block in blocks.covering(width):
                for table in sums:
                    table.store(block.slot, blocks.zeros())
            for first, last, ahead in _batches(
                first_row, minimum(first_row + _ROWS_IN_FP32, end), width
            ):
                for row in loop(first, last):
                    for case in _cases(blocks, statistics.load(row), centered):
                        add_up(row, row - first, ahead, *case)
                with when(grad_input_address != 0):
                    for row in loop(first, last):
                        for case in _cases(blocks, statistics.load(row), centered):
                            apply(row, row - first, ahead, *case)
            for block in blocks.covering(width):
                for kind, table in enumerate(sums):
                    total = blocks.in_memory_order(table.load(block.slot, blocks.lanes))
                    add_at(part + width * kind, block.at, total.to(F64))
    blocks.finish()


def _batches(start: Vector, stop: Vector, width: Vector) -> Iterator[tuple[Vector, Vector, Vector]]:
    """A few rows, and how many values ahead the next few are.

    Taking each pass over several rows lets one row's square root overlap another's sums.
    """
    count = minimum(maximum(constant(_BATCH_VALUES, I64) // width, 1), _BATCH_ROWS)
    for first in loop(start, stop, count):
        yield first, minimum(first + count, stop), count * width


def _cases(
    blocks: Blocks, standardizer: Standardizer, centered: bool
) -> Iterable[tuple[Standardizer, Load]]:
    return standardizer.cases(blocks) if centered else [(standardizer, blocks.load)]


def _standardizing(blocks: Blocks, standardizer: Standardizer, load: Load, centered: bool) -> Load:
    """A function that loads x_hat."""
    remainder, scale = standardizer.remainder, standardizer.scale
    a, b = blocks.operand(scale), blocks.operand(-remainder * scale)
    return lambda x, at: multiply_add(load(x, at), a, b) if centered else load(x, at) * a

"""Staged kernels for layer and RMS norm: each row is a set, and each column a channel.

A row is read twice, the second time from cache and while a later one is fetched. `scratch` holds
`Blocks.tables` of one value for each column. `slope` is mean(g * x_hat), and `level` mean(g).
The parameters have the input's dtype if `are_narrow`, and are otherwise fp32.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

from qcomm.cpu.norm.blocks import Blocks, Total, add, add_at
from qcomm.cpu.norm.statistics import (
    Load,
    Standardizer,
    Statistics,
    centered_moments,
    centerings,
    stretches,
)
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, when
from qcomm.cpu.simd.vector import F32, F64, I64, Vector, constant, maximum, minimum, multiply_add

_BATCH_VALUES, _BATCH_ROWS = 2048, 16  # limits on a batch of rows, in values and in rows
_ROWS_IN_FP32 = 64  # rows whose parameter gradients are summed before moving to float64


class _Batch:
    """Stores each row's mean and coefficients, so the second pass waits for no square root."""

    def __init__(self, blocks: Blocks, centered: bool, terms: int) -> None:
        self._blocks, self._centered, self._count = blocks, centered, 1 + terms
        self._table = stack(F32, self._count * _BATCH_ROWS)

    def store(self, place: Vector, *values: Vector) -> None:
        for index, value in enumerate(values):
            self._table.store(place * self._count + index, self._blocks.operand(value))

    def load(self, place: Vector) -> list[Vector]:
        return [self._table.load(place * self._count + index) for index in range(self._count)]

    def centerings(self, mean: Vector) -> Iterable[Callable[[Vector, Vector], Vector]]:
        return centerings(self._blocks, mean != 0.0) if self._centered else [lambda x, _: x]


def forward(
    blocks: Blocks,
    centered: bool,
    eps: Vector,
    x_address: Vector,
    out_address: Vector,
    weight: Vector,
    bias: Vector,
    statistics_address: Vector,
    are_narrow: Vector,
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
    _arrange(blocks, weight, are_narrow, weights, width)
    if centered:
        _arrange(blocks, bias, are_narrow, biases, width)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)
    inverse_count, batch = 1.0 / width.to(F64), _Batch(blocks, centered, terms=2)

    def measure(row: Vector, load: Load) -> list[Vector]:
        """The means of what `load` gives and of its square."""
        total, total_squares = Total(blocks), Total(blocks)
        for first, last in stretches(width):
            sums, squares = blocks.sums(), blocks.sums()
            for block in blocks.along(first, last):
                shifted = block.fresh(load(x + row * width, block.at))
                add(sums[block.bank], shifted)
                add(squares[block.bank], shifted, shifted)
            total.add(sums)
            total_squares.add(squares)
        return [total.get() * inverse_count, total_squares.get() * inverse_count]

    for first, last, ahead in _batches(start, stop, width):
        for row in loop(first, last):
            means, zero = measure(row, blocks.load), constant(0.0, F64)
            if centered:
                again = functools.partial(measure, row)
                statistics.store(row, *centered_moments(blocks, means, again))
            else:
                statistics.store(row, zero, zero, means[1])
            standardizer = statistics.load(row).folded(blocks)
            batch.store(row - first, standardizer.mean, *_standardizing(standardizer))
        for row in loop(first, last):
            mean, a, b = batch.load(row - first)
            blocks.prepare_stores(out + row * width, width)
            for center in batch.centerings(mean):
                for block in blocks.along(0, width):
                    blocks.prefetch(x + (row * width + ahead), block.at, block.bank)
                    y = center(blocks.load(x + row * width, block.at), mean)
                    gain, shift = (table.load(block.slot, blocks.lanes) for table in tables)
                    y = (
                        multiply_add(multiply_add(y, a, b), gain, shift)
                        if centered
                        else y * a * gain
                    )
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
    are_narrow: Vector,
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
    _arrange(blocks, weight, are_narrow, weights, width)
    inverse_count = 1.0 / width.to(F64)

    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))
    batch = _Batch(blocks, centered, terms=3)

    def add_up(row: Vector, ahead: Vector, standardizer: Standardizer, load: Load) -> list[Vector]:
        """Accumulate a row's parameter gradients, and return its slope and level."""
        a, b = map(blocks.operand, _standardizing(standardizer))
        total_slope, total_level = Total(blocks), Total(blocks)
        for first, last in stretches(width):
            slope, level = Variable(blocks.zeros()), Variable(blocks.zeros())
            for block in blocks.along(first, last):
                blocks.prefetch(x + (row * width + ahead), block.at, block.bank)
                dy = block.fresh(blocks.load(grad + row * width, block.at))
                gain = weights.load(block.slot, blocks.lanes)
                values = load(x + row * width, block.at)
                if centered:
                    add(level, dy, gain)
                    add_at(grad_biases, block.slot, dy)
                product = dy * (multiply_add(values, a, b) if centered else values * a)
                add(slope, product, gain)
                add_at(grad_weights, block.slot, product)
            total_slope.add([slope])
            total_level.add([level])
        return [total_slope.get() * inverse_count, total_level.get() * inverse_count]

    def apply(row: Vector, place: Vector, ahead: Vector) -> None:
        (mean, a, b, scale), first = batch.load(place), row * width
        blocks.prepare_stores(grad_input + first, width)
        for center in batch.centerings(mean):
            for block in blocks.along(0, width):
                blocks.prefetch(grad + (first + ahead), block.at, block.bank)
                values = center(blocks.load(x + first, block.at), mean)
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
                    standardizer = statistics.load(row).folded(blocks)
                    for load in standardizer.loads(blocks) if centered else [blocks.load]:
                        terms = standardizer.correction(*add_up(row, ahead, standardizer, load))
                        batch.store(row - first, standardizer.mean, *terms, standardizer.scale)
                with when(grad_input_address != 0):
                    for row in loop(first, last):
                        apply(row, row - first, ahead)
            for block in blocks.covering(width):
                for kind, table in enumerate(sums):
                    total = blocks.in_memory_order(table.load(block.slot, blocks.lanes))
                    add_at(part + width * kind, block.at, total.to(F64))
    blocks.finish()


def _arrange(
    blocks: Blocks, parameter: Vector, is_narrow: Vector, table: Pointer, width: Vector
) -> None:
    with when(is_narrow == 0):
        blocks.arrange(Pointer(parameter, F32), table, width)
    with when(is_narrow != 0):
        for block in blocks.covering(width):
            table.store(block.slot, blocks.load(blocks.pointer(parameter), block.at))


def _batches(start: Vector, stop: Vector, width: Vector) -> Iterator[tuple[Vector, Vector, Vector]]:
    """Yield (first row, last row + 1, values to the next batch) for each batch of a few rows.

    Taking each pass over several rows lets one row's square root overlap another's sums.
    """
    count = minimum(maximum(constant(_BATCH_VALUES, I64) // width, 1), _BATCH_ROWS)
    for first in loop(start, stop, count):
        yield first, minimum(first + count, stop), count * width


def _standardizing(standardizer: Standardizer) -> tuple[Vector, Vector]:
    """(a, b) such that x_hat = (x - mean) * a + b."""
    return standardizer.scale, -standardizer.remainder * standardizer.scale

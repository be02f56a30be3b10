"""Staged kernels for layer and RMS norm: each row is a set, and each column a channel.

A row is read twice, the second time from cache and while the next one is fetched. `scratch` holds
fp32 tables by column, in the order of a block's lanes, each `width` rounded up to whole blocks.
"""

from qcomm.cpu.flow import Pointer, Variable, loop, when
from qcomm.cpu.norm_blocks import Blocks, Total, add_to
from qcomm.cpu.norm_statistics import Statistics, measure, stretches
from qcomm.cpu.vector import F32, F64, Vector, constant, minimum, multiply_add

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
    """Normalize rows `start` to `stop`. `scratch` has room for two tables."""
    statistics = Statistics(statistics_address, rows, eps)
    weights, biases = _tables(blocks, scratch, width, 2)
    _arrange(blocks, weight, weights, width)
    if centered:
        _arrange(blocks, bias, biases, width)
    for row in loop(start, stop):
        x, out = (blocks.pointer(address) + row * width for address in (x_address, out_address))
        statistics.store(row, *measure(blocks, x, width, 1, 0, centered))
        standardize = _Standardize(blocks, statistics, row, centered)
        for slot, at in blocks.covering(width):
            blocks.prefetch(x + width, at)
            x_hat, gain = standardize(blocks.load(x, at)), weights.load(slot, blocks.lanes)
            if centered:
                blocks.store(out, at, multiply_add(x_hat, gain, biases.load(slot, blocks.lanes)))
            else:
                blocks.store(out, at, x_hat * gain)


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
    """Differentiate slabs `start` to `stop` of the rows. `scratch` has room for three tables.

    Each slab leaves its share of the parameters' gradients in float64 `parts`, which is
    [slabs, 2, width]. `grad_input_address` may be null.
    """
    statistics = Statistics(statistics_address, rows, eps)
    weights, *sums = _tables(blocks, scratch, width, 3)
    _arrange(blocks, weight, weights, width)
    share = 1.0 / width.to(F64)

    def differentiate(row: Vector) -> None:
        addresses = (grad_address, x_address, grad_input_address)
        grad, x, grad_input = (blocks.pointer(address) + row * width for address in addresses)
        standardize = _Standardize(blocks, statistics, row, centered)
        total_slope, total_level = Total(blocks), Total(blocks)
        for first, last in stretches(width):
            slopes, levels = Variable(blocks.zeros()), Variable(blocks.zeros())
            for slot, at, fresh in blocks.counting(first, last):
                blocks.prefetch(grad + width, at)
                dy, gain = fresh(blocks.load(grad, at)), weights.load(slot, blocks.lanes)
                product = dy * standardize(blocks.load(x, at))
                slopes.set(multiply_add(product, gain, slopes.get()))
                add_to(sums[0], slot, product)
                if centered:
                    levels.set(multiply_add(dy, gain, levels.get()))
                    add_to(sums[1], slot, dy)
            total_slope.add(slopes.get())
            total_level.add(levels.get())
        with when(grad_input_address != 0):
            terms = standardize.exact.correction(
                total_slope.get() * share, total_level.get() * share
            )
            a, b = map(blocks.operand, terms)
            for slot, at in blocks.covering(width):
                blocks.prefetch(x + width, at)
                values = blocks.load(x, at)
                rest = multiply_add(values - standardize.mean, a, b) if centered else values * a
                g = blocks.load(grad, at) * weights.load(slot, blocks.lanes)
                blocks.store(grad_input, at, multiply_add(g, standardize.scale, rest))

    for slab in loop(start, stop):
        part = Pointer(parts, F64) + slab * 2 * width
        for index in loop(0, 2 * width):
            part.store(index, constant(0.0, F64))
        end = rows * (slab + 1) // slabs
        for first_row in loop(rows * slab // slabs, end, _ROWS_IN_FP32):
            for slot, _ in blocks.covering(width):
                for table in sums:
                    table.store(slot, blocks.zeros())
            for row in loop(first_row, minimum(first_row + _ROWS_IN_FP32, end)):
                differentiate(row)
            for slot, at in blocks.covering(width):
                for index, table in enumerate(sums):
                    block = blocks.in_memory_order(table.load(slot, blocks.lanes))
                    add_to(part + width * index, at, blocks.unrepeated(slot, at, block).to(F64))


class _Standardize:
    """Turns one row's blocks into x_hat."""

    def __init__(self, blocks: Blocks, statistics: Statistics, row: Vector, centered: bool) -> None:
        self.exact, self._centered = statistics.load(row), centered
        self.mean, self.scale = blocks.operand(self.exact.mean), blocks.operand(self.exact.scale)
        self._offset = blocks.operand(-self.exact.remainder * self.exact.scale)

    def __call__(self, x: Vector) -> Vector:
        if self._centered:
            return multiply_add(x - self.mean, self.scale, self._offset)
        return x * self.scale


def _tables(blocks: Blocks, scratch: Vector, width: Vector, count: int) -> list[Pointer]:
    padded = (width + (blocks.lanes - 1)) & -blocks.lanes
    return [Pointer(scratch, F32) + padded * index for index in range(count)]


def _arrange(blocks: Blocks, parameter: Vector, table: Pointer, width: Vector) -> None:
    for slot, at in blocks.covering(width):
        table.store(slot, blocks.operand(Pointer(parameter, F32).load(at, blocks.lanes)))

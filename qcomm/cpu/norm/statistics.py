"""Staged arithmetic on a norm's statistics, which `ref/norm.py` defines.

Values are summed in fp32 only a short way, about a pivot near their mean. Those sums are added,
and everything that happens once for a set or a channel is done, in float64.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcomm.cpu.norm.blocks import WIDEST, Blocks, Total, add
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    F32,
    F64,
    Operand,
    Vector,
    constant,
    maximum,
    minimum,
    sqrt,
)

_STRETCH = 4096  # values summed in fp32, across a block's lanes

Load = Callable[[Pointer, Vector], Vector]


def shifted_load(blocks: Blocks, pivot: Vector) -> Load:
    operand = blocks.operand(pivot)
    return lambda run, at: blocks.load(run, at) - operand


class Standardizer(NamedTuple):
    """x_hat = (x - mean - remainder) * scale, with float64 scalars. The mean is exact in fp32."""

    mean: Vector
    remainder: Vector
    scale: Vector

    def cases(self, blocks: Blocks) -> Iterator[tuple["Standardizer", Load]]:
        """Each way to do it, with a function that loads x - mean. Just one runs.

        16-bit kernels are short of arithmetic, not of bandwidth, so a mean near zero is left to
        the remainder, which costs 2 bits of fp32 and saves a subtraction for each value.
        """
        if blocks.dtype.itemsize > 2 or blocks.lanes < WIDEST:
            yield self, shifted_load(blocks, self.mean)
            return
        distance = self.mean * self.scale
        is_near = distance * distance < 16.0  # within four deviations
        with when(is_near):
            yield (
                Standardizer(constant(0.0, F64), self.mean + self.remainder, self.scale),
                blocks.load,
            )
        with when(~is_near):
            yield self, shifted_load(blocks, self.mean)

    def affine(self, weight: Vector, bias: Vector) -> tuple[Vector, Vector]:
        """(a, b) such that x_hat * weight + bias = (x - mean) * a + b."""
        a = self.scale * weight.to(F64)
        return a, bias.to(F64) - self.remainder * a

    def correction(self, slope: Vector, level: Vector) -> tuple[Vector, Vector]:
        """(a, b) such that -(level + x_hat * slope) * scale = (x - mean) * a + b."""
        return self.affine(-slope * self.scale, -level * self.scale)


class Statistics:
    """The table of [3, sets]."""

    def __init__(self, address: Vector, sets: Vector, eps: Vector) -> None:
        self._rows = [Pointer(address, F32) + sets * row for row in range(3)]
        self._eps = eps

    def store(self, index: Vector, pivot: Vector, offset: Vector, square: Vector) -> None:
        """Store a set's, given the means of (x - pivot) and of its square."""
        mean = (pivot + offset).to(F32)
        remainder = (pivot - mean.to(F64)) + offset
        variance = maximum(square - offset * offset, 0.0)
        for row, value in zip(self._rows, (mean, remainder, variance), strict=True):
            row.store(index, value.to(F32))

    def load(self, index: Vector) -> Standardizer:
        mean, remainder, variance = (row.load(index).to(F64) for row in self._rows)
        poison = variance - variance  # NaN if it is infinite
        return Standardizer(mean, remainder, 1.0 / sqrt(variance + self._eps) + poison)


def stretches(length: Vector) -> Iterator[tuple[Vector, Vector]]:
    """Cut a run into pieces short enough to sum in fp32."""
    for start in loop(0, length, _STRETCH):
        yield start, minimum(start + _STRETCH, length)


def measure(
    blocks: Blocks, x: Pointer, length: Vector, runs: Operand, stride: Operand, centered: bool
) -> tuple[Vector, Vector, Vector]:
    """What `Statistics.store` takes, for a set that is `runs` runs of `length` values.

    The first pivot is zero. If that proves to be more than two deviations from the mean, the
    variance has lost bits, so the set is summed again about its mean.
    """
    inverse_count = 1.0 / (length * runs).to(F64)
    zero = constant(0.0, F64)

    def means(load: Load) -> tuple[Vector, Vector]:
        total, total_squares = Total(blocks), Total(blocks)
        for run in loop(0, runs):
            for start, stop in stretches(length):
                sums, squares = blocks.sums(), blocks.sums()
                for block in blocks.along(start, stop):
                    shifted = block.fresh(load(x + run * stride, block.at))
                    add(sums[block.bank], shifted)
                    add(squares[block.bank], shifted, shifted)
                total.add(sums)
                total_squares.add(squares)
        return total.get() * inverse_count, total_squares.get() * inverse_count

    mean, mean_square = means(blocks.load)
    if not centered:
        return zero, zero, mean_square
    results = [Variable(value) for value in (zero, mean, mean_square)]
    with when(mean * mean * 1.25 > mean_square):  # mean**2 > 4 * variance
        pivot = mean.to(F32).to(F64)
        for result, value in zip(
            results, (pivot, *means(shifted_load(blocks, pivot))), strict=True
        ):
            result.set(value)
    pivot, offset, square = (result.get() for result in results)
    return pivot, offset, square


def add_parts(
    parts: Vector, count: Vector, channels: Vector, grad_weight: Vector, grad_bias: Vector
) -> None:
    """grad_weight, grad_bias = sum(parts), from float64 [count, 2, channels] to fp32.

    A null result is skipped, and the first part is overwritten.
    """
    sums = Pointer(parts, F64)
    for part in loop(1, count):
        for index in loop(0, 2 * channels):
            sums.store(index, sums.load(index) + sums.load(part * 2 * channels + index))
    for row, address in enumerate((grad_weight, grad_bias)):
        with when(address != 0):
            for channel in loop(0, channels):
                Pointer(address, F32).store(channel, sums.load(channels * row + channel).to(F32))

"""Staged arithmetic on a norm's statistics, which `ref/norm.py` defines.

Only short stretches are summed in fp32, relative to a pivot near their mean. Adding those sums, and
all arithmetic that happens once per set or channel, is done in float64.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qcomm.cpu.norm.blocks import WIDEST, Blocks, assign
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    BOOL,
    F32,
    F64,
    Vector,
    constant,
    maximum,
    minimum,
    sqrt,
    where,
)

_STRETCH = 4096  # values summed in fp32, across a block's lanes

Load = Callable[[Pointer, Vector], Vector]


def _shifted_load(blocks: Blocks, pivot: Vector) -> Load:
    operand = blocks.operand(pivot)
    return lambda run, at: blocks.load(run, at) - operand


def centerings(blocks: Blocks, shifts: Vector) -> Iterator[Callable[[Vector, Vector], Vector]]:
    """Yield a function for x - mean in each run-time branch. If not `shifts`, the mean is 0."""
    if not _folds(blocks):
        yield operator.sub
        return
    with when(~shifts):
        yield lambda x, _: x
    with when(shifts):
        yield operator.sub


def _folds(blocks: Blocks) -> bool:
    return blocks.dtype.itemsize == 2 and blocks.lanes == WIDEST


class Standardizer(NamedTuple):
    """x_hat = (x - mean - remainder) * scale, with float64 scalars. The mean is exact in fp32."""

    mean: Vector
    remainder: Vector
    scale: Vector

    def folded(self, blocks: Blocks) -> "Standardizer":
        """Return an equivalent standardizer, with a mean of 0 where that is faster.

        16-bit kernels are limited by arithmetic, not bandwidth. So a mean near zero is folded into
        the remainder, which costs 2 bits of fp32 precision and saves a subtraction for each value.
        """
        if not _folds(blocks):
            return self
        distance = self.mean * self.scale
        is_near = distance * distance < 16.0  # within four standard deviations
        remainder = where(is_near, self.mean + self.remainder, self.remainder)
        return Standardizer(where(is_near, 0.0, self.mean), remainder, self.scale)

    def loads(self, blocks: Blocks) -> Iterator[Load]:
        """Yield a function that loads x - mean in each run-time branch. Only one branch runs."""
        mean = blocks.operand(self.mean)
        for center in centerings(blocks, self.mean != 0.0):
            yield lambda run, at: center(blocks.load(run, at), mean)  # noqa: B023  # used at once

    def usual_load(self, blocks: Blocks) -> tuple[Vector, Load]:
        """Return (whether the first branch of `loads` applies, that branch's function)."""
        if _folds(blocks):
            return self.mean == 0.0, blocks.load
        return constant(True, BOOL), _shifted_load(blocks, self.mean)

    def affine(self, weight: Vector, bias: Vector) -> tuple[Vector, Vector]:
        """(a, b) such that x_hat * weight + bias = (x - mean) * a + b."""
        a = self.scale * weight.to(F64)
        return a, bias.to(F64) - self.remainder * a

    def correction(self, slope: Vector, level: Vector) -> tuple[Vector, Vector]:
        """(a, b) such that -(level + x_hat * slope) * scale = (x - mean) * a + b."""
        return self.affine(-slope * self.scale, -level * self.scale)


class Statistics:
    """The [3, sets] table of each set's mean, remainder and variance."""

    def __init__(self, address: Vector, sets: Vector, eps: Vector) -> None:
        self._rows = [Pointer(address, F32) + sets * row for row in range(3)]
        self._eps = eps

    def store(self, index: Vector, pivot: Vector, offset: Vector, square: Vector) -> None:
        """Store a set's statistics, given the means of (x - pivot) and of its square."""
        mean = (pivot + offset).to(F32)
        remainder = (pivot - mean.to(F64)) + offset
        variance = maximum(square - offset * offset, 0.0)
        for row, value in zip(self._rows, (mean, remainder, variance), strict=True):
            row.store(index, value.to(F32))

    def load(self, index: Vector) -> Standardizer:
        mean, remainder, variance = (row.load(index).to(F64) for row in self._rows)
        poison = variance - variance  # NaN if the variance is infinite
        return Standardizer(mean, remainder, 1.0 / sqrt(variance + self._eps) + poison)


def stretches(length: Vector) -> Iterator[tuple[Vector, Vector]]:
    """Cut a run into pieces short enough to sum in fp32."""
    for start in loop(0, length, _STRETCH):
        yield start, minimum(start + _STRETCH, length)


def centered_moments(
    blocks: Blocks, about_zero: Sequence[Vector], measure: Callable[[Load], Sequence[Vector]]
) -> list[Vector]:
    """Return (pivot, offset, square) for `Statistics.store`, from a set's mean and mean square.

    If the mean is over two standard deviations from zero, the variance has lost bits to
    cancellation, so `measure` computes both moments again with the mean as the pivot.
    """
    mean, mean_square = about_zero
    results = [Variable(value) for value in (constant(0.0, F64), mean, mean_square)]
    with when(mean * mean * 1.25 > mean_square, likely=False):  # mean**2 > 4 * variance
        pivot = mean.to(F32).to(F64)
        assign(results, pivot, *measure(_shifted_load(blocks, pivot)))
    return [result.get() for result in results]

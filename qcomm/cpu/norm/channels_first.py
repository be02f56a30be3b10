"""Staged kernels for batch and group norm in NCHW, where a channel's values lie in runs.

A set is `width` neighbouring channels, each with `runs` runs of `inner` values: one channel with a
run in every sample for batch norm, and a group with one run each for group norm. A set is read
twice: to sum it, and then from cache to write its result. One loop writes a set and sums the next,
so that memory is never idle. Fusing the two does not change the bits of the sums.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from qcomm.cpu.norm.blocks import WIDEST, Blocks, Total, add, add_each, assign, float64_sums
from qcomm.cpu.norm.statistics import Load, Standardizer, Statistics, centered_moments, stretches
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import BOOL, F32, F64, Vector, constant, minimum, multiply_add, where

_AHEAD = 3072  # values to fetch ahead, rounded up to whole runs
_LONG_RUN = 16384  # a longer run is fetched just `_AHEAD` values ahead


class _Pass(NamedTuple):
    """A pass over a channel: its inputs, `step(run offset, block offset)`, and any output."""

    fetched: list[Pointer]
    step: Callable[[Vector, Vector], Any]
    written: Pointer | None = None


_Writer = Callable[[Vector], _Pass]  # makes the writing pass for one channel of a set


class _Layout:
    def __init__(
        self, blocks: Blocks, groups: Vector, width: Vector, runs: Vector, inner: Vector
    ) -> None:
        self._blocks, self._inner = blocks, inner
        self.span = width * inner  # from one set to the next
        self.inverse_count = 1.0 / (runs * self.span).to(F64)
        self._stride = groups * self.span
        self._end = runs * self._stride

        # Prefetch the run that is visited `count` runs later. It lies `_ahead` values on, unless
        # advancing by `_skip` passes the end of this set and wraps round to the next set.
        count, is_long = (inner + (_AHEAD - 1)) // inner, inner > _LONG_RUN
        self._skip = where(is_long, 0, count % runs * self._stride)
        self._ahead = where(is_long, _AHEAD, count // runs * inner + self._skip)

    def sweep(self, member: Vector, summing: _Pass | None, writer: _Writer | None) -> list[Vector]:
        """Sweep one channel. Return sum(u) and sum(u * v), where `summing.step` gives (u, v).

        The set being written is prefetched too, since it may not fit the second-level cache.
        """
        blocks, totals = self._blocks, [Total(self._blocks) for _ in range(2)]
        writing = writer(member) if writer else None
        fetched = [tensor for each in (summing, writing) if each for tensor in each.fetched]
        for run in loop(member * self._inner, self._end, self._stride):
            wraps = run + self._skip >= self._end
            ahead = run + where(wraps, self._ahead + self.span - self._end, self._ahead)
            for first, last in stretches(self._inner):
                sums, products = blocks.sums(), blocks.sums()
                if writing and writing.written:
                    blocks.prepare_stores(writing.written + ahead + first, last - first)
                for block in blocks.along(first, last):
                    for tensor in fetched:
                        blocks.prefetch(tensor + ahead, block.at, block.bank)
                    if summing:
                        u, v = summing.step(run, block.at)
                        u = block.fresh(u)
                        add(sums[block.bank], u)
                        add(products[block.bank], u, v)
                    if writing:
                        writing.step(run, block.at)
                for total, banks in zip(totals, (sums, products), strict=True):
                    total.add(banks)
        return [total.get() for total in totals]


def forward(
    blocks: Blocks,
    eps: Vector,
    x_address: Vector,
    out_address: Vector,
    weight: Vector,
    bias: Vector,
    statistics_address: Vector,
    measuring: Vector,
    sets: Vector,
    groups: Vector,
    width: Vector,
    runs: Vector,
    inner: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, worked out as (x - mean) * a + b.

    It measures sets `start` to `stop` if `measuring`, and normalizes them unless `out` is null.
    """
    layout = _Layout(blocks, groups, width, runs, inner)
    statistics = Statistics(statistics_address, sets, eps)
    x, out = blocks.pointer(x_address), blocks.pointer(out_address)

    def writer(index: Vector, standardizer: Standardizer, load: Load, member: Vector) -> _Pass:
        origin, channel = index * layout.span, index % groups * width + member
        parameters = (Pointer(address, F32).load(channel) for address in (weight, bias))
        a, b = map(blocks.operand, standardizer.affine(*parameters))

        def write(run: Vector, at: Vector) -> None:
            blocks.store(out + origin + run, at, multiply_add(load(x + origin + run, at), a, b))

        return _Pass([x + origin], write, out + origin)

    def measure(index: Vector, load: Load, alongside: _Writer | None = None) -> list[Vector]:
        """The means of what `load` gives and of its square."""
        values, totals = x + index * layout.span, float64_sums()
        summing = _Pass([values], lambda run, at: [load(values + run, at)] * 2)
        for member in loop(0, width):
            add_each(totals, *layout.sweep(member, summing, alongside))
        return [total.get() * layout.inverse_count for total in totals]

    means, is_summed = float64_sums(), Variable(constant(False, BOOL))
    for index in loop(start, stop):
        with when(measuring != 0):
            with when(~is_summed.get()):
                assign(means, *measure(index, blocks.load))
            about_zero, again = [mean.get() for mean in means], functools.partial(measure, index)
            statistics.store(index, *centered_moments(blocks, about_zero, again))
        with when(out_address != 0):
            standardizer = statistics.load(index).folded(blocks)
            if blocks.lanes == WIDEST:
                is_usual, load = standardizer.usual_load(blocks)
                is_summed.set((measuring != 0) & (index + 1 < stop) & is_usual)
                with when(is_summed.get()):
                    alongside = functools.partial(writer, index, standardizer, load)
                    assign(means, *measure(index + 1, blocks.load, alongside))
            with when(~is_summed.get()):
                for load in standardizer.loads(blocks):
                    alone = functools.partial(writer, index, standardizer, load)
                    for member in loop(0, width):
                        layout.sweep(member, None, alone)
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
    runs: Vector,
    inner: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """dx = (g - level - x_hat * slope) / sqrt(variance + eps), with g = dy * weight.

    level = mean(g) and slope = mean(g * x_hat), over a set. They follow from each channel's
    grad_weight = sum(dy * x_hat) and grad_bias = sum(dy), unless `means` supplies them.

    It covers sets `start` to `stop`. The two sums go to float64 `parts`, whose shape is
    [sets / groups, 2, channels]. `grad_input` may be null, and so may `parts` if `means` is given.
    """
    layout, channels = _Layout(blocks, groups, width, runs, inner), groups * width
    statistics, weights = Statistics(statistics_address, sets, eps), Pointer(weight, F32)
    grad, x, grad_input = map(blocks.pointer, (grad_address, x_address, grad_input_address))

    def writer(
        index: Vector, standardizer: Standardizer, load: Load, terms: list[Vector], member: Vector
    ) -> _Pass:
        origin, (a, b) = index * layout.span, terms
        gain = weights.load(index % groups * width + member).to(F64)
        gain = blocks.operand(gain * standardizer.scale)

        def write(run: Vector, at: Vector) -> None:
            rest = multiply_add(load(x + origin + run, at), a, b)
            dx = multiply_add(blocks.load(grad + origin + run, at), gain, rest)
            blocks.store(grad_input + origin + run, at, dx)

        return _Pass([x + origin, grad + origin], write, grad_input + origin)

    def add_up(
        index: Vector, standardizer: Standardizer, load: Load, alongside: _Writer | None = None
    ) -> list[Vector]:
        """Store a set's parameter gradients in `parts`, and return its slope and level."""
        averages = float64_sums()
        dy, values = grad + index * layout.span, x + index * layout.span
        summing = _Pass(
            [dy, values], lambda run, at: (blocks.load(dy + run, at), load(values + run, at))
        )
        part = Pointer(parts, F64) + index // groups * 2 * channels
        first_channel = index % groups * width
        for member in loop(0, width):
            grad_bias, product = layout.sweep(member, summing, alongside)
            grad_weight = (product - standardizer.remainder * grad_bias) * standardizer.scale
            part.store(first_channel + member, grad_weight)
            part.store(channels + first_channel + member, grad_bias)
            gain = weights.load(first_channel + member).to(F64) * layout.inverse_count
            add_each(averages, gain * grad_weight, gain * grad_bias)
        return [average.get() for average in averages]

    averages, is_summed = float64_sums(), Variable(constant(False, BOOL))
    for index in loop(start, stop):
        standardizer = statistics.load(index).folded(blocks)
        with when((parts != 0) & ~is_summed.get()):
            for load in standardizer.loads(blocks):
                assign(averages, *add_up(index, standardizer, load))
        with when(means != 0):
            given = (Pointer(means, F32).load(index + sets * row).to(F64) for row in range(2))
            assign(averages, *(weights.load(index).to(F64) * value for value in given))
        with when(grad_input_address != 0):
            correction = standardizer.correction(*(average.get() for average in averages))
            terms = [blocks.operand(term) for term in correction]
            if blocks.lanes == WIDEST:
                following = statistics.load(minimum(index + 1, stop - 1)).folded(blocks)
                is_usual, load = standardizer.usual_load(blocks)
                next_is_usual, next_load = following.usual_load(blocks)
                is_summed.set((parts != 0) & (index + 1 < stop) & is_usual & next_is_usual)
                with when(is_summed.get()):
                    alongside = functools.partial(writer, index, standardizer, load, terms)
                    assign(averages, *add_up(index + 1, following, next_load, alongside))
            with when(~is_summed.get()):
                for load in standardizer.loads(blocks):
                    alone = functools.partial(writer, index, standardizer, load, terms)
                    for member in loop(0, width):
                        layout.sweep(member, None, alone)
    blocks.finish()

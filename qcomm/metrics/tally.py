"""Reduce values, and what they decode to, to a few float64 sums that can be added up."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

from qcomm.formats import FLOAT32_MAX
from qcomm.metrics.slices import slices

_NAN, _INF = math.nan, math.inf


@dataclass(frozen=True)
class Spread:
    """A summary of magnitudes. Sums are in units of the largest, so they stay in range."""

    count: float = 0
    least: float = _INF
    most: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "Spread") -> "Spread":
        most = max(self.most, other.most)
        ours, theirs = self.share(most), other.share(most)
        return Spread(
            self.count + other.count,
            min(self.least, other.least),
            most,
            self.total * ours + other.total * theirs,
            self.squares * ours**2 + other.squares * theirs**2,
        )

    def share(self, most: float) -> float:
        """What turns sums into units of `most`."""
        return self.most / most if most else 0.0

    def summary(self, otherwise: float = _NAN) -> tuple[float, float, float]:
        """The minimum, mean and maximum, or `otherwise` for each if there are no values."""
        if not self.count:
            return otherwise, otherwise, otherwise
        return self.least, self.total / self.count * self.most, self.most


@dataclass(frozen=True)
class Tally:
    """All that a report is worked out from. `a + b` covers the values of both."""

    numel: float = 0
    nans: float = 0
    infs: float = 0
    non_finite_outputs: float = 0
    overflows: float = 0  # values beyond the format's range
    lost: float = 0  # those of them that were finite, and are no longer
    low: float = _INF
    high: float = -_INF
    drift: float = 0.0  # the sum of signed errors, in units of the largest
    signal: Spread = Spread()  # this and the next cover values that are finite before and after
    error: Spread = Spread()
    relative: Spread = Spread()  # leaves out zeros too
    underflows: Spread = Spread()

    @classmethod
    def of(cls, numel: int, sums: Sequence[float]) -> "Tally":
        """From what `reduce` gave for `numel` values."""
        spreads = [Spread(*sums[start : start + 5]) for start in range(8, len(sums), 5)]
        fields: list[Any] = [numel, *sums[:8], *spreads]
        return cls(*fields)

    def __add__(self, other: "Tally") -> "Tally":
        error = self.error + other.error
        return Tally(
            self.numel + other.numel,
            self.nans + other.nans,
            self.infs + other.infs,
            self.non_finite_outputs + other.non_finite_outputs,
            self.overflows + other.overflows,
            self.lost + other.lost,
            min(self.low, other.low),
            max(self.high, other.high),
            sum(part.drift * part.error.share(error.most) for part in (self, other)),
            self.signal + other.signal,
            error,
            self.relative + other.relative,
            self.underflows + other.underflows,
        )


def reduce(
    values: Tensor, decoded: Tensor, limit: float = FLOAT32_MAX
) -> Iterator[tuple[int, Tensor]]:
    """What `Tally.of` takes, slice by slice. The host never waits for a GPU.

    `limit` is the largest magnitude that the format does not clamp.
    """
    for before, after in zip(slices(values), slices(decoded), strict=True):
        yield before.numel(), _sums(before, after, limit)


def _sums(values: Tensor, decoded: Tensor, limit: float) -> Tensor:
    """NaN marks a value that a statistic leaves out. The CPU skips marks that it does not need."""
    wide = values.dtype is torch.float64
    x, y = values.double(), decoded.to(torch.float64, copy=True)
    error = y - x
    low, high = values.aminmax()
    if x.is_cpu and max(-low.item(), high.item()) <= limit and math.isfinite(error.sum()):
        faults = [x.new_zeros(())] * 5
    else:
        finite, arrived = x.isfinite(), y.isfinite()
        beyond = (x.abs() > limit) | y.isinf()
        masks = (
            x.isnan(),
            x.isinf(),
            ~arrived,
            beyond & (finite | arrived),
            beyond & finite & ~arrived,
        )
        faults = [mask.sum(dtype=torch.float64) for mask in masks]
        low, high = x.where(finite, _INF).min(), x.where(finite, -_INF).max()
        x, error = x.where(finite & arrived, _NAN), error.where(finite & arrived, _NAN)

    signal, size = x.abs(), error.abs()
    signals, errors = _spread(signal, wide), _spread(size, wide)
    drift = _sum_in_units(error, errors[2], wide)
    nonzero = threshold(signal, 0.0, _NAN, inplace=True)
    relative = size.div_(nonzero)
    if wide:
        relative.clamp_(max=sys.float_info.max)
    underflows = threshold(y.eq_(0).mul_(nonzero), 0.0, _NAN, inplace=True)
    spreads = [*signals, *errors, *_spread(relative, wide), *_spread(underflows, wide)]
    return torch.stack([*faults, low.double(), high.double(), drift, *spreads])


def _spread(magnitudes: Tensor, wide: bool) -> list[Tensor]:
    """The fields of a `Spread`."""
    least, most = magnitudes.aminmax()
    if magnitudes.is_cpu and not math.isnan(most):
        count = most.new_full((), magnitudes.numel())
    else:
        spare = magnitudes.nan_to_num(_INF)
        least = spare.min()
        count = spare.eq_(magnitudes).sum()
        magnitudes = torch.nan_to_num(magnitudes, 0.0, out=spare)
        most = magnitudes.max()
    unit = most.where(most > 0, 1.0)
    if wide:
        magnitudes = magnitudes / unit
        return [count, least, most, magnitudes.sum(), magnitudes.dot(magnitudes)]
    return [count, least, most, magnitudes.sum() / unit, magnitudes.dot(magnitudes) / unit.square()]


def _sum_in_units(values: Tensor, most: Tensor, wide: bool) -> Tensor:
    unit = most.where(most > 0, 1.0)
    return (values / unit).nansum() if wide else values.nansum() / unit

"""Reduce values, and what they decode to, to a few float64 sums that can be added up."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.formats import FLOAT32_MAX
from qcomm.metrics.slices import slices

_NAN, _INF = math.nan, math.inf
_FAULTS = ("nans", "infs", "non_finite_outputs", "overflows", "lost")


# A slice's sums leave its device as one row: its `_Totals`, then its `_Spreads`. Their fields are
# tensors before that and floats after, and mean what `Tally`'s and `Spread`'s do.


class _Totals(NamedTuple):
    in_units: Any  # whether sums are already divided by the largest magnitude
    low: Any
    high: Any
    drift: Any
    nans: Any
    infs: Any
    non_finite_outputs: Any
    overflows: Any
    lost: Any


class _Magnitudes(NamedTuple):
    number: Any
    least: Any
    most: Any
    total: Any
    squares: Any


class _Spreads(NamedTuple):
    signal: _Magnitudes
    error: _Magnitudes
    relative: _Magnitudes
    underflows: _Magnitudes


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
        ours, theirs = self.conversion(most), other.conversion(most)
        return Spread(
            self.count + other.count,
            min(self.least, other.least),
            most,
            self.total * ours + other.total * theirs,
            self.squares * ours**2 + other.squares * theirs**2,
        )

    def conversion(self, most: float) -> float:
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
        start, width = len(_Totals._fields), len(_Magnitudes._fields)
        fields = _Totals(*sums[:start])._asdict()
        in_units = fields.pop("in_units")
        # Sums of float32 values fit in float64 as they are, and get their units only here.
        for name in _Spreads._fields:
            raw = _Magnitudes(*sums[start : start + width])
            start += width
            unit = 1.0 if in_units or not raw.most else raw.most
            total, squares = raw.total / unit, raw.squares / unit**2
            fields[name] = Spread(raw.number, raw.least, raw.most, total, squares)
        fields["drift"] /= 1.0 if in_units else fields["error"].most or 1.0
        return cls(numel=numel, **fields)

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
            sum(part.drift * part.error.conversion(error.most) for part in (self, other)),
            self.signal + other.signal,
            error,
            self.relative + other.relative,
            self.underflows + other.underflows,
        )


def reduce(
    pairs: Iterable[tuple[Tensor, Tensor]], limit: float = FLOAT32_MAX, unit: int = 1
) -> Iterator[tuple[int, Tensor]]:
    """What `Tally.of` takes for each slice of each (values, decoded). No GPU is waited for.

    `limit` is the largest magnitude that the format does not clamp; `unit` is as in `slices`.
    """
    scratch = None  # fresh memory for each slice would cost more than the arithmetic
    for values, decoded in pairs:
        for before, after in zip(slices(values, unit), slices(decoded, unit), strict=True):
            if scratch is None or scratch.shape[1] != len(before):
                scratch = before.new_empty(5, len(before), dtype=torch.float64)
            yield len(before), _sums(before, after, limit, scratch)


def _sums(values: Tensor, decoded: Tensor, limit: float, scratch: Tensor) -> Tensor:
    """A mask of ones and zeros says which values a statistic covers, and None stands for all.

    Looking at a result is free only on the CPU, so only there are masks ever left out.
    """
    x, y, error, signs, spare = scratch.unbind()
    torch.sub(y.copy_(decoded), x.copy_(values), out=error)
    wide, kept = values.dtype is torch.float64, None
    spread = functools.partial(_spread, wide=wide, spare=spare)
    (low, high), drift = values.aminmax(), error.sum()
    if x.is_cpu and not wide and max(-low.item(), high.item()) <= limit and math.isfinite(drift):
        faults = dict.fromkeys(_FAULTS, x.new_zeros(()))
    else:
        finite, arrived = x.isfinite(), y.isfinite()
        beyond, both = (x.abs() > limit) | y.isinf(), finite & arrived
        overflows, lost = beyond & (finite | arrived), beyond & finite & ~arrived
        masks = x.isnan(), x.isinf(), ~arrived, overflows, lost
        faults = {
            name: mask.sum(dtype=torch.float64) for name, mask in zip(_FAULTS, masks, strict=True)
        }
        low, high = x.where(finite, _INF).amin(), x.where(finite, -_INF).amax()
        x, error, kept = x.where(both, 0.0), error.where(both, 0.0), both.double()
        drift = (error / _unit(error.abs().amax()) if wide else error).sum()

    signals, errors = spread(x.abs_(), kept), spread(error.abs_(), kept)
    relative, underflows, nonzero = error.div_(x), y.eq_(0), None
    if kept is not None or signals.least == 0:
        nonzero = torch.sign(x, out=signs)
        relative.nan_to_num_(0.0).mul_(nonzero)  # this also stops at the largest float64
        underflows.mul_(nonzero)
    relatives = spread(relative, nonzero)
    spreads = _Spreads(signals, errors, relatives, spread(x.mul_(underflows), underflows))
    totals = _Totals(x.new_full((), wide), low.double(), high.double(), drift, **faults)
    return torch.stack([*totals, *itertools.chain(*spreads)])


def _spread(magnitudes: Tensor, mask: Tensor | None, wide: bool, spare: Tensor) -> _Magnitudes:
    """`magnitudes` are zero wherever `mask` is."""
    if mask is None:
        count, (least, most) = magnitudes.new_full((), magnitudes.numel()), magnitudes.aminmax()
    else:
        count, most = mask.sum(), magnitudes.amax()
        least = torch.div(magnitudes, mask, out=spare).nan_to_num_(_INF).amin()
    if wide:
        magnitudes = torch.div(magnitudes, _unit(most), out=spare)
    return _Magnitudes(count, least, most, magnitudes.sum(), magnitudes.dot(magnitudes))


def _unit(most: Tensor) -> Tensor:
    return most.where(most > 0, 1.0)

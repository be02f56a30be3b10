"""Reduce values, and what they decode to, to a few float64 sums that can be added up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import backends, ops
from qcomm.formats import FLOAT32_MAX
from qcomm.ref.segment_table import FIELDS, FOLDS, SPREAD_STARTS, SPREADS, Magnitudes, Totals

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
    def of(cls, row: Sequence[float], in_units: bool) -> "Tally":
        """From a kernel's tally, which `segment_table.py` describes."""
        fields: dict[str, Any] = dict(zip(Totals._fields, row, strict=False))
        for name, start in zip(SPREADS, SPREAD_STARTS, strict=True):
            raw = Magnitudes(*row[start : start + SPREAD_STARTS.step])
            unit = 1.0 if in_units or not raw.most else raw.most
            total, squares = raw.total / unit, raw.squares / unit / unit
            fields[name] = Spread(raw.number, raw.least, raw.most, total, squares)
        fields["drift"] /= 1.0 if in_units else fields["error"].most or 1.0
        return cls(**fields)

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


class Sums(NamedTuple):
    """The tallies of some parameters, still on their device."""

    rows: Tensor
    in_units: bool


def reduce(
    values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float = FLOAT32_MAX
) -> Sums:
    """Tally each parameter in `table`, as `segment_table.py` describes. No GPU is waited for."""
    return Sums(_op(values.detach(), decoded, table, first, limit), _needs_units(values))


def fetch(sums: Sequence[Sums]) -> Iterator[Tally]:
    """All their tallies in order, which reach the host in one transfer."""
    if not sums:
        return iter(())
    rows = torch.cat([each.rows.to(sums[0].rows.device) for each in sums]).tolist()
    return map(Tally.of, rows, [each.in_units for each in sums for _ in range(len(each.rows))])


def _needs_units(values: Tensor) -> bool:
    """Sums and squares of narrower values fit in float64, and get their units on the host."""
    return values.dtype is torch.float64


def _tally(values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float) -> Tensor:
    _check(values, decoded, table)
    run = backends.kernels("tally", "tally", values).run
    rows = run(values, decoded, table, first, limit, None)
    return run(values, decoded, table, first, limit, rows) if _needs_units(values) else rows


def _fake(values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float) -> Tensor:
    _check(values, decoded, table)
    return values.new_empty(len(table) - 1, len(FOLDS), dtype=torch.float64)


def _check(values: Tensor, decoded: Tensor, table: Tensor) -> None:
    """All that bounds an access, since compiled kernels trust their arguments."""
    checks.floating("values", values)
    for name, rows in (("values", values), ("decoded", decoded)):
        if rows.dim() != 2 or not rows.numel() or (rows.stride(1) != 1 and rows.shape[1] > 1):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)} and strides {rows.stride()}; pass rows "
                "that have values, and a last stride of 1"
            )
    if (decoded.dtype, decoded.shape) != (torch.float32, values.shape):
        raise ValueError(
            f"decoded is {decoded.dtype} of shape {tuple(decoded.shape)}; pass float32 of shape "
            f"{tuple(values.shape)}"
        )
    is_table = (table.dtype, table.shape[1:]) == (torch.int64, (FIELDS,)) and len(table) > 1
    if not is_table or not table.is_contiguous():
        raise ValueError(
            f"table is {table.dtype} of shape {tuple(table.shape)} and strides {table.stride()}; "
            f"pass two or more contiguous rows of {FIELDS} torch.int64"
        )
    checks.same_device("decoded", decoded, "values", values)
    checks.same_device("table", table, "values", values)


# As an op, it is given plain memory whatever wraps or traces a tensor.
_op = ops.register(
    "tally(Tensor values, Tensor decoded, Tensor table, SymInt first, float limit) -> Tensor",
    _tally,
    _fake,
)

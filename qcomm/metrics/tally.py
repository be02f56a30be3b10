"""Summarize values and their decoded copies as a *tally*: float64 sums that can be merged."""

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
class MagnitudeStats:
    """Statistics of some magnitudes. The sums are relative to `largest`, to avoid overflow."""

    count: float = 0
    smallest: float = _INF
    largest: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "MagnitudeStats") -> "MagnitudeStats":
        largest = max(self.largest, other.largest)
        ours, theirs = self.rescaling(largest), other.rescaling(largest)
        return MagnitudeStats(
            self.count + other.count,
            min(self.smallest, other.smallest),
            largest,
            self.total * ours + other.total * theirs,
            self.squares * ours**2 + other.squares * theirs**2,
        )

    def rescaling(self, largest: float) -> float:
        """Return the factor that makes the sums relative to a new `largest`."""
        return self.largest / largest if largest else 0.0

    def summary(self, otherwise: float = _NAN) -> tuple[float, float, float]:
        """Return the minimum, mean and maximum, or `otherwise` for each if there are no values."""
        if not self.count:
            return otherwise, otherwise, otherwise
        return self.smallest, self.total / self.count * self.largest, self.largest


@dataclass(frozen=True)
class Tally:
    """The counts and sums behind a report. `a + b` covers the values of both."""

    numel: float = 0
    nans: float = 0
    infs: float = 0
    non_finite_outputs: float = 0
    overflows: float = 0  # values beyond the format's range
    lost: float = 0  # overflows that were finite and decoded to Inf or NaN
    low: float = _INF  # the range of the finite input
    high: float = -_INF
    drift: float = 0.0  # the sum of signed errors, divided by `error.largest`
    # The rest cover each value x and its decoded y where both are finite.
    signal: MagnitudeStats = MagnitudeStats()  # |x|
    error: MagnitudeStats = MagnitudeStats()  # |y - x|
    relative: MagnitudeStats = MagnitudeStats()  # |y - x| / |x|, where x is not zero
    underflows: MagnitudeStats = MagnitudeStats()  # |x|, where y is zero and x is not

    @classmethod
    def from_row(cls, row: Sequence[float], normalized: bool) -> "Tally":
        """Convert one row of the tally kernel's output, which `segment_table.py` describes."""
        fields: dict[str, Any] = dict(zip(Totals._fields, row, strict=False))
        for name, start in zip(SPREADS, SPREAD_STARTS, strict=True):
            raw = Magnitudes(*row[start : start + SPREAD_STARTS.step])
            unit = 1.0 if normalized or not raw.most else raw.most
            total, squares = raw.total / unit, raw.squares / unit / unit
            fields[name] = MagnitudeStats(raw.number, raw.least, raw.most, total, squares)
        fields["drift"] /= 1.0 if normalized else fields["error"].largest or 1.0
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
            sum(part.drift * part.error.rescaling(error.largest) for part in (self, other)),
            self.signal + other.signal,
            error,
            self.relative + other.relative,
            self.underflows + other.underflows,
        )


class DeviceTallies(NamedTuple):
    """The tally kernel's output, still on its device."""

    rows: Tensor  # one for each parameter
    normalized: bool  # whether the kernel has already divided the sums by the largest magnitude


def tally_segments(
    values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float = FLOAT32_MAX
) -> DeviceTallies:
    """Tally each parameter in `table`, as `segment_table.py` describes, without a host sync."""
    rows = _op(values.detach(), decoded, table, first, limit)
    return DeviceTallies(rows, _needs_normalizing(values))


def fetch(pending: Sequence[DeviceTallies]) -> Iterator[Tally]:
    """Copy the tallies to the host in one transfer, and return them in order."""
    if not pending:
        return iter(())
    rows = torch.cat([each.rows.to(pending[0].rows.device) for each in pending]).tolist()
    normalized = [each.normalized for each in pending for _ in range(len(each.rows))]
    return map(Tally.from_row, rows, normalized)


def _needs_normalizing(values: Tensor) -> bool:
    """Only float64 values can overflow a float64 sum of squares, and so need a second pass."""
    return values.dtype is torch.float64


def _tally(values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float) -> Tensor:
    _check(values, decoded, table)
    run = backends.kernels("tally", "tally", values).run
    rows = run(values, decoded, table, first, limit, None)
    return run(values, decoded, table, first, limit, rows) if _needs_normalizing(values) else rows


def _fake(values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float) -> Tensor:
    _check(values, decoded, table)
    return values.new_empty(len(table) - 1, len(FOLDS), dtype=torch.float64)


def _check(values: Tensor, decoded: Tensor, table: Tensor) -> None:
    """Check all that bounds a memory access, because compiled kernels trust their arguments."""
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


# A custom op receives plain tensors, even under a tensor subclass or while tracing.
_op = ops.register(
    "tally(Tensor values, Tensor decoded, Tensor table, SymInt first, float limit) -> Tensor",
    _tally,
    _fake,
)

"""The frozen records that measurements return."""

import dataclasses
import math
import numbers
from dataclasses import dataclass, field
from typing import Any, TypeVar

from qcomm.metrics.tally import Tally
from qcomm.metrics.text import counted, percent

_MIN_DB = -6160  # below this SNR, the relative error overflows a float


@dataclass(frozen=True, kw_only=True)
class ErrorStatistics:
    """How decoded values differ from the originals. docs/measuring-error.md defines each field.

    NaN and Inf in the input, and the groups that they spoil, are counted and otherwise left out.
    A finite value that overflows has an infinite error. A statistic of no values is NaN.
    """

    numel: int
    snr_db: float
    relative_l2_error: float
    max_abs_error: float
    mean_abs_error: float
    min_relative_error: float
    mean_relative_error: float
    max_relative_error: float
    bias: float
    underflow_ratio: float
    overflow_ratio: float
    nan_count: int
    inf_count: int
    non_finite_output_count: int
    min_value: float
    max_value: float

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain Python values."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = {
            "SNR": f"{self.snr_db:.2f} dB (relative L2 error {self.relative_l2_error:.3g})",
            "absolute error": f"mean {self.mean_abs_error:.3g}, max {self.max_abs_error:.3g}, "
            f"bias {self.bias:.3g}",
            "relative error": f"min {self.min_relative_error:.3g}, "
            f"mean {self.mean_relative_error:.3g}, max {self.max_relative_error:.3g}",
            "out of range": f"{percent(self.underflow_ratio)} became zero, "
            f"{percent(self.overflow_ratio)} overflowed or were clamped",
            "not finite": f"{self.nan_count:,} NaN and {self.inf_count:,} Inf in the input, "
            f"{self.non_finite_output_count:,} in the output",
            "input range": f"{self.min_value:.4g} to {self.max_value:.4g}",
        }
        return "\n".join([self._title(), *(f"  {key:<16}{text}" for key, text in lines.items())])

    def _title(self) -> str:
        return counted(self.numel, "value")


@dataclass(frozen=True, kw_only=True)
class ErrorReport(ErrorStatistics):
    """The error of one format, as `measure_error` returns it."""

    format: str
    bits_per_value: float  # the payload's size, including scales and padding

    def _title(self) -> str:
        return f"{super()._title()} as {self.format}, {self.bits_per_value:.4g} bits each"


@dataclass(frozen=True, kw_only=True)
class GradientReport(ErrorStatistics):
    """The error and the bytes of the gradients that one rank sent in one step."""

    bytes_sent: int
    bytes_saved: int

    def _title(self) -> str:
        return f"{super()._title()}, {self.bytes_sent:,} bytes sent, {self.bytes_saved:,} saved"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The measurements of one step, which a `Monitor` passes to its sinks.

    Attributes:
        total, parameters: the first quantization, of this rank's gradients or its node's sum.
        second_total, second_parameters: the second quantization, of this rank's share of an
            all-reduce's average. They are None and empty if there is no second quantization.
        overrides: a wider format for each parameter that overflowed or fell under `min_snr_db`.
    """

    step: int
    total: GradientReport
    parameters: dict[str, GradientReport]
    second_total: ErrorStatistics | None = None
    second_parameters: dict[str, ErrorStatistics] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from release 4212b55 have only `step`, `total` and `parameters`."""
        vars(self).update({"second_parameters": {}, "overrides": {}, **state})

    @property
    def snr_db(self) -> float:
        """The SNR of the first quantization, over all parameters."""
        return self.total.snr_db

    @property
    def combined_snr_db(self) -> float:
        """The SNR after both quantizations. It is an underestimate if ranks' gradients agree."""
        second = self.second_total
        if second is None or math.isnan(second.snr_db):
            return self.snr_db
        error = math.hypot(self.total.relative_l2_error, second.relative_l2_error)
        return -20 * math.log10(error) if error else math.inf

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain Python values."""
        return dataclasses.asdict(self)


_Report = TypeVar("_Report", bound=ErrorStatistics)


def from_tally(kind: type[_Report], tally: Tally, **more: Any) -> _Report:
    """Build a report of class `kind`. `more` holds the fields that it adds to `ErrorStatistics`."""
    signal, error = tally.signal, tally.error
    _, mean_abs, max_abs = error.summary()
    least, mean, most = tally.relative.summary(0.0 if error.count else math.nan)
    bias = tally.drift / error.count * error.largest if error.count else math.nan
    if tally.lost:
        snr_db, bias = -math.inf, math.nan
        mean_abs = max_abs = mean = most = math.inf
        least = tally.relative.smallest
    elif not error.largest:
        snr_db = math.inf if error.count else math.nan
    elif not signal.largest:  # an all-zero gradient, whose only error is from error feedback
        snr_db = math.nan
    else:
        snr_db = 20 * (math.log10(signal.largest) - math.log10(error.largest))
        snr_db += 10 * math.log10(signal.squares / error.squares)
    has_range = tally.low <= tally.high
    return kind(
        numel=int(tally.numel),
        snr_db=snr_db,
        relative_l2_error=math.inf if snr_db < _MIN_DB else 10 ** (-snr_db / 20),
        max_abs_error=max_abs,
        mean_abs_error=mean_abs,
        min_relative_error=least,
        mean_relative_error=mean,
        max_relative_error=most,
        bias=bias,
        underflow_ratio=tally.underflows.count / max(1, tally.numel),
        overflow_ratio=tally.overflows / max(1, tally.numel),
        nan_count=int(tally.nans),
        inf_count=int(tally.infs),
        non_finite_output_count=int(tally.non_finite_outputs),
        min_value=tally.low if has_range else math.nan,
        max_value=tally.high if has_range else math.nan,
        **more,
    )


def decibels(name: str, value: Any) -> float:
    """Validate the argument called `name`, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of decibels, such as 20, not {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} is NaN; pass a number of decibels, such as 20")
    return float(value)

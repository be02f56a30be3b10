"""Where a `Monitor` writes: a logger, a TensorBoard writer or any callable."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from qcomm.metrics.reports import GradientReport, Sample
from qcomm.metrics.text import percent

Sink = Callable[[Sample], object]

_SCALARS = (
    "snr_db",
    "max_abs_error",
    "bias",
    "underflow_ratio",
    "overflow_ratio",
    "nan_count",
    "inf_count",
    "bytes_sent",
    "bytes_saved",
)


def as_sink(sink: Any) -> Sink:
    if isinstance(sink, logging.Logger | logging.LoggerAdapter):
        return functools.partial(_log, sink)
    if hasattr(sink, "add_scalar"):
        return functools.partial(_write_scalars, sink)
    if callable(sink):
        return sink
    raise TypeError(
        f"a sink must be a logging.Logger, a TensorBoard SummaryWriter or a callable, not {sink!r}"
        "; give the interval by name, as in Monitor(every=100)"
    )


def _log(logger: logging.Logger | logging.LoggerAdapter, sample: Sample) -> None:
    """One line for the step at INFO, and one for each parameter at DEBUG."""
    snrs = {name: r.snr_db for name, r in sample.parameters.items() if not math.isnan(r.snr_db)}
    worst = min(snrs, key=snrs.__getitem__, default=None)
    lowest = "" if worst is None else f"; lowest SNR {snrs[worst]:.1f} dB in {worst!r}"
    logger.info("step %d: %s%s", sample.step, _line(sample.total), lowest)
    if logger.isEnabledFor(logging.DEBUG):
        for name, report in sample.parameters.items():
            logger.debug("step %d, %r: %s", sample.step, name, _line(report))


def _line(report: GradientReport) -> str:
    return (
        f"gradient SNR {report.snr_db:.1f} dB, underflow {percent(report.underflow_ratio)}, "
        f"overflow {percent(report.overflow_ratio)}, {report.nan_count + report.inf_count:,} not "
        f"finite, {report.bytes_sent:,} bytes sent, {report.bytes_saved:,} saved"
    )


def _write_scalars(writer: Any, sample: Sample) -> None:
    """TensorBoard folds tags by their first part, so each statistic gets a section."""
    for field in _SCALARS:
        writer.add_scalar(f"qcomm/{field}", getattr(sample.total, field), sample.step)
        for name, report in sample.parameters.items():
            writer.add_scalar(f"qcomm_{field}/{name}", getattr(report, field), sample.step)

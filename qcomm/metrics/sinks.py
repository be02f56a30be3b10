"""Write a `Monitor`'s samples to a logger, a TensorBoard writer or any callable.

Pickled monitors name `_log` and `_write_scalars`, so those must stay in this module.
"""

import functools
import logging
import math
import operator
from collections.abc import Callable
from typing import Any

from qcomm.metrics.reports import ErrorStatistics, GradientReport, Sample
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
    """Log one line for the step at INFO, and one for each parameter at DEBUG."""
    reports = [*sample.parameters.items(), *sample.second_parameters.items()]
    snrs = [(name, report.snr_db) for name, report in reports if not math.isnan(report.snr_db)]
    worst = min(snrs, key=operator.itemgetter(1), default=None)
    lowest = "" if worst is None else f"; lowest SNR {worst[1]:.1f} dB in {worst[0]!r}"
    both = f", {sample.combined_snr_db:.1f} dB in all" if sample.second_total else ""
    line = _line(sample.total, sample.second_total)
    logger.info("step %d: %s%s%s", sample.step, line, both, lowest)
    if logger.isEnabledFor(logging.DEBUG):
        for name, report in sample.parameters.items():
            line = _line(report, sample.second_parameters.get(name))
            logger.debug("step %d, %r: %s", sample.step, name, line)


def _line(report: GradientReport, second: ErrorStatistics | None) -> str:
    again = f"; second rounding {second.snr_db:.1f} dB" if second else ""
    return (
        f"gradient SNR {report.snr_db:.1f} dB, underflow {percent(report.underflow_ratio)}, "
        f"overflow {percent(report.overflow_ratio)}, {report.nan_count + report.inf_count:,} not "
        f"finite, {report.bytes_sent:,} bytes sent, {report.bytes_saved:,} saved{again}"
    )


def _write_scalars(writer: Any, sample: Sample) -> None:
    """Write a sample. TensorBoard groups tags by prefix, so each statistic gets a section."""
    for field in _SCALARS:
        writer.add_scalar(f"qcomm/{field}", getattr(sample.total, field), sample.step)
        for name, report in sample.parameters.items():
            writer.add_scalar(f"qcomm_{field}/{name}", getattr(report, field), sample.step)
    if sample.second_total:
        writer.add_scalar("qcomm/combined_snr_db", sample.combined_snr_db, sample.step)
        writer.add_scalar("qcomm/second_snr_db", sample.second_total.snr_db, sample.step)
        for name, second in sample.second_parameters.items():
            writer.add_scalar(f"qcomm_second_snr_db/{name}", second.snr_db, sample.step)

"""Measure the error that a format causes: in a tensor, a checkpoint or a live run."""

from qcomm.metrics.compare import Comparison, compare_formats
from qcomm.metrics.measure import measure_error
from qcomm.metrics.monitor import Monitor
from qcomm.metrics.reports import ErrorReport, GradientReport, Sample

__all__ = [
    "Comparison",
    "ErrorReport",
    "GradientReport",
    "Monitor",
    "Sample",
    "compare_formats",
    "measure_error",
]

"""What `quantize_utils.measure_fp16_quant_error` logs."""

import logging

from torch import Tensor

from qcomm.formats import get_format
from qcomm.metrics.measure import check_measurable, round_trip
from qcomm.metrics.reports import ErrorStatistics, from_tally

logger = logging.getLogger("qcomm.quantize_utils")  # where users import the function from
_FP16 = get_format("fp16", clamp=True)


def log_fp16_error(x: Tensor) -> None:
    check_measurable("input_tensor", x)
    if not logger.isEnabledFor(logging.INFO):
        return
    tally = round_trip(x, _FP16)
    report, numel = from_tally(ErrorStatistics, tally), max(1, tally.numel)
    smallest, _, largest = tally.signal.summary()
    logger.info("NaN in the input: count=%d ratio=%s", tally.nans, tally.nans / numel)
    logger.info(
        "finite input: min=%s max=%s min_abs=%s max_abs=%s",
        *(report.min_value, report.max_value, smallest, largest),
    )
    nans = tally.non_finite_outputs  # clamping leaves no Inf
    logger.info("NaN in fp16: count=%d ratio=%s", nans, nans / numel)
    logger.info("fp16 absolute error: min=%s mean=%s max=%s", *tally.error.summary())
    logger.info(
        "fp16 relative error: min=%s mean=%s max=%s",
        *(report.min_relative_error, report.mean_relative_error, report.max_relative_error),
    )
    if tally.underflows.count:
        logger.info(
            "underflow to zero in fp16: ratio=%s min_abs=%s mean_abs=%s max_abs=%s",
            *(report.underflow_ratio, *tally.underflows.summary()),
        )
    if tally.overflows:
        logger.info("clamped to fp16's range: ratio=%s", report.overflow_ratio)

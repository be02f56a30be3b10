"""What the guide recommends, and how measurements become the hooks' `overrides`."""

import glob
from collections import defaultdict
from collections.abc import Mapping

from qcomm.formats import Format, get_format
from qcomm.metrics.reports import ErrorStatistics

# The hooks' format when none is given: the fewest bits within 0.1% of fp32's loss in the study.
DEFAULT_SCHEDULE = {0: "rot8", 16: "rot5"}
# The default's two neighbours, and an SNR that the first just gives most tensors.
FIRST, SECOND, FIRST_SNR_DB = "rot6", "rot4", 31.0

_DB_PER_BIT = 6.0
_ROT_SHORTFALL_DB = 3.1  # rot's SNR is at least its bits' worth less this, on most data
_BF16_DB = 53.0


def wider_format(fmt: Format, report: ErrorStatistics, min_snr_db: float) -> Format | None:
    """The cheapest that should mend an overflow or a low SNR in `fmt`, if there is either."""
    if not report.overflow_ratio and not report.snr_db < min_snr_db:
        return None
    if not report.overflow_ratio:
        # One rot format's SNR says what another's will be. Other formats fail in their own ways.
        at_no_bits = -_ROT_SHORTFALL_DB
        if fmt.codec == "rot":
            at_no_bits = min(at_no_bits, report.snr_db - _DB_PER_BIT * fmt.code_bits)
        for bits in range(fmt.code_bits + 1, 9):
            if at_no_bits + _DB_PER_BIT * bits >= min_snr_db:
                return get_format(f"rot{bits}")
    if fmt.name not in ("bf16", "fp32") and min_snr_db <= _BF16_DB:
        return get_format("bf16")
    return None if fmt.name == "fp32" else get_format("fp32")


def as_patterns(formats: Mapping[str, str], usual: str) -> dict[str, str]:
    """The `overrides` that give each name its format, where that is not the `usual` one.

    A pattern is the shortest ending that no name of another format has. So it covers every layer
    that is alike, and leaves out what a checkpoint puts before a parameter's name.
    """
    by_ending = defaultdict[str, set[str]](set)
    for name, format in formats.items():
        for ending in _endings(name):
            by_ending[ending].add(format)
    exact, patterns = {}, {}
    for name, format in formats.items():
        if format != usual:
            own = [ending for ending in _endings(name) if len(by_ending[ending]) == 1]
            if own:
                patterns[f"*.{glob.escape(own[0])}"] = format
            else:
                exact[glob.escape(name)] = format
    return exact | patterns


def _endings(name: str) -> list[str]:
    """Shortest first."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]

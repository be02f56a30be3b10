"""The formats that docs/choosing-a-format.md recommends, and `overrides` from measurements."""

import glob
from collections import defaultdict
from collections.abc import Mapping

from qcomm.formats import Format, get_format
from qcomm.metrics.reports import ErrorStatistics

# The hooks' default. rot5 is the narrowest format within 0.1% of fp32's loss in the accuracy study.
DEFAULT_SCHEDULE = {0: "rot8", 16: "rot5"}
HOOK_FORMAT = DEFAULT_SCHEDULE[max(DEFAULT_SCHEDULE)]  # after the warm-up
SAFE_FORMAT = "rot6"  # where `qcomm report` starts, since it cannot tell gradients from weights
SAFE_SNR_DB = 31.0  # just under what SAFE_FORMAT gives most tensors
NARROW_FORMAT = "rot4"  # for gradients, if the network is still the limit

_DB_PER_BIT = 6.0
_ROT_SHORTFALL_DB = 3.1  # on most data, a rot format gives at least 6 dB per bit, minus this
_BF16_DB = 53.0  # the highest target that bf16 is trusted to meet


def wider_format(fmt: Format, report: ErrorStatistics, min_snr_db: float) -> Format | None:
    """Return the cheapest format that should cure an overflow or a low SNR in `fmt`, or None."""
    if not report.overflow_ratio and not report.snr_db < min_snr_db:
        return None
    if not report.overflow_ratio:
        # The SNR of one rot format predicts the others'. Another codec's SNR does not.
        intercept_db = -_ROT_SHORTFALL_DB
        if fmt.codec == "rot":
            intercept_db = min(intercept_db, report.snr_db - _DB_PER_BIT * fmt.code_bits)
        for bits in range(fmt.code_bits + 1, 9):
            if intercept_db + _DB_PER_BIT * bits >= min_snr_db:
                return get_format(f"rot{bits}")
    if fmt.name not in ("bf16", "fp32") and min_snr_db <= _BF16_DB:
        return get_format("bf16")
    return None if fmt.name == "fp32" else get_format("fp32")


def as_patterns(formats: Mapping[str, str], usual: str) -> dict[str, str]:
    """Return `overrides` for the names whose format is not the `usual` one.

    Each pattern is the shortest dotted suffix that no name with another format shares. It thus
    covers similar layers, and omits the prefix that a checkpoint adds to a parameter's name.
    """
    by_suffix = defaultdict[str, set[str]](set)
    for name, format in formats.items():
        for suffix in _suffixes(name):
            by_suffix[suffix].add(format)
    exact, patterns = {}, {}
    for name, format in formats.items():
        if format != usual:
            own = [suffix for suffix in _suffixes(name) if len(by_suffix[suffix]) == 1]
            if own:
                patterns[f"*.{glob.escape(own[0])}"] = format
            else:
                exact[glob.escape(name)] = format
    return exact | patterns


def _suffixes(name: str) -> list[str]:
    """Return the dotted suffixes of `name`, shortest first."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]

"""The scalars that a trainer's own logger gets. Reading them never makes the host wait."""

import time
from typing import NamedTuple

from qcomm.comm import meter


class _Reading(NamedTuple):
    sent: int
    plain: int
    seconds: float
    clock: float


def _read() -> _Reading:
    return _Reading(
        meter.total.sent, meter.total.plain, meter.stopwatch.seconds(), time.perf_counter()
    )


class Log:
    """Measures from when it is made. `sent_before` are the bytes of the run that this resumes."""

    def __init__(self, sent_before: int = 0) -> None:
        meter.stopwatch.is_on = True
        self._sent_before = sent_before
        self._first = self._last = _read()

    def scalars(self) -> dict[str, float]:
        """Return two totals, and two ratios since the last call; nothing if nothing was sent."""
        now, first, last = _read(), self._first, self._last
        if now.sent == last.sent:
            return {}
        self._last = now
        return {
            "qcomm/bytes_sent": self._sent_before + now.sent - first.sent,
            "qcomm/times_fewer_bytes": (now.plain - last.plain) / (now.sent - last.sent),
            "qcomm/communication_seconds": now.seconds - first.seconds,
            "qcomm/communication_share": (now.seconds - last.seconds) / (now.clock - last.clock),
        }

"""What this process has sent through qcomm, and how long that took, for logs and `qcomm run`.

Unlike a hook's own counters, these cover all hooks and regions, and no checkpoint restores them.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from qcomm.comm.traffic import ByteCount

_Result = TypeVar("_Result")

total = ByteCount()  # the hooks' gradients and weights, and the regions' gradients
left_to_torch = ByteCount()  # the part of `total` that a hook counted, but did not send itself


class Metered(ByteCount):
    """A count that also adds to `total`."""

    def add(self, sent: int, plain: int) -> None:
        super().add(sent, plain)
        total.add(sent, plain)

    def add_torchs(self, sent: int, plain: int) -> None:
        """Count a gather that torch runs."""
        self.add(sent, plain)
        left_to_torch.add(sent, plain)


class Stopwatch:
    """Adds up the time of lanes' jobs, once `is_on` is set.

    On a GPU, events around each job measure its stream. A job counts only once it has finished
    there, so the host never waits. Time in which jobs overlap counts once.
    """

    def __init__(self) -> None:
        self.is_on, self._seconds = False, 0.0
        self._pending: collections.deque[tuple[torch.Event, torch.Event]] = collections.deque()
        self._counted_until: dict[torch.device, torch.Event] = {}
        self._lock = threading.Lock()

    def seconds(self) -> float:
        with self._lock:
            while self._pending and self._pending[0][1].query():
                start, end = self._pending.popleft()
                until = self._counted_until.get(end.device, start)
                milliseconds = min(start.elapsed_time(end), until.elapsed_time(end))
                if milliseconds > 0:
                    self._seconds += milliseconds / 1000
                    self._counted_until[end.device] = end
            return self._seconds

    def run(self, job: Callable[[Any], _Result], device: torch.device, lane: Any) -> _Result:
        if device.type != "cuda":
            began, result = time.perf_counter(), job(lane)
            with self._lock:
                self._seconds += time.perf_counter() - began
            return result
        if torch.cuda.is_current_stream_capturing():  # a captured event has no time
            return job(lane)
        stream = torch.accelerator.current_stream(device.index)
        start = stream.record_event(torch.Event(device, enable_timing=True))
        result = job(lane)
        self._pending.append((start, stream.record_event(torch.Event(device, enable_timing=True))))
        self.seconds()  # frees the events of finished jobs
        return result


stopwatch = Stopwatch()

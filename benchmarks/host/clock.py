"""Time the host alone: the calling thread's CPU time, with backward on that thread too."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.timing import print_table, verdict

ROUNDS = 30
RUNS = 3  # in a row, since the first finds the processor's caches cold
WARM_UP = 12  # DDP times its first ten steps

Timer = Callable[[], float]  # runs something, and gives the seconds for one call


class Row(NamedTuple):
    name: str
    rival: str
    most: float | None  # the target, as a multiple of the rival's time
    timers: Callable[[], tuple[Timer, Timer]]  # makes qcomm's, and the rival's


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0

    def start(self, *_: object) -> None:
        self._seconds -= time.thread_time()

    def stop(self, *_: object) -> None:
        self._seconds += time.thread_time()

    def during(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.start()
        result = function(*args, **kwargs)
        self.stop()
        return result

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def timer(call: Callable[[], object], calls: int) -> Timer:
    """Keep `calls` so few that a GPU's queue, of about a thousand launches, cannot fill."""

    def seconds() -> float:
        start = time.thread_time()
        for _ in range(calls):
            call()
        return (time.thread_time() - start) / calls

    return seconds


def best(timers: Sequence[Timer], device: str) -> list[float]:
    """Each timer's best. They take turns, and each run starts on an idle GPU."""

    def run(timer: Timer) -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return timer()

    with torch.autograd.set_multithreading_enabled(False):
        for timer in list(timers) * WARM_UP:
            run(timer)
        rounds = [[min(run(timer) for _ in range(RUNS)) for timer in timers] for _ in range(ROUNDS)]
    return [min(column) for column in zip(*rounds, strict=True)]


def report(rows: Iterable[Row], device: str, words: Sequence[str]) -> None:
    """Print the rows whose names hold any of `words`, or else all."""
    lines = []
    for row in rows:
        if not words or any(word in row.name for word in words):
            ours, theirs = best(row.timers(), device)
            ratio = ours / theirs
            target = [f"{row.most:g}", verdict(ratio <= row.most)] if row.most else ["none", ""]
            times = [f"{ours * 1e6:.1f}", row.rival, f"{theirs * 1e6:.1f}"]
            lines.append([row.name, *times, f"{ratio:.1f}", *target])
    print_table(["Call", "µs", "torch's", "µs", "Ratio", "At most", "Verdict"], lines)

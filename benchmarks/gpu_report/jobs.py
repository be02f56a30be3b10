"""Run commands side by side, show their lines as they come, and end them at a deadline."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Job:
    name: str
    command: list[str]
    cores: int = 1
    patience: float = math.inf  # seconds without output, after which it is taken to hang
    environment: dict[str, str] = field(default_factory=dict)
    wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    ended: Callable[["Job"], bool | None] = lambda job: None  # True asks for another process
    lines: list[str] = field(default_factory=list)
    status: int | None = None  # None unless it ended by itself
    hangs: bool = False
    seconds: float = 0


class _Running:
    """Output goes through a file, since a pipe would stay open in any process left behind."""

    def __init__(self, job, prefix):
        self.job, self._prefix, self._start = job, prefix, time.monotonic()
        self._log, self._shown = tempfile.TemporaryFile("ab+"), 0  # noqa: SIM115
        self._heard = self._start
        self._process = subprocess.Popen(
            job.command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job.environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def is_over(self):
        self.job.hangs = time.monotonic() > self._heard + self.job.patience
        return self._process.poll() is not None or self.job.hangs

    def show(self, all_of_it=False):
        new = os.pread(self._log.fileno(), 2**24, self._shown)
        new = new if all_of_it else new[: new.rfind(b"\n") + 1]
        self._shown += len(new)
        for line in new.decode(errors="replace").splitlines():
            self._heard = time.monotonic()
            self.job.lines.append(line)
            print(self._prefix + line, flush=True)

    def end(self):
        """With every process that it started. One stuck in the GPU's driver is left behind."""
        self.job.status = self._process.poll()
        self.job.seconds = time.monotonic() - self._start
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.terminate()  # torchrun then ends its ranks, which are in other groups
            self._process.wait(1)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.show(all_of_it=True)
        self._log.close()
        return self.job.ended(self.job)


def run(jobs, cores, deadline, progress=lambda: None):
    """Start them in order as cores come free. `progress` is called every half minute."""
    waiting, running, last = list(jobs), [], time.monotonic()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            free = cores - sum(each.job.cores for each in running)
            if waiting and (waiting[0].cores <= free or not running):
                job = waiting.pop(0)
                if job.wanted():
                    running.append(_Running(job, f"[{job.name}] " * (len(jobs) > 1)))
                continue
            time.sleep(0.05)
            for each in list(running):
                each.show()
                if each.is_over():
                    running.remove(each)
                    if each.end():
                        waiting.insert(0, each.job)
            if time.monotonic() > last + 30:
                last = time.monotonic()
                progress()
    finally:
        for each in running:
            each.end()


def usable_cores():
    """A container may have fewer cores than its machine."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

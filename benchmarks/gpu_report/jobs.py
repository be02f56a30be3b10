"""Run commands side by side, show their lines as they come, and end them at a deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

AGAIN = 75  # the exit status of a job that wants a new process


@dataclass
class Job:
    name: str
    command: list[str]
    cores: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    lines: list[str] = field(default_factory=list)
    status: int | None = None  # None unless it ended by itself
    seconds: float | None = None  # None unless it started

    @property
    def fault(self):
        if self.seconds is None:
            return "no time was left to start it"
        if self.status is None:
            return "stopped, out of time"
        return f"exit status {self.status}" if self.status else ""


class _Running:
    """Output goes through a file, since a pipe would stay open in any process left behind."""

    def __init__(self, job, prefix):
        self.job, self._prefix, self._start = job, prefix, time.monotonic()
        self._log, self._shown = tempfile.TemporaryFile("ab+"), 0  # noqa: SIM115
        job.status = None
        self.process = subprocess.Popen(
            job.command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job.environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def show(self, all_of_it=False):
        new = os.pread(self._log.fileno(), 2**24, self._shown)
        new = new if all_of_it else new[: new.rfind(b"\n") + 1]
        self._shown += len(new)
        for line in new.decode(errors="replace").splitlines():
            self.job.lines.append(line)
            print(self._prefix + line, flush=True)

    def end(self):
        """With every process that it started. One stuck in the GPU's driver is not waited for."""
        self.job.status = self.process.poll()
        self.job.seconds = time.monotonic() - self._start
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.show(all_of_it=True)
        self._log.close()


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
            time.sleep(0.1)
            for each in list(running):
                each.show()
                if each.process.poll() is not None:
                    running.remove(each)
                    each.end()
                    if each.job.status == AGAIN:
                        waiting.insert(0, each.job)
            if time.monotonic() > last + 30:
                last = time.monotonic()
                progress()
    finally:
        for each in running:
            each.end()

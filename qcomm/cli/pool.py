"""Ranks on this machine that run one function after another, each with a time limit.

The parent process is no rank, so it can end ranks that hang in a collective.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from qcomm.cli import launch

# Takes the placement, the rank and the store's URL, makes the default group and returns the device.
Join = Callable[[launch.Placement, int, str], torch.device]

_SECONDS_TO_START = 60
_SECONDS_TO_END = 15


class RanksFailed(Exception):
    """A rank raised, died or hung."""


class Pool:
    """Processes that share a default process group.

    They start on first use. A failure may leave them out of step, so it ends them all, and the
    next call starts new ones. `start_method` must not be "fork", which CUDA does not survive.
    """

    def __init__(
        self,
        placement: launch.Placement,
        join: Join = launch.join_on_loopback,
        start_method: str = "spawn",
    ) -> None:
        self.placement = placement
        self.failures = 0
        self._join = join
        self._context: Any = multiprocessing.get_context(start_method)
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def run(
        self, function: Callable[[torch.device], Any], seconds: float, *, may_die: bool = False
    ) -> list[Any]:
        """Call `function` with each rank's device, and return the results in order of rank.

        A rank that raises or takes too long prints its stack to stderr. With `may_die`, a rank
        whose process ends in time has the result None, and the others are ended after the call.

        Raises:
            RanksFailed: A rank raised, died or gave no answer in `seconds`.
        """
        try:
            if not self.is_running:
                self._start()
                self._gather(max(_SECONDS_TO_START, seconds), may_die=False)
            for pipe in self._pipes:
                pipe.send((function, seconds))
            results = self._gather(seconds, may_die)
        except (RanksFailed, OSError) as error:
            self.failures += 1
            self.kill()
            raise RanksFailed(error) from None
        except BaseException:  # such as Ctrl-C
            self.kill()
            raise
        if may_die:
            self.kill()
        return results

    def close(self) -> None:
        """Let the ranks destroy their process group and exit. Kill any that take too long."""
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(_SECONDS_TO_END)
        self.kill()

    def kill(self) -> None:
        """End the ranks at once."""
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(10)
            pipe.close()
        if self._folder is not None:
            self._folder.cleanup()
        self._pipes, self._processes, self._folder = [], [], None

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(len(self.placement.devices)):
            ours, theirs = self._context.Pipe()
            args = (self._join, self.placement, rank, store, theirs)
            process = self._context.Process(target=_serve, args=args)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _gather(self, seconds: float, may_die: bool) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            # The 2 extra seconds let a rank that hangs print its stack.
            ready = multiprocessing.connection.wait(waiting, deadline + 2 - time.monotonic())
            rank = self._pipes.index((ready or waiting)[0])
            try:
                fault, results[rank] = self._pipes[rank].recv() if ready else ("hung", None)
            except EOFError:
                if may_die and time.monotonic() < deadline:
                    results[rank] = None
                    continue
                self._processes[rank].join(5)
                fault = f"ended with status {self._processes[rank].exitcode}"
            if fault:
                late = time.monotonic() >= deadline
                fault = f"no answer in {seconds:g} seconds" if late else fault
                raise RanksFailed(f"rank {rank}: {fault}")
        return [results[rank] for rank in sorted(results)]


def _serve(join: Join, placement: launch.Placement, rank: int, store: str, pipe: Any) -> None:
    """Be one rank. Each reply is (fault, result), where the fault is "" on success."""
    faulthandler.enable()
    try:
        device = join(placement, rank, store)
        pipe.send(("", None))
        while True:
            try:
                function, seconds = pipe.recv()
            except EOFError:
                break
            faulthandler.dump_traceback_later(seconds, exit=True)
            result = function(device)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(("", result))
    except Exception as error:
        sys.stderr.write(traceback.format_exc())  # in one write, or the ranks' lines would mix
        pipe.send((f"{type(error).__name__}: {error}", None))
        # Stay alive until the parent kills the ranks. A peer that lost its connection to this rank
        # would fail too, and the parent might report that error in place of the cause.
        pipe.poll(10)
        os._exit(1)
    # NCCL's teardown waits for the peers, so it needs a time limit too.
    faulthandler.dump_traceback_later(_SECONDS_TO_END, exit=True)
    dist.destroy_process_group()

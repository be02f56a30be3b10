"""Ranks that run one function after another, watched from outside, so that none can hang us."""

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
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qcomm.cli import launch

_Result = TypeVar("_Result")

_STARTING, _ENDING = 60, 15  # seconds


class RanksFailed(Exception):
    """A rank raised, died or hung."""


class Pool:
    """The ranks start on first use. A failure may leave them out of step, so it ends them all."""

    def __init__(self, placement: launch.Placement) -> None:
        self._placement = placement
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._folder = tempfile.TemporaryDirectory()
        self.failures = 0

    def run(self, function: Callable[[torch.device], _Result], seconds: float) -> list[_Result]:
        """Each rank's result. One that fails or takes too long prints its stack to stderr."""
        try:
            if not self._pipes:
                self._start()
                self._gather(max(_STARTING, seconds))
            for pipe in self._pipes:
                pipe.send((function, seconds))
            return self._gather(seconds)
        except (RanksFailed, OSError) as error:
            self.failures += 1
            self._stop()
            raise RanksFailed(error) from None
        except BaseException:  # such as Ctrl-C
            self._stop()
            raise

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(_ENDING)
        self._stop()
        self._folder.cleanup()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        store = Path(self._folder.name, f"store-{self.failures}").as_uri()
        for rank in range(len(self._placement.devices)):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._placement, rank, store, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _gather(self, seconds: float) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline + 2 - time.monotonic())
            rank = self._pipes.index((ready or waiting)[0])
            try:
                fault, results[rank] = self._pipes[rank].recv() if ready else ("hung", None)
            except EOFError:
                self._processes[rank].join(5)
                fault = f"ended with status {self._processes[rank].exitcode}"
            if fault:
                late = time.monotonic() >= deadline
                fault = f"no answer in {seconds:g} seconds" if late else fault
                raise RanksFailed(f"rank {rank}: {fault}")
        return [results[rank] for rank in sorted(results)]

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(10)
            pipe.close()
        self._pipes, self._processes = [], []


def _serve(placement: launch.Placement, rank: int, store: str, pipe: Any) -> None:
    faulthandler.enable()
    try:
        device = launch.join_on_loopback(placement, rank, store)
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
        sys.stderr.write(traceback.format_exc())  # at once, or the ranks' lines would mix
        pipe.send((f"{type(error).__name__}: {error}", None))
        pipe.poll(10)  # until the parent ends us, so that no peer's complaint reaches it first
        os._exit(1)
    faulthandler.dump_traceback_later(_ENDING, exit=True)  # NCCL's teardown waits for the peers
    dist.destroy_process_group()

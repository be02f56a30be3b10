"""Work through a list of runs on real ranks, which stay alive from one run to the next."""

import itertools
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.accuracy import results, training
from benchmarks.accuracy.results import Run
from benchmarks.accuracy.workloads import WORKLOADS
from qcomm.cli import launch


def run_missing(runs: Sequence[Run], path: Path, seconds: float = math.inf) -> int:
    """Add to `path` the runs that it lacks, at least one, and say how many are still left."""
    deadline, done = time.time() + seconds, results.read(path)
    missing = [run for run in runs if run not in done]
    for name, group in itertools.groupby(missing, lambda run: run.workload):
        launch.start_ranks(WORKLOADS[name].ranks, _rank, list(group), path, deadline)
        if math.isfinite(seconds):  # other ranks would spend what is left on starting
            break
    return len(set(runs) - set(results.read(path)))


def _rank(device: torch.device, runs: Sequence[Run], path: Path, deadline: float) -> None:
    torch.set_num_threads(1)  # the order of sums, and so the result, depends on it
    workload = WORKLOADS[runs[0].workload]()
    for run in runs:
        start = time.time()
        outcome = training.train(workload, run.recipe, run.seed)
        taken = time.time() - start
        if dist.get_rank() == 0:
            results.append(path, run, outcome._asdict())
            print(*run, f"loss {outcome.validation:.5f}", f"{taken:.0f} s", sep=", ", flush=True)
        stop = [time.time() + taken > deadline]
        dist.broadcast_object_list(stop)
        if stop[0]:
            return

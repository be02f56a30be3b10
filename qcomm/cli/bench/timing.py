"""Time calls that all ranks make together. Every rank gets the same figures."""

import random
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

Call = Callable[[], object]

_FEWEST_ROUNDS = 3
_RUN_SECONDS = 0.05  # a run this long hides the ranks' uneven start


def take_turns(
    calls: Mapping[str, Call],
    device: torch.device,
    rounds: int,
    budget: float,
    reset: Call = lambda: None,
    most_in_a_row: int = 1,
) -> dict[str, list[float]]:
    """Return each rival's seconds per call in each round, on the slowest rank.

    In its turn a rival gets an untimed `reset`, and makes a run of calls back to back. It leaves
    after three rounds once it has used `budget` seconds.
    """

    def finish() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def run(call: Call, count: int) -> float:
        reset()
        finish()
        dist.barrier()
        finish()
        start = time.perf_counter()
        for _ in range(count):
            call()
        finish()
        seconds = torch.tensor(time.perf_counter() - start, device=device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item() / count

    counts = dict.fromkeys(calls, 1)
    for name, call in calls.items():
        seconds = run(call, 1)  # compiles kernels, opens connections and allocates
        if most_in_a_row > 1:
            seconds = run(call, 1)
        counts[name] = max(1, min(most_in_a_row, int(_RUN_SECONDS / seconds)))

    times: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)  # or one rival would always find the caches cold
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            if len(times[name]) < _FEWEST_ROUNDS or sum(times[name]) * counts[name] < budget:
                times[name].append(run(calls[name], counts[name]))
    return times

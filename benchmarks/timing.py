"""How the benchmarks time things and print them."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from qcomm.metrics.text import table

_BALLAST_BYTES = 2**30
_MOST_FILLS = 256  # with a batch, these stay within what CUDA queues before a launch blocks


class Timing(NamedTuple):
    seconds: float  # for one call
    includes_host: bool  # whether the device may have waited for a launch


def best_seconds(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device | str = "cpu",
    rounds: int = 40,
    calls: int = 1,
    budget: float = 1.0,
) -> dict[str, float]:
    """The best time per call of each rival.

    A shared machine's speed drifts, so the rivals take turns. Each first runs once untimed, to
    compile and to touch its buffers. A slow one leaves after three rounds once it has used
    `budget` seconds.
    """
    on_gpu = torch.device(device).type == "cuda"
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for call in rivals.values():
        call()
    for _ in range(rounds):
        for name, call in rivals.items():
            if len(times[name]) >= 3 and sum(times[name]) > budget:
                continue
            finish()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            finish()
            times[name].append(time.perf_counter() - start)
    return {name: min(taken) / calls for name, taken in times.items()}


def kernel_timings(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    rounds: int = 7,
    calls: int = 10,
) -> dict[str, Timing]:
    """On a GPU, each rival's median time between CUDA events, over batches of calls.

    A batch queues behind enough other work that the GPU starts it only once the host has launched
    all of it. So the host's time does not count, unless the rival itself waits for the GPU.
    """
    if torch.device(device).type != "cuda":
        best = best_seconds(rivals, device, rounds)
        return {name: Timing(seconds, True) for name, seconds in best.items()}

    ballast = torch.empty(_BALLAST_BYTES // 4, device=device)
    fills = dict.fromkeys(rivals, 4)

    def batch(name: str) -> Timing:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(fills[name]):
            ballast.zero_()
        start.record()
        for _ in range(calls):
            rivals[name]()
        stop.record()
        began_early = start.query()
        stop.synchronize()
        if began_early and fills[name] < _MOST_FILLS:
            fills[name] *= 2
            return batch(name)
        return Timing(start.elapsed_time(stop) / 1e3 / calls, began_early)

    with torch.cuda.device(device):
        for call in rivals.values():
            call()
        taken = [{name: batch(name) for name in rivals} for _ in range(rounds)]
    return {name: statistics.median_low(each[name] for each in taken) for name in rivals}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, ready to paste into the docs."""
    cells = [["", *map(str, row), ""] for row in [header, ["---"] * len(header), *rows]]
    print(*map(str.lstrip, table(cells, between=" | ")), "", sep="\n", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"

"""How the benchmarks time things and print them."""

import time
from collections.abc import Callable, Mapping, Sequence

import torch

from qcomm.metrics.text import table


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


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, ready to paste into the docs."""
    cells = [["", *map(str, row), ""] for row in [header, ["---"] * len(header), *rows]]
    print(*map(str.lstrip, table(cells, between=" | ")), "", sep="\n", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"

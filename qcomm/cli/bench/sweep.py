"""Time and check each collective at growing sizes. The results are the dicts that `--json` prints.

Every decision rests on figures that all ranks share, so the ranks make the same calls.
"""

import contextlib
import functools
import math
import socket
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import qcomm
from qcomm.cli import launch
from qcomm.cli.bench import text
from qcomm.cli.bench.collectives import Collective
from qcomm.cli.bench.timing import Call, take_turns
from qcomm.cli.bench.truth import WINDOW, Truth
from qcomm.formats import Format, round_up
from qcomm.interception.estimates import WORTHWHILE
from qcomm.interception.probes import EFFICIENCY, measure_link

_ROUNDS, _BUDGET_SECONDS = 15, 0.3  # for each rival at each size
# Each all-reduce in a run multiplies the values by the number of ranks. Ten stay finite in bf16 on
# 4,096 ranks.
_MOST_IN_A_ROW = 10
# Input and output take twice the size, and qcomm's scratch up to ten times, in the format fp32.
_MEMORY_IN_SIZES = 12


class Plan(NamedTuple):
    collectives: Sequence[Collective]
    formats: Sequence[Format]
    sizes: Sequence[int]  # in bytes, ascending
    max_seconds: float = 1.0  # for one call


def link_gbits(device: torch.device) -> float:
    """Measure the link's speed, packet headers included, as the profile states it."""
    return measure_link(device) * 8 / 1e9 / EFFICIENCY


def run_sweep(device: torch.device, plan: Plan, say: Callable[[str], None]) -> dict[str, Any]:
    """Return the whole report, and `say` each part as soon as it is known. This is a collective."""
    # Imported here, so that the other commands run from a checkout that has only torch.
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    ranks = dist.get_world_size()
    sizes = sorted({round_up(size, 2 * WINDOW * ranks) for size in plan.sizes})
    report: dict[str, Any] = {
        "versions": {"qcomm": qcomm.__version__, "torch": str(torch.__version__)},
        "backend": str(dist.get_backend()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": ranks,
        "nodes": len(launch.nodes()),
        "link_gbits": link_gbits(device),
        "collectives": {},
    }
    say(text.heading(report))
    truth, largest = Truth(device), largest_size(device)
    with tqdm(
        total=len(plan.collectives) * len(sizes),
        disable=True if dist.get_rank() else None,  # None draws only on a terminal
        leave=False,
        bar_format="{l_bar}{bar}| {n}/{total} sizes, {elapsed}",
    ) as bar:
        for collective in plan.collectives:
            rows: list[dict[str, Any]] = []
            for size in sizes:
                if stopped := _obstacle(size, rows, largest, plan.max_seconds):
                    break
                bar.set_description(f"{collective.name} {text.size(size)}")
                rows.append(_measure(collective, size, plan.formats, truth, device))
                bar.update()
            bar.update(len(sizes) - len(rows))
            report["collectives"][collective.name] = result = {"sizes": rows, "stopped": stopped}
            bar.clear()
            say(text.results(collective.name, result))

    results = report["collectives"].values()
    report["passed"] = not any(text.failures(each["sizes"]) for each in results)
    for name, result in report["collectives"].items():
        trusted = result["sizes"] if report["passed"] else []
        result["pays_from"] = {str(fmt): pays_from(trusted, str(fmt)) for fmt in plan.formats}
        result["caveat"] = text.caveat(name, report)
    say(text.verdicts(report))
    return report


def pays_from(rows: Sequence[dict[str, Any]], format: str) -> int | None:
    """Return the smallest size at which `format` pays, and keeps paying at all larger sizes."""
    smallest = None
    for row in reversed(rows):
        if row["qcomm"][format]["speedup"] < WORTHWHILE:
            break
        smallest = row["bytes"]
    return smallest


def _obstacle(size: int, rows: Sequence[dict[str, Any]], largest: int, max_seconds: float) -> str:
    """Return why the sweep must stop before `size`, or an empty string."""
    if size > largest:
        return f"Stopped before {text.size(size)}, which might not fit in a rank's free memory."
    for last in rows[-1:]:
        slowest = max(each["seconds"] for each in (last["torch"], *last["qcomm"].values()))
        if (seconds := slowest * size / last["bytes"]) > max_seconds:
            return (
                f"Stopped before {text.size(size)}, where a call could take {seconds:.3g} s. "
                f"Raise --max-seconds from {max_seconds:g} to go on."
            )
    return ""


def _measure(
    collective: Collective, size: int, formats: Sequence[Format], truth: Truth, device: torch.device
) -> dict[str, Any]:
    ranks = dist.get_world_size()
    output_length, input_length = collective.lengths(size // 2 // ranks, ranks)
    input = truth.input(input_length)
    output = input.new_empty(output_length)

    def reset() -> object:
        """Leave nothing of one rival's result for the next."""
        return output.copy_(input) if collective.in_place else output.fill_(math.nan)

    named = {"torch": None, **{str(fmt): fmt for fmt in formats}}
    calls: dict[str, Call] = {"torch": functools.partial(collective.theirs, output, input)}
    for fmt in formats:
        calls[str(fmt)] = functools.partial(collective.ours, output, input, format=fmt)
    times = take_turns(calls, device, _ROUNDS, _BUDGET_SECONDS, reset, _MOST_IN_A_ROW)

    figures = {}
    for name, call in calls.items():  # after the timing, so that cached plans are checked
        reset()
        call()
        seconds = statistics.median(times[name])
        figures[name] = {
            "seconds": seconds,
            "algbw": size / seconds / 1e9,
            "busbw": size / seconds / 1e9 * collective.passes * (ranks - 1) / ranks,
            "speedup": statistics.median(times["torch"]) / seconds,
            **truth.check(collective, output, named[name])._asdict(),
        }
    return {"bytes": size, "torch": figures.pop("torch"), "qcomm": figures}


def largest_size(device: torch.device) -> int:
    """Return the largest size that fits every rank's free memory. This is a collective."""
    neighbours = launch.from_every_rank(socket.gethostname()).count(socket.gethostname())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _ram() // neighbours
    return min(map(int, launch.from_every_rank(str(free)))) // _MEMORY_IN_SIZES


def _ram() -> int:
    """Return Linux's available memory, or a container's limit if that is less."""
    limits = []
    with contextlib.suppress(OSError, IndexError):
        meminfo = Path("/proc/meminfo").read_text()
        limits.append(1024 * int(meminfo.partition("MemAvailable:")[2].split()[0]))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits, default=8 << 30)

"""Put the bench's report into words and tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qcomm.comm import traffic
from qcomm.formats import get_format
from qcomm.metrics.text import counted, percent, table

Figures = Mapping[str, Any]  # the report, or a part of it

_NOTABLE = 1.1  # a smaller ratio needs no caveat
_HEADER = ["size", "torch us", "algbw", "busbw", "check"]
_HEADER += ["format", "qcomm us", "algbw", "busbw", "speed-up", "error", "check"]


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 3)
    return f"{round(nbytes / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def setting(report: Figures) -> str:
    """Describe the ranks and their link in one line."""
    ranks = f"{report['ranks']} ranks on {counted(report['nodes'], 'node')}"
    sender = "node" if report["nodes"] > 1 else "rank"
    link = f"{float(format(report['link_gbits'], '.3g')):g} Gbit/s out of each {sender}"
    return f"{ranks}, {report['backend']} on {report['device']}. Link: {link}"


def heading(report: Figures) -> str:
    versions = ", ".join(" ".join(pair) for pair in report["versions"].items())
    return (
        f"{versions}\n{setting(report)}.\n"
        "Tensors are bf16. Times are medians on the slowest rank, and bandwidths are GB/s of bf16."
    )


def results(name: str, result: Figures) -> str:
    def timed(each: Figures) -> list[str]:
        return [f"{each['seconds'] * 1e6:,.0f}", f"{each['algbw']:.3f}", f"{each['busbw']:.3f}"]

    cells = [_HEADER]
    for row in result["sizes"]:
        left = [size(row["bytes"]), *timed(row["torch"]), row["torch"]["check"]]
        for format, ours in row["qcomm"].items():
            judged = [_speedup(ours), percent(ours["error"]), ours["check"]]
            cells.append([*left, format, *timed(ours), *judged])
            left = [""] * len(left)
    lines = table(cells, figures=(0, 1, 2, 3, 6, 7, 8, 9, 10)) if result["sizes"] else []
    return "\n".join(filter(None, [f"\n{name}", *lines, result["stopped"]]))


def failures(rows: Sequence[Figures]) -> list[str]:
    return [
        f"{name} at {size(row['bytes'])}: {each['check']}, with an error of "
        f"{percent(each['error'])} and a limit of {percent(each['error_limit'])}"
        for row in rows
        for name, each in {"torch": row["torch"], **row["qcomm"]}.items()
        if each["check"] != "ok"
    ]


def caveat(name: str, report: Figures) -> str:
    """Say so if the backend's algorithm, and not compression, gives qcomm part of its lead."""
    ranks, backend = report["ranks"], report["backend"]
    nodes = report["nodes"] if report["nodes"] > 1 else ranks
    round_the_ring, _ = traffic.backend_bytes(name, backend, ranks, 0, ranks)
    excess = round_the_ring / ranks / traffic.least_share(name, nodes, 1, nodes)
    if backend == "gloo" and excess > _NOTABLE:
        return f"gloo sends {excess:.3g} times the bytes that bf16 needs"
    for last in report["collectives"][name]["sizes"][-1:]:
        for format, ours in last["qcomm"].items():
            fewer = 16 / get_format(format).bits_per_value
            if ours["speedup"] > max(fewer, 1) * _NOTABLE:
                return f"{format} explains {fewer:.2f} times, and {backend}'s algorithm the rest"
    return ""


def verdicts(report: Figures) -> str:
    collectives = report["collectives"].items()
    if not report["passed"]:
        faults = [f"  {name}, {f}" for name, each in collectives for f in failures(each["sizes"])]
        remedy = "`qcomm check` on the same nodes tests the kernels and collectives one by one."
        return "\n".join(
            ["\nFAILED: some results are wrong, so there is no verdict.", *faults, remedy]
        )
    lines = [""]
    for name, result in collectives:
        for format, smallest in result["pays_from"].items():
            lines.append(f"{name} in {format} {_verdict(result['sizes'], format, smallest)}.")
        if result["caveat"] and any(result["pays_from"].values()):
            lines.append(f"  This flatters qcomm: {result['caveat']}.")
    if report["backend"] == "gloo":
        lines.append("These are gloo's times on the CPU, and do not predict NCCL's on GPUs.")
    if report["nodes"] == 1:
        lines.append(
            "One node shows nothing about the network. Run this on each of two or more nodes:\n"
            "  torchrun --nnodes 2 --nproc-per-node gpu --rdzv-backend c10d "
            "--rdzv-endpoint HOST:29400 -m qcomm bench"
        )
    return "\n".join(lines)


def _verdict(rows: Sequence[Figures], format: str, smallest: int | None) -> str:
    if not rows:
        return "was not measured"
    last = f"{_speedup(rows[-1]['qcomm'][format])} times torch's speed at {size(rows[-1]['bytes'])}"
    if smallest is None:
        return f"does not pay here: {last}"
    lowest = ", the smallest size tried" if smallest == rows[0]["bytes"] else ""
    return f"pays from {size(smallest)}{lowest}: {last}"


def _speedup(ours: Figures) -> str:
    """Round down, so that a speed-up just short of paying does not read as 1.05."""
    return f"{math.floor(100 * ours['speedup']) / 100:.2f}"

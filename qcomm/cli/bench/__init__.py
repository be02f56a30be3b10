"""Measure the link, and time torch's bf16 collectives beside qcomm's. Run it under torchrun."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from qcomm.cli import launch, options
from qcomm.cli.bench.collectives import COLLECTIVES
from qcomm.cli.bench.sweep import Plan, largest_size, run_sweep
from qcomm.cli.bench.text import size
from qcomm.cli.errors import UsageError
from qcomm.collectives.arguments import wire_format
from qcomm.metrics.advice import HOOK_FORMAT
from qcomm.metrics.text import plain

_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--formats",
        nargs="+",
        default=[HOOK_FORMAT],
        metavar="FORMAT",
        help="separated by spaces or commas "
        f"(default: {HOOK_FORMAT}, the hooks' after their warm-up)",
    )
    add(
        "--collectives",
        nargs="+",
        default=list(COLLECTIVES),
        metavar="NAME",
        help=f"any of {', '.join(COLLECTIVES)} (default: all)",
    )
    add("-b", "--min-bytes", default="64K", metavar="SIZE", help="the first size (default: 64K)")
    add("-e", "--max-bytes", default="256M", metavar="SIZE", help="the largest (default: 256M)")
    add("-f", "--factor", type=int, default=2, help="from one size to the next (default: 2)")
    add(
        "--max-seconds",
        type=float,
        default=1,
        metavar="SECONDS",
        help="stop before a size at which one call could take longer (default: 1)",
    )
    add(
        "--json",
        nargs="?",
        type=Path,
        const=_STDOUT,
        metavar="FILE",
        help="print every figure as JSON, or write it to FILE and still print the tables",
    )
    add(
        "--plot",
        type=Path,
        metavar="OUT.png",
        help="draw bandwidth and speed-up by size (.png, .svg or .pdf)",
    )


def run(args: argparse.Namespace) -> int:
    if launch.under_torchrun():
        status, fault = launch.join_torchrun(_as_a_rank, args)
    else:
        _plan(args, writes=True)  # refuses bad input before any rank starts
        status, fault = launch.start_ranks(2, _as_a_rank, args)
    if fault:
        raise UsageError(plain(fault))
    return status


def _as_a_rank(device: torch.device, args: argparse.Namespace) -> tuple[int, str]:
    """Return the exit status and any usage error. Both are the same on all ranks."""
    try:
        plan, fault = _plan(args, writes=dist.get_rank() == 0), ""
    except UsageError as error:
        fault = str(error)
    if fault := _first_fault(fault) or _unfit_ranks(plan, device):
        return 2, fault
    return measure(device, plan, args.json, args.plot)


def measure(
    device: torch.device, plan: Plan, json_path: Path | None = None, plot_path: Path | None = None
) -> tuple[int, str]:
    """Run the sweep and write its files. Return the exit status, and why a write failed."""
    say = (lambda _: None) if json_path == _STDOUT else launch.say
    if unused := launch.unused_gpus(device):
        say(unused)
    report, fault = run_sweep(device, plan, say), ""
    if dist.get_rank() == 0:
        try:
            _write(report, json_path, plot_path)
        except OSError as error:
            fault = f"cannot write {error.filename or 'the results'}: {error.strerror}"
    return int(not report["passed"]), _first_fault(fault)


def _write(report: dict[str, Any], json_path: Path | None, plot_path: Path | None) -> None:
    text = options.as_json(report)
    if json_path == _STDOUT:
        launch.say(text)
    elif json_path:
        json_path.write_text(text + "\n")
    if plot_path:
        from qcomm.cli.bench import plot

        plot.save([report], plot_path)


def _plan(args: argparse.Namespace, writes: bool) -> Plan:
    """Check the options. Only the rank that `writes` needs the folders and matplotlib."""
    formats = options.formats(args.formats, lambda name: wire_format("format", name))
    if not formats:
        raise UsageError(
            f"--formats {' '.join(args.formats)!r} is empty; name one, as in {HOOK_FORMAT}"
        )
    names = dict.fromkeys(" ".join(args.collectives).replace(",", " ").split() or [""])
    for name in (name for name in names if name not in COLLECTIVES):
        raise UsageError(f"--collectives {name!r} is unknown; use any of {', '.join(COLLECTIVES)}")
    sizes = [options.size("--min-bytes", args.min_bytes)]
    if (last := options.size("--max-bytes", args.max_bytes)) < sizes[0]:
        raise UsageError(
            f"--max-bytes {args.max_bytes} is below --min-bytes {args.min_bytes}; raise it"
        )
    if args.factor < 2:
        raise UsageError(f"--factor {args.factor} does not grow the size; use 2 or more")
    while sizes[-1] * args.factor <= last:
        sizes.append(sizes[-1] * args.factor)
    if math.isnan(args.max_seconds) or args.max_seconds <= 0:
        raise UsageError(f"--max-seconds {args.max_seconds:g} allows no call; use more than 0")
    if writes and args.json not in (None, _STDOUT):
        options.check_writable("--json", args.json)
    if writes and args.plot:
        options.check_plot(args.plot)
    collectives = [COLLECTIVES[name] for name in names]
    return Plan(collectives, list(dict.fromkeys(formats)), sizes, args.max_seconds)


def _first_fault(fault: str) -> str:
    """Return the lowest rank's fault, so that all ranks stop together. This is a collective."""
    return next(filter(None, launch.from_every_rank(fault)), "")


def _unfit_ranks(plan: Plan, device: torch.device) -> str:
    """Return why these ranks cannot run `plan` together, or "". This is a collective."""
    if dist.get_world_size() == 1:
        return "one rank sends nothing; give torchrun --nnodes 2, or --nproc-per-node 2"
    described = {
        "--collectives": [each.name for each in plan.collectives],
        "--formats": list(map(str, plan.formats)),
        "the sizes": plan.sizes,
        "--max-seconds": plan.max_seconds,
    }
    for option, value in described.items():
        values = launch.from_every_rank(str(value))
        for rank in (rank for rank, each in enumerate(values) if each != values[0]):
            return (
                f"ranks differ in {option}: {values[0]} on rank 0, and {values[rank]} on rank "
                f"{rank}; give every node the same options"
            )
    if plan.sizes[0] > (largest := largest_size(device)):
        first = size(plan.sizes[0])
        return f"--min-bytes {first} might not fit in a rank's memory; stay under {size(largest)}"
    return ""

"""Check every format and norm on this machine's device against the reference."""

import argparse
import importlib.metadata
import os
import platform
import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist

import qcomm
from qcomm import backends
from qcomm.cli import cases
from qcomm.cli.cases import Case, Mismatch
from qcomm.cli.errors import UsageError
from qcomm.harness import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="default: the first GPU, or else cpu. Under torchrun, each rank's own"
    )


def run(args: argparse.Namespace) -> int:
    if launch.under_torchrun():
        if args.device:
            raise UsageError(
                f"--device {args.device!r} cannot be used under torchrun; leave it out"
            )
        return launch.join_torchrun(_check)
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except Exception as error:  # each kind of device fails in its own way
        reason = str(error).partition("\n")[0]
        raise UsageError(f"cannot use --device {name!r}: {reason}") from None
    return _check(probe.device)


def _check(device: torch.device) -> int:
    versions = [f"{name} {_version(name)}" for name in ("numba", "triton")]
    launch.say(
        f"qcomm {qcomm.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, {', '.join(versions)}"
    )
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    launch.say(f"device {device} ({model})")

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            backend = backends.resolve(torch.empty(0, device=device))
    except ValueError as error:
        raise UsageError(error) from None

    def loads() -> None:
        for warning in caught:
            if backend == "ref" and issubclass(warning.category, RuntimeWarning):
                raise Mismatch(warning.message)

    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET", "0") != "0"
    todo = [Case(f"back end {backend}" + " (interpreted)" * interpreted, loads)]
    if (backend, device.type) == ("ref", "cpu"):
        launch.say("The formats are left out: ref would be compared with itself.")
    else:
        todo += cases.formats(device)
    todo += cases.norms(device)
    if dist.is_initialized():
        nodes = launch.nodes()
        launch.say(f"{launch.describe_ranks(nodes)}, {dist.get_backend()}")
        todo += cases.collectives(device, nodes)

    failures = _report(todo)
    launch.say(f"{len(todo) - failures} passed, {failures} failed")
    return int(failures > 0)


def _report(todo: Iterable[Case]) -> int:
    """Print a line for each case, which passes only if it does on every rank."""
    failures = 0
    for name, run_case in todo:
        faults = [""]
        try:
            run_case()
        except Exception as error:
            kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
            faults = [kind + " ".join(str(error).split())[:400]]
        if dist.is_initialized():
            everyone = launch.from_every_rank(faults[0])
            faults = [fault and f"rank {rank}: {fault}" for rank, fault in enumerate(everyone)]
        fault = next(filter(None, faults), "")
        launch.say(f"FAIL  {name}: {fault}" if fault else f"pass  {name}")
        failures += bool(fault)
    return failures


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

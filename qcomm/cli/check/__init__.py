"""Check the kernels, collectives and hooks on this machine's device against the reference."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import qcomm
from qcomm.cli import launch
from qcomm.cli.check import case, collectives, hooks, kernels, lossless, sanitizer, weights
from qcomm.cli.check.case import Case, Run, Tally
from qcomm.cli.check.ranks import Ranks, forget_groups, has_two_levels
from qcomm.cli.errors import UsageError
from qcomm.cli.pool import Pool, RanksFailed
from qcomm.codec import backends

_Parts = Mapping[str, Callable[[Any], Iterable[Case]]]

# Order matters: a failed graph capture can break later cases, and the sanitizer slows all after it.
_ON_ONE_DEVICE: _Parts = {
    "formats": kernels.formats,
    "norms": kernels.norms,
    "lossless": lossless.kernels,
    "compile": kernels.compiled,
    "graphs": kernels.graphs,
}
_ON_RANKS: _Parts = {
    "collectives": collectives.collectives,
    "hooks": hooks.hooks,
    "lossless": lossless.collectives,
    "weights": weights.weights,
    "graphs": collectives.graphs,
    "sanitizer": sanitizer.sanitizer,
}
_PARTS = list({**_ON_ONE_DEVICE, **_ON_RANKS})
_MOST_RESTARTS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="default: the GPUs, or else cpu. cuda:1 keeps all ranks on that GPU. "
        "Under torchrun, each rank's own",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        default=_PARTS,
        metavar="PART",
        help=f"any of {', '.join(_PARTS)} (default: all)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="for one case on the ranks that this command starts (default: 120)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < 1e6:
        raise UsageError(f"--timeout {args.timeout:g} is out of range; use seconds, such as 120")
    if launch.under_torchrun():
        if args.device:
            raise UsageError(
                f"--device {args.device!r} cannot be used under torchrun; leave it out"
            )
        return launch.join_torchrun_on_gpus(partial(_check_as_a_rank, args.only))
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except Exception as error:  # each kind of device fails in its own way
        reason = str(error).partition("\n")[0]
        raise UsageError(f"cannot use --device {name!r}: {reason}") from None

    device, tally = probe.device, Tally()
    backend = _introduce(device, tally, lambda fault: fault)
    tally.run(_cases(_ON_ONE_DEVICE, args.only, device), partial(case.fault, device=device))
    if set(args.only) & set(_ON_RANKS):
        _check_own_ranks(torch.device(name), backend, args.only, args.timeout, tally)
    return _conclude(device, tally)


def _check_as_a_rank(only: list[str], device: torch.device, placement: launch.Placement) -> int:
    def of_all_ranks(fault: str) -> str:
        return case.first_of_ranks(launch.from_every_rank(fault))

    def fault_of(run: Run) -> str:
        return of_all_ranks(case.fault(run, device))

    tally, nodes = Tally(), launch.nodes()
    _introduce(device, tally, of_all_ranks)
    tally.run(_cases(_ON_ONE_DEVICE, only, device), fault_of)
    launch.say(f"{launch.describe_ranks(nodes)}, {placement}")
    ranks = Ranks(device, dist.get_backend(), tuple(map(tuple, nodes))).in_every_layout()
    tally.run(_cases(_ON_RANKS, only, ranks), fault_of)
    if set(only) & set(_ON_RANKS) and not any(map(has_two_levels, ranks.layouts().values())):
        tally.add("skip", "several nodes of several ranks", "use 3 ranks or more, or no torchrun")
    forget_groups()
    return _conclude(device, tally)


def _check_own_ranks(
    device: torch.device, backend: str, only: list[str], seconds: float, tally: Tally
) -> None:
    """Four ranks have two levels. Two then check one level, over their own link if on two GPUs."""
    if device.type not in ("cpu", "cuda"):
        tally.add("skip", "ranks", f"neither gloo nor NCCL carries {device.type} tensors")
        return
    try:
        four, two = launch.place(4, device), launch.place(2, device)
    except ValueError as error:
        raise UsageError(error) from None
    for placement, ranks in (
        (four, Ranks(device, four.backend, ((0, 1), (2, 3)))),
        (two, Ranks(device, two.backend, ((0, 1),)).in_every_layout()),
    ):
        launch.say(f"{len(placement.devices)} ranks, {placement}")
        _check_in_a_pool(placement, _cases(_ON_RANKS, only, ranks), backend, seconds, tally)


def _check_in_a_pool(
    placement: launch.Placement, cases: list[Case], backend: str, seconds: float, tally: Tally
) -> None:
    def fault_of(run: Run) -> str:
        job = partial(_on_the_same_backend, backends.requested(), backend, run)
        try:
            return case.first_of_ranks(pool.run(job, seconds))
        except RanksFailed as error:
            return str(error)

    with contextlib.closing(Pool(placement)) as pool:
        for each in cases:
            given_up = f"the ranks have failed {pool.failures} times"
            skip = each.skip or given_up * (pool.failures > _MOST_RESTARTS)
            tally.run([each._replace(skip=skip)], fault_of)


def _on_the_same_backend(
    requested: str | None, backend: str, run: Run, device: torch.device
) -> str:
    with qcomm.use_backend(requested):
        found = backends.resolve(torch.empty(0, device=device))
        if found != backend:
            return f"its backend is {found}, not {backend}"
        return case.mismatch(run, device)


def _cases(parts: _Parts, only: list[str], where: torch.device | Ranks) -> list[Case]:
    return [each for name, part in parts.items() if name in only for each in part(where)]


def _introduce(device: torch.device, tally: Tally, combine: Callable[[str], str]) -> str:
    """Print the versions and the device, and return the backend. A fallback to ref is a failure."""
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
    complaints = [str(w.message) for w in caught if issubclass(w.category, RuntimeWarning)]
    fault = combine(complaints[0] if complaints and backend == "ref" else "")
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET", "0") != "0"
    name = f"backend {backend}" + " (interpreted)" * interpreted
    tally.add("FAIL" if fault else "pass", name, fault)
    if device.type == "cuda" and (interpreted or backend != "triton"):
        tally.add("skip", "the GPU's compiled kernels", f"every case below runs on the {name}")
    return backend


def _conclude(device: torch.device, tally: Tally) -> int:
    if device.type == "cpu":
        if torch.cuda.is_available():
            why = "--device asks for the CPU"
        else:
            why = "torch finds none" if torch.backends.cuda.is_built() else "this torch has no CUDA"
        launch.say(f"No GPU was checked: {why}.")
    launch.say(str(tally))
    return int(tally.counts["FAIL"] > 0)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

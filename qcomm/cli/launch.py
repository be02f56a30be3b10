"""Run a function on several ranks, which either torchrun or this module starts."""

import functools
import json
import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing

from qcomm.cli import sharing
from qcomm.comm.topology import node_name, ranks_by_node

Main = Callable[..., Any]  # takes this rank's device, then the caller's arguments

SHARED_GPU = "QCOMM_SHARED_GPU"  # sets the backend for ranks that share a GPU, and skips the trial


class Placement(NamedTuple):
    """The backend and devices of one machine's ranks."""

    backend: str
    devices: list[str]  # indexed by local rank
    why: str = ""  # the reason for this backend, if it is not the obvious one

    @property
    def shares_a_gpu(self) -> bool:
        return self.devices[0] != "cpu" and len(set(self.devices)) < len(self.devices)

    def __str__(self) -> str:
        where = f"{self.backend} on {' and '.join(dict.fromkeys(self.devices))}"
        return f"{where}, {self.why}" if self.why else where


def place(ranks: int, device: str | torch.device = "cuda") -> Placement:
    """Put ranks on "cpu", on one GPU such as "cuda:1", or with "cuda" on each GPU in turn.

    Ranks that share a GPU use NCCL if a trial shows that it works, and gloo otherwise.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return Placement("gloo", ["cpu"] * ranks)
    count = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= count:
        raise ValueError(f"cannot put ranks on {str(device)!r} with {count} GPUs here; use 'cpu'")
    gpus = range(count) if device.index is None else [device.index]
    devices = [f"cuda:{gpus[rank % len(gpus)]}" for rank in range(ranks)]
    if not dist.is_nccl_available():
        return Placement("gloo", devices, "since this torch has no NCCL")
    if ranks <= len(gpus):
        return Placement("nccl", devices)
    if chosen := os.environ.get(SHARED_GPU):
        if chosen not in ("nccl", "gloo"):
            raise ValueError(f"{SHARED_GPU}={chosen!r} is not a backend; use nccl or gloo")
        return Placement(chosen, devices, f"shared as {SHARED_GPU} says")
    if obstacle := _nccl_obstacle(devices[0]):
        return Placement("gloo", devices, f"since NCCL cannot share a GPU here: {obstacle}")
    return Placement("nccl", devices, "shared by giving each rank its own NCCL_HOSTID")


def join(placement: Placement, local_rank: int, **rendezvous: Any) -> torch.device:
    """Initialize the default process group, and return this rank's device, now the current one.

    `rendezvous` goes to `init_process_group`. The process must not have used NCCL yet.
    """
    device = torch.device(placement.devices[local_rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if placement.backend == "nccl":
        rendezvous["device_id"] = device
        if placement.shares_a_gpu:
            sharing.pose_as_host(local_rank, rendezvous["world_size"] == len(placement.devices))
    dist.init_process_group(placement.backend, **rendezvous)
    return device


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def say(text: str, end: str = "\n") -> None:
    """Print on rank 0 only."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, end=end, flush=True)


def from_every_rank(text: str) -> list[str]:
    """Return each rank's `text`, in rank order. This is a collective."""
    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def on_one_machine() -> bool:
    """Return whether all ranks share a machine. This is a collective."""
    names = from_every_rank(socket.gethostname())
    return len(set(names)) == 1 and _local_ranks() == len(names)


def nodes() -> list[list[int]]:
    """Return the ranks of each node. This is a collective."""
    return ranks_by_node(from_every_rank(node_name()))


def describe_ranks(nodes: list[list[int]]) -> str:
    ranks = f"{dist.get_world_size()} ranks"
    return f"{ranks} on {len(nodes)} nodes" if len(nodes) > 1 else ranks


def unused_gpus(device: torch.device) -> str:
    """Return a notice if the local ranks leave a GPU idle. `device` is this rank's device."""
    gpus, ranks = torch.cuda.device_count(), _local_ranks()
    if device.type == "cpu" and gpus:
        return (
            f"No GPU is used: each of {ranks} ranks would need NCCL and a GPU of its own, and this "
            f"machine has {gpus}. `qcomm check` lets ranks share one."
        )
    if gpus > ranks:
        return f"Only {ranks} of {gpus} GPUs are used; `torchrun --nproc-per-node {gpus}` uses all."
    return ""


def join_torchrun(main: Main, *args: Any) -> Any:
    """Run `main` as a torchrun rank: with NCCL if each rank has a GPU, and otherwise on the CPU."""
    return _run_rank(join(_place_without_sharing(_local_ranks()), _local_rank()), main, args)


def join_torchrun_on_gpus(main: Main) -> Any:
    """Run `main(device, placement)` as a torchrun rank. Ranks share GPUs if there are too few."""
    if 0 < torch.cuda.device_count() < _local_ranks():
        store, rank, world = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"qcomm/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        if rank == 0:  # only rank 0 runs the trial, so that all ranks use the same backend
            store.set("placement", json.dumps(place(_local_ranks())))
        placement = Placement(*json.loads(store.get("placement")))
        device = join(placement, _local_rank(), store=store, rank=rank, world_size=world)
    else:
        placement = place(_local_ranks(), "cuda" if torch.cuda.is_available() else "cpu")
        device = join(placement, _local_rank())
    return _run_rank(device, main, (placement,))


def start_ranks(world: int, main: Main, *args: Any) -> Any:
    """Run `world` ranks that talk over loopback, and return rank 0's result. If one fails, all end.

    The ranks use NCCL if each has a GPU, and the CPU otherwise.
    """
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            _child, (_place_without_sharing(world), Path(folder), main, args), nprocs=world
        )
        return pickle.loads(Path(folder, "result").read_bytes())


def join_on_loopback(placement: Placement, rank: int, store: str) -> torch.device:
    """Call `join` in a child process whose peers are all on this machine."""
    world = len(placement.devices)
    os.environ["LOCAL_WORLD_SIZE"] = str(world)
    use_loopback()
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    return join(placement, rank, init_method=store, rank=rank, world_size=world)


def use_loopback() -> None:
    """Keep gloo off the network in the groups that this process and its children create."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = name


@functools.cache
def _nccl_obstacle(device: str) -> str:
    return sharing.obstacle("nccl", device)


def _place_without_sharing(ranks: int) -> Placement:
    enough = dist.is_nccl_available() and torch.cuda.device_count() >= ranks
    return place(ranks, "cuda" if enough else "cpu")


def _child(
    rank: int, placement: Placement, folder: Path, main: Main, args: tuple[Any, ...]
) -> None:
    result = _run_rank(join_on_loopback(placement, rank, (folder / "store").as_uri()), main, args)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", _local_rank() + 1))


def _run_rank(device: torch.device, main: Main, args: tuple[Any, ...]) -> Any:
    result = main(device, *args)
    dist.barrier()  # no rank closes its sockets while another still needs them
    dist.destroy_process_group()
    return result

"""Run a function on several ranks: torchrun's if it started us, or else two of our own."""

import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from qcomm.collectives.nodes import node_name, ranks_by_node

Main = Callable[..., Any]  # takes this rank's device, then the caller's arguments


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def say(text: str, end: str = "\n") -> None:
    """Print once, however many ranks there are."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, end=end, flush=True)


def from_every_rank(text: str) -> list[str]:
    """Each rank's `text`, in order of rank. This is a collective."""
    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def on_one_machine() -> bool:
    names = from_every_rank(socket.gethostname())
    return len(set(names)) == 1 and _local_ranks() == len(names)


def nodes() -> list[list[int]]:
    """The ranks of each node. This is a collective."""
    return ranks_by_node(from_every_rank(node_name()))


def describe_ranks(nodes: list[list[int]]) -> str:
    ranks = f"{dist.get_world_size()} ranks"
    return f"{ranks} on {len(nodes)} nodes" if len(nodes) > 1 else ranks


def join_torchrun(main: Main, *args: Any) -> Any:
    """Be one of torchrun's ranks, with NCCL if each has a GPU and gloo if not."""
    return _be_rank(int(os.environ.get("LOCAL_RANK", 0)), main, args)


def start_ranks(world: int, main: Main, *args: Any) -> None:
    """Start `world` ranks that talk over loopback, and wait for them. If one fails, all end."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(_child, (world, store, main, args), nprocs=world)


def use_loopback() -> None:
    """Keep gloo off the network in the groups that this process and its children make."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _child(rank: int, world: int, store: str, main: Main, args: tuple[Any, ...]) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(world)
    use_loopback()
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    _be_rank(rank, main, args, init_method=store, rank=rank, world_size=world)


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _be_rank(local_rank: int, main: Main, args: tuple[Any, ...], **rendezvous: Any) -> Any:
    if dist.is_nccl_available() and torch.cuda.device_count() >= _local_ranks():
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, **rendezvous)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo", **rendezvous)
    result = main(device, *args)
    dist.barrier()  # no rank closes its sockets while another still needs them
    dist.destroy_process_group()
    return result

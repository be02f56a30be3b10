"""The ranks that a case runs on, and the nodes that they pretend to be in."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.cli.check.case import needs_gpu, random

FORMAT = "mx4"

Nodes = tuple[tuple[int, ...], ...]  # the ranks of each node


class Ranks(NamedTuple):
    device: torch.device  # the first rank's
    backend: str
    nodes: Nodes  # the real nodes, not pretended ones

    def layouts(self) -> dict[str, Nodes]:
        everyone = tuple(range(sum(map(len, self.nodes))))
        layouts = {
            self.nodes: f"{len(self.nodes)} nodes",
            tuple((rank,) for rank in everyone): "each rank its own node",
            (everyone,): "one node",
        }
        return {name: nodes for nodes, name in layouts.items()}

    def needs_nccl(self, why: str) -> str:
        return needs_gpu(self.device) or ("" if self.backend == "nccl" else why)


@contextlib.contextmanager
def group_on(nodes: Nodes) -> Iterator[dist.ProcessGroup]:
    """A group of all ranks, in which qcomm finds these nodes."""
    earlier = os.environ.get("QCOMM_NODE", "")
    os.environ["QCOMM_NODE"] = str(next(node for node in nodes if dist.get_rank() in node)[0])
    try:
        yield _group(nodes)
    finally:
        os.environ["QCOMM_NODE"] = earlier


@functools.cache
def _group(nodes: Nodes) -> dist.ProcessGroup:
    """Make one group for each layout, since qcomm discovers a group's nodes only once."""
    return dist.new_group()


forget_groups = _group.cache_clear  # so that the cached groups end with the default group


def every_ranks_values(length: int, step: int = 0) -> list[Tensor]:
    """Return each rank's [ranks, length] values. They have few bits, so node sums are exact."""
    world = dist.get_world_size()
    seeds = range(step * world, (step + 1) * world)
    return [(random(seed, world, length) * 1024).int() / 1024 for seed in seeds]


def node_sums(values: list[Tensor], nodes: Nodes) -> list[Tensor]:
    """Return what is quantized first: each node's sum, or on one node each rank's own values."""
    if len(nodes) == 1:
        return values
    return [torch.stack([values[rank] for rank in node]).sum(0) for node in nodes]


def rounded(x: Tensor) -> Tensor:
    if dist.get_world_size() == 1:
        return x
    with qcomm.use_backend("ref"):
        return qcomm.decode(qcomm.encode(x, FORMAT), FORMAT, x.numel()).view(x.shape)


def in_order(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)

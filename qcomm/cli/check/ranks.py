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
from qcomm.integrations import one_node

FORMAT = "mx4"

Nodes = tuple[tuple[int, ...], ...]  # the ranks of each node


class Ranks(NamedTuple):
    device: torch.device  # the first rank's
    backend: str
    nodes: Nodes
    others: tuple[Nodes, ...] = ()  # further layouts that the ranks pretend to have

    def in_every_layout(self) -> "Ranks":
        """Add one node, a node for each rank, and two levels if the real nodes lack them."""
        everyone = tuple(range(sum(map(len, self.nodes))))
        others = [(everyone,), tuple((rank,) for rank in everyone)]
        if len(everyone) > 2 and not has_two_levels(self.nodes):
            others.append((everyone[: len(everyone) // 2], everyone[len(everyone) // 2 :]))
        return self._replace(others=tuple(others))

    def layouts(self) -> dict[str, Nodes]:
        return {_name(nodes): nodes for nodes in (self.nodes, *self.others)}

    def main_layouts(self) -> dict[str, Nodes]:
        """Return the layouts for slow cases: the ranks' own, and any of two levels."""
        return self._replace(others=tuple(filter(has_two_levels, self.others))).layouts()

    def needs_nccl(self, why: str) -> str:
        return needs_gpu(self.device) or ("" if self.backend == "nccl" else why)


def has_two_levels(nodes: Nodes) -> bool:
    """Whether values are summed inside a node before they cross to another."""
    return len(nodes) > 1 and max(map(len, nodes)) > 1


def _name(nodes: Nodes) -> str:
    if not has_two_levels(nodes):
        return "one node" if len(nodes) == 1 else "each rank its own node"
    return f"{len(nodes)} nodes of {' or '.join(map(str, sorted(set(map(len, nodes)))))}"


@contextlib.contextmanager
def group_on(nodes: Nodes) -> Iterator[dist.ProcessGroup]:
    """A group of all ranks, in which qcomm finds these nodes."""
    one_node.silence()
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


def largest_term(dtype: torch.dtype, nodes: Nodes) -> int:
    """Return how large integers may be, if a node is to sum them exactly in `dtype`, in any order.

    A dtype holds every integer up to 2 / eps, which for bf16 is 256. No partial sum exceeds that.
    """
    return max(1, int(2 / torch.finfo(dtype).eps) // max(map(len, nodes)))


def every_ranks_values(length: int, step: int, dtype: torch.dtype, nodes: Nodes) -> list[Tensor]:
    """Return each rank's [ranks, length] values in fp32. Their node sums are exact in `dtype`."""
    world, most = dist.get_world_size(), min(4096, largest_term(dtype, nodes))
    normal = (random(seed, world, length) for seed in range(step * world, (step + 1) * world))
    return [(x * (most / 3)).int().clamp(-most, most) / 1024 for x in normal]


def node_sums(values: list[Tensor], nodes: Nodes) -> list[Tensor]:
    """Return what is quantized first: each node's sum, or on one node each rank's own values."""
    if len(nodes) == 1:
        return values
    return [torch.stack([values[rank] for rank in node]).sum(0) for node in nodes]


def rounded(x: Tensor, format: str | qcomm.Format) -> Tensor:
    if dist.get_world_size() == 1:
        return x
    with qcomm.use_backend("ref"):
        return qcomm.decode(qcomm.encode(x, format), format, x.numel()).view(x.shape)


def in_order(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)

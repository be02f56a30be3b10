"""The path that a sum or a gather takes: exact inside each node, and quantized between nodes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.comm import tape, traffic
from qcomm.comm.link import Link
from qcomm.comm.tape import Scratch
from qcomm.formats import round_up


class RowOrder(NamedTuple):
    """How a buffer with a row for each rank maps to slots of [local rank, rows that it carries]."""

    ranks: Tensor  # whose row is in each slot; 0 in a slot that stays empty
    slots: Tensor  # the slot of each rank's row


@dataclass(frozen=True, eq=False)
class Route:
    """The ranks of each node, and this rank's links to them. A level of one rank has no link.

    The ranks that send between nodes are *carriers*. Every node has as many as the smallest node
    has ranks. In a *flat* route, every rank counts as a node.
    """

    scratch: Scratch
    links: Sequence[Link]  # together they reach every rank, for checks of agreement
    across: Link | None  # to the carriers of the same local rank on other nodes; quantized
    inside: Link | None  # to this node's ranks; exact
    grid: Sequence[Sequence[int]]  # the ranks of each node
    node: int  # this rank's node

    @property
    def nodes(self) -> int:
        return len(self.grid)

    @property
    def crosses(self) -> bool:
        """Whether anything is quantized. Every rank has the same answer."""
        return self.nodes > 1

    @property
    def node_size(self) -> int:
        return len(self.grid[self.node])

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.grid))

    @functools.cached_property
    def carriers(self) -> int:
        """The number of carriers in each node."""
        return min(map(len, self.grid))

    @property
    def is_even(self) -> bool:
        """Whether all nodes have the same number of ranks."""
        return self.size == self.nodes * self.carriers

    @functools.cached_property
    def spread(self) -> int:
        """The most ranks that one carrier serves. Buffers inside a node grow by up to as much."""
        return math.ceil(max(map(len, self.grid)) / self.carriers)

    @property
    def local_rank(self) -> int:
        return self.inside.rank if self.inside else 0

    @property
    def rank(self) -> int:
        return self.grid[self.node][self.local_rank]

    @property
    def alignment(self) -> int:
        link = self.across or self.inside
        return link.alignment if link and self.crosses else 1

    def served(self, local_rank: int) -> list[Sequence[int]]:
        """For each node, list the ranks whose values go through its carrier of this local rank."""
        is_carrier = local_rank < self.carriers
        return [node[local_rank :: self.carriers] if is_carrier else () for node in self.grid]

    def carried(self, local_rank: int) -> list[int]:
        """Return `served` as one list."""
        return [rank for some in self.served(local_rank) for rank in some]

    @functools.cached_property
    def order(self) -> RowOrder | None:
        """None for equal nodes of consecutive ranks, where a transpose puts the rows in order."""
        if self.is_even and [r for node in self.grid for r in node] == list(range(self.size)):
            return None
        depth = len(self.carried(0))
        rows = [self.carried(local) for local in range(self.node_size)]
        slots = {r: local * depth + k for local, row in enumerate(rows) for k, r in enumerate(row)}
        ranks = [rank for row in rows for rank in row + [0] * (depth - len(row))]
        tables = ranks, [slots[rank] for rank in range(self.size)]
        return RowOrder(*(torch.tensor(each, device=self.links[0].device) for each in tables))

    @property
    def can_be_taped(self) -> bool:
        """A tape cannot replay gloo's early receives. There the network is the limit anyway."""
        return not any(link.overlaps for link in (self.across, self.inside) if link)

    def zeroed_shares(self, nbytes: int) -> Tensor:
        """Return scratch memory for `largest`, whose first `nbytes` the caller fills."""
        share = round_up(math.ceil(nbytes / self.carriers), self.alignment)
        shares = self.scratch.take(self.node_size, share)
        tape.do(Tensor.zero_, shares)
        return shares

    def largest(self, shares: Tensor) -> Tensor:
        """Return each byte's maximum over all ranks, flat. Each byte leaves a node once."""
        if self.inside:
            self.inside.largest(shares)
        if self.across:
            self.across.largest(shares[self.local_rank])
        if self.inside:
            self.inside.all_gather(shares).send().wait()
        return shares.view(-1)

    def largest_ints(self, values: Tensor) -> None:
        """Replace each of a few integers with its maximum over all ranks."""
        for link in (self.inside, self.across, None if self.is_even else self.inside):
            if link:
                link.largest(values)

    @property
    def sent(self) -> int:
        """The bytes that this rank has sent between nodes so far."""
        return self.across.sent if self.across else 0

    def fewest_bytes(self, collective: str, whole: Tensor) -> int:
        """Return this rank's part of the fewest bytes that could leave its node in bf16."""
        neighbours = len(self.across.neighbours) if self.across else 1
        share = traffic.least_share(
            collective, self.nodes // neighbours, self.node_size * neighbours, self.size
        )
        return round(whole.numel() * min(whole.element_size(), 2) * share)

    def ring_bytes(self, nbytes: int) -> int:
        """Return this rank's part of what leaves its node when `nbytes` go once round a ring."""
        here = self.node_size * (len(self.across.neighbours) if self.across else 1)
        return traffic.ring_bytes(nbytes, self.size) // here if self.crosses else 0

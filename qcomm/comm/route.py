"""The path that a sum or a gather takes: plain inside each node, and quantized between nodes."""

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

_TRIAL_BYTES = 1 << 10, 1 << 15, 1 << 20, 1 << 25  # from the least message to a whole window
_MOST_EXPONENTS = 1 << 20  # bytes, for the rows and columns of a large bucket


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
    inside: Link | None  # to this node's ranks; not quantized
    # To the same ranks, for what has come back from the network. On NCCL it is a communicator of
    # its own, so that the next sum inside the node does not queue behind it.
    back: Link | None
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

    @functools.cached_property
    def whole(self) -> Link | None:
        """A link to all the ranks, if its backend's own collectives are quick across nodes."""
        return self.links[0] if len(self.links) == 1 and not self.links[0].overlaps else None

    @property
    def in_flight(self) -> int:
        """The most windows of a buffer that are worked on at once."""
        return 1 if self.links and self.links[0].overlaps else 2

    def as_one_node(self) -> "Route":
        """Return a route over the same ranks that quantizes nothing. They must have one link."""
        (link,) = self.links
        return Route(self.scratch, self.links, None, link, link, [range(self.size)], 0)

    def connect(self) -> None:
        """Make each kind of call, in each range of sizes, so that no step has to connect.

        NCCL picks an algorithm by the call and its size. It allocates an algorithm's buffers on
        first use, which in backward would be when memory is shortest.
        """
        if not self.crosses or self.links[0].device.type != "cuda":
            return

        def rows(link: Link, nbytes: int) -> Tensor:
            width = round_up(math.ceil(nbytes / link.size), link.alignment)
            return torch.zeros(link.size, width, dtype=torch.uint8, device=link.device)

        for nbytes in _TRIAL_BYTES:
            if self.inside and self.back:
                terms = rows(self.inside, nbytes).view(torch.bfloat16)
                self.inside.sum_rows(torch.empty_like(terms[0]), terms, self.scratch.take)
                self.back.all_gather(terms).send().wait()
            if self.across:
                outbox = rows(self.across, nbytes // self.carriers)
                self.across.all_to_all(torch.empty_like(outbox), outbox).send().wait()
                self.across.all_gather(outbox).send().wait()
            self.largest(self.room_for_largest(min(nbytes, _MOST_EXPONENTS)))

    def room_for_largest(self, nbytes: int) -> Tensor:
        """Return flat scratch memory for `largest`, whose first `nbytes` the caller fills."""
        if self.whole:
            return self.scratch.take(nbytes)
        share = round_up(math.ceil(nbytes / self.carriers), self.alignment)
        room = self.scratch.take(self.node_size * share)
        tape.do(Tensor.zero_, room)
        return room

    def largest(self, room: Tensor) -> None:
        """Replace each byte with its maximum over all ranks."""
        if self.whole:  # with two levels it carries no payloads, so these bytes queue behind none
            self.whole.largest(room)
            return
        shares = room.view(self.node_size, -1)  # so that each byte leaves a node once
        if self.inside:
            self.inside.largest(shares)
        if self.across:
            self.across.largest(shares[self.local_rank])
        if self.inside:
            self.inside.all_gather(shares).send().wait()

    def largest_ints(self, values: Tensor) -> None:
        """Replace each of a few integers with its maximum over all ranks."""
        levels = self.inside, self.across, None if self.is_even else self.inside
        for link in [self.whole] if self.whole else levels:
            if link:
                link.largest(values)

    @property
    def sent(self) -> int:
        """The bytes that this rank has sent between nodes so far."""
        links = {self.across, self.whole} if self.crosses else ()
        return sum(link.sent for link in links if link)

    def fewest_bytes(self, collective: str, whole: Tensor, most_bytes: int = 2) -> int:
        """Return this rank's part of the fewest bytes that could leave its node.

        A value takes at most `most_bytes`, which by default are those of bf16.
        """
        neighbours = len(self.across.neighbours) if self.across else 1
        share = traffic.least_share(
            collective, self.nodes // neighbours, self.node_size * neighbours, self.size
        )
        return round(whole.numel() * min(whole.element_size(), most_bytes) * share)

    def ring_bytes(self, nbytes: int) -> int:
        """Return this rank's part of what leaves its node when `nbytes` go once round a ring."""
        here = self.node_size * (len(self.across.neighbours) if self.across else 1)
        return traffic.ring_bytes(nbytes, self.size) // here if self.crosses else 0

"""Learn which ranks share a node, and choose the route that a sum or a gather takes."""

import functools
import math
import os
import socket
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.comm import agreement, tape
from qcomm.comm.agreement import Settings, digest
from qcomm.comm.gloo_link import GlooLink
from qcomm.comm.link import Link
from qcomm.comm.private_groups import BUILDERS, Family
from qcomm.comm.scratch import Scratch
from qcomm.comm.tape import Tape
from qcomm.formats import round_up

_MOST_TAPES = 256


@dataclass(frozen=True, eq=False)
class Route:
    """The ranks of each node, and the links among them. A level of one rank has no link.

    As many ranks of each node as the smallest has are *carriers*, which send between nodes. In a
    flat route, every rank counts as a node.
    """

    scratch: Scratch
    links: Sequence[Link]  # those that together reach every rank, for checks
    across: Link | None  # a carrier's, to those in its place on other nodes; values are compressed
    inside: Link | None  # to this node's ranks; values are exact
    grid: Sequence[Sequence[int]]
    node: int  # this rank's

    @property
    def nodes(self) -> int:
        return len(self.grid)

    @property
    def crosses(self) -> bool:
        """Whether anything is compressed. Every rank has the same answer."""
        return self.nodes > 1

    @property
    def node_size(self) -> int:
        return len(self.grid[self.node])

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.grid))

    @functools.cached_property
    def places(self) -> int:
        """The number of carriers in each node."""
        return min(map(len, self.grid))

    @property
    def is_even(self) -> bool:
        return self.size == self.nodes * self.places

    @functools.cached_property
    def spread(self) -> int:
        """The most ranks that one carrier serves. Buffers inside a node grow by up to as much."""
        return math.ceil(max(map(len, self.grid)) / self.places)

    @property
    def place(self) -> int:
        """This rank's place in its node."""
        return self.inside.rank if self.inside else 0

    @property
    def rank(self) -> int:
        return self.grid[self.node][self.place]

    @property
    def alignment(self) -> int:
        link = self.across or self.inside
        return link.alignment if link and self.crosses else 1

    def served(self, place: int) -> list[Sequence[int]]:
        """For each node, the ranks whose values go through its carrier in this place."""
        return [node[place :: self.places] if place < self.places else () for node in self.grid]

    def carried(self, place: int) -> list[int]:
        """`served`, as one list."""
        return [rank for some in self.served(place) for rank in some]

    @functools.cached_property
    def order(self) -> "Order | None":
        """None if that is the transpose of ranks 0, 1, 2, ... as [nodes, ranks in a node]."""
        if self.is_even and [r for node in self.grid for r in node] == list(range(self.size)):
            return None
        depth = len(self.carried(0))
        rows = [self.carried(place) for place in range(self.node_size)]
        slots = {r: place * depth + k for place, row in enumerate(rows) for k, r in enumerate(row)}
        ranks = [rank for row in rows for rank in row + [0] * (depth - len(row))]
        tables = ranks, [slots[rank] for rank in range(self.size)]
        return Order(*(torch.tensor(each, device=self.links[0].device) for each in tables))

    @property
    def can_be_taped(self) -> bool:
        """Links that overlap post their receives early, and there the wire is the limit."""
        return not any(link.overlaps for link in (self.across, self.inside) if link)

    @property
    def sent(self) -> int:
        return self.across.sent if self.across else 0

    def zeroed_shares(self, nbytes: int) -> Tensor:
        """Scratch memory for `largest`. The bytes go at its start."""
        share = round_up(math.ceil(nbytes / self.places), self.alignment)
        shares = self.scratch.take(self.node_size, share)
        tape.do(Tensor.zero_, shares)
        return shares

    def largest(self, shares: Tensor) -> Tensor:
        """The largest that any rank has in each byte, flat. Each byte leaves a node once."""
        if self.inside:
            self.inside.largest(shares)
        if self.across:
            self.across.largest(shares[self.place])
        if self.inside:
            self.inside.all_gather(shares).send().wait()
        return shares.view(-1)

    def fewest_bytes(self, collective: str, whole: Tensor) -> int:
        """This rank's part of the fewest bytes that could leave its node if `whole` were bf16."""
        neighbours = len(self.across.neighbours) if self.across else 1
        share = least_share(
            collective, self.nodes // neighbours, self.node_size * neighbours, self.size
        )
        return round(whole.numel() * min(whole.element_size(), 2) * share)

    def ring_bytes(self, nbytes: int) -> int:
        """This rank's part of what leaves its node when `nbytes` go once round a ring."""
        here = self.node_size * (len(self.across.neighbours) if self.across else 1)
        return nbytes * (self.size - 1) // self.size // here if self.crosses else 0


class Order(NamedTuple):
    """Rows as [ranks in this node, the most rows that one carries], with gaps where needed."""

    ranks: Tensor  # whose row is in each slot, or 0 in a gap
    slots: Tensor  # of each rank's row


class Network:
    """What a lane's jobs communicate through. Its links connect on first use, which blocks."""

    def __init__(
        self, groups: Sequence[dist.ProcessGroup], device: torch.device, channel: str = ""
    ) -> None:
        self.device, self.scratch, self._channel = device, Scratch(device), channel
        self.families = [Family(group, device, channel) for group in groups]
        self._users = [Link(group, device) for group in groups]
        # Gloo matches collectives by the order of the calls, so a thread needs groups of its own.
        self.on_gloo = any(family.backend == "gloo" for family in self.families)
        # What standalone collectives keep, by their settings.
        self.tape_of = functools.lru_cache(_MOST_TAPES)(lambda *settings: Tape())
        self.reducer_of = functools.lru_cache(_MOST_TAPES)(lambda new, *settings: new())
        self.kinds_seen: set[Hashable] = set()  # of calls, on whose settings ranks have agreed
        self.found_on_one_node = False  # until `route` has looked
        # Not cached_property: in Python 3.11, all lanes would wait for their peers under one lock.
        self._links: list[Link] | None = None
        self._route: Route | None = None

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """The user's."""
        return [link.group for link in self._users]

    @property
    def links(self) -> list[Link]:
        """One for each dimension of the mesh that has several ranks, or for the one group."""
        if self._links is None:
            self._links = [
                self._open(family, "all", range(link.size))
                if self._channel or family.backend == "gloo"
                else link
                for family, link in zip(self.families, self._users, strict=True)
                if link.size > 1
            ]
        return self._links

    @property
    def route(self) -> Route:
        """Finding it can be a collective, so check that ranks agree first."""
        if self._route is None:
            plain_group = len(self._users) == 1 and self.links
            self._route = self._discover() if plain_group else self._follow_mesh()
        return self._route

    def route_between_nodes(self) -> Route:
        """`route`, but with nothing compressed if all ranks are on one node."""
        route = self.route
        if not self.found_on_one_node:
            return route
        return Route(self.scratch, self.links, None, route.across, [range(route.size)], 0)

    def agree(self, settings: Settings, splits: agreement.Splits | None = None) -> int:
        """Check a standalone call. A GPU's host waits for the answer only in the first of a kind.

        Returns the most values that any rank sends in an all-to-all, where that is known.
        """
        kind = tuple(value for key, value in settings.items() if key != "length")
        most_sent = agreement.check(self.links, settings, kind not in self.kinds_seen, splits)
        self.kinds_seen.add(kind)
        return most_sent

    def spans_nodes(self) -> bool:
        """Whether the ranks are on more than one node. This is a collective."""
        node = digest(node_name())
        for link in self.links:
            node = node if len(set(link.gather_ints(node))) == 1 else -1
        return node == -1

    def shut_down(self) -> None:
        for family in self.families:
            family.shut_down()

    def _follow_mesh(self) -> Route:
        nodes, node_size = self._users[0].size, self._users[-1].size
        across = self.links[0] if nodes > 1 else None
        inside = self.links[-1] if node_size > 1 else None
        grid = [range(node * node_size, (node + 1) * node_size) for node in range(nodes)]
        return Route(self.scratch, self.links, across, inside, grid, across.rank if across else 0)

    def _discover(self) -> Route:
        link, family = self.links[0], self.families[0]
        grid = ranks_by_node(link.gather_ints(digest(node_name())))
        ours = next(node for node in grid if link.rank in node)
        flat = Route(self.scratch, [link], link, None, [[r] for r in range(link.size)], link.rank)
        if len(grid) in (1, link.size):
            self.found_on_one_node = len(grid) == 1
            return flat
        if family.backend not in BUILDERS:
            warnings.warn(
                "qcomm cannot sum inside each node first, since it makes no groups on the "
                f"{family.backend} back end (use {' or '.join(BUILDERS)}). Every rank sends its "
                "own bytes between nodes, which can be more than with no compression",
                RuntimeWarning,
                stacklevel=2,
            )
            link.neighbours = ours
            return flat

        place, inside, across = ours.index(link.rank), None, None
        if len(ours) > 1:
            inside = self._open(family, f"node {ours[0]}", ours)
        if all(place < len(node) for node in grid):
            across = self._open(family, f"place {place}", [node[place] for node in grid])
        for level in filter(None, (inside, across)):
            level.gather_ints(0)  # NCCL connects on first use, which should not be in backward
        return Route(self.scratch, [link], across, inside, grid, grid.index(ours))

    def _open(self, family: Family, name: str, members: Sequence[int]) -> Link:
        group = family.open(name, members)
        if family.backend == "gloo" and self.device.type == "cpu":
            return GlooLink(group, self.device, family)
        return Link(group, self.device)


def least_share(collective: str, nodes: int, here: int, ranks: int) -> float:
    """The share of a sum's or a gather's whole tensor that must leave a node, for each rank there.

    No algorithm sends less than one that sums inside each node, and sends between nodes once. For
    an all-reduce on two nodes, NCCL's tree does so.
    """
    if collective == "all_reduce":
        return 2 * (nodes - 1) / nodes / here
    return (ranks - here) / ranks / here if collective == "reduce_scatter" else (nodes - 1) / ranks


def node_name() -> str:
    """Two torchrun agents on one host are two nodes, as they are when each has a container."""
    return os.environ.get("QCOMM_NODE") or f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"


def ranks_by_node(labels: Sequence[Hashable]) -> list[list[int]]:
    """The ranks of each node, given the label of each rank's."""
    members: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        members.setdefault(label, []).append(rank)
    return list(members.values())

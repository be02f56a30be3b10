"""Learn which ranks share a node, and choose the route that a sum or a gather takes."""

import functools
import os
import socket
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.collectives.agreement import digest
from qcomm.collectives.gloo_link import GlooLink
from qcomm.collectives.link import Link
from qcomm.collectives.private_groups import BUILDERS, Family
from qcomm.collectives.scratch import Scratch
from qcomm.collectives.tape import Tape

_MOST_TAPES = 256


@dataclass(frozen=True, eq=False)
class Route:
    """The ranks as a grid of [nodes, ranks in a node]. A level of one rank has no link.

    In a flat route, every rank counts as a node.
    """

    scratch: Scratch
    across: Link | None  # this rank's column of the grid, on which values are compressed
    inside: Link | None  # its row, on which they are exact
    grid: Sequence[Sequence[int]]
    order: Tensor | None = None  # the grid's ranks, unless they are 0, 1, 2, ...

    @property
    def nodes(self) -> int:
        return len(self.grid)

    @property
    def node_size(self) -> int:
        return len(self.grid[0])

    @property
    def size(self) -> int:
        return self.nodes * self.node_size

    @property
    def place(self) -> int:
        """This rank's place in its node."""
        return self.inside.rank if self.inside else 0

    @property
    def can_be_taped(self) -> bool:
        """Links that overlap post their receives early, and there the wire is the limit."""
        return not any(link.overlaps for link in (self.across, self.inside) if link)

    @property
    def sent(self) -> int:
        return self.across.sent if self.across else 0

    def ring_bytes(self, nbytes: int) -> int:
        """This rank's part of what leaves its node when `nbytes` go once round a ring."""
        if self.across is None:
            return 0
        ranks_here = self.node_size * len(self.across.neighbours)
        return nbytes * (self.size - 1) // self.size // ranks_here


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
        return Route(self.scratch, None, route.across, [range(route.size)])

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
        return Route(self.scratch, across, inside, grid)

    def _discover(self) -> Route:
        link, family = self.links[0], self.families[0]
        grid = ranks_by_node(link.gather_ints(digest(node_name())))
        ours = next(node for node in grid if link.rank in node)
        flat = [[rank] for rank in range(link.size)]
        if len(grid) in (1, link.size):
            self.found_on_one_node = len(grid) == 1
            return Route(self.scratch, link, None, flat)
        if obstacle := _obstacle(grid, family.backend):
            warnings.warn(
                f"qcomm cannot sum inside each node first, since {obstacle}. Every rank sends its "
                "own bytes between nodes, which can be more than with no compression",
                RuntimeWarning,
                stacklevel=2,
            )
            link.neighbours = ours
            return Route(self.scratch, link, None, flat)

        place = ours.index(link.rank)
        inside = self._open(family, f"node {ours[0]}", ours)
        across = self._open(family, f"place {place}", [node[place] for node in grid])
        for level in (inside, across):
            level.gather_ints(0)  # NCCL connects on first use, which should not be in backward
        ranks = [rank for node in grid for rank in node]
        order = None if ranks == sorted(ranks) else torch.tensor(ranks, device=self.device)
        return Route(self.scratch, across, inside, grid, order)

    def _open(self, family: Family, name: str, members: Sequence[int]) -> Link:
        group = family.open(name, members)
        if family.backend == "gloo" and self.device.type == "cpu":
            return GlooLink(group, self.device, family)
        return Link(group, self.device)


def node_name() -> str:
    """Two torchrun agents on one host are two nodes, as they are when each has a container."""
    return os.environ.get("QCOMM_NODE") or f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"


def ranks_by_node(labels: Sequence[Hashable]) -> list[list[int]]:
    """The ranks of each node, given the label of each rank's."""
    members: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        members.setdefault(label, []).append(rank)
    return list(members.values())


def _obstacle(grid: Sequence[Sequence[int]], backend: str) -> str:
    sizes = sorted({len(node) for node in grid})
    if len(sizes) > 1:
        return (
            f"the group's nodes hold from {sizes[0]} to {sizes[-1]} of its ranks (give each node "
            "the same number, or set QCOMM_NODE to cut them into equal parts)"
        )
    if backend not in BUILDERS:
        return f"it makes no groups on the {backend} back end (use {' or '.join(BUILDERS)})"
    return ""

"""Find which ranks share a node, under any launcher. Ranks with the same `node_id` do.

The ranks of a group gather their ids over a link. That cannot tell whether the job has further
nodes, since their ranks take no part in the group's calls. So for regions each rank also leaves its
id in the job's store.
"""

import os
import socket
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from qcomm import _torch
from qcomm.comm.agreement import digest
from qcomm.comm.link import GlooLink, Link
from qcomm.comm.private_groups import BUILDERS, PrivateGroups, backend_name
from qcomm.comm.route import Route
from qcomm.comm.tape import Scratch

_PATIENCE = timedelta(seconds=30)  # for a rank outside a group to announce its node

_announced: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_is_local: weakref.WeakKeyDictionary[dist.ProcessGroup, bool] = weakref.WeakKeyDictionary()
_ranks: weakref.WeakKeyDictionary[dist.ProcessGroup, frozenset[int]] = weakref.WeakKeyDictionary()


def node_name() -> str:
    """Two torchrun agents on one host are two nodes, as they are when each has a container."""
    return os.environ.get("QCOMM_NODE") or f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"


def node_id() -> int:
    return digest(node_name())


def ranks_by_node(labels: Sequence[Hashable]) -> list[list[int]]:
    """Return the ranks of each node, given a label for each rank's node."""
    members: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        members.setdefault(label, []).append(rank)
    return list(members.values())


def spans_nodes(links: Sequence[Link]) -> bool:
    """Whether the ranks that the links reach are on more than one node. This is a collective."""
    node = node_id()
    for link in links:
        node = node if len(set(link.gather_ints(node))) == 1 else -1
    return node == -1


def open_link(private: PrivateGroups, name: str, members: Sequence[int]) -> Link:
    """Connect these ranks of the user's group to each other. Only they call it."""
    group = private.open(name, members)
    if private.backend == "gloo" and private.device.type == "cpu":
        return GlooLink(group, private.device, private)
    return Link(group, private.device)


def mesh_route(
    scratch: Scratch, links: Sequence[Link], inner: PrivateGroups, nodes: int, node_size: int
) -> Route:
    """Return the route of a mesh of [nodes, ranks in a node], or of a single rank.

    On NCCL, a mesh of the whole job has the default group as its link to all ranks.
    """
    across = links[0] if nodes > 1 else None
    inside = links[-1] if node_size > 1 else None
    grid = [range(node * node_size, (node + 1) * node_size) for node in range(nodes)]
    back = inside
    if across and inside and inner.backend in BUILDERS and inner.backend != "gloo":
        back, world = open_link(inner, "back", range(node_size)), cast(Any, dist.group.WORLD)
        if nodes * node_size == world.size() and backend_name(world, inner.device) == inner.backend:
            links = [Link(world, inner.device, dist.get_process_group_ranks(inside.group))]
    return Route(scratch, links, across, inside, back, grid, across.rank if across else 0)


def find_route(scratch: Scratch, link: Link, private: PrivateGroups) -> tuple[Route, bool]:
    """Return a plain group's route, and whether all its ranks share a node. This is a collective.

    On one node the route is flat, so that values are quantized between ranks.
    """
    grid = ranks_by_node(link.gather_ints(node_id()))
    ours = next(node for node in grid if link.rank in node)
    singles = [[rank] for rank in range(link.size)]
    flat = Route(scratch, [link], link, None, None, singles, link.rank)
    if len(grid) in (1, link.size):
        return flat, len(grid) == 1
    if private.backend not in BUILDERS:
        warnings.warn(
            "qcomm cannot sum inside each node first, since it makes no groups on the "
            f"{private.backend} backend (use {' or '.join(BUILDERS)}). Every rank sends its "
            "own bytes between nodes, which can be more than with no compression",
            RuntimeWarning,
            stacklevel=2,
        )
        link.neighbours = ours
        return flat, False

    local_rank, inside, back, across = ours.index(link.rank), None, None, None
    if len(ours) > 1:
        inside = open_link(private, f"node {ours[0]}", ours)
        back = inside if inside.overlaps else open_link(private, f"back {ours[0]}", ours)
    if all(local_rank < len(node) for node in grid):
        across = open_link(private, f"place {local_rank}", [node[local_rank] for node in grid])
    whole = link if link.overlaps else Link(link.group, link.device, ours)
    return Route(scratch, [whole], across, inside, back, grid, grid.index(ours)), False


def ranks_of(group: dist.ProcessGroup) -> frozenset[int]:
    """Return a group's global ranks, or none if torch.distributed did not make the group."""
    if group not in _ranks:
        try:
            _ranks[group] = frozenset(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):
            _ranks[group] = frozenset()
    return _ranks[group]


def announce(again: bool = False) -> None:
    """Leave this rank's node in the job's store: once, or `again` if the node's name changed."""
    world = dist.group.WORLD
    if world is None or (world in _announced and not (again and _announced[world] != node_name())):
        return
    _announced[world] = node_name()
    if dist.get_backend() != "fake":  # torch's backend for dry runs has no peers, and no store
        _store().set(str(world.rank()), str(node_id()))


def is_inside_one_of_several_nodes(group: dist.ProcessGroup, device: torch.device) -> bool:
    """All ranks of the group get the same answer. The first call waits for them to `announce`."""
    if group not in _is_local:
        _is_local[group] = group.size() < dist.get_world_size() and _ask_store(group, device)
    return _is_local[group]


def was_found_inside_a_node(group: dist.ProcessGroup) -> bool:
    """Return the answer of `is_inside_one_of_several_nodes` if there is one yet, and else False."""
    return _is_local.get(group, False)


def _ask_store(group: dist.ProcessGroup, device: torch.device) -> bool:
    store, ranks = _store(), ranks_of(group)
    timeout = _torch.groups.timeout_of(_torch.groups.backend_options(group, device))
    try:
        if _any_on_another_node(store, ranks, timeout):
            return False
    except RuntimeError:
        raise RuntimeError(
            f"some of the ranks {sorted(ranks)[:8]} have not entered qcomm.compress(); enter it on "
            "every rank"
        ) from None
    try:
        others = set(range(dist.get_world_size())) - ranks
        is_local = _any_on_another_node(store, others, _PATIENCE)
    except RuntimeError:  # a rank that enters no region could be anywhere, so exact is safe
        is_local = True
    # One rank may have timed out just before the answer came. The first to finish decides for all.
    return store.compare_set(f"{group.group_name} {min(ranks)}", "", str(is_local)) == b"True"


def _any_on_another_node(store: dist.Store, ranks: Iterable[int], timeout: timedelta) -> bool:
    """The rank furthest in number is the likeliest to be, so it is asked first."""
    ours = store.get(str(dist.get_rank()))
    for rank in sorted(ranks, key=lambda each: -abs(each - dist.get_rank())):
        store.wait([str(rank)], timeout)
        if store.get(str(rank)) != ours:
            return True
    return False


def _store() -> dist.Store:
    world: Any = dist.group.WORLD
    return dist.PrefixStore("qcomm/nodes", world.get_group_store())

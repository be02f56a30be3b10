"""Tell whether a group lies inside one node of several, under any launcher.

The other nodes' ranks take no part in the group's calls. So each rank leaves its node's name in the
job's store as it enters a region, and a group's first call reads those.
"""

import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from qcomm import _torch
from qcomm.comm.topology import node_name

_PATIENCE = timedelta(seconds=30)  # for a rank outside a group to say where it is

_announced: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_is_local: weakref.WeakKeyDictionary[dist.ProcessGroup, bool] = weakref.WeakKeyDictionary()
_ranks: weakref.WeakKeyDictionary[dist.ProcessGroup, frozenset[int]] = weakref.WeakKeyDictionary()


def announce(again: bool = False) -> None:
    world = dist.group.WORLD
    if world is None or (world in _announced and not (again and _announced[world] != node_name())):
        return
    _announced[world] = node_name()
    if dist.get_backend() != "fake":  # torch's back end for dry runs has no peers, and no store
        _store().set(str(world.rank()), node_name())


def ranks_of(group: dist.ProcessGroup) -> frozenset[int]:
    """None are known of a group that torch.distributed did not make."""
    if group not in _ranks:
        try:
            _ranks[group] = frozenset(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):
            _ranks[group] = frozenset()
    return _ranks[group]


def was_found_inside_a_node(group: dist.ProcessGroup) -> bool:
    return _is_local.get(group, False)


def is_inside_one_of_several_nodes(group: dist.ProcessGroup, device: torch.device) -> bool:
    """The same on all of the group's ranks. Its first call waits for them to enter a region."""
    if group not in _is_local:
        _is_local[group] = group.size() < dist.get_world_size() and _find_out(group, device)
    return _is_local[group]


def _find_out(group: dist.ProcessGroup, device: torch.device) -> bool:
    store, ranks = _store(), ranks_of(group)
    timeout = _torch.groups.timeout_of(_torch.groups.backend_options(group, device))
    try:
        if _any_elsewhere(store, ranks, timeout):
            return False
    except RuntimeError:
        raise RuntimeError(
            f"some of the ranks {sorted(ranks)[:8]} have not entered qcomm.compress(); enter it on "
            "every rank"
        ) from None
    try:
        is_local = _any_elsewhere(store, set(range(dist.get_world_size())) - ranks, _PATIENCE)
    except RuntimeError:  # a rank that enters no region could be anywhere, so exact is safe
        is_local = True
    # One rank may have given up just before the answer came. The first to finish decides.
    return store.compare_set(f"{group.group_name} {min(ranks)}", "", str(is_local)) == b"True"


def _any_elsewhere(store: dist.Store, ranks: Iterable[int], timeout: timedelta) -> bool:
    """Whether any is on another node. The furthest in number is likeliest, and is asked first."""
    ours = store.get(str(dist.get_rank()))
    for rank in sorted(ranks, key=lambda each: -abs(each - dist.get_rank())):
        store.wait([str(rank)], timeout)
        if store.get(str(rank)) != ours:
            return True
    return False


def _store() -> dist.Store:
    world: Any = dist.group.WORLD
    return dist.PrefixStore("qcomm/nodes", world.get_group_store())

"""Process groups of qcomm's own, made from some or all of the ranks of a user's group.

`dist.new_group` needs every rank of the job, or else a name that depends on how many groups each
rank has, and it changes the names of the user's later groups. So private groups are built straight
from the parent's store, and are not registered with torch. Instead, they are shut down or aborted
along with their parent.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from qcomm import _torch

# A builder takes the parent's options, a store, this rank, the members' global ranks and a name.
BUILDERS: dict[str, Callable[[Any, dist.Store, int, list[int], str], Any]] = {
    "gloo": _torch.groups.gloo_backend,
    "nccl": _torch.groups.nccl_backend,
}

_counts: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
# The private groups of each parent, oldest first, which is the same order on all their ranks.
_children: weakref.WeakKeyDictionary[Any, list[dist.ProcessGroup]] = weakref.WeakKeyDictionary()
_checked: weakref.WeakKeyDictionary[Any, dict[torch.device, str]] = weakref.WeakKeyDictionary()


class PrivateGroups:
    """Makes and holds private groups for one parent and device. It does not hold the parent.

    Instances without a `name` are numbered, so all ranks must make them in the same order.
    """

    def __init__(self, parent: dist.ProcessGroup, device: torch.device, name: str = "") -> None:
        self.backend, self.device = backend_name(parent, device), device
        self._groups: list[dist.ProcessGroup] = []
        if self.backend in BUILDERS:
            if not name:
                _counts[parent] = _counts.get(parent, 0) + 1
                name = str(_counts[parent])
            self._store = dist.PrefixStore(f"qcomm/{name}", parent.get_group_store())
            self._parent, self._name = weakref.ref(parent), f"qcomm/{parent.group_name}/{name}"
            self._rank, self._global_ranks = parent.rank(), dist.get_process_group_ranks(parent)
            self._options = _torch.groups.backend_options(parent, device)
            self.timeout: timedelta = _torch.groups.timeout_of(self._options)

    def open(self, name: str, members: Sequence[int]) -> dist.ProcessGroup:
        """Make a group of these ranks of the parent, in this order. Only they call it."""
        # A store's client serves one thread at a time, and connecting waits in it for the peers.
        store: Any = self._store
        with contextlib.suppress(RuntimeError):  # a store written in Python may have no clone
            store = store.clone()
        # A store can outlive its groups, with their addresses still in it.
        generation = (store.add(name, 1) - 1) // len(members)
        store = dist.PrefixStore(f"{name}/{generation}", store)

        rank, ranks = members.index(self._rank), [self._global_ranks[r] for r in members]
        label = f"{self._name}/{name}/{generation}/{ranks[0]}"  # for the flight recorder
        backend = BUILDERS[self.backend](self._options, store, rank, ranks, label)
        group = dist.ProcessGroup(store, rank, len(members))
        _torch.groups.install_backend(group, self.backend, self.device, backend, label)
        self._groups.append(group)
        if self.backend != "gloo":  # gloo closes a group's sockets only once the group is freed
            _torch.c10d.before_closing(_close_children)
            _children.setdefault(self._parent(), []).append(group)
        return group

    def follow_timeout(self) -> None:
        """Trainers shorten the parent's timeout once their first step is over."""
        if self._groups and self.timeout != _torch.groups.timeout_of(self._options):
            self.timeout = _torch.groups.timeout_of(self._options)
            for group in self._groups:
                group.set_timeout(self.timeout)


def _close_children(parent: dist.ProcessGroup, method: str) -> None:
    for group in _children.pop(parent, ()):
        getattr(group, method)()


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    try:
        pairs = dist.get_backend_config(group).split(",")
    except (ValueError, TypeError):  # a group that was not made by torch.distributed's functions
        return "custom"
    return dict(pair.split(":") for pair in pairs).get(device.type, "none")


def sending_device(group: dist.ProcessGroup, tensors: Sequence[torch.Tensor] = ()) -> torch.device:
    """Return the device that this rank sends from. Its type depends on the group alone."""
    backend = backend_name(group, torch.device("cuda"))
    if backend in ("gloo", "none") or not torch.cuda.is_available():
        return torch.device("cpu")
    in_use = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    return group.bound_device_id or in_use or torch.device("cuda", torch.cuda.current_device())


def checked_backend(group: dist.ProcessGroup, device: torch.device) -> str:
    """Return `backend_name`, or raise if a region could make no private groups on it."""
    names = _checked.setdefault(group, {})
    if device not in names:
        if (name := backend_name(group, device)) not in BUILDERS:
            raise NotImplementedError(
                f"a region cannot compress {device.type} tensors on the {name} backend; use "
                f"{' or '.join(BUILDERS)}, or leave that group out of the region"
            )
        names[device] = name
    return names[device]

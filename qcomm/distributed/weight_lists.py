"""Check the tensors of a weight sync, and match them among the ranks, ties included."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch, checks
from qcomm.collectives import packing
from qcomm.comm import agreement
from qcomm.comm.lane import Lane
from qcomm.comm.route import Route

_OPERATION = {"operation": "WeightSync.broadcast"}


class WeightList:
    """One rank's arguments. A bad one is held in `error`, until the other ranks have been told.

    The tensors are in an order that all ranks share. `ties[i]` is the first of them that has the
    same memory as tensor i on this rank.
    """

    def __init__(self, given: Any, src: int, group: dist.ProcessGroup) -> None:
        self.keys: list[Any] = []
        self.tensors: list[Tensor] = []
        self.error: Exception | None = None
        self.sender, self._src = 0, src
        try:
            self.sender = _group_rank(src, group)
            items = _items(given)
            for key, value in items:
                _check(_label(key), value, is_written=self.sender != group.rank())
            self.keys, self.tensors = [k for k, _ in items], [t.detach() for _, t in items]
        except Exception as error:  # iterating over `given` can raise anything
            self.error = error
        self.ties = _first_alike(map(_memory, self.tensors))

    def overlapping(self) -> list[int]:
        """Return the tensors that may share memory with another, and are not tied to it."""
        untied = sorted(set(self.ties))
        return [untied[i] for i in packing.overlapping([self.tensors[i] for i in untied])]

    def agree(self, lane: Lane) -> list[int]:
        """Raise on every rank unless all lists match. Return the tensor that stands for each.

        A tensor that stands for itself is sent, and the others are copies of one that is.
        """
        settings: dict[str, object] = {"src": self._src}
        for key, tensor in zip(self.keys, self.tensors, strict=True):
            settings[_label(key)] = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        ours = [agreement.digest(settings), agreement.digest(self.ties)]
        ours = [int(self.error is not None), *ours, *(-each for each in ours)]
        largest = torch.tensor(ours, device=lane.device)
        agreement.check(lane.links, _OPERATION, waits=False)
        for link in lane.links:
            link.largest(largest)
        has_error, lists, ties, least_lists, least_ties = largest.tolist()
        if has_error:
            _refuse(lane, self.error and f"{type(self.error).__name__}: {self.error}")
        if lists != -least_lists:
            agreement.check(lane.links, settings)
        return self.ties if ties == -least_ties else self._common_ties(lane)

    def _common_ties(self, lane: Lane) -> list[int]:
        """Among the tensors that any rank ties, those with equal bits on the source are one."""
        route, tied = lane.route, [0] * len(self.ties)
        for index, first in enumerate(self.ties):
            tied[index] = tied[first] = int(first != index)
        tied, firsts = _largest(route, tied), [0] * len(tied)
        if route.rank == self.sender:
            pairs = enumerate(self.tensors)
            firsts = _first_alike(_contents(route, t) if tied[i] else i for i, t in pairs)
        firsts, problem = _largest(route, firsts), None
        for index, first in enumerate(self.ties):
            if firsts[index] != firsts[first]:
                problem = (
                    f"{_label(self.keys[first])} and {_label(self.keys[index])} are tied, but "
                    "differ on the source; tie them there too, or untie them here"
                )
        if _largest(route, [int(problem is not None)]) == [1]:
            _refuse(lane, problem)
        return firsts


def _label(key: Any) -> str:
    return f"tensors[{key!r}]"


def _largest(route: Route, numbers: Sequence[int]) -> list[int]:
    """Return each number's maximum over the ranks."""
    values = torch.tensor(numbers, dtype=torch.int64, device=route.links[0].device)
    route.largest_ints(values)
    return values.tolist()


def _refuse(lane: Lane, problem: object) -> None:
    """Raise `Disagreement` on every rank, with the problems that some of them have."""
    agreement.check(lane.links, {"arguments": f"({problem})" if problem else "no problem"})
    raise agreement.Disagreement(problem)  # all ranks have the same one


def _group_rank(src: int, group: dist.ProcessGroup) -> int:
    checks.count("src", src, of="the ranks before the source")
    ranks = dist.get_process_group_ranks(group)
    if src not in ranks:
        raise ValueError(f"src={src} is not in the group; pass one of its global ranks {ranks}")
    return ranks.index(src)


def _items(given: Any) -> list[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return sorted(given.items(), key=lambda item: repr(item[0]))
    if isinstance(given, Tensor) or not isinstance(given, Iterable):
        raise TypeError(
            f"tensors is a {type(given).__name__}; pass a list of tensors or a state dict, such as "
            "[tensor] or model.state_dict()"
        )
    return list(enumerate(given))


def _check(name: str, value: Any, is_written: bool) -> None:
    kind = type(value).__name__
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {kind}, and only a tensor can be written in place; pass tensors or a "
            "dict of them, and send other entries with torch.distributed.broadcast_object_list"
        )
    if hasattr(value, "to_local"):
        raise TypeError(
            f"{name} is a {kind}; pass {name}.full_tensor() to send a sharded model whole, or "
            f"{name}.to_local() between ranks that hold the same shard"
        )
    checks.tensor(name, value)
    if value.is_quantized or _torch.tensors.wraps_tensors(type(value)):
        raise TypeError(
            f"{name} is a {kind} of {value.dtype} that is made of several tensors; pass those"
        )
    if value.is_meta or (value.numel() and not value.untyped_storage().nbytes()):
        raise ValueError(f"{name} has no memory; give it some, as model.to_empty(device=...) does")
    if is_written:
        checks.distinct_elements(name, value)


def _memory(tensor: Tensor) -> Hashable:
    if not tensor.numel():
        return object()
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _contents(route: Route, tensor: Tensor) -> Hashable:
    device = route.links[0].device
    slices = packing.cut([tensor], packing.sizes(device, 1)[0], device)
    return tensor.dtype, tensor.shape, *packing.checksums(slices, route.scratch).tolist()


def _first_alike(values: Iterable[Hashable]) -> list[int]:
    first: dict[Hashable, int] = {}
    return [first.setdefault(value, index) for index, value in enumerate(values)]

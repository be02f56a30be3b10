"""Count one rank's calls, and the bytes that it sends to each other rank, in bounded memory."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm.comm import private_groups, scope, traffic
from qcomm.comm.scope import JobLabel
from qcomm.interception.calls import Call, Tensors
from qcomm.interception.rules import UNKNOWN, Decision

# The status of a call. COULD is for gradients, and sharded weights, that qcomm could compress.
COMPRESSED, COULD, EXACT = "compressed", "could", "exact"


@dataclasses.dataclass(frozen=True, eq=False)
class GroupInfo:
    """A process group. A ledger makes one object for equal groups, and hashes it by identity."""

    name: str
    ranks: tuple[int, ...]
    backend: str


class Key(NamedTuple):
    """What the calls in one row of a profile have in common."""

    collective: str
    group: GroupInfo
    dtype: torch.dtype | None
    status: str
    detail: str  # by status: what compresses the call, its wrapper if any, or why it stays exact


@dataclasses.dataclass
class Entry:
    """The totals of the calls that share a `Key`."""

    calls: int = 0
    values: int = 0  # in the full-size tensors
    # Bytes sent and received directly, by the peer's global rank.
    sent: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    received: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    # Bytes sent to the next rank of each ring. Which rank that is depends on the nodes.
    rings: collections.Counter[GroupInfo] = dataclasses.field(default_factory=collections.Counter)


class Ledger:
    """One rank's counts, as a `scope.Watcher`. `on_call` runs for each call and each job."""

    def __init__(self, on_call: Callable[[], None]) -> None:
        self.entries: dict[Key, Entry] = collections.defaultdict(Entry)
        self.lock = threading.Lock()
        self.device = torch.device("cpu")  # becomes the accelerator once a call uses one
        self._on_call = on_call
        self._interned: dict[tuple[object, ...], GroupInfo] = {}
        self._by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, GroupInfo]]
        self._by_group = weakref.WeakKeyDictionary()

    def saw(self, call: Call, decision: Decision) -> None:
        whole = [tensor for piece in call.pieces for tensor in call.whole(piece)]
        if not whole or whole[0].is_meta or call.collective == "barrier":
            return
        dtype, status, detail = whole[0].dtype, EXACT, decision.reason
        now, is_large_sum = scope.current(), decision.gradients or decision.reason == UNKNOWN
        if now and now.wrapper and (is_large_sum or call.collective == "all_gather"):
            status, detail = COULD, now.wrapper
        elif decision.gradients:
            status, detail = COULD, decision.gradients.wrapper
        collective = "send" if call.collective == "recv" else call.collective
        info = self._note_call(call.group, whole[0].device)
        key = Key(collective, info, dtype, status, str(detail))
        with self.lock:
            self.entries[key].calls += call.collective != "recv"
            self.entries[key].values += sum(tensor.numel() for tensor in whole)
        self.add_bytes(key, call)

    def of_job(self, group: dist.ProcessGroup, label: JobLabel | None) -> "_JobWatcher":
        if label is None:
            info = self._note_call(group, self.device)
            key = Key("set-up", info, None, EXACT, "qcomm's own checks")
        else:
            info = self._note_call(group, label.tensor.device)
            key = Key(label.collective, info, label.tensor.dtype, COMPRESSED, label.how)
        with self.lock:
            self.entries[key].calls += 1
        return _JobWatcher(self, key)

    def add_bytes(self, key: Key, call: Call) -> None:
        group = call.group
        info = self._describe(group, call.whole(call.pieces[0])[0].device)
        ring, direct = bytes_sent(call, group.rank(), group.size(), info.backend)
        with self.lock:
            entry = self.entries[key]
            entry.rings[info] += ring
            for peer, nbytes in direct.items():
                entry.sent[info.ranks[peer]] += nbytes
            if key.collective == "send" and call.collective == "recv" and call.peer is not None:
                entry.received[info.ranks[call.peer]] += call.pieces[0][0][0].nbytes

    def _note_call(self, group: dist.ProcessGroup, device: torch.device) -> GroupInfo:
        self._on_call()
        if device.type != "cpu":
            self.device = device
        return self._describe(group, device)

    def _describe(self, group: dist.ProcessGroup, device: torch.device) -> GroupInfo:
        by_device = self._by_group.setdefault(group, {})
        if device not in by_device:
            backend = private_groups.backend_name(group, device)
            if backend == "custom":  # an unregistered group, such as qcomm's private ones
                backend, ranks = group.name(), _ranks_of_unregistered(group, device)
            else:
                ranks = dist.get_process_group_ranks(group)
            facts = group.group_desc, tuple(ranks), backend
            by_device[device] = self._interned.setdefault(facts, GroupInfo(*facts))
        return by_device[device]


class _JobWatcher(NamedTuple):
    """Adds the bytes of every call that one of qcomm's jobs makes to that job's entry."""

    ledger: Ledger
    key: Key

    def saw(self, call: Call, decision: Decision) -> None:
        self.ledger.add_bytes(self.key, call)

    def of_job(self, group: dist.ProcessGroup, label: JobLabel | None) -> "_JobWatcher":
        return self


def _ranks_of_unregistered(group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """The ranks that the backend lists. If it lists none, all bytes count as inside this node."""
    try:
        ranks = _torch.groups.backend_options(group, device).global_ranks_in_group
    except AttributeError:
        ranks = []
    return ranks or [dist.get_rank()] * group.size()


def bytes_sent(call: Call, rank: int, ranks: int, backend: str) -> tuple[int, dict[int, int]]:
    """Return this rank's bytes to the next rank of a ring, and those sent straight to others."""
    nbytes = sum(_nbytes(tensor) for piece in call.pieces for tensor in call.whole(piece))
    if call.collective == "all_reduce" and call.pieces[0][1][0].is_sparse:  # it is an all-gather
        return nbytes * (ranks - 1), {}
    is_split = call.collective == "all_to_all"
    splits = _split_bytes(call.pieces[0][1], call.splits[1], ranks) if is_split else ()
    root = call.peer or 0
    return traffic.backend_bytes(call.collective, backend, nbytes, rank, ranks, root, splits)


def _split_bytes(inputs: Tensors, rows: Sequence[int], ranks: int) -> list[int]:
    """Return the bytes of an all-to-all's input that go to each rank."""
    if len(inputs) > 1:
        return [each.nbytes for each in inputs]
    if rows:
        return [inputs[0].nbytes * count // max(1, sum(rows)) for count in rows]
    return [inputs[0].nbytes // ranks] * ranks


def _nbytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return merged.values().nbytes + merged.indices().nbytes
    return tensor.nbytes

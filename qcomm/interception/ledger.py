"""Count one rank's calls, and the bytes that it sends to each other rank, in bounded memory."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from qcomm import _torch
from qcomm.comm import private_groups
from qcomm.comm.scope import JobLabel
from qcomm.interception import algorithms
from qcomm.interception.calls import Call
from qcomm.interception.rules import Verdict

COMPRESSED, COULD, EXACT = "compressed", "could", "exact"


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """A group. Those that are alike are one object, which is quick to hash."""

    name: str
    ranks: tuple[int, ...]
    backend: str


class Key(NamedTuple):
    collective: str
    members: Members
    dtype: torch.dtype | None
    status: str
    detail: str  # who compresses it, who starts it if it could be, or else why it is exact


@dataclasses.dataclass
class Entry:
    calls: int = 0
    values: int = 0  # of the whole tensors
    # Bytes by global rank; and to the next rank of a ring, whose order depends on the nodes.
    sent: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    received: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    rings: collections.Counter[Members] = dataclasses.field(default_factory=collections.Counter)


class Ledger:
    """A `scope.Watcher`. `on_call` runs with each call that is not part of a job."""

    def __init__(self, on_call: Callable[[], None]) -> None:
        self.entries: dict[Key, Entry] = collections.defaultdict(Entry)
        self.lock = threading.Lock()
        self.device = torch.device("cpu")  # or the accelerator, once a call has used one
        self._on_call = on_call
        self._alike: dict[tuple[object, ...], Members] = {}
        self._members: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Members]]
        self._members = weakref.WeakKeyDictionary()

    def saw(self, call: Call, verdict: Verdict) -> None:
        whole = [tensor for piece in call.pieces for tensor in call.whole(piece)]
        if not whole or whole[0].is_meta or call.collective == "barrier":
            return
        dtype, status, detail = whole[0].dtype, EXACT, verdict.reason
        if verdict.gradients:
            status, detail = COULD, verdict.gradients.wrapper
        collective = "send" if call.collective == "recv" else call.collective
        key = Key(collective, self._meet(call.group, whole[0].device), dtype, status, str(detail))
        with self.lock:
            self.entries[key].calls += call.collective != "recv"
            self.entries[key].values += sum(tensor.numel() for tensor in whole)
        self.add_bytes(key, call)

    def of_job(self, group: dist.ProcessGroup, label: JobLabel | None) -> "_OfJob":
        if label is None:
            members = self._meet(group, self.device)
            key = Key("set-up", members, None, EXACT, "qcomm's own checks")
        else:
            members = self._meet(group, label.tensor.device)
            key = Key(label.collective, members, label.tensor.dtype, COMPRESSED, label.how)
        with self.lock:
            self.entries[key].calls += 1
        return _OfJob(self, key)

    def add_bytes(self, key: Key, call: Call) -> None:
        group = call.group
        members = self._describe(group, call.whole(call.pieces[0])[0].device)
        ring, direct = algorithms.bytes_sent(call, group.rank(), group.size(), members.backend)
        with self.lock:
            entry = self.entries[key]
            entry.rings[members] += ring
            for peer, nbytes in direct.items():
                entry.sent[members.ranks[peer]] += nbytes
            if key.collective == "send" and call.collective == "recv" and call.peer is not None:
                entry.received[members.ranks[call.peer]] += call.pieces[0][0][0].nbytes

    def _meet(self, group: dist.ProcessGroup, device: torch.device) -> Members:
        self._on_call()
        if device.type != "cpu":
            self.device = device
        return self._describe(group, device)

    def _describe(self, group: dist.ProcessGroup, device: torch.device) -> Members:
        by_device = self._members.setdefault(group, {})
        if device not in by_device:
            backend = private_groups.backend_name(group, device)
            if backend == "custom":  # such as qcomm's own
                backend, ranks = group.name(), _ranks_of_unregistered(group, device)
            else:
                ranks = dist.get_process_group_ranks(group)
            facts = group.group_desc, tuple(ranks), backend
            by_device[device] = self._alike.setdefault(facts, Members(*facts))
        return by_device[device]


class _OfJob(NamedTuple):
    """Adds the bytes of every call to the job's own entry."""

    ledger: Ledger
    key: Key

    def saw(self, call: Call, verdict: Verdict) -> None:
        self.ledger.add_bytes(self.key, call)

    def of_job(self, group: dist.ProcessGroup, label: JobLabel | None) -> "_OfJob":
        return self


def _ranks_of_unregistered(group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """If its back end does not list them, its bytes count as staying on this node."""
    try:
        ranks = _torch.groups.backend_options(group, device).global_ranks_in_group
    except AttributeError:
        ranks = []
    return ranks or [dist.get_rank()] * group.size()

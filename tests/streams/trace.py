"""Watch one rank's streams, and find with vector clocks the accesses that nothing orders.

with watch() as trace:
    qcomm.all_reduce(x, format="int8")
print(trace.races, trace.host_syncs)
"""

import contextlib
import ctypes
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tests.streams import log, torch_kernels
from tests.streams.log import Kind, NotObserved, Span
from tests.streams.triton_kernels import Call

_LAUNCHES = Kind.COPY, Kind.NCCL, Kind.TORCH_KERNEL, Kind.TRITON_KERNEL


@dataclass(eq=False)
class Launch:
    """A kernel, a copy or an NCCL call."""

    kind: Kind
    stream: int
    capture: int  # the id of the capture that took it, or 0
    clock: dict[int, int]  # for each stream, how many of its launches finish before this does
    queued: dict[int, int]  # the same, given that NCCL runs each communicator's calls in order
    name: str = "copy"
    communicator: int | None = None
    call: Call | None = None
    dangling: list[str] = field(default_factory=list)  # pointers to memory that no tensor holds
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)
    payloads: list[Span] = field(default_factory=list)  # NCCL's, one to or from each rank

    def __repr__(self):
        return self.name

    def waits_for(self, earlier):
        """Whether this cannot start until `earlier` has finished."""
        return self.clock.get(earlier.stream, 0) >= earlier.clock[earlier.stream]

    def can_overlap(self, other):
        """Whether neither must finish before the other starts, NCCL's own order included."""
        pairs = (self, other), (other, self)
        return not any(a.queued.get(b.stream, 0) >= b.queued[b.stream] for a, b in pairs)

    def changes(self, spans):
        return any(ours.overlaps(span) for ours in self.writes for span in spans)


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    host_syncs: int = 0
    refused: list[tuple[str, int]] = field(default_factory=list)  # calls, with CUDA's errors

    def of(self, *kinds):
        return [launch for launch in self.launches if launch.kind in kinds]

    @property
    def races(self):
        """Pairs of unordered launches that share a byte which one of them writes."""
        return [
            (old, new)
            for index, new in enumerate(self.launches)
            for old in self.launches[:index]
            if not new.waits_for(old)
            and (old.changes(new.reads + new.writes) or new.changes(old.reads))
        ]

    @property
    def dangling(self):
        return [f"{name} of {launch}" for launch in self.launches for name in launch.dangling]


@contextlib.contextmanager
def watch(*, expect_triton=True, torch_too=True):
    """Trace a block, during which the device finishes only what the host waits for.

    The trace is filled in when the block ends. Without `torch_too` it lacks torch's kernels.
    """
    trace, launched = Trace(), log.integer("driver_launches")
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    log.clear()
    launched.value, log.integer("watching").value = 0, 1
    try:
        with torch_kernels.Recorder() if torch_too else contextlib.nullcontext():
            yield trace
    finally:
        log.integer("watching").value = 0
    _replay(log.entries(), trace)
    seen = len(trace.of(Kind.TRITON_KERNEL))
    if seen != launched.value:
        raise NotObserved(f"{launched.value} kernels reached the driver, and {seen} the log")
    if expect_triton and not seen:
        raise NotObserved("no Triton kernel was launched")


def _replay(entries, trace):
    latest, clocks = {}, zip(_clocks(entries, False), _clocks(entries, True), strict=True)
    for entry in entries:
        kind, stream, capture, a, b = entry
        match kind:
            case Kind.REFUSED:
                trace.refused.append((ctypes.string_at(b).decode(), a))
            case _ if kind in _LAUNCHES:
                latest[stream] = Launch(kind, stream, capture, *next(clocks), **_fields(entry))
                trace.launches.append(latest[stream])
            case Kind.PAYLOAD:
                latest[stream].payloads.append(Span(a, b))
            case Kind.READ if b:
                latest[stream].reads.append(Span(a, b))
            case Kind.WRITE if b:
                latest[stream].writes.append(Span(a, b))
        trace.host_syncs += kind in (Kind.SYNC_STREAM, Kind.SYNC_EVENT, Kind.SYNC_DEVICE)


def _clocks(entries, in_nccls_order):
    """Yield the clock of each launch."""
    host, streams, events, communicators = {}, defaultdict(dict), {}, {}
    for kind, stream, _, a, _ in entries:
        if kind in (Kind.PAYLOAD, Kind.READ, Kind.WRITE):
            continue
        clock = streams[stream]
        _merge(clock, host)  # what the host has waited for precedes all that it queues later
        match kind:
            case Kind.RECORD:
                events[a] = dict(clock)
            case Kind.WAIT:
                _merge(clock, events.get(a, {}))
            case Kind.SYNC_STREAM:
                _merge(host, clock)
            case Kind.SYNC_EVENT:
                _merge(host, events.get(a, {}))
            case Kind.SYNC_DEVICE:
                _merge(host, *streams.values())
            case _ if kind in _LAUNCHES:
                is_ordered = in_nccls_order and kind is Kind.NCCL
                _merge(clock, communicators.get(a, {}) if is_ordered else {})
                clock[stream] = clock.get(stream, 0) + 1
                if is_ordered:
                    communicators[a] = dict(clock)
                yield dict(clock)


def _fields(entry):
    if entry.kind is Kind.NCCL:
        return {"name": ctypes.string_at(entry.b).decode(), "communicator": entry.a}
    return {} if entry.kind is Kind.COPY else log.kernels[entry.a]


def _merge(clock, *others):
    for other in others:
        for stream, count in other.items():
            clock[stream] = max(clock.get(stream, 0), count)

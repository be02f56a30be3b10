"""The stubs' log, to which Python adds the kernels and what they touch."""

import ctypes
import enum
from typing import NamedTuple

stubs = ctypes.CDLL(None)


class Kind(enum.IntEnum):
    """What an entry says. `stubs.h` gives the meaning of `a` and `b` for each."""

    RECORD = 1
    WAIT = enum.auto()
    SYNC_STREAM = enum.auto()
    SYNC_EVENT = enum.auto()
    SYNC_DEVICE = enum.auto()
    REFUSED = enum.auto()
    COPY = enum.auto()
    NCCL = enum.auto()
    TORCH_KERNEL = enum.auto()
    TRITON_KERNEL = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    PAYLOAD = enum.auto()


class Entry(NamedTuple):
    kind: Kind
    stream: int
    capture: int
    a: int
    b: int


class Span(NamedTuple):
    start: int
    nbytes: int

    @property
    def stop(self):
        return self.start + self.nbytes

    def overlaps(self, other):
        return self.start < other.stop and other.start < self.stop

    def holds(self, address):
        return self.start <= address < self.stop


class NotObserved(RuntimeError):
    """Work may have escaped the log, so a clean trace would prove nothing."""


kernels = []  # the fields of a `Launch`, for each entry of a kernel


def integer(name):
    return ctypes.c_int.in_dll(stubs, f"stub_{name}")


def add_kernel(kind, stream, reads, writes, **fields):
    kernels.append(fields)
    entries = [(kind, len(kernels) - 1, 0)]
    entries += [(Kind.READ, *span) for span in reads] + [(Kind.WRITE, *span) for span in writes]
    for each, a, b in entries:
        stubs.stub_log(each, *map(ctypes.c_uint64, (stream, a, b)))


def clear():
    kernels.clear()
    integer("length").value = 0


def entries():
    length, capacity = integer("length").value, integer("capacity").value
    if length > capacity:
        raise NotObserved(f"the log holds {capacity} entries; watch a shorter block")
    rows = (ctypes.c_uint64 * len(Entry._fields) * length).in_dll(stubs, "stub_entries")
    return [Entry(Kind(kind), *rest) for kind, *rest in rows]

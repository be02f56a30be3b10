"""Global and shared memory, which refuse an access that is stray, misaligned or in a race."""

import collections
from typing import NamedTuple

import numpy as np

WARP = 32
SECTOR = 32  # bytes: the unit in which a GPU's caches move data


class Fault(Exception):
    """A kernel did something undefined, or something that the executor does not implement."""


class Threads(NamedTuple):
    """The threads that take part in an access. Each array is a column."""

    numbers: np.ndarray  # in the whole grid, ascending
    block_size: int
    time: int  # from 1 on
    warp_synced: np.ndarray  # the time of each one's latest barrier
    block_synced: np.ndarray

    def require(self, holds, problem):
        if not holds.all():
            block, thread = divmod(self.numbers[np.nonzero(~holds)[0][0], 0], self.block_size)
            raise Fault(f"{problem} by thread {thread} of block {block}")


class Traffic:
    """The accesses to one buffer in one direction. Each warp makes a request of each instruction.

    Triton repeats a load for each value that shares its result. ptxas keeps one, and so does this.
    """

    def __init__(self):
        self._accesses = []

    def add(self, threads, address):
        tagged = np.hstack([threads.numbers // WARP, address])
        if not self._accesses or not np.array_equal(tagged, self._accesses[-1]):
            self._accesses.append(tagged)

    @property
    def requests(self):
        return sum(len(np.unique(tagged[:, 0])) for tagged in self._accesses)

    @property
    def touched(self):
        """The bytes in the distinct sectors of each request, added up."""
        sectors = (tagged[:, 0] << 40 | tagged[:, 1] // SECTOR for tagged in self._accesses)
        return SECTOR * sum(len(np.unique(each)) for each in sectors)


class _Touches:
    """The loads, the stores or the atomics that a later access may race with.

    For each byte it keeps when the latest was, and the range of the threads that made them.
    """

    def __init__(self, size):
        self.time, self.lowest, self.highest = np.zeros((3, size), np.int32)

    def precede(self, at, threads):
        """Whether all touches of each byte are the thread's own, or lie behind its barriers."""
        time = self.time[at]
        ordered = time == 0
        if not ordered.all():
            lowest, highest = self.lowest[at], self.highest[at]
            scopes = (threads.block_size, threads.block_synced), (WARP, threads.warp_synced)
            for width, synced in (*scopes, (1, threads.time + 1)):
                first = threads.numbers // width * width
                ordered |= (time < synced) & (lowest >= first) & (highest < first + width)
                if ordered.all():
                    break
        return ordered

    def add(self, at, threads):
        # What precedes this touch also precedes whatever follows it, so it can be forgotten.
        superseded = at[self.precede(at, threads)]
        self.lowest[superseded], self.highest[superseded] = 2**31 - 1, 0
        numbers, at = threads.numbers.repeat(at.shape[1]), at.ravel()
        np.minimum.at(self.lowest, at, numbers)
        np.maximum.at(self.highest, at, numbers)
        self.time[at] = threads.time


class Memory:
    """Bytes from address `base` on. Shared memory has `copies` of them: one for each block."""

    def __init__(self, space, data, base, copies=1):
        self.space, self.data, self.base, self.copies = space, data, base, copies
        self.allowed = np.zeros(len(data), bool)  # of global memory
        self.loads, self.stores = Traffic(), Traffic()
        self._touches = collections.defaultdict(lambda: _Touches(len(data)))  # by kind of access

    def admit(self, tensor):
        """Allow the elements of a tensor that lies in these bytes, and give its address."""
        size = tensor.element_size()
        start, strides = tensor.storage_offset() * size, [s * size for s in tensor.stride()]
        shape = (*tensor.shape, size)
        np.lib.stride_tricks.as_strided(self.allowed[start:], shape, (*strides, 1))[...] = True
        return self.base + start

    def load(self, threads, address, size):
        """A row of `size` bytes for each thread, from a column of addresses."""
        at = self._locate(threads, address, size, self.loads)
        self._touch(at, threads, "a load")
        return self.data[at]

    def store(self, threads, address, rows):
        """Threads may store the same bytes together, as Triton's do and as setting a flag does."""
        at = self._locate(threads, address, rows.shape[1], self.stores)
        self._touch(at, threads, "a store", harmless=self.data[at] == rows)
        self.data[at] = rows
        threads.require(self.data[at] == rows, self._race("a store", "the same store"))

    def update(self, threads, address, operation, values, scope):
        """Threads take turns at an address, from the last to the first. Return what each found.

        Atomics do not race with each other, unless one whose scope is "cta" meets another block's.
        """
        at = self._locate(threads, address, values.itemsize, self.stores)
        atomics = self._touch(at, threads, "an atomic")
        if scope == "cta":
            first, last = (
                each[at] // threads.block_size for each in (atomics.lowest, atomics.highest)
            )
            threads.require(first == last, self._race("another block's atomic", "an atomic"))
        found, waiting = np.empty_like(values), np.arange(len(values))[::-1]
        while len(waiting):
            _, turn = np.unique(at[waiting, 0], return_index=True)
            now, waiting = waiting[turn], np.delete(waiting, turn)
            found[now] = self.data[at[now]].view(values.dtype)[:, 0]
            self.data[at[now]] = operation(found[now], values[now])[:, None].view(np.uint8)
        return found

    def _touch(self, at, threads, kind, harmless=False):
        for earlier, touches in self._touches.items():
            if earlier != kind or kind == "a store":
                threads.require(harmless | touches.precede(at, threads), self._race(earlier, kind))
        self._touches[kind].add(at, threads)
        return self._touches[kind]

    def _race(self, earlier, later):
        return f"a race in {self.space} memory between {earlier} and {later}"

    def _locate(self, threads, address, size, traffic):
        threads.require(address % size == 0, f"a misaligned {self.space} access of {size} bytes")
        outside = f"a {self.space} access out of bounds"
        offset, length = address - self.base, len(self.data) // self.copies
        threads.require((offset >= 0) & (offset + size <= length), outside)
        copy = threads.numbers // threads.block_size % self.copies
        at = (copy * length + offset) + np.arange(size)
        if self.space == "global":
            threads.require(self.allowed[at], outside)
            traffic.add(threads, address)
        return at

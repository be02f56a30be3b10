"""Global and shared memory, which refuse an access that is stray, misaligned or in a race."""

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
    """The loads, or the stores, that a later access may race with.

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
        self._readers, self._writers = _Touches(len(data)), _Touches(len(data))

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
        threads.require(self._writers.precede(at, threads), self._race("a store", "a load"))
        self._readers.add(at, threads)
        return self.data[at]

    def store(self, threads, address, rows):
        """Threads may store the same bytes together, as Triton's do and as setting a flag does."""
        at = self._locate(threads, address, rows.shape[1], self.stores)
        unchanged = self.data[at] == rows
        for what, earlier in (("a load", self._readers), ("a store", self._writers)):
            threads.require(unchanged | earlier.precede(at, threads), self._race(what, "a store"))
        self._writers.add(at, threads)
        self.data[at] = rows
        threads.require(self.data[at] == rows, self._race("a store", "the same store"))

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

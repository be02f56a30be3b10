"""How the staged norm kernels read and write activations: a block of fp32 lanes at a time."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qcomm.cpu.simd.caches import LINE, NEAR_LEVEL, PAGE, prefetch_page
from qcomm.cpu.simd.floats import STORAGE, narrow, widen
from qcomm.cpu.simd.flow import Pointer, Variable, fence, loop
from qcomm.cpu.simd.vector import (
    F32,
    F64,
    I32,
    U16,
    U32,
    Operand,
    Vector,
    constant,
    has_feature,
    maximum,
    minimum,
    multiply_add,
    reduce,
    shuffle,
    where,
)

WIDEST = 32 if has_feature("avx512bw") else 16  # lanes in one register of 16-bit values

_BANKS = 2  # blocks per loop iteration, each with its own sums to hide the latency of adding
_TABLE_GAP = 80  # values between tables: a load stalls on a store a multiple of 4 KiB away


def table_size(length: int) -> int:
    return length + WIDEST + _TABLE_GAP


class Block(NamedTuple):
    """One vector of a contiguous run. The last moves back to end with the run, so all are full."""

    at: Vector  # its offset in the run
    slot: Vector  # its offset in a table, where blocks never overlap
    bank: int
    is_fresh: Vector | None  # the lanes that no earlier block has covered; None for all

    def fresh(self, x: Vector) -> Vector:
        return x if self.is_fresh is None else where(self.is_fresh, x, 0.0)


class Blocks(NamedTuple):
    """Blocks of `lanes` values of one dtype, in runs of at least that many.

    In registers, a wide bf16 block holds its even values and then its odd ones, which takes no
    shuffle to load. If `streams`, stores bypass the cache, and every block must be aligned.
    """

    dtype: torch.dtype
    lanes: int
    streams: bool = False

    @property
    def _paired(self) -> bool:
        return self.dtype is torch.bfloat16 and self.lanes >= 16

    def pointer(self, address: Vector) -> Pointer:
        return Pointer(address, STORAGE[self.dtype])

    def along(self, start: Operand, stop: Vector) -> Iterator[Block]:
        """Yield the blocks of a run for an inner loop, whose body is emitted once per bank."""
        turn = self.lanes * _BANKS
        whole = stop & -turn
        for first in loop(start, whole, turn):
            for bank in range(_BANKS):
                at = first + bank * self.lanes
                yield Block(at, at, bank, None)
        yield from self.covering(stop, whole)

    def covering(self, stop: Vector, start: Operand = 0) -> Iterator[Block]:
        """Yield the same blocks as `along`, but emit the loop's body only once."""
        places = self._arranged(constant(range(self.lanes), I32))
        for slot in loop(start, stop, self.lanes):
            at = minimum(slot, stop - self.lanes)
            yield Block(at, slot, 0, places >= (slot - at).to(I32))

    def load(self, run: Pointer, at: Operand) -> Vector:
        stored = run.load(at, self.lanes)
        if not self._paired:
            return widen(stored, self.dtype)
        pairs = stored.view(U32)  # a bf16 is the high half of its fp32 pattern
        return shuffle(pairs << 16, pairs & 0xFFFF0000, range(self.lanes)).view(F32)

    def store(self, run: Pointer, at: Operand, x: Vector) -> None:
        """Narrow by RNE. `x` must come from loaded blocks and `operand`s alone."""
        stored = self._narrow_pairs(x) if self._paired else narrow(x, self.dtype)
        (run.stream if self.streams else run.store)(at, stored)

    def finish(self) -> None:
        """End a kernel: other threads may not see streamed stores without a fence."""
        if self.streams:
            fence()

    def _narrow_pairs(self, x: Vector) -> Vector:
        """Narrow to bf16 by RNE: add 1 if the low half is over 0x8000, and break ties to even."""
        even, odd = x[: self.lanes // 2].view(U32), x[self.lanes // 2 :].view(U32)
        alternate = [lane + self.lanes * (lane % 2) for lane in range(self.lanes)]
        kept = shuffle((even >> 16).view(U16), odd.view(U16), alternate)
        dropped = shuffle(even.view(U16), (odd << 16).view(U16), alternate)
        is_even = ~kept & 1
        return kept + ((maximum(dropped, is_even) - is_even) >> 15)

    def operand(self, x: Vector) -> Vector:
        """Prepare a scalar, or a block in memory order, for arithmetic with loaded blocks.

        NaNs are made canonical: `store` does not test for NaN, and low bits could round one away.
        """
        x = x.to(F32)
        if not self._paired:
            return x
        x = where(x != x, math.nan, x)
        return x if x.lanes == 1 else self._arranged(x)

    def in_memory_order(self, x: Vector) -> Vector:
        half = self.lanes // 2
        return x[[i // 2 + half * (i % 2) for i in range(self.lanes)]] if self._paired else x

    def _arranged(self, x: Vector) -> Vector:
        return x[[*range(0, self.lanes, 2), *range(1, self.lanes, 2)]] if self._paired else x

    def prefetch(self, run: Pointer, at: Vector, bank: int) -> None:
        """Prefetch a block's cache lines, unless the previous bank's prefetch covers them."""
        size = self.lanes * self.dtype.itemsize
        if bank * size % LINE == 0:
            for offset in range(0, size, LINE):
                (run + at).prefetch(offset // self.dtype.itemsize, NEAR_LEVEL)

    def prepare_stores(self, run: Pointer, length: Vector) -> None:
        """If stores are streamed, prefetch the pages that lie a little ahead of a run."""
        if self.streams:
            for at in loop(0, length, PAGE // self.dtype.itemsize):
                prefetch_page(run + at)

    def zeros(self) -> Vector:
        return constant([0.0] * self.lanes, F32)

    def sums(self) -> list[Variable]:
        """A running sum for each bank."""
        return [Variable(self.zeros()) for _ in range(_BANKS)]

    def tables(self, scratch: Vector, length: Vector, count: int) -> list[Pointer]:
        """Cut `scratch` into `count` fp32 tables for a run, each at most `table_size` long."""
        padded = ((length + (self.lanes - 1)) & -self.lanes) + _TABLE_GAP
        return [Pointer(scratch, F32) + padded * index for index in range(count)]

    def arrange(self, values: Pointer, table: Pointer, length: Vector) -> None:
        """Fill a table with the `operand`s of fp32 values."""
        for block in self.covering(length):
            table.store(block.slot, self.operand(values.load(block.at, self.lanes)))


class Total:
    """Accumulates all lanes of fp32 partial sums in float64."""

    def __init__(self, blocks: Blocks) -> None:
        self._lanes = min(blocks.lanes, 4)
        self._sum = Variable(constant([0.0] * self._lanes, F64))

    def add(self, sums: list[Variable]) -> None:
        folded = reduce(merged(sums), operator.add, self._lanes)
        self._sum.set(self._sum.get() + folded.to(F64))

    def get(self) -> Vector:
        return reduce(self._sum.get(), operator.add)


def merged(sums: list[Variable]) -> Vector:
    return sum((bank.get() for bank in sums[1:]), sums[0].get())


def add(total: Variable, x: Vector, factor: Vector | None = None) -> None:
    total.set(total.get() + x if factor is None else multiply_add(x, factor, total.get()))


def assign(variables: list[Variable], *values: Vector) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def float64_sums() -> list[Variable]:
    """Two scalars that start at zero."""
    return [Variable(constant(0.0, F64)) for _ in range(2)]


def add_each(totals: list[Variable], *values: Vector) -> None:
    for total, value in zip(totals, values, strict=True):
        add(total, value)


def add_at(table: Pointer, at: Operand, x: Vector) -> None:
    table.store(at, table.load(at, x.lanes) + x)

"""How the staged norm kernels read and write activations: a block of fp32 lanes at a time."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qcomm.cpu.floats import STORAGE, narrow, widen
from qcomm.cpu.flow import Pointer, Variable, loop, when
from qcomm.cpu.vector import (
    F32,
    F64,
    I16,
    I32,
    U16,
    U32,
    Lane,
    Operand,
    Vector,
    constant,
    minimum,
    reduce,
    shuffle,
    where,
)

WIDEST = 32  # lanes: enough independent sums to hide an addition's latency

_LINE = 64  # bytes in a cache line


class Blocks(NamedTuple):
    """Blocks of `lanes` values of one dtype, in runs of at least that many.

    A run's last block is moved back to end with the run, so no access is partial. In registers, a
    wide bf16 block holds its even values and then its odd ones, which takes no shuffle to load.
    """

    dtype: torch.dtype
    lanes: int

    @classmethod
    def fitting(cls, dtype: torch.dtype, length: int) -> "Blocks":
        return cls(dtype, WIDEST if length >= WIDEST else 8 if length >= 8 else 1)

    @property
    def _paired(self) -> bool:
        return self.dtype is torch.bfloat16 and self.lanes == WIDEST

    def pointer(self, address: Vector) -> Pointer:
        return Pointer(address, STORAGE[self.dtype])

    def load(self, run: Pointer, at: Operand) -> Vector:
        stored = run.load(at, self.lanes)
        if not self._paired:
            return widen(stored, self.dtype)
        pairs = stored.view(U32)
        return shuffle(pairs << 16, pairs & 0xFFFF0000, range(self.lanes)).view(F32)

    def store(self, run: Pointer, at: Operand, x: Vector) -> None:
        """Narrow by RNE. `x` must come from loaded blocks and `operand`s alone."""
        if not self._paired:
            run.store(at, narrow(x, self.dtype))
            return
        even, odd = x[: self.lanes // 2].view(U32), x[self.lanes // 2 :].view(U32)
        alternate = [lane + self.lanes * (lane % 2) for lane in range(self.lanes)]
        kept = shuffle((even >> 16).view(U16), odd.view(U16), alternate)
        dropped = shuffle(even.view(U16), (odd << 16).view(U16), alternate)
        round_up = ((dropped | kept & 1) ^ 0x8000).view(I16) > 0
        run.store(at, kept + round_up.to(U16))

    def operand(self, x: Vector) -> Vector:
        """A scalar, or a block in memory's order, made ready to combine with loaded blocks.

        `store` has no test for NaN, so a NaN must not carry low bits that would round it away.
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

    def prefetch(self, run: Pointer, at: Operand) -> None:
        for offset in range(0, self.lanes, _LINE // self.dtype.itemsize):
            (run + at).prefetch(offset)

    def covering(self, length: Vector) -> Iterator[tuple[Vector, Vector]]:
        """Each block's place in a table that gives it lanes of its own, and its place in the run."""
        for slot in loop(0, length, self.lanes):
            yield slot, minimum(slot, length - self.lanes)

    def counting(self, start: Operand, stop: Vector) -> Iterator[tuple[Vector, Vector, "Fresh"]]:
        """Likewise, with a filter that zeroes the lanes that an earlier block has covered."""
        whole = stop & -self.lanes
        for at in loop(start, whole, self.lanes):
            yield at, at, Fresh(None)
        if self.lanes > 1:
            with when(whole < stop):
                at = stop - self.lanes
                yield whole, at, Fresh(self._arranged(self._places()) >= (whole - at).to(I32))

    def unrepeated(self, slot: Vector, at: Vector, x: Vector) -> Vector:
        """The same filter for a block of `covering`, in memory's order."""
        return where(self._places() >= (slot - at).to(I32), x, 0.0)

    def _places(self) -> Vector:
        return constant(range(self.lanes), I32)

    def zeros(self, lane: Lane = F32) -> Vector:
        return constant([0.0] * self.lanes, lane)


class Fresh(NamedTuple):
    mask: Vector | None

    def __call__(self, x: Vector) -> Vector:
        return x if self.mask is None else where(self.mask, x, 0.0)


class Total:
    """A float64 sum of all the lanes of fp32 blocks."""

    def __init__(self, blocks: Blocks) -> None:
        self._lanes = min(blocks.lanes, 4)
        self._sum = Variable(constant([0.0] * self._lanes, F64))

    def add(self, x: Vector) -> None:
        self._sum.set(self._sum.get() + reduce(x, operator.add, self._lanes).to(F64))

    def get(self) -> Vector:
        return reduce(self._sum.get(), operator.add)


def add_to(table: Pointer, at: Operand, x: Vector) -> None:
    table.store(at, table.load(at, x.lanes) + x)

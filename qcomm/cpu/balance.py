"""The kernel that measures rows and columns, as `segment_table.py` describes it. It is staged code.

It reads each parameter twice: for its columns' peaks, and then row by row for the rest.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.simd.floats import INFINITY, STORAGE, magnitude_bits, widen
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import (
    F32,
    I32,
    I64,
    U8,
    Vector,
    constant,
    maximum,
    minimum,
    reduce,
    where,
)
from qcomm.cpu.table import LANES, WIDTHS, load_entry, power, vectors
from qcomm.segment_table import COLUMNS

_ARRAYS = 4  # of a 32-bit number for each value in a row
_AHEAD = 1024  # values that are prefetched


class _Call(NamedTuple):
    begin: Any  # the entries that this thread takes
    end: Any
    room: Any  # for the arrays
    table: Any
    exponents: Any
    packed: Any
    packed_row: Any
    height: Any


def measure(packed: Tensor, exponents: Tensor, table: Tensor, rows: int, count: int) -> None:
    kernel, widest = _kernel(packed.dtype), table.numpy()[:, COLUMNS.row_width].max()
    addresses = (each.data_ptr() for each in (table, exponents, packed))
    shared = (*addresses, packed.stride(0), len(packed))

    def task(begin: int, end: int) -> None:
        room = np.empty(_ARRAYS * widest, np.int32)
        kernel((begin, end, room.ctypes.data, *shared))

    threads.run(task, len(table) - 1, packed.numel())


@functools.cache
def _kernel(dtype: torch.dtype) -> Callable[[tuple[int, ...]], None]:
    def body(*arguments: Vector) -> None:
        call = _Call(*arguments)
        for number in loop(call.begin, call.end):
            entry = load_entry(call.table, number)
            together = where(entry.column_step == 0, call.height, 1)
            for shard in loop(0, where(entry.rows > 0, call.height, 0), together):
                _measure_matrix(dtype, call, entry, shard, shard + together)

    return jit.kernel(f"balance {dtype}", body, [I64] * len(_Call._fields))


def _measure_matrix(dtype: torch.dtype, call: _Call, entry: Any, low: Vector, high: Vector) -> None:
    """Of shards `low` to `high`, which have the same columns."""
    width, exponents = entry.row_width, Pointer(call.exponents, U8)
    peaks, counts, sums, squares = (Pointer(call.room, I32) + k * width for k in range(_ARRAYS))
    sums, squares = sums.view(F32), squares.view(F32)

    def rows() -> Iterator[tuple[Vector, Pointer]]:
        """Each row's place among the exponents, and its values."""
        for shard in loop(low, high):
            start = Pointer(call.packed, STORAGE[dtype]) + (
                shard * call.packed_row + entry.packed_start
            )
            for row in loop(0, entry.rows):
                yield entry.first_row + shard * entry.rows + row, start + row * width

    def magnitudes(values: Pointer, column: Vector, lanes: int) -> Vector:
        bits = magnitude_bits(widen(values.load(column, lanes), dtype))
        return where(bits < INFINITY, bits, 0)

    def over_taps(array: Pointer, first: Vector, combine: Any) -> Vector:
        total = Variable(array.load(first))
        for tap in loop(first + 1, first + entry.taps):
            total.set(combine(total.get(), array.load(tap)))
        return total.get()

    for column, lanes in vectors(0, 3 * width):
        peaks.store(column, constant([0] * lanes, I32))
    for _, values in rows():
        for column, lanes in vectors(0, width):
            if lanes == LANES:
                values.prefetch(column + _AHEAD)
            bits = magnitudes(values, column, lanes)
            peaks.store(column, maximum(peaks.load(column, lanes), bits))
            counts.store(column, counts.load(column, lanes) + minimum(bits, 1))
    for first in loop(0, width, entry.taps):  # each peak becomes the bits of its power's inverse
        biased = minimum(maximum(over_taps(peaks, first, maximum) >> 23, 1), 253)
        for tap in loop(first, first + entry.taps):
            peaks.store(tap, 254 - biased << 23)

    for place, values in rows():
        totals: dict[int, tuple[Variable, Variable]] = {
            lanes: (Variable(constant([0] * lanes, F32)), Variable(constant([0] * lanes, I32)))
            for lanes in WIDTHS
        }
        for column, lanes in vectors(0, width):
            if lanes == LANES:
                values.prefetch(column + _AHEAD)
            bits, (total, count) = magnitudes(values, column, lanes), totals[lanes]
            scaled = bits.view(F32) * peaks.view(F32).load(column, lanes)
            squares.store(column, square := scaled * scaled)
            total.set(total.get() + square)
            count.set(count.get() + minimum(bits, 1))
        row_total, row_count = (
            functools.reduce(operator.add, [reduce(each.get(), operator.add) for each in kind])
            for kind in zip(*totals.values(), strict=True)
        )
        exponent = _root_mean(row_total, row_count)
        exponents.store(place, (exponent + 127).to(U8))
        weight = power(127 - 2 * exponent)
        with when(row_count > 0):
            for column, lanes in vectors(0, width):
                sums.store(column, sums.load(column, lanes) + squares.load(column, lanes) * weight)

    of_columns = exponents + (entry.first_column + low * entry.column_step)
    for column in loop(0, width // entry.taps):
        first = column * entry.taps
        size = _root_mean(*(over_taps(array, first, operator.add) for array in (sums, counts)))
        biased = 254 - (peaks.load(first) >> 23) + size
        of_columns.store(column, minimum(maximum(biased, 0), 254).to(U8))


def _root_mean(total: Vector, count: Vector) -> Vector:
    mean = total / maximum(count, 1).to(F32)
    return (mean.view(I32) >> 23) - 126 >> 1

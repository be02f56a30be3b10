"""Compute the row and column exponents that balance a parameter. See `ref/segment_table.py`.

This staged kernel reads each parameter twice: for the columns' peaks, then by rows for the rest.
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
from qcomm.ref.segment_table import COLUMNS

_ARRAYS = 4  # scratch arrays, each with 32 bits for every value in a row
_TOGETHER = 4  # rows whose peaks are taken in one pass over the columns
_AHEAD = 1024  # the prefetch distance, in values


class _Call(NamedTuple):
    begin: Any  # the entries that this thread takes
    end: Any
    room: Any  # the address of the scratch arrays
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
    """Write the exponents of shards `low` to `high`, which share their columns."""
    width, exponents = entry.row_width, Pointer(call.exponents, U8)
    peaks, counts, sums, scaled = (Pointer(call.room, I32) + k * width for k in range(_ARRAYS))
    sums, scaled = sums.view(F32), scaled.view(F32)

    def shards() -> Iterator[tuple[Vector, Pointer]]:
        """Yield each shard's first row index in `exponents`, and its values."""
        for shard in loop(low, high):
            start = shard * call.packed_row + entry.packed_start
            yield entry.first_row + shard * entry.rows, Pointer(call.packed, STORAGE[dtype]) + start

    def load(values: Pointer, column: Vector, lanes: int, is_finite: bool) -> Vector:
        x = widen(values.load(column, lanes), dtype)
        return x if is_finite else where(magnitude_bits(x) < INFINITY, x, 0)

    def over_taps(array: Pointer, first: Vector, combine: Any) -> Vector:
        total = Variable(array.load(first))
        for tap in loop(first + 1, first + entry.taps):
            total.set(combine(total.get(), array.load(tap)))
        return total.get()

    def find_peaks(is_finite: bool) -> Vector:
        """Store each column's inverse power in `peaks`. Return the highest biased exponent."""
        for column, lanes in vectors(0, 3 * width):
            peaks.store(column, constant([0] * lanes, I32))
        for _, values in shards():
            for row in loop(0, entry.rows, _TOGETHER):
                rows = [values + minimum(row + k, entry.rows - 1) * width for k in range(_TOGETHER)]
                for column, lanes in vectors(0, width):
                    peak = peaks.load(column, lanes)
                    for each in rows:
                        if lanes == LANES:
                            each.prefetch(column + _TOGETHER * width)
                        peak = maximum(peak, magnitude_bits(load(each, column, lanes, is_finite)))
                    peaks.store(column, peak)
        highest = Variable(constant(0, I32))
        for first in loop(0, width, entry.taps):
            biased = over_taps(peaks, first, maximum) >> 23
            highest.set(maximum(highest.get(), biased))
            for tap in loop(first, first + entry.taps):
                peaks.store(tap, 254 - minimum(maximum(biased, 1), 253) << 23)
        return highest.get()

    def add_row(place: Vector, values: Pointer, is_finite: bool) -> None:
        totals = {
            lanes: (Variable(constant([0] * lanes, F32)), Variable(constant([0] * lanes, I32)))
            for lanes in WIDTHS
        }
        for column, lanes in vectors(0, width):
            if lanes == LANES:
                values.prefetch(column + _AHEAD)
            x, (total, zeros) = load(values, column, lanes, is_finite), totals[lanes]
            magnitudes = magnitude_bits(x).view(F32) * peaks.view(F32).load(column, lanes)
            scaled.store(column, magnitudes)
            total.set(total.get() + magnitudes)
            zeros.set(zeros.get() + (x == 0).to(I32))
        row_total, row_zeros = (
            functools.reduce(operator.add, [reduce(each.get(), operator.add) for each in kind])
            for kind in zip(*totals.values(), strict=True)
        )
        count = width.to(I32) - row_zeros
        biased = maximum(_exponent_of_mean(row_total, count), 1)
        exponents.store(place, biased.to(U8))
        with when(count > 0):
            for column, lanes in vectors(0, width):
                y = scaled.load(column, lanes) * power(254 - biased)
                sums.store(column, sums.load(column, lanes) + y * y)
            used_rows.set(used_rows.get() + 1)
            with when(row_zeros > 0):  # `counts` holds each column's zeros in non-zero rows
                for column, lanes in vectors(0, width):
                    is_zero = load(values, column, lanes, is_finite) == 0
                    counts.store(column, counts.load(column, lanes) + is_zero.to(I32))

    used_rows = Variable(constant(0, I32))
    has_overflow = find_peaks(is_finite=True) == 255
    for is_finite in (True, False):  # masking NaN and Inf is slower, and seldom needed
        with when(~has_overflow if is_finite else has_overflow):
            if not is_finite:
                find_peaks(is_finite)
            for place, values in shards():
                for row in loop(0, entry.rows):
                    add_row(place + row, values + row * width, is_finite)

    of_columns = exponents + (entry.first_column + low * entry.column_step)
    for column in loop(0, width // entry.taps):
        first = column * entry.taps
        total, zeros = (over_taps(array, first, operator.add) for array in (sums, counts))
        count = used_rows.get() * entry.taps.to(I32) - zeros
        size = _exponent_of_mean(total, count) - 126 >> 1  # log2(RMS), rounded
        biased = 254 - (peaks.load(first) >> 23) + size
        of_columns.store(column, minimum(maximum(biased, 0), 254).to(U8))


def _exponent_of_mean(total: Vector, count: Vector) -> Vector:
    return (total / maximum(count, 1).to(F32)).view(I32) >> 23

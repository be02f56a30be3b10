"""The kernel that pads and balances, as `segment_table.py` describes it. It is staged code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.simd.floats import STORAGE, narrow, widen
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import F32, F64, I32, I64, U8, Vector, constant, maximum, minimum, where
from qcomm.cpu.table import LANES, load_entry, power, vectors
from qcomm.segment_table import COLUMNS, LEND, MOST_LENT, PAD, REPAY, UNPAD

_AHEAD = 1024  # values


class _Call(NamedTuple):
    """Addresses, or 0 for a tensor that is absent, and the values from one row to the next."""

    begin: Any  # the columns of the padded buffer that this thread takes
    end: Any
    spread: Any  # room for a byte for each value in a row of a convolution
    height: Any
    first: Any
    table: Any
    entries: Any
    exponents: Any
    shards: Any
    scale: Any
    padded: Any
    padded_row: Any
    other: Any
    other_row: Any
    values: Any
    values_row: Any


def run(
    job: int,
    padded: Tensor,
    other: Tensor,
    table: Tensor,
    first: int,
    exponents: Tensor | None = None,
    shards: Tensor | None = None,
    values: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    height, width = padded.shape
    kernel = _kernel(job, (padded if values is None else values).dtype)
    flat = [0 if each is None else each.data_ptr() for each in (exponents, shards, scale)]
    rows = [number for tensor in (padded, other, values) for number in _rows(tensor)]
    shared = (height, first, table.data_ptr(), len(table) - 1, *flat, *rows)
    widest = table.numpy()[:, COLUMNS.row_width].max()

    def task(begin: int, end: int) -> None:
        spread = np.empty(widest, np.uint8)
        kernel((first + begin, first + end, spread.ctypes.data, *shared))

    threads.run(task, width, height * width)


def _rows(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


@functools.cache
def _kernel(job: int, dtype: torch.dtype) -> Callable[[tuple[int, ...]], None]:
    def body(*arguments: Vector) -> None:
        _walk(job, dtype, _Call(*arguments))

    return jit.kernel(f"segments {job} {dtype}", body, [I64] * len(_Call._fields))


def _walk(job: int, dtype: torch.dtype, call: _Call) -> None:
    moves = job in (PAD, UNPAD)
    lane = STORAGE[dtype] if moves else F32
    for number in loop(0, call.entries):
        entry, following = load_entry(call.table, number), load_entry(call.table, number + 1)
        # The parameter's own values are `low` to `middle`, and its padding goes on to `high`.
        low = maximum(call.begin, entry.start) - entry.start
        high = minimum(call.end, following.start) - entry.start
        middle = maximum(low, minimum(high, entry.length))
        balanced = (entry.rows > 0) & (call.exponents != 0)
        place = entry.start - call.first
        padded_at, other_at = place, entry.packed_start if moves else place
        for row in loop(0, where(low < high, call.height, 0)):
            padded = Pointer(call.padded, lane) + (row * call.padded_row + padded_at)
            other = Pointer(call.other, lane) + (row * call.other_row + other_at)
            values = Pointer(call.values, STORAGE[dtype]) + (row * call.values_row + place)
            work = functools.partial(_work, job, dtype, call, padded, other, values)

            with when(balanced):
                for index, lanes, biased in _units(call, entry, row, low, middle):
                    work(index, lanes, biased)
            with when(~balanced & (call.padded != call.other)):
                for index, lanes in vectors(low, middle):
                    work(index, lanes, None)

            if job in (PAD, LEND):
                filler = Variable(constant(0, lane))
                with when((entry.pads_with_last != 0) & (middle < high) & (job == PAD)):
                    filler.set(other.load(entry.length - 1))
                    with when(balanced):
                        for _, _, biased in _units(
                            call, entry, row, entry.length - 1, entry.length
                        ):
                            filler.set(
                                _times(
                                    filler.get(), 254 - biased[0], dtype if moves else torch.float32
                                )
                            )
                for index in loop(middle, high):
                    padded.store(index, filler.get())


def _units(
    call: _Call, entry: Any, row: Vector, low: Vector, high: Vector
) -> Iterator[tuple[Vector, int, Vector]]:
    """(index, lanes, the units' exponent fields) over some values of one shard of a parameter."""
    shard = Variable(row)
    with when(call.shards != 0):
        shard.set(Pointer(call.shards, I64).load(row))
    of_rows = Pointer(call.exponents + entry.first_row + shard.get() * entry.rows, U8)
    address = call.exponents + entry.first_column + shard.get() * entry.column_step
    width, spreads = entry.row_width, entry.taps > 1
    for column in loop(0, where(spreads, width // entry.taps, 0)):
        for tap in loop(0, entry.taps):
            Pointer(call.spread, U8).store(
                column * entry.taps + tap, Pointer(address, U8).load(column)
            )
    of_columns = Pointer(where(spreads, call.spread, address), U8)

    for line in loop(low // width, (high + width - 1) // width):
        start, offset = line * width, of_rows.load(line).to(I32) - 127
        for column, lanes in vectors(maximum(low - start, 0), minimum(high - start, width)):
            biased = of_columns.load(column, lanes).to(I32) + offset
            yield start + column, lanes, minimum(maximum(biased, 1), 253)


def _work(
    job: int,
    dtype: torch.dtype,
    call: _Call,
    padded: Pointer,
    other: Pointer,
    values: Pointer,
    index: Vector,
    lanes: int,
    biased: Vector | None,
) -> None:
    """Do the job on some values. `biased` is None where they are not balanced."""
    inverse = None if biased is None else 254 - biased
    if lanes == LANES:  # the processor's own prefetching stops at every page
        for source in {PAD: [other], UNPAD: [padded], LEND: [other, values]}.get(job, [other]):
            source.prefetch(index + _AHEAD)
    if job == PAD:
        padded.store(index, _times(other.load(index, lanes), inverse, dtype))
    elif job == UNPAD:
        other.store(index, _times(padded.load(index, lanes), biased, dtype))
    elif job == REPAY:
        other.store(index, other.load(index, lanes) + _times(padded.load(index, lanes), biased))
    else:
        held, x = other.load(index, lanes), values.load(index, lanes)
        lent = _times(held, inverse)
        if biased is not None:
            limit = MOST_LENT / Pointer(call.scale, F32).load()
            lent = minimum(maximum(lent, -limit), limit)
        lent = where((x if x.lane == F64 else widen(x, dtype)) != 0, lent, 0)
        padded.store(index, lent)
        other.store(index, held - _times(lent, biased))


def _times(x: Vector, biased: Vector | None, dtype: torch.dtype = torch.float32) -> Vector:
    if biased is None:
        return x
    if dtype is torch.float64:
        return x * power(biased).to(F64)
    return narrow(widen(x, dtype) * power(biased), dtype)

"""Pad and balance parameters, and move their residuals. See `ref/segment_table.py`.

As a separate pass over memory, this staged kernel would take a third as long as the codec. So
`convert` runs it inside the codec's own loop, on each tile while the tile is in cache.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.codec.launch import through_mover
from qcomm.cpu.codec.tiles import GroupCoder, Side
from qcomm.cpu.simd.floats import STORAGE, narrow, widen
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import F32, F64, I32, I64, U8, Vector, constant, maximum, minimum, where
from qcomm.cpu.table import LANES, load_entry, power, vectors
from qcomm.formats import Format
from qcomm.ref.segment_table import COLUMNS, LEND, MOST_LENT, PAD, REPAY, UNPAD

_AHEAD = 1024  # the prefetch distance, in values


class _Call(NamedTuple):
    """The kernel's arguments. A tensor is its address, or 0 if absent; `*_row` is a row stride."""

    begin: Any  # the columns of the padded buffer that this thread takes
    end: Any
    spread: Any  # scratch: the address of some column exponents, then a copy of them for each tap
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

    def task(begin: int, end: int) -> None:
        spread = _new_spread(table)
        kernel((first + begin, first + end, spread.ctypes.data, *shared))

    threads.run(task, width, height * width)


def convert(
    job: int,
    payload: Tensor,
    packed: Tensor,
    table: Tensor,
    columns: slice,
    exponents: Tensor | None,
    fmt: Format,
) -> None:
    """PAD and encode these columns of one row, or decode and UNPAD them, with no padded buffer."""
    numel, size = columns.stop - columns.start, packed.element_size()
    if not payload.is_contiguous() or payload.numel() < fmt.nbytes(numel):
        raise ValueError(
            f"payload has {payload.numel()} bytes, too few for {numel} values in {fmt}"
        )
    fields = dict.fromkeys(_Call._fields, 0) | {
        "first": columns.start,
        "table": table.data_ptr(),
        "entries": len(table) - 1,
        "exponents": 0 if exponents is None else exponents.data_ptr(),
        "other": packed.data_ptr(),
    }
    mover, nearby = _mover(job, packed.dtype), packed.data_ptr() + size * columns.start

    def side(groups: GroupCoder) -> tuple[object, Side]:
        spread = _new_spread(table)
        call = np.array(_Call(**fields)._replace(spread=spread.ctypes.data), np.int64)
        return (spread, call), Side(nearby, groups, layout=call.ctypes.data, mover=mover)

    through_mover(payload, fmt, numel, packed.dtype, job == PAD, side)


@functools.cache
def _mover(job: int, dtype: torch.dtype) -> int:
    def body(fields: Vector, position: Vector, count: Vector, staging: Vector, *_: Vector) -> None:
        call = _Call(*(Pointer(fields, I64).load(k) for k in range(len(_Call._fields))))
        begin, one = call.first + position, constant(1, I64)
        tile = call._replace(
            begin=begin, end=begin + count, first=begin, padded=staging, height=one
        )
        _walk(job, dtype, tile, prefetches=False)

    return jit.routine(f"segments {job} {dtype}", body)


def _new_spread(table: Tensor) -> np.ndarray:
    fields = table.numpy()
    widths = fields[fields[:, COLUMNS.taps] > 1, COLUMNS.row_width]
    return np.zeros(8 + widths.max(initial=0), np.uint8)


def _rows(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


@functools.cache
def _kernel(job: int, dtype: torch.dtype) -> Callable[[tuple[int, ...]], None]:
    def body(*arguments: Vector) -> None:
        _walk(job, dtype, _Call(*arguments), prefetches=True)

    return jit.kernel(f"segments {job} {dtype}", body, [I64] * len(_Call._fields))


def _walk(job: int, dtype: torch.dtype, call: _Call, prefetches: bool) -> None:
    moves = job in (PAD, UNPAD)
    lane = STORAGE[dtype] if moves else F32
    for number in loop(_entry_at(call, call.begin), _entry_at(call, call.end - 1) + 1):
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
                    if prefetches and lanes == LANES:  # hardware prefetch stops at page ends
                        for source in (other, values) if job == LEND else (other,):
                            source.prefetch(index + _AHEAD)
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


def _entry_at(call: _Call, column: Vector) -> Vector:
    """The last entry that starts at or before `column`, by bisection."""
    found, step = Variable(constant(0, I64)), Variable(call.entries)
    bits = (call.entries.to(F64).view(I64) >> 52) - 1022  # in the number of entries
    for _ in loop(0, bits):
        step.set(step.get() + 1 >> 1)
        trial = minimum(found.get() + step.get(), call.entries - 1)
        found.set(where(load_entry(call.table, trial).start <= column, trial, found.get()))
    return found.get()


def _units(
    call: _Call, entry: Any, row: Vector, low: Vector, high: Vector
) -> Iterator[tuple[Vector, int, Vector]]:
    """Yield (index, lanes, the units' biased exponents) for values `low` to `high` of a shard."""
    shard = Variable(row)
    with when(call.shards != 0):
        shard.set(Pointer(call.shards, I64).load(row))
    of_rows = Pointer(call.exponents + entry.first_row + shard.get() * entry.rows, U8)
    address = call.exponents + entry.first_column + shard.get() * entry.column_step
    width, spreads = entry.row_width, entry.taps > 1
    with when(spreads & (Pointer(call.spread, I64).load() != address)):
        Pointer(call.spread, I64).store(0, address)
        for column in loop(0, width // entry.taps):
            for tap in loop(column * entry.taps, (column + 1) * entry.taps):
                Pointer(call.spread + 8, U8).store(tap, Pointer(address, U8).load(column))
    of_columns = Pointer(where(spreads, call.spread + 8, address), U8)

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
    """Do the job on one vector. `biased` is its units' exponents, or None if it is not balanced."""
    inverse = None if biased is None else 254 - biased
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

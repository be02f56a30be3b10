"""Sum up each parameter's quantization error. `ref/segment_table.py` defines the tally.

The columns are cut into blocks, which are tallied separately and then combined. Block sizes and
lane counts do not depend on the threads or the processor, so neither does the order of the sums.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.simd.floats import STORAGE, widen
from qcomm.cpu.simd.flow import Pointer, Variable, loop
from qcomm.cpu.simd.vector import (
    F32,
    F64,
    I64,
    Vector,
    broadcast,
    constant,
    maximum,
    minimum,
    reduce,
    where,
)
from qcomm.ref.segment_table import COLUMNS, EMPTY, FIELDS, FOLDS, MOSTS, Magnitudes, Totals

_LANES = 8
_BLOCK = 1 << 19  # values in a block, or more if there would be too many blocks
_MOST_BLOCKS = 32  # bounds memory: each block has a tally for every parameter

_FOLD: dict[str, Callable[[Vector, Vector], Vector]] = {
    "sum": operator.add,
    "min": minimum,
    "max": maximum,
}


class _Call(NamedTuple):
    """The kernel's arguments. `*_row` is a row stride; `begin` and `end` count from `first`."""

    begin: Any
    end: Any
    out: Any
    values: Any
    values_row: Any
    decoded: Any
    decoded_row: Any
    height: Any
    table: Any
    entries: Any
    first: Any
    units: Any
    limit: Any


def run(
    values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float, units: Tensor | None
) -> Tensor:
    (height, width), entries = values.shape, len(table) - 1
    blocks = min(math.ceil(height * width / _BLOCK), _MOST_BLOCKS)
    parts = values.new_empty(blocks, entries, len(FOLDS), dtype=torch.float64)
    kernel = _kernel(values.dtype, units is not None)
    rows = values.data_ptr(), values.stride(0), decoded.data_ptr(), decoded.stride(0), height
    rest = table.data_ptr(), entries, first, 0 if units is None else units.data_ptr(), limit
    out, part_bytes = parts.data_ptr(), parts.nbytes // blocks

    def task(start: int, stop: int) -> None:
        for block in range(start, stop):
            begin, end = width * block // blocks, width * (block + 1) // blocks
            kernel((begin, end, out + block * part_bytes, *rows, *rest))

    threads.run(task, blocks, height * width)
    if blocks == 1:
        return parts[0]
    folded = {"sum": parts.sum(0), "min": parts.amin(0), "max": parts.amax(0)}
    return torch.stack([folded[fold][:, field] for field, fold in enumerate(FOLDS)], 1)


@functools.cache
def _kernel(dtype: torch.dtype, has_units: bool) -> Callable[[tuple[Any, ...]], None]:
    def body(*arguments: Vector) -> None:
        _block(dtype, has_units, _Call(*arguments))

    lanes = [F64 if name == "limit" else I64 for name in _Call._fields]
    return jit.kernel(f"tally {dtype} {has_units}", body, lanes)


def _block(dtype: torch.dtype, has_units: bool, call: _Call) -> None:
    for number in loop(0, call.entries):
        entry = Pointer(call.table, I64) + number * FIELDS
        start = entry.load(COLUMNS.start) - call.first
        low = maximum(start, call.begin)
        high = maximum(minimum(start + entry.load(COLUMNS.length), call.end), low)
        scales: list[Vector | float] = [1.0] * len(MOSTS)  # LLVM drops a division by 1
        if has_units:
            mosts = [Pointer(call.units, F64).load(number * len(FOLDS) + most) for most in MOSTS]
            scales = [where(most > 0, most, 1.0) for most in mosts]

        fields = [Variable(broadcast(empty, F64, _LANES)) for empty in EMPTY]
        for x, y, real in _vectors(dtype, call, low, high):
            terms = _terms(x, y, call.limit, scales)
            for field, (term, counts), fold in zip(fields, terms, FOLDS, strict=True):
                field.set(where(counts & real, _FOLD[fold](field.get(), term), field.get()))
        out = Pointer(call.out, F64) + number * len(FOLDS)
        for index, (field, fold) in enumerate(zip(fields, FOLDS, strict=True)):
            out.store(index, reduce(field.get(), _FOLD[fold]))


def _vectors(
    dtype: torch.dtype, call: _Call, low: Vector, high: Vector
) -> Iterator[tuple[Vector, Vector, Vector]]:
    """Yield (values, decoded values, valid lanes). A row's tail comes one value at a time."""
    tail = high - (high - low) % _LANES
    for row in loop(0, where(low < high, call.height, 0)):
        values = Pointer(call.values, STORAGE[dtype]) + row * call.values_row
        decoded = Pointer(call.decoded, F32) + row * call.decoded_row
        for begin, end, lanes in ((low, tail, _LANES), (tail, high, 1)):
            for at in loop(begin, end, lanes):
                x, y = values.load(at, lanes), decoded.load(at, lanes).to(F64)
                x = x if dtype is torch.float64 else widen(x, dtype).to(F64)
                real = constant(range(_LANES), I64) < lanes
                yield broadcast(x, F64, _LANES), broadcast(y, F64, _LANES), real


def _terms(
    x: Vector, y: Vector, limit: Vector, scales: list[Vector | float]
) -> Iterator[tuple[Vector, Vector]]:
    """Yield each field's terms and a mask of those that count, as `ref/tally.py` does."""
    one, signal, error = constant(1.0, F64), _abs(x), _abs(y - x)
    finite, arrived = signal < math.inf, _abs(y) < math.inf
    kept = finite & arrived
    overflows = ((signal > limit) | (_abs(y) == math.inf)) & (finite | arrived)
    yield from Totals(
        numel=(one, finite | ~finite),
        low=(x, finite),
        high=(x, finite),
        drift=((y - x) / scales[1], kept),
        nans=(one, x != x),
        infs=(one, signal == math.inf),
        non_finite_outputs=(one, ~arrived),
        overflows=(one, overflows),
        lost=(one, overflows & ~arrived),
    )
    relative, nonzero = minimum(error / signal, sys.float_info.max), kept & (x != 0)
    spreads = (signal, kept), (error, kept), (relative, nonzero), (signal, nonzero & (y == 0))
    for (size, counts), scale in zip(spreads, scales, strict=True):
        scaled = size / scale
        yield from ((term, counts) for term in Magnitudes(one, size, size, scaled, scaled * scaled))


def _abs(x: Vector) -> Vector:
    return (x.view(I64) & (2**63 - 1)).view(F64)

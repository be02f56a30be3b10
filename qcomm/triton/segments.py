"""The kernel that pads and balances parameters. `ref/segment_table.py` is its contract.

Each program takes TILE columns of one row, and loops over the parameters that overlap them.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from qcomm.ref import segment_table
from qcomm.ref.segment_table import COLUMNS
from qcomm.triton import INTERPRETED
from qcomm.triton.floats import from_bits, narrow, widen
from qcomm.triton.runtime import launch

_TILE = 2**13 if INTERPRETED else 1024

_PAD, _UNPAD, _LEND, _MOST_LENT, _FIELDS = (
    tl.constexpr(getattr(segment_table, name))
    for name in ("PAD", "UNPAD", "LEND", "MOST_LENT", "FIELDS")
)
_START, _LENGTH, _PACKED_START, _PADS_WITH_LAST = map(tl.constexpr, COLUMNS[:4])
ROWS, ROW_WIDTH, TAPS, FIRST_ROW, FIRST_COLUMN, COLUMN_STEP = map(tl.constexpr, COLUMNS[4:])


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
) -> Callable[..., None]:
    height, width = padded.shape
    strides = [0 if tensor is None else tensor.stride(0) for tensor in (padded, other, values)]
    tensors = (padded, other, table, exponents, shards, values, scale)
    sizes = (*strides, len(table) - 1, first, first + width)
    grid = (-(-width // _TILE), height)
    return launch(
        _kernel, grid, padded.get_device(), *tensors, *sizes, job, _TILE, enable_fp_fusion=False
    )


_SIZES = ["padded_row", "other_row", "values_row", "count", "first", "stop"]


@triton.jit(do_not_specialize=["padded", "other", "exponents", "shards", "values", *_SIZES])
def _kernel(
    padded: tl.tensor,
    other: tl.tensor,
    table: tl.tensor,
    exponents: "tl.tensor | None",
    shards: "tl.tensor | None",
    values: "tl.tensor | None",
    scale: "tl.tensor | None",
    padded_row: tl.int64,
    other_row: tl.int64,
    values_row: tl.int64,
    count: tl.int32,
    first: tl.int64,
    stop: tl.int64,
    JOB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    shard = row if shards is None else tl.load(shards + row)
    column = first + tl.program_id(0).to(tl.int64) * TILE
    end = tl.minimum(column + TILE, stop)
    lane = tl.arange(0, TILE)
    entry = table + find_entry(table, count, column, _START) * _FIELDS

    while column < end:
        length = tl.load(entry + _LENGTH)
        index = column - tl.load(entry + _START)
        following = tl.minimum(tl.load(entry + _FIELDS + _START), end)
        within = lane < (following - column).to(tl.int32)
        real = within & (lane < tl.minimum(length - index, TILE).to(tl.int32))
        ours = padded + (row * padded_row + column - first) + lane
        # Padding lanes index the parameter's last value, which some formats pad with.
        index = tl.minimum(index, length - 1)
        near = tl.minimum(lane, tl.minimum(length - 1 - index, TILE).to(tl.int32))
        biased = _units(exponents, entry, shard, index, near, within)

        if JOB <= _UNPAD:
            packed = other + (row * other_row + tl.load(entry + _PACKED_START) + index) + near
            if JOB == _PAD:
                kept = real | (within & (tl.load(entry + _PADS_WITH_LAST) != 0))
                x = _times(tl.load(packed, kept), 254 - biased, exponents)
                tl.store(ours, tl.where(kept, x, tl.zeros_like(x)), within)
            else:
                tl.store(packed, _times(tl.load(ours, real), biased, exponents), real)
        else:
            theirs = other + (row * other_row + column - first) + lane
            held = tl.load(theirs, real, 0.0)
            if JOB == _LEND:
                lent = _times(held, 254 - biased, exponents)
                if exponents is not None:
                    limit = tl.div_rn(_MOST_LENT, tl.load(scale))
                    limit = tl.where(tl.load(entry + ROWS) > 0, limit, float("inf"))
                    lent = tl.minimum(tl.maximum(lent, -limit), limit)
                x = tl.load(values + (row * values_row + column - first) + lane, real)
                lent = tl.where(real & ((x if x.dtype == tl.float64 else widen(x)) != 0), lent, 0.0)
                tl.store(ours, lent, within)
                tl.store(theirs, held - _times(lent, biased, exponents), real)
            else:
                tl.store(theirs, held + _times(tl.load(ours, real), biased, exponents), real)

        column = following
        entry += _FIELDS


@triton.jit
def find_entry(
    table: tl.tensor, count: tl.tensor, place: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    """Binary-search the table for the index of the last entry whose FIELD is at most `place`."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _FIELDS + FIELD) <= place
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _units(
    exponents: "tl.tensor | None",
    entry: tl.tensor,
    shard: tl.tensor,
    index: tl.tensor,
    near: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return the biased exponent of the unit of values `index + near`. Lanes divide in 32 bits."""
    if exponents is None:
        biased = tl.full(near.shape, 127, tl.int32)
    else:
        rows, width = tl.load(entry + ROWS), tl.load(entry + ROW_WIDTH)
        along = ((index % width).to(tl.int32) + near).to(tl.uint32)
        further = along // width.to(tl.uint32)
        column = (along - further * width.to(tl.uint32)) // tl.load(entry + TAPS).to(tl.uint32)
        of_rows = exponents + (tl.load(entry + FIRST_ROW) + shard * rows + index // width)
        of_columns = exponents + (
            tl.load(entry + FIRST_COLUMN) + shard * tl.load(entry + COLUMN_STEP)
        )
        mask &= rows > 0
        both = tl.load(of_rows + further.to(tl.int32), mask, 127).to(tl.int32)
        both += tl.load(of_columns + column.to(tl.int32), mask, 127).to(tl.int32)
        biased = tl.minimum(tl.maximum(both - 127, 1), 253)
    return biased


@triton.jit
def _times(x: tl.tensor, biased: tl.tensor, exponents: "tl.tensor | None") -> tl.tensor:
    if exponents is None:
        product = x
    elif x.dtype == tl.float64:
        product = x * from_bits(biased << 23).to(tl.float64)
    else:
        product = narrow(widen(x) * from_bits(biased << 23), x.dtype)
    return product

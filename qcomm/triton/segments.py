"""The kernel that `segment_table.py` describes.

Each program takes TILE columns of one row, and goes through the parameters that have any of them.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from qcomm import segment_table
from qcomm.segment_table import COLUMNS
from qcomm.triton import INTERPRETED
from qcomm.triton.floats import widen
from qcomm.triton.runtime import launch

_TILE = 2**13 if INTERPRETED else 1024

_PAD, _UNPAD, _MARK, _NO_FLAGS, _FIELDS = (
    tl.constexpr(getattr(segment_table, name))
    for name in ("PAD", "UNPAD", "MARK", "NO_FLAGS", "FIELDS")
)
_START, _LENGTH, _PACKED_START, _PADS_WITH_LAST, _FIRST_FLAG, _ROW_WIDTH, _ROWS = map(
    tl.constexpr, COLUMNS
)


def run(
    job: int, padded: Tensor, other: Tensor | None, flags: Tensor | None, table: Tensor, first: int
) -> Callable[..., None]:
    height, width = padded.shape
    strides = [0 if tensor is None else tensor.stride(0) for tensor in (padded, other, flags)]
    arguments = (padded, other, flags, table, *strides, len(table) - 1, first, first + width)
    return launch(
        _kernel, (-(-width // _TILE), height), padded.get_device(), *arguments, job, _TILE
    )


_SIZES = ["padded_row", "other_row", "flags_row", "count", "first", "stop"]


@triton.jit(do_not_specialize=["padded", "other", "flags", *_SIZES])
def _kernel(
    padded: tl.tensor,
    other: "tl.tensor | None",
    flags: "tl.tensor | None",
    table: tl.tensor,
    padded_row: tl.int64,
    other_row: tl.int64,
    flags_row: tl.int64,
    count: tl.int32,
    first: tl.int64,
    stop: tl.int64,
    JOB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    column = first + tl.program_id(0).to(tl.int64) * TILE
    end = tl.minimum(column + TILE, stop)
    lane = tl.arange(0, TILE)
    entry = table + find_entry(table, count, column) * _FIELDS

    while column < end:
        index, length = column - tl.load(entry + _START), tl.load(entry + _LENGTH)
        following = tl.minimum(tl.load(entry + _FIELDS + _START), end)
        within = lane < (following - column).to(tl.int32)
        real = within & (lane < tl.minimum(length - index, TILE).to(tl.int32))
        ours = padded + (row * padded_row + column - first) + lane

        if flags is None:
            packed = other + (row * other_row + tl.load(entry + _PACKED_START))
            if JOB == _PAD:
                repeats = (tl.load(entry + _PADS_WITH_LAST) != 0) & (length > 0)
                kept = real | (within & repeats)
                x = tl.load(packed + tl.minimum(index + lane, length - 1), kept)
                tl.store(ours, tl.where(kept, x, tl.zeros_like(x)), within)
            else:
                tl.store(packed + index + lane, tl.load(ours, real), real)
        else:
            first_flag = tl.load(entry + _FIRST_FLAG)
            flagged = real & (first_flag != _NO_FLAGS)
            flag = flags + (row * flags_row + first_flag) + _row_of(entry, index, lane, TILE)
            if JOB == _MARK:
                x = tl.load(ours, flagged)
                tl.store(flag, 1, flagged & ((x if x.dtype == tl.float64 else widen(x)) != 0))
            else:
                idle = within & (~real | (tl.load(flag, flagged, 1) == 0))
                if other is None:
                    tl.store(ours, tl.zeros((TILE,), padded.dtype.element_ty), idle)
                else:
                    theirs = other + (row * other_row + column - first) + lane
                    tl.store(ours, tl.load(theirs, idle), idle)

        column = following
        entry += _FIELDS


@triton.jit
def find_entry(table: tl.tensor, count: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The last entry that starts at or before `column`."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _FIELDS + _START) <= column
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _row_of(entry: tl.tensor, index: tl.tensor, lane: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(index + lane) // row_width % rows, with no 64-bit division for each lane."""
    width, rows = tl.load(entry + _ROW_WIDTH), tl.load(entry + _ROWS)
    left = tl.minimum(width - index % width, TILE).to(tl.int32)  # in the row of `index`
    further = tl.where(lane < left, 0, 1 + (lane - left) // tl.minimum(width, TILE).to(tl.int32))
    row = index // width % rows + further % tl.minimum(rows, TILE).to(tl.int32)
    return tl.where(row < rows, row, row - rows)

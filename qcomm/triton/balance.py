"""Compute the row and column exponents that balance a parameter. See `ref/segment_table.py`.

Each of the three steps described there is one launch. A program owns a range of exponents and reads
their whole rows or columns, so there are no atomics and the result is deterministic. Between steps
1 and 3, a column's exponent holds the result of step 1.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from qcomm.ref import segment_table
from qcomm.triton import INTERPRETED
from qcomm.triton.floats import INFINITY, MAGNITUDE, from_bits, to_bits, widen
from qcomm.triton.runtime import launch
from qcomm.triton.segments import (
    COLUMN_STEP,
    FIRST_COLUMN,
    FIRST_ROW,
    ROW_WIDTH,
    ROWS,
    TAPS,
    find_entry,
)

# Tile shapes (rows, columns): _DOWN for `_columns`, and _ALONG for `_rows`.
_DOWN, _ALONG = ((256, 512), (64, 1024)) if INTERPRETED else ((64, 32), (8, 256))
_FIELDS = tl.constexpr(segment_table.FIELDS)
_PACKED_START = tl.constexpr(segment_table.COLUMNS.packed_start)
_SIZES = ["packed", "exponents", "packed_row", "height", "count", "first", "stop"]


def measure(
    packed: Tensor, exponents: Tensor, table: Tensor, rows: int, count: int
) -> Callable[..., None]:
    device = packed.get_device()
    shared = (packed, exponents, table, packed.stride(0), len(packed), len(table) - 1)
    down, along = (-((rows - count) // _DOWN[1]),), (-(-rows // _ALONG[0]),)
    steps = [
        launch(_columns, down, device, *shared, rows, count, True, *_DOWN),
        launch(_rows, along, device, *shared, 0, rows, *_ALONG),
        launch(_columns, down, device, *shared, rows, count, False, *_DOWN),
    ]

    def again(*tensors: Tensor) -> None:
        for step in steps:
            step(*tensors)

    return again


@triton.jit(do_not_specialize=_SIZES)
def _columns(
    packed: tl.tensor,
    exponents: tl.tensor,
    table: tl.tensor,
    packed_row: tl.int64,
    height: tl.int64,
    count: tl.int32,
    first: tl.int64,
    stop: tl.int64,
    PEAKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    place = first + tl.program_id(0).to(tl.int64) * WIDTH
    end = tl.minimum(place + WIDTH, stop)
    lane, down = tl.arange(0, WIDTH), tl.arange(0, HEIGHT)[:, None]
    entry = table + find_entry(table, count, place, FIRST_COLUMN) * _FIELDS

    while place < end:
        following = tl.minimum(tl.load(entry + _FIELDS + FIRST_COLUMN), end)
        owned = lane < (following - place).to(tl.int32)
        rows, width, taps = tl.load(entry + ROWS), tl.load(entry + ROW_WIDTH), tl.load(entry + TAPS)
        local = place - tl.load(entry + FIRST_COLUMN) + lane
        own_shard = local // (width // taps)  # 0 if the shards have the same columns
        start = tl.load(entry + _PACKED_START) + local * taps - own_shard * width
        peaks = tl.zeros((HEIGHT, WIDTH), tl.int32)
        sums, counts = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.int32)
        if not PEAKS:
            biased = tl.load(exponents + place + lane, owned, 127).to(tl.int32)

        for further in range(tl.where(tl.load(entry + COLUMN_STEP) == 0, height, 1)):
            shard = (own_shard + further)[None, :]
            for top in range(0, rows, HEIGHT):
                row = top + down
                mask = (row < rows) & owned[None, :]
                at = packed + (shard * packed_row + start[None, :]) + row * width
                if not PEAKS:
                    of_rows = exponents + (tl.load(entry + FIRST_ROW) + shard * rows) + row
                    weight = _inverse_power(tl.load(of_rows, mask, 127))
                for tap in range(taps):
                    bits = _magnitudes(at + tap, mask)
                    if PEAKS:
                        peaks = tl.maximum(peaks, bits)
                    else:
                        scaled = from_bits(bits) * _inverse_power(biased)[None, :] * weight
                        sums += scaled * scaled
                        counts += tl.minimum(bits, 1)

        if PEAKS:
            result = tl.minimum(tl.maximum(tl.max(peaks, 0) >> 23, 1), 253)
        else:
            size = (_exponent_of_mean(tl.sum(sums, 0), tl.sum(counts, 0)) - 126) >> 1  # log2(RMS)
            result = tl.minimum(tl.maximum(biased + size, 0), 254)
            tl.debug_barrier()  # several warps have read the byte that one writes
        tl.store(exponents + place + lane, result.to(tl.uint8), owned)
        place = following
        entry += _FIELDS


@triton.jit(do_not_specialize=_SIZES)
def _rows(
    packed: tl.tensor,
    exponents: tl.tensor,
    table: tl.tensor,
    packed_row: tl.int64,
    height: tl.int64,
    count: tl.int32,
    first: tl.int64,
    stop: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    place = first + tl.program_id(0).to(tl.int64) * HEIGHT
    end = tl.minimum(place + HEIGHT, stop)
    lane, along = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    entry = table + find_entry(table, count, place, FIRST_ROW) * _FIELDS

    while place < end:
        following = tl.minimum(tl.load(entry + _FIELDS + FIRST_ROW), end)
        owned = lane < (following - place).to(tl.int32)
        rows, width = tl.maximum(tl.load(entry + ROWS), 1), tl.load(entry + ROW_WIDTH)
        local = place - tl.load(entry + FIRST_ROW) + lane
        shard = local // rows
        start = shard * packed_row + tl.load(entry + _PACKED_START) + (local - shard * rows) * width
        of_columns = tl.load(entry + FIRST_COLUMN) + shard * tl.load(entry + COLUMN_STEP)
        taps = tl.load(entry + TAPS).to(tl.int32)
        sums, counts = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.int32)

        for left in range(0, width.to(tl.int32), WIDTH):
            column = left + along
            mask = owned[:, None] & (column < width.to(tl.int32))
            bits = _magnitudes(packed + start[:, None] + column, mask)
            biased = tl.load(exponents + of_columns[:, None] + column // taps, mask, 127)
            sums += from_bits(bits) * _inverse_power(biased)
            counts += tl.minimum(bits, 1)

        result = tl.maximum(_exponent_of_mean(tl.sum(sums, 1), tl.sum(counts, 1)), 1)
        tl.store(exponents + place + lane, result.to(tl.uint8), owned)
        place = following
        entry += _FIELDS


@triton.jit
def _magnitudes(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load |x| as fp32 bits, with 0 for NaN, Inf and masked lanes."""
    bits = to_bits(widen(tl.load(at, mask))) & MAGNITUDE
    return tl.where(mask & (bits < INFINITY), bits, 0)


@triton.jit
def _inverse_power(biased: tl.tensor) -> tl.tensor:
    return from_bits((254 - biased.to(tl.int32)) << 23)


@triton.jit
def _exponent_of_mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    return to_bits(tl.div_rn(total, tl.maximum(count, 1).to(tl.float32))) >> 23

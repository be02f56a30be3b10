"""Per-parameter error statistics, as `ref/segment_table.py` defines them, without atomics.

In `_tally`, each program takes `span` columns of every row and loops over the parameters that
overlap them. Program p writes its partial result for parameter n to row p + n of `parts`, which is
unique to that pair. `_fold` reduces each parameter's rows, in an order that depends only on shapes.
"""

import sys

import torch
import triton
import triton.language as tl
from torch import Tensor

from qcomm.formats import round_up
from qcomm.ref.segment_table import COLUMNS, FIELDS, FOLDS, MOSTS, SPREAD_STARTS, Totals
from qcomm.triton import INTERPRETED
from qcomm.triton.floats import widen
from qcomm.triton.runtime import launch, power_of_two
from qcomm.triton.segments import find_entry

_LANES = 2**13 if INTERPRETED else 32  # one warp; each thread accumulates a whole tally
_LEAST_STEPS = 2 if INTERPRETED else 64  # loop iterations, to amortize the final reduction
_MOST_PROGRAMS = 2048  # about as many as a large GPU holds at once; their parts take 464 KiB
_SPAN_UNIT = 32  # columns: a multiple of a 32-byte memory sector in every dtype
_PARTS_AT_ONCE = 32

_FIELDS, _START, _LENGTH = map(tl.constexpr, (FIELDS, COLUMNS.start, COLUMNS.length))
_WIDTH, _ROOM = tl.constexpr(len(FOLDS)), tl.constexpr(power_of_two(len(FOLDS)))
_SIGNAL, _ERROR, _RELATIVE, _UNDERFLOWS = map(tl.constexpr, SPREAD_STARTS)
_SIGNAL_MOST, _ERROR_MOST, _RELATIVE_MOST, _UNDERFLOWS_MOST = map(tl.constexpr, MOSTS)
_MINIMA, _MAXIMA = (  # bit masks of the fields that reduce by min and by max
    tl.constexpr(sum(1 << field for field, fold in enumerate(FOLDS) if fold == kind))
    for kind in ("min", "max")
)
_HIGH = tl.constexpr(Totals._fields.index("high"))
_INF, _LARGEST = tl.constexpr(float("inf")), tl.constexpr(sys.float_info.max)


def run(
    values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float, units: Tensor | None
) -> Tensor:
    (height, width), count = values.shape, len(table) - 1
    least = max(-(-width // _MOST_PROGRAMS), -(-_LANES * _LEAST_STEPS // height))
    span = round_up(least, _SPAN_UNIT)
    programs, device = -(-width // span), values.get_device()
    parts = values.new_empty(programs + count - 1, len(FOLDS), dtype=torch.float64)
    out = parts.new_empty(count, len(FOLDS))
    columns = first, first + width, span
    tensors = values, decoded, table, units, parts
    sizes = values.stride(0), decoded.stride(0), height, count, *columns
    launch(_tally, (programs,), device, *tensors, *sizes, limit, _LANES, num_warps=1)
    launch(_fold, (count,), device, parts, table, out, *columns, _PARTS_AT_ONCE)
    return out


_COLUMNS = ["table", "first", "stop", "span"]
_ROWS = ["values", "decoded", "values_row", "decoded_row", "height"]


@triton.jit(do_not_specialize=[*_ROWS, "count", *_COLUMNS])
def _tally(
    values: tl.tensor,
    decoded: tl.tensor,
    table: tl.tensor,
    units: "tl.tensor | None",
    parts: tl.tensor,
    values_row: tl.int64,
    decoded_row: tl.int64,
    height: tl.int32,
    count: tl.int32,
    first: tl.int64,
    stop: tl.int64,
    span: tl.int64,
    limit: tl.float32,
    LANES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    begin = first + program * span
    end = tl.minimum(begin + span, stop)
    number = find_entry(table, count, begin, _START)
    start = tl.load(table + number * _FIELDS + _START)

    while (number < count) & (start < end):
        low = tl.maximum(start, begin)
        width = tl.minimum(start + tl.load(table + number * _FIELDS + _LENGTH), end) - low
        if width > 0:
            _tally_part(
                values + (low - first),
                decoded + (low - first),
                (values_row, decoded_row, height, width.to(tl.int32)),
                limit,
                units,
                number * _WIDTH,
                parts + (program + number) * _WIDTH,
                LANES,
            )
        number += 1
        start = tl.load(table + number * _FIELDS + _START)


@triton.jit
def _tally_part(
    values: tl.tensor,
    decoded: tl.tensor,
    sizes: "tuple[tl.tensor, ...]",
    limit: tl.tensor,
    units: "tl.tensor | None",
    at: tl.tensor,
    out: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Tally one parameter's columns. Lanes wrap across rows, so short rows leave none idle."""
    values_row, decoded_row, height, width = sizes
    row, column = tl.arange(0, LANES) // width, tl.arange(0, LANES) % width

    none, zero = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float64)
    nans, infs, spoilt, overflows, lost = none, none, none, none, none
    low, high, drift = zero + _INF, zero - _INF, zero
    empty = (none, zero + _INF, zero, zero, zero)
    signals, errors, relatives, underflows = empty, empty, empty, empty

    numel = width.to(tl.int64) * height
    left = numel
    while left > 0:
        real = row < height
        x = tl.load(values + (row.to(tl.int64) * values_row + column), real, 0.0)
        x = x if x.dtype == tl.float64 else widen(x).to(tl.float64)
        y = tl.load(decoded + (row.to(tl.int64) * decoded_row + column), real, 0.0).to(tl.float64)

        signal, error = tl.abs(x), tl.abs(y - x)
        finite, arrived = signal < _INF, tl.abs(y) < _INF
        beyond = ((signal > limit) | (tl.abs(y) == _INF)) & (finite | arrived)
        nans += (x != x).to(tl.int32)
        infs += (signal == _INF).to(tl.int32)
        spoilt += (~arrived).to(tl.int32)
        overflows += beyond.to(tl.int32)
        lost += (beyond & ~arrived).to(tl.int32)
        low = tl.where(real & finite & (x < low), x, low)
        high = tl.where(real & finite & (x > high), x, high)

        kept = real & finite & arrived
        nonzero, relative = kept & (x != 0), error / signal
        relative = tl.where(relative < _INF, relative, tl.full((LANES,), _LARGEST, tl.float64))
        drift += _scaled(tl.where(kept, y - x, 0.0), units, at + _ERROR_MOST)
        signals = _add(signals, signal, kept, units, at + _SIGNAL_MOST)
        errors = _add(errors, error, kept, units, at + _ERROR_MOST)
        relatives = _add(relatives, relative, nonzero, units, at + _RELATIVE_MOST)
        underflows = _add(underflows, signal, nonzero & (y == 0), units, at + _UNDERFLOWS_MOST)

        row, column = row + LANES // width, column + LANES % width
        row, column = row + (column >= width), tl.where(column >= width, column - width, column)
        left -= LANES

    _store(out, (numel, tl.min(low), tl.max(high), tl.sum(drift)))  # as in `Totals`
    _store(out + 4, (tl.sum(nans), tl.sum(infs), tl.sum(spoilt), tl.sum(overflows), tl.sum(lost)))
    _store_spread(out + _SIGNAL, signals)
    _store_spread(out + _ERROR, errors)
    _store_spread(out + _RELATIVE, relatives)
    _store_spread(out + _UNDERFLOWS, underflows)


@triton.jit
def _scaled(x: tl.tensor, units: "tl.tensor | None", at: tl.tensor) -> tl.tensor:
    if units is not None:
        most = tl.load(units + at)
        x = x / tl.where(most > 0, most, 1.0)
    return x


@triton.jit
def _add(
    spread: "tuple[tl.tensor, ...]",
    size: tl.tensor,
    counts: tl.tensor,
    units: "tl.tensor | None",
    at: tl.tensor,
) -> "tuple[tl.tensor, ...]":
    """Accumulate `size` into `spread`, a per-lane `Magnitudes`, where `counts` is true."""
    number, least, most, total, squares = spread
    scaled = _scaled(tl.where(counts, size, 0.0), units, at)
    return (
        number + counts.to(tl.int32),
        tl.where(counts & (size < least), size, least),
        tl.where(counts & (size > most), size, most),
        total + scaled,
        squares + scaled * scaled,
    )


@triton.jit
def _store_spread(out: tl.tensor, spread: "tuple[tl.tensor, ...]") -> None:
    number, least, most, total, squares = spread
    _store(out, (tl.sum(number), tl.min(least), tl.max(most), tl.sum(total), tl.sum(squares)))


@triton.jit
def _store(out: tl.tensor, fields: "tuple[tl.tensor, ...]") -> None:
    for index in tl.static_range(len(fields)):
        tl.store(out + index, fields[index].to(tl.float64))


@triton.jit(do_not_specialize=_COLUMNS)
def _fold(
    parts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.int64,
    stop: tl.int64,
    span: tl.int64,
    PARTS: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    start = tl.load(table + number * _FIELDS + _START)
    low = tl.maximum(start, first) - first
    high = tl.minimum(start + tl.load(table + number * _FIELDS + _LENGTH), stop) - first
    row, end = low // span + number, tl.where(low < high, (high - 1) // span + number + 1, 0)

    field = tl.arange(0, _ROOM)
    bit = tl.full((_ROOM,), 1, tl.int32) << field
    is_min, is_max = (bit & _MINIMA) != 0, (bit & _MAXIMA) != 0
    empty = tl.where(is_min, _INF, tl.where(field == _HIGH, -_INF, 0.0)).to(tl.float64)
    totals = tl.zeros((PARTS, _ROOM), tl.float64) + empty[None, :]
    while row < end:
        rows = row + tl.arange(0, PARTS)[:, None]
        there = (rows < end) & (field[None, :] < _WIDTH)
        part = tl.where(
            there, tl.load(parts + rows * _WIDTH + field[None, :], there), empty[None, :]
        )
        least, most = tl.minimum(totals, part), tl.maximum(totals, part)
        totals = tl.where(is_min[None, :], least, tl.where(is_max[None, :], most, totals + part))
        row += PARTS
    least, most, total = tl.min(totals, 0), tl.max(totals, 0), tl.sum(totals, 0)
    folded = tl.where(is_min, least, tl.where(is_max, most, total))
    tl.store(out + number * _WIDTH + field, folded, field < _WIDTH)

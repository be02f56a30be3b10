"""The kernel that `segment_table.py` describes.

It moves 16-bit units, so it compiles once for all dtypes. MARK leaves a row at its first value that
is not zero, and FILL_IDLE touches only idle rows, so a dense gradient costs next to nothing.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.jit import pointer
from qcomm.segment_table import COLUMNS, FIELDS, MARK, NO_FLAGS, PAD, UNPAD

_BLOCK = 256  # units that are searched at once; whole values of every dtype


class _Call(NamedTuple):
    """Addresses, or 0 for a tensor that is absent, and the bytes from one row to the next."""

    job: int
    height: int
    itemsize: int
    first: int
    table: int
    entries: int
    padded: int
    padded_row: int
    other: int
    other_row: int
    flags: int
    flags_row: int


def run(
    job: int, padded: Tensor, other: Tensor | None, flags: Tensor | None, table: Tensor, first: int
) -> None:
    height, width = padded.shape
    rows = [number for tensor in (padded, other, flags) for number in _rows(tensor)]
    call = _Call(job, height, padded.element_size(), first, table.data_ptr(), len(table) - 1, *rows)
    threads.run(lambda begin, end: _walk(first + begin, first + end, call), width, height * width)


def _rows(tensor: Tensor | None) -> tuple[int, int]:
    if tensor is None:
        return 0, 0
    return tensor.data_ptr(), tensor.stride(0) * tensor.element_size()


def _columns(begin: int, end: int, call: _Call) -> None:
    size = call.itemsize
    for number in range(call.entries):
        entry = pointer(call.table + 8 * FIELDS * number, np.int64)
        start, length = entry[COLUMNS.start], entry[COLUMNS.length]
        # The parameter's own values are `low` to `middle`, and its padding goes on to `high`.
        low, high = max(begin, start) - start, min(end, entry[FIELDS + COLUMNS.start]) - start
        middle = max(low, min(high, length))
        for row in range(call.height if low < high else 0):
            padded = call.padded + row * call.padded_row + (start - call.first) * size
            other = call.other + row * call.other_row
            if call.job in (PAD, UNPAD):
                other += entry[COLUMNS.packed_start] * size
            else:
                other += (start - call.first) * size

            if call.job == UNPAD:
                _copy(other + low * size, padded + low * size, (middle - low) * size)
            elif call.job == PAD:
                _copy(padded + low * size, other + low * size, (middle - low) * size)
                filler = entry[COLUMNS.pads_with_last] and other + (length - 1) * size
                for index in range(middle, high):
                    _copy(padded + index * size, filler, size)
            else:
                if entry[COLUMNS.first_flag] != NO_FLAGS:
                    flags = call.flags + row * call.flags_row + entry[COLUMNS.first_flag]
                    _by_flag(call, entry, pointer(flags, np.uint8), padded, other, low, middle)
                if call.job != MARK:
                    source = call.other and other + middle * size
                    _copy(padded + middle * size, source, (high - middle) * size)


@jit.helper
def _by_flag(
    call: _Call, entry: Any, flags: Any, padded: int, other: int, low: int, high: int
) -> None:
    size, width, rows = call.itemsize, entry[COLUMNS.row_width], entry[COLUMNS.rows]
    flag, count = low // width % rows, width - low % width
    while low < high:
        at, nbytes = low * size, min(count, high - low) * size
        if not flags[flag]:
            if call.job != MARK:
                _copy(padded + at, call.other and other + at, nbytes)
            elif _any_value(pointer(padded + at, np.uint16), nbytes // 2, size // 2):
                flags[flag] = 1
        low, count, flag = low + count, width, flag + 1 if flag + 1 < rows else 0


@jit.helper
def _any_value(units: Any, count: int, per_value: int) -> bool:
    """A value's sign, which -0.0 has too, is the top bit of its last unit."""
    last = np.uint16(per_value - 1)
    if units[last] & 0x7FFF:  # most rows need just this one cache line
        return True
    for block in range(0, count, _BLOCK):
        seen = np.uint16(0)
        for i in range(min(_BLOCK, count - block)):
            mask = np.uint16(0x7FFF if np.uint16(i) & last == last else 0xFFFF)
            seen = np.uint16(seen | units[block + i] & mask)
        if seen:
            return True
    return False


@jit.helper
def _copy(target: int, source: int, nbytes: int) -> None:
    """A source of 0 stands for zeros."""
    to, units = pointer(target, np.uint16), pointer(source, np.uint16)
    if source:
        for i in range(nbytes // 2):
            to[i] = units[i]
    else:
        for i in range(nbytes // 2):
            to[i] = 0


_walk = jit.function(
    _columns,
    numba.int64,
    numba.int64,
    numba.types.NamedUniTuple(numba.int64, len(_Call._fields), _Call),
)

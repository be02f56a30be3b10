"""The one loop behind encode, decode and recode.

A tensor is just a payload of a float format, so all three kernels take a source to a target: they
decode a tile to fp32, work on it while it is in cache, and encode it. The two formats' routines
come as addresses, so this compiles once and no pair of formats needs a kernel of its own.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from qcomm.cpu import codec_loops, flow, jit
from qcomm.cpu.jit import pointer
from qcomm.cpu.vector import F32, I64

_ONE = np.float32(1)

_call = jit.staged(flow.call, [I64] * 8)
_combine = jit.staged(codec_loops.combine, [I64] * 5 + [F32] * 3)
_keep_error = jit.staged(codec_loops.keep_error, [I64] * 4 + [F32])
_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Side(NamedTuple):
    """Rows of groups in memory, and how to read or write them."""

    address: int
    row_bytes: int  # from one row to the next
    layout: int  # 0, or for a tensor with any strides the address of int64 [n, size, stride, ...]
    encoder: int
    decoder: int
    group_size: int
    group_bytes: int
    is_fp32: int
    pads_with_last: int


class Job(NamedTuple):
    row_length: int
    tile: int  # values; whole groups of both sides, unless it is a whole row
    payloads: int  # how many sources to sum,
    payload_bytes: int  # and the distance between them
    seed: int
    residual: int  # an address, or 0
    residual_row: int  # values from one of its rows to the next


class Factors(NamedTuple):
    scale: float
    divisor: float
    residual_scale: float


def _convert(first: int, last: int, source: Side, target: Side, job: Job, factors: Factors) -> None:
    """Convert tiles `first` to `last`, which are numbered row by row."""
    room = (job.tile + max(source.group_size, target.group_size) + 15) // 16 * 16
    memory = np.empty(4 * room, np.float32)
    tile = np.int64(memory.ctypes.data)
    other, staging = tile + 4 * room, tile + 8 * room
    scale, divisor, residual_scale = factors
    untouched = job.payloads == 1 and scale == divisor == 1 and not job.residual
    tiles_in_row = (job.row_length + job.tile - 1) // job.tile
    groups_in_row = (job.row_length + target.group_size - 1) // target.group_size

    row, column = first // tiles_in_row, first % tiles_in_row * job.tile
    for _ in range(first, last):
        count = min(job.tile, job.row_length - column)
        position = row * job.row_length + column
        read, write = _locate(source, row, column, staging), _locate(target, row, column, staging)
        first_group = row * groups_in_row + column // target.group_size
        if source.layout:
            _move(source, position, count, staging, True)

        # The processor's own prefetching stops at every page, and rests while a tile is worked on.
        next_read = _locate(source, row, column + job.tile, staging)
        if untouched and source.is_fp32 and count % target.group_size == 0:
            _encode(target, read, write, next_read, count, first_group, job.seed)
        elif untouched and target.is_fp32 and count % source.group_size == 0:
            _decode(source, write, read, write + 4 * count, count)
        else:
            owed = job.residual and job.residual + 4 * (row * job.residual_row + column)
            values = write if target.is_fp32 and not owed else tile
            total, addend = _as_fp32(source, read, tile, write, count), 0
            for k in range(1, job.payloads):
                if addend:
                    _combine((tile, total, addend, 0, count, _ONE, _ONE, _ONE))
                    total = tile
                apart = k * job.payload_bytes
                addend = _as_fp32(source, read + apart, other, next_read + apart, count)
            if total != values or not untouched:
                _combine((values, total, addend, owed, count, scale, divisor, residual_scale))
            if values == tile:
                _pad(target, pointer(tile, np.float32), count)
                _encode(target, tile, write, next_read, count, first_group, job.seed)
            if owed:
                _decode(target, other, write, owed + 4 * count, count)
                _keep_error((owed, tile, other, count, residual_scale))

        if target.layout:
            _move(target, position, count, staging, False)
        column += count
        if column == job.row_length:
            row, column = row + 1, 0
    memory[0] = 0  # Numba frees an array after its last use, and addresses do not count as one


@_helper
def _locate(side: Side, row: int, column: int, staging: int) -> int:
    if side.layout:
        return staging
    return side.address + row * side.row_bytes + column // side.group_size * side.group_bytes


@_helper
def _encode(
    side: Side, values: int, payload: int, ahead: int, count: int, first_group: int, seed: int
) -> None:
    groups = (count + side.group_size - 1) // side.group_size
    _call((side.encoder, values, payload, ahead, groups, side.group_size, first_group, seed))


@_helper
def _decode(side: Side, values: int, payload: int, ahead: int, count: int) -> None:
    groups = (count + side.group_size - 1) // side.group_size
    _call((side.decoder, values, payload, ahead, groups, side.group_size, 0, 0))


@_helper
def _as_fp32(side: Side, payload: int, room: int, ahead: int, count: int) -> int:
    """The address of a payload's values: its own if it is fp32, or else `room`, once decoded."""
    if side.is_fp32:
        return payload
    _decode(side, room, payload, ahead, count)
    return room


@_helper
def _pad(side: Side, values: Any, count: int) -> None:
    filler = values[count - 1] if side.pads_with_last else np.float32(0)
    for i in range(count, count + -count % side.group_size):
        values[i] = filler


@_helper
def _move(side: Side, position: int, count: int, staging: int, gather: bool) -> None:
    """Copy `count` elements of a strided tensor, from row-major `position`, to or from a tile."""
    layout = pointer(side.layout, np.int64)
    size, step = layout[1], layout[2]  # dimensions are listed from the last to the first
    while count:
        offset, rest = 0, position
        for dim in range(layout[0]):
            offset += rest % layout[2 * dim + 1] * layout[2 * dim + 2]
            rest //= layout[2 * dim + 1]
        run = min(count, size - position % size)
        address = side.address + offset * side.group_bytes
        if side.group_bytes == 2:
            _copy(pointer(address, np.int16), step, pointer(staging, np.int16), run, gather)
        elif side.group_bytes == 4:
            _copy(pointer(address, np.int32), step, pointer(staging, np.int32), run, gather)
        else:
            _copy(pointer(address, np.int64), step, pointer(staging, np.int64), run, gather)
        position, count, staging = position + run, count - run, staging + run * side.group_bytes


@numba.njit(inline="always")
def _copy(strided: Any, step: int, dense: Any, count: int, gather: bool) -> None:
    if gather:
        for i in range(count):
            dense[i] = strided[i * step]
    else:
        for i in range(count):
            strided[i * step] = dense[i]


def _record(kind: Any, field: Any) -> Any:
    return numba.types.NamedUniTuple(field, len(kind._fields), kind)


# Plain tuples may stand in for the records, and are quicker to build.
convert = jit.function(
    _convert,
    numba.int64,
    numba.int64,
    _record(Side, numba.int64),
    _record(Side, numba.int64),
    _record(Job, numba.int64),
    _record(Factors, numba.float32),
)

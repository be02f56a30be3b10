"""The one loop behind encode, decode and recode.

A tensor is just a payload of a float format, so all three kernels take a source to a target: they
decode a tile to fp32, work on it while it is in cache, and encode it. The two formats' routines
come as addresses, so this compiles once and no pair of formats needs a kernel of its own.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from qcomm.cpu import jit
from qcomm.cpu.jit import call, pointer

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
    untouched = job.payloads == 1 and factors.scale == factors.divisor == 1 and not job.residual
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

        if untouched and source.is_fp32 and count % target.group_size == 0:
            _run(target.encoder, target, read, write, count, first_group, job.seed)
        elif untouched and target.is_fp32 and count % source.group_size == 0:
            _run(source.decoder, source, write, read, count, 0, 0)
        else:
            values, others = pointer(tile, np.float32), pointer(other, np.float32)
            _run(source.decoder, source, tile, read, count, 0, 0)
            for k in range(1, job.payloads):
                _run(source.decoder, source, other, read + k * job.payload_bytes, count, 0, 0)
                for i in range(count):
                    values[i] += others[i]
            _rescale(values, count, factors)
            residual = pointer(job.residual + 4 * (row * job.residual_row + column), np.float32)
            if job.residual:
                for i in range(count):
                    values[i] += residual[i] * factors.residual_scale
            filler = values[count - 1] if target.pads_with_last else np.float32(0)
            for i in range(count, count + -count % target.group_size):
                values[i] = filler
            _run(target.encoder, target, tile, write, count, first_group, job.seed)
            if job.residual:
                _run(target.decoder, target, other, write, count, 0, 0)
                _keep_error(residual, values, others, count, factors.residual_scale)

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
def _run(
    routine: int, side: Side, values: int, payload: int, count: int, first_group: int, seed: int
) -> None:
    groups = (count + side.group_size - 1) // side.group_size
    call(routine, (values, payload, groups, side.group_size, first_group, seed))


@_helper
def _rescale(values: Any, count: int, factors: Factors) -> None:
    if factors.scale != 1:
        for i in range(count):
            values[i] *= factors.scale
    if factors.divisor != 1:
        for i in range(count):
            values[i] /= factors.divisor


@_helper
def _keep_error(residual: Any, sent: Any, decoded: Any, count: int, scale: float) -> None:
    for i in range(count):
        error = (sent[i] - decoded[i]) / scale
        residual[i] = error if abs(error) < np.float32(np.inf) else np.float32(0)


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

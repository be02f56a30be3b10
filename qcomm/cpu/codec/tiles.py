"""The one loop behind encode, decode and recode.

A tensor is treated as a payload of a float format, so all three kernels convert a source to a
target: they decode a tile to fp32, work on it in cache, and encode it. The two formats' routines
are passed as addresses, so this loop compiles once and no pair of formats needs its own kernel.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from qcomm.cpu import jit
from qcomm.cpu.codec import loops
from qcomm.cpu.codec.strides import move
from qcomm.cpu.jit import pointer
from qcomm.cpu.simd import flow
from qcomm.cpu.simd.vector import F32, I64

_ONE = np.float32(1)
_LEAD = 2  # tiles to prefetch ahead; the next tile is needed before its lines could arrive

_call = jit.staged(flow.call, [I64] * 8)
_combine = jit.staged(loops.combine, [I64] * 5 + [F32] * 3)
_keep_error = jit.staged(loops.keep_error, [I64] * 4 + [F32])


class GroupCoder(NamedTuple):
    """A format's group layout, and the addresses of its `loops.py` routines (0 if not needed)."""

    encoder: int
    decoder: int
    size: int
    nbytes: int
    is_fp32: int
    pads_with_last: int


class Side(NamedTuple):
    """Rows of groups in memory: a source or a target."""

    address: int
    groups: GroupCoder
    row_bytes: int = 0  # from one row to the next
    layout: int = 0  # for a tensor with any strides, the address of its `strides.layout`
    # The address of a routine of (layout, position, count, staging) that replaces `strides.move`.
    # With a mover, `address` only approximates where the values lie, for prefetching.
    mover: int = 0


class Job(NamedTuple):
    row_length: int
    tile: int  # values in a tile: whole groups of both sides, or else a whole row
    payloads: int = 1  # how many source payloads to sum
    payload_bytes: int = 0  # bytes from one payload to the next
    seed: int = 0
    residual: int = 0  # an address
    residual_row: int = 0  # the residual's row stride, in values
    numbers: int = 0  # the address of the groups' noise numbers, or 0 if they count up from 0


class Factors(NamedTuple):
    scale: float = 1.0
    divisor: float = 1.0
    residual_scale: float = 1.0


def _convert(first: int, last: int, source: Side, target: Side, job: Job, factors: Factors) -> None:
    """Convert tiles `first` to `last`, which are numbered row by row.

    Addresses count bytes, four to an fp32 value.
    """
    # `room` holds a padded tile in whole cache lines. Allocate two in fp32 and one for float64.
    room = (job.tile + max(source.groups.size, target.groups.size) + 15) // 16 * 16
    memory = np.empty(4 * room + 16, np.float32)
    tile = np.int64(memory.ctypes.data) + 63 & -64  # so that no vector straddles two lines
    other, staging = tile + 4 * room, tile + 8 * room
    scale, divisor, residual_scale = factors
    untouched = job.payloads == 1 and scale == divisor == 1 and not job.residual
    tiles_in_row = (job.row_length + job.tile - 1) // job.tile
    groups_in_row = (job.row_length + target.groups.size - 1) // target.groups.size
    # The groups in a tile. Counting them here keeps slow divisions out of the loop.
    reads, writes = job.tile // source.groups.size, job.tile // target.groups.size

    row, index = first // tiles_in_row, first % tiles_in_row
    for _ in range(first, last):
        column = index * job.tile
        count = min(job.tile, job.row_length - column)
        position = row * job.row_length + column
        read = _locate(source, row, index * reads, staging)
        write = _locate(target, row, index * writes, staging)
        first_group = row * groups_in_row + index * writes
        if source.layout:
            _move(source, position, count, staging, True)

        # Prefetch by hand: the hardware stops at page ends, and idles while a tile is worked on.
        later_read = _ahead(source, row, (index + _LEAD) * reads, staging)
        if untouched and source.groups.is_fp32 and count % target.groups.size == 0:
            _encode(target, read, write, later_read, count, first_group, job)
        elif untouched and target.groups.is_fp32 and count % source.groups.size == 0:
            later_write = _ahead(target, row, (index + _LEAD) * writes, staging)
            _decode(source, write, read, later_write, count)
        else:
            residual = job.residual and job.residual + 4 * (row * job.residual_row + column)
            values = write if target.groups.is_fp32 and not residual else tile
            total, addend = _as_fp32(source, read, tile, write, count), 0
            for k in range(1, job.payloads):
                if addend:
                    _combine((tile, total, addend, 0, count, _ONE, _ONE, _ONE))
                    total = tile
                apart = k * job.payload_bytes
                addend = _as_fp32(source, read + apart, other, later_read + apart, count)
            if total != values or not untouched:
                _combine((values, total, addend, residual, count, scale, divisor, residual_scale))
            if values == tile:
                _pad(target, pointer(tile, np.float32), count)
                _encode(target, tile, write, later_read, count, first_group, job)
            if residual:
                _decode(target, other, write, residual + 4 * count, count)
                _keep_error((residual, tile, other, count, residual_scale))

        if target.layout:
            _move(target, position, count, staging, False)
        index += 1
        if index == tiles_in_row:
            row, index = row + 1, 0
    memory[0] = 0  # keeps `memory` alive: Numba does not count access by address as a use


@jit.helper
def _locate(side: Side, row: int, group: int, staging: int) -> int:
    if side.layout:
        return staging
    return side.address + row * side.row_bytes + group * side.groups.nbytes


@jit.helper
def _ahead(side: Side, row: int, group: int, staging: int) -> int:
    if side.mover:
        return side.address + group * side.groups.nbytes
    return _locate(side, row, group, staging)


@jit.helper
def _move(side: Side, position: int, count: int, staging: int, is_read: bool) -> None:
    if side.mover:
        _call((side.mover, side.layout, position, count, staging, 0, 0, 0))
    else:
        move(side, position, count, staging, is_read)


@jit.helper
def _encode(
    side: Side, values: int, payload: int, ahead: int, count: int, first_group: int, job: Job
) -> None:
    encoder, size = side.groups.encoder, side.groups.size
    groups = (count + size - 1) // size
    if not job.numbers:
        _call((encoder, values, payload, ahead, groups, size, first_group, job.seed))
        return
    numbers, start = pointer(job.numbers + 8 * first_group, np.int64), 0
    for stop in range(1, groups + 1):  # one call for each run of consecutive numbers
        if stop == groups or numbers[stop] != numbers[stop - 1] + 1:
            source, target = values + 4 * size * start, payload + side.groups.nbytes * start
            _call((encoder, source, target, ahead, stop - start, size, numbers[start], 0))
            start = stop


@jit.helper
def _decode(side: Side, values: int, payload: int, ahead: int, count: int) -> None:
    groups = (count + side.groups.size - 1) // side.groups.size
    _call((side.groups.decoder, values, payload, ahead, groups, side.groups.size, 0, 0))


@jit.helper
def _as_fp32(side: Side, payload: int, room: int, ahead: int, count: int) -> int:
    """Return the address of a payload's fp32 values, decoding into `room` unless it is fp32."""
    if side.groups.is_fp32:
        return payload
    _decode(side, room, payload, ahead, count)
    return room


@jit.helper
def _pad(side: Side, values: Any, count: int) -> None:
    filler = values[count - 1] if side.groups.pads_with_last else np.float32(0)
    for i in range(count, count + -count % side.groups.size):
        values[i] = filler


def _record(kind: Any, field: Any) -> Any:
    return numba.types.NamedUniTuple(field, len(kind._fields), kind)


_CODER = _record(GroupCoder, numba.int64)
_SIDE = numba.types.NamedTuple([numba.int64, _CODER, *[numba.int64] * 3], Side)
convert = jit.function(
    _convert,
    numba.int64,
    numba.int64,
    _SIDE,
    _SIDE,
    _record(Job, numba.int64),
    _record(Factors, numba.float32),
)

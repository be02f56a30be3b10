"""The three codec kernels, as `ops.py` describes them: choose a tile, and launch."""

import ctypes
import math
import struct
from typing import Any

from torch import Tensor

from qcomm.formats import Format
from qcomm.triton import INTERPRETED
from qcomm.triton.codec.loops import decode_kernel, encode_kernel, recode_kernel
from qcomm.triton.codec.strides import divider, layout
from qcomm.triton.codec.wire import Wire, describe
from qcomm.triton.runtime import launch, power_of_two

MAX_LANES = 2048  # a larger group is read twice: once for its scale, and once for its codes
MAX_PROGRAMS = 2**23  # in one launch: AMD's limit is under 2**32 threads

# Values to a program. A larger tile spreads its fixed costs, until it runs out of registers.
_LARGE_TILE = 4096  # for a plain encode
_TILE = 2048
_SMALL_TILE = 1024  # where each value has an address of its own, or _TILE would spill
_INTERPRETED_TILE = 2**16  # its time goes by the number of programs

_UNSCALED_GROUP = 16  # stands in for the group of a format that has none

_Rows = tuple[int, int | None, int | None]  # a row's groups, their `divider`, and its padding
_ONE_ROW: _Rows = (0, None, None)

_OPTIONS = {
    "enable_fp_fusion": False,  # the formats round after every multiplication
    "sanitize_overflow": False,  # hashes and bit fields wrap on purpose, under TRITON_DEBUG too
}


def encode(
    input: Tensor,
    out: Tensor,
    fmt: Format,
    row_length: int,
    scale: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    wire = describe(fmt, _group_size(fmt), out.data_ptr() % 16)
    groups, short, rows, run = _cut(input.numel(), row_length, wire)
    step, between, within = layout(input, run)
    _, residual_between, residual_within = layout(residual, run)
    if within or residual_within or _unaligned(rows):
        values = _SMALL_TILE
    elif short or rows is not _ONE_ROW or step != 1 or residual is not None or wire.group_size % 16:
        values = _TILE
    else:
        values = _LARGE_TILE
    height, lanes = _tile(wire, groups, values)
    _launch(
        encode_kernel,
        -(-groups // height),
        out.get_device(),
        *(groups, short, *rows),
        *(input, step, between, within, _factor(scale)),
        out,
        *(residual, residual_between, residual_within),
        None if residual is None else residual_scale,
        seed if fmt.is_stochastic else None,
        *(wire, height, lanes),
    )


def decode(payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float) -> None:
    wire, source = _source(payload, fmt, _group_size(fmt), divisor)
    groups, short, rows, run = _cut(out.numel(), row_length, wire)
    step, between, within = layout(out, run)
    height, lanes = _tile(wire, groups, _SMALL_TILE if within or _unaligned(rows) else _TILE)
    _launch(
        decode_kernel,
        -(-groups // height) * -(-wire.group_size // lanes),
        out.get_device(),
        *(groups, short, *rows),
        *source,
        *(out, step, between, within),
        *(wire, height, lanes),
    )


def recode(
    payload: Tensor,
    out: Tensor,
    fmt: Format,
    out_fmt: Format,
    numel: int,
    divisor: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    wire = describe(out_fmt, _group_size(out_fmt, fmt), out.data_ptr() % 16)
    source_wire, source = _source(payload, fmt, _group_size(fmt, out_fmt), divisor)
    groups, short, _, _ = _cut(numel, numel, wire)
    if source_wire.mixing and wire.group_size % fmt.group_size:
        # Each row decodes two whole groups, and picks its values from them.
        height, lanes = _TILE // (2 * fmt.group_size), min(_lanes(wire), fmt.group_size)
    else:
        by_groups = source_wire.mixing or source_wire.group_size == wire.group_size
        crowded = residual is not None and wire.dividing
        height, lanes = _tile(wire, groups, _TILE if by_groups and not crowded else _SMALL_TILE)
    _launch(
        recode_kernel,
        -(-groups // height),
        out.get_device(),
        *(groups, short),
        *source,
        out,
        residual,
        None if residual is None else residual_scale,
        seed if out_fmt.is_stochastic else None,
        *(source_wire, wire, height, lanes),
    )


def _group_size(fmt: Format, other: Format | None = None) -> int:
    """A format without groups takes those of the `other` in a recode, which is the fast path."""
    if fmt.poison:
        return fmt.group_size
    if other is not None and other.poison and other.group_size <= MAX_LANES:
        return other.group_size
    return _UNSCALED_GROUP


def _cut(numel: int, row_length: int, wire: Wire) -> tuple[int, int | None, _Rows, int]:
    """Cut values into groups, for the kernels' `_locate`.

    Returns the number of groups; what the very last one lacks, or else how each row is padded;
    and a length whose multiples no group straddles. Rows that need no padding count as one.
    """
    size = wire.group_size
    padding = -row_length % size
    if padding and wire.scale_bytes and row_length < numel:
        row_groups = (row_length + padding) // size
        rows = (row_groups, divider(row_groups), padding)
        return numel // row_length * row_groups, None, rows, row_length
    return -(-numel // size), -numel % size or None, _ONE_ROW, size


def _unaligned(rows: _Rows) -> bool:
    """Whether padding puts rows where Triton cannot use wide accesses."""
    return (rows[2] or 0) % 16 != 0


def _tile(wire: Wire, groups: int, values: int) -> tuple[int, int]:
    """The groups and the lanes of a program that holds about so many values."""
    lanes = _lanes(wire)
    if INTERPRETED:
        return min(_INTERPRETED_TILE // lanes, power_of_two(groups)), lanes
    return max(values // lanes, 1), lanes


def _lanes(wire: Wire) -> int:
    slots = wire.code_bytes // wire.unit_bytes * wire.unit_values  # the gap after the codes too
    return min(power_of_two(slots), MAX_LANES)


def _source(
    payload: Tensor, fmt: Format, group_size: int, divisor: float
) -> tuple[Wire, tuple[Any, ...]]:
    """The format and the arguments with which a kernel sums and divides payloads."""
    k = payload.shape[0] if payload.dim() == 2 else 1
    stride = payload.stride(0) if k > 1 else 0
    wire = describe(fmt, group_size, (payload.data_ptr() | stride) % 16)
    fraction, exponent = math.frexp(divisor)
    if fraction == 0.5 and abs(exponent) < 127:  # multiplying gives the same, for a tenth the cost
        return wire, (payload, stride, k, _factor(1 / divisor), None)
    return wire, (payload, stride, k, None, _factor(divisor))


def _factor(value: float) -> int | None:
    """The bits of `value` as fp32, or None for 1."""
    return None if value == 1 else struct.unpack("i", ctypes.c_float(value))[0]


def _launch(kernel: Any, programs: int, device: int, *args: Any) -> None:
    for first in range(0, programs, MAX_PROGRAMS):
        launch(kernel, (min(programs - first, MAX_PROGRAMS),), device, first, *args, **_OPTIONS)

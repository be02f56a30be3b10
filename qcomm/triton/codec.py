"""The three codec kernels, as `ops.py` describes them: choose a tile and launch."""

import ctypes
import functools
import math
import struct
from typing import Any

from torch import Tensor

from qcomm.formats import Format
from qcomm.triton import INTERPRETED
from qcomm.triton.codec_loops import decode_kernel, encode_kernel, recode_kernel
from qcomm.triton.launch import launch
from qcomm.triton.strides import divider, layout
from qcomm.triton.wire import Wire, describe

# Values to a program. The interpreter's time goes by the number of programs, a GPU's by registers.
TILE = 2**16 if INTERPRETED else 2048
MAX_LANES = 2048  # a larger group is read twice: once for its scale, and once for its codes
MAX_PROGRAMS = 2**23  # to a launch; AMD's limit is 2**32 threads
_UNSCALED_GROUP = 16  # stands in for the group of a format that has none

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
    groups, cuts, run = _cut(input.numel(), row_length, wire)
    height, lanes = _tile(wire, groups)
    _launch(
        encode_kernel,
        -(-groups // height),
        out,
        groups,
        *cuts,
        input,
        *layout(input, run),
        _factor(scale),
        out,
        residual,
        *layout(residual, run)[1:],
        None if residual is None else residual_scale,
        seed if fmt.is_stochastic else None,
        wire,
        height,
        lanes,
    )


def decode(payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float) -> None:
    wire, source = _source(payload, fmt, _group_size(fmt), divisor)
    groups, cuts, run = _cut(out.numel(), row_length, wire)
    height, lanes = _tile(wire, groups)
    programs = -(-groups // height) * -(-wire.group_size // lanes)
    _launch(
        decode_kernel,
        programs,
        out,
        groups,
        *cuts,
        *source,
        out,
        *layout(out, run),
        wire,
        height,
        lanes,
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
    # A format without groups takes the other's, since equal groups are the fast path.
    size = _group_size(
        out_fmt, fmt.group_size if fmt.poison and fmt.group_size <= MAX_LANES else _UNSCALED_GROUP
    )
    wire = describe(out_fmt, size, out.data_ptr() % 16)
    source_wire, source = _source(payload, fmt, _group_size(fmt, size), divisor)
    groups = -(-numel // size)
    height, lanes = _tile(wire, groups, source_wire)
    _launch(
        recode_kernel,
        -(-groups // height),
        out,
        groups,
        -numel % size or None,
        *source,
        out,
        residual,
        None if residual is None else residual_scale,
        seed if out_fmt.is_stochastic else None,
        source_wire,
        wire,
        height,
        lanes,
    )


def _group_size(fmt: Format, unscaled: int = _UNSCALED_GROUP) -> int:
    return fmt.group_size if fmt.poison else unscaled


def _cut(numel: int, row_length: int, wire: Wire) -> tuple[int, tuple[int | None, ...], int]:
    """The number of groups, how `_locate` finds them, and a length whose multiples none straddles."""
    size = wire.group_size
    padding = -row_length % size
    if padding and wire.scale_bytes and row_length < numel:
        row_groups = -(-row_length // size)
        rows = numel // row_length
        return rows * row_groups, (None, row_groups, divider(row_groups), padding), row_length
    return -(-numel // size), (-numel % size or None, 0, None, None), size


def _tile(wire: Wire, groups: int, source: Wire | None = None) -> tuple[int, int]:
    """A program's rows and lanes."""
    lanes = min(_power_of_two(wire.code_bytes * 8 // wire.code_bits), MAX_LANES)
    width = lanes
    if source is not None and source.group_size != wire.group_size:
        width = 4 * max(lanes, source.group_size if source.mixing else 0)  # many more registers
    height = max(TILE // width, 1)
    return min(height, _power_of_two(groups)) if INTERPRETED else height, lanes


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _source(
    payload: Tensor, fmt: Format, size: int, divisor: float
) -> tuple[Wire, tuple[Any, ...]]:
    k = len(payload) if payload.dim() == 2 else 1
    stride = payload.stride(0) if k > 1 else 0
    wire = describe(fmt, size, (payload.data_ptr() | stride) % 16)
    return wire, (payload, stride, k, *_division(divisor))


def _factor(value: float) -> int | None:
    """The bits of `value` as fp32, or None for 1."""
    return None if value == 1 else struct.unpack("i", ctypes.c_float(value))[0]


def _division(divisor: float) -> tuple[int | None, int | None]:
    """A factor or a divisor. Multiplying is ten times cheaper, and exact for a power of two."""
    fraction, exponent = math.frexp(divisor)
    if fraction == 0.5 and abs(exponent) < 127:
        return _factor(1 / divisor), None
    return None, _factor(divisor)


def _launch(kernel: Any, programs: int, out: Tensor, *args: Any) -> None:
    for first in range(0, programs, MAX_PROGRAMS):
        grid = (min(programs - first, MAX_PROGRAMS),)
        launch(kernel, grid, out.get_device(), first, *args, **_OPTIONS)

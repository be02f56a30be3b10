"""Choose tile sizes and launch the codec kernels, whose contract is in `qcomm/codec/ops.py`."""

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from qcomm.formats import Format
from qcomm.triton import INTERPRETED
from qcomm.triton.codec.loops import Payloads
from qcomm.triton.codec.strides import divider, strided
from qcomm.triton.codec.tiles import decode_kernel, encode_kernel, recode_kernel
from qcomm.triton.codec.wire import Wire, describe
from qcomm.triton.runtime import launch, power_of_two

MAX_LANES = 2048  # a larger group is read twice: once for its scale, and once for its codes
MAX_PROGRAMS = 2**23  # per launch: AMD allows fewer than 2**32 threads in a grid

# Values per program. A larger tile amortizes fixed costs, until it runs out of registers.
_LARGE_TILE = 4096  # for the simplest cases, which need the fewest registers
_TILE = 2048
_SMALL_TILE = 1024  # for per-value addressing, and wherever _TILE would spill
_INTERPRETED_TILE = 2**16  # the interpreter's run time grows with the number of programs

Again = Callable[..., None] | None

_UNSCALED_GROUP = 16  # the group size that kernels use for a format without scales

_OPTIONS = {
    "enable_fp_fusion": False,  # the formats round after every multiplication
    "sanitize_overflow": False,  # hashes and bit fields wrap on purpose, under TRITON_DEBUG too
}


class _Cut(NamedTuple):
    """How the input splits into groups: the kernels' leading arguments, read by `tiles._locate`."""

    groups: int
    short: int | None  # values missing from the last group; padded rows use the next three instead
    row_groups: int = 0
    row_divider: int | None = None
    row_excess: int | None = None  # the padding, negated because Triton specializes on the value 1

    @property
    def is_unaligned(self) -> bool:
        """Whether row padding misaligns the rows, so that Triton cannot vectorize accesses."""
        return (self.row_excess or 0) % 16 != 0


def encode(
    input: Tensor,
    out: Tensor,
    fmt: Format,
    row_length: int,
    scale: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> Again:
    wire = describe(fmt, _group_size(fmt), out.data_ptr() % 16, _is_numbered(seed))
    cut, run = _cut(input.numel(), row_length, wire)
    source, carried = strided(input, run), strided(residual, run)
    if source.within and residual is not None:
        values = _SMALL_TILE // 2  # each value has two addresses, and more would spill
    elif source.within or carried.within or cut.is_unaligned:
        values = _SMALL_TILE
    elif (
        cut.short
        or cut.row_excess
        or source.step != 1
        or residual is not None
        or wire.group_size % 16
    ):
        values = _TILE
    else:
        values = _LARGE_TILE
    height, lanes = _tile(wire, cut.groups, values)
    return _launch(
        encode_kernel,
        -(-cut.groups // height),
        out.get_device(),
        *cut,
        *source,
        _factor(scale),
        out,
        residual,
        carried.between,
        carried.within,
        None if residual is None else residual_scale,
        seed if fmt.is_stochastic else None,
        wire,
        height,
        lanes,
    )


def decode(payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float) -> Again:
    wire, source = _source(payload, fmt, _group_size(fmt), divisor)
    cut, run = _cut(out.numel(), row_length, wire)
    target = strided(out, run)
    values = _LARGE_TILE if _has_block_threads(wire) else _TILE
    if target.within or cut.is_unaligned:
        values = _SMALL_TILE
    height, lanes = _tile(wire, cut.groups, values)
    programs = -(-cut.groups // height) * -(-wire.group_size // lanes)
    return _launch(
        decode_kernel, programs, out.get_device(), *cut, *source, *target, wire, height, lanes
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
) -> Again:
    wire = describe(out_fmt, _group_size(out_fmt, fmt), out.data_ptr() % 16, _is_numbered(seed))
    source_wire, source = _source(payload, fmt, _group_size(fmt, out_fmt), divisor)
    cut, _ = _cut(numel, numel, wire)
    same_groups = source_wire.group_size == wire.group_size
    if source_wire.rotates and wire.group_size % fmt.block_size:
        # Each tile row decodes two whole blocks and gathers its values from them.
        height, lanes = _TILE // (2 * fmt.block_size), min(_lanes(wire), fmt.block_size)
    elif (_has_block_threads(source_wire) and same_groups) or (
        source_wire.staged and wire.staged and same_groups and not cut.short and residual is None
    ):
        height, lanes = _tile(wire, cut.groups, _LARGE_TILE)
    else:
        by_groups = source_wire.rotates or same_groups
        crowded = residual is not None and wire.dividing
        height, lanes = _tile(wire, cut.groups, _TILE if by_groups and not crowded else _SMALL_TILE)
    return _launch(
        recode_kernel,
        -(-cut.groups // height),
        out.get_device(),
        cut.groups,
        cut.short,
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


def _has_block_threads(source: Wire) -> bool:
    """Whether each thread decodes a whole block of 32, so only a large tile fills all threads."""
    return source.codec == "rot" and source.staged


def _is_numbered(seed: Tensor | None) -> bool:
    return seed is not None and seed.dim() == 2


def _group_size(fmt: Format, other: Format | None = None) -> int:
    """Return the kernel's group size. An unscaled `fmt` borrows `other`'s: recode's fast path."""
    if fmt.scale:
        return fmt.group_size
    if other is not None and other.scale and other.group_size <= MAX_LANES:
        return other.group_size
    return _UNSCALED_GROUP


def _cut(numel: int, row_length: int, wire: Wire) -> tuple[_Cut, int]:
    """Return the `_Cut`, and a run length whose multiples no group straddles, for `strided`."""
    size = wire.group_size
    padding = -row_length % size
    if padding and wire.scale_bytes and row_length < numel:
        row_groups = (row_length + padding) // size
        groups = numel // row_length * row_groups
        return _Cut(groups, None, row_groups, divider(row_groups), -padding), row_length
    return _Cut(-(-numel // size), -numel % size or None), size


def _tile(wire: Wire, groups: int, values: int) -> tuple[int, int]:
    """Return (GROUPS, LANES) for a tile of about `values` values."""
    lanes = _lanes(wire)
    if INTERPRETED:
        return min(_INTERPRETED_TILE // lanes, power_of_two(groups)), lanes
    return max(values // lanes, 1), lanes


def _lanes(wire: Wire) -> int:
    slots = 8 * wire.code_bytes // wire.code_bits  # includes the zero bytes that follow the codes
    return min(power_of_two(slots), MAX_LANES)


def _source(payload: Tensor, fmt: Format, group_size: int, divisor: float) -> tuple[Wire, Payloads]:
    """Return the source's `Wire`, and the kernel arguments that sum and divide the payloads."""
    k = payload.shape[0] if payload.dim() == 2 else 1
    stride = payload.stride(0) if k > 1 else 0
    wire = describe(fmt, group_size, (payload.data_ptr() | stride) % 16)
    fraction, exponent = math.frexp(divisor)
    if fraction == 0.5 and abs(exponent) < 127:  # a power of two: multiply, at a tenth the cost
        return wire, Payloads(payload, stride, k, factor=_factor(1 / divisor), divisor=None)
    return wire, Payloads(payload, stride, k, factor=None, divisor=_factor(divisor))


def _factor(value: float) -> int | None:
    """The bits of `value` as fp32, or None for 1."""
    return None if value == 1 else struct.unpack("i", ctypes.c_float(value))[0]


def _launch(kernel: Any, programs: int, device: int, *args: Any) -> Again:
    for first in range(0, programs, MAX_PROGRAMS):
        grid = (min(programs - first, MAX_PROGRAMS),)
        again = launch(kernel, grid, device, first, *args, **_OPTIONS)
    return again if programs <= MAX_PROGRAMS else None

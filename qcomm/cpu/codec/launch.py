"""Launch the three codec kernels of `qcomm/codec/ops.py` on the CPU."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.codec import loops, strides
from qcomm.cpu.codec.tiles import Factors, GroupCoder, Job, Side, convert
from qcomm.cpu.codec.wire import Wire, describe
from qcomm.formats import Format, get_format, round_up
from qcomm.formats.registry import cast_to

_TILE = 1024  # values; two tiles, with their input and output, fit a 32 KiB cache
_ONE_TILE = 8192  # values; planning a dense row this short would take longer than converting it

_UNCHANGED = Factors()


def encode(
    input: Tensor,
    out: Tensor,
    fmt: Format,
    row_length: int,
    scale: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> Callable[[Tensor, Tensor], None] | None:
    numel, factors = input.numel(), _UNCHANGED if scale == 1 else Factors(scale=scale)
    if row_length == numel <= _ONE_TILE and residual is seed is None and input.is_contiguous():
        coders = _tensor_groups(input.dtype, False), _target_groups(fmt.spec, False)
        return _one_tile(input, out, *coders, numel, factors)
    row_length = _longest_rows(input, fmt, row_length, residual)
    layout, source = _tensor_side(input, row_length, written=False)
    target = _target(out, fmt, row_length, residual)
    _launch(source, target, numel, row_length, factors, None, residual, residual_scale, seed)
    del layout  # kept alive until here, since the kernel has only its address
    return None


def decode(
    payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float
) -> Callable[[Tensor, Tensor], None] | None:
    numel, factors = out.numel(), _UNCHANGED if divisor == 1 else Factors(divisor=divisor)
    if row_length == numel <= _ONE_TILE and payload.dim() == 1 and out.is_contiguous():
        coders = _source_groups(fmt.spec), _tensor_groups(out.dtype, True)
        return _one_tile(payload, out, *coders, numel, factors)
    row_length = _longest_rows(out, fmt, row_length, None)
    layout, target = _tensor_side(out, row_length, written=True)
    _launch(_source(payload, fmt, row_length), target, numel, row_length, factors, payload)
    del layout
    return None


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
    source, target = _source(payload, fmt, numel), _target(out, out_fmt, numel, residual)
    factors = Factors(divisor=divisor)
    _launch(source, target, numel, numel, factors, payload, residual, residual_scale, seed)


def through_mover(
    payload: Tensor,
    fmt: Format,
    numel: int,
    dtype: torch.dtype,
    encodes: bool,
    tensor_side: Callable[[GroupCoder], tuple[object, Side]],
) -> None:
    """Encode or decode one row, with a custom routine to move its tiles. See `Side.mover`.

    Each thread calls `tensor_side` for (an object to keep alive during the kernel, the `Side`).
    """
    groups = _tensor_groups(dtype, written=not encodes)
    coded = _target(payload, fmt, numel, None) if encodes else _source(payload, fmt, numel)
    job = Job(numel, min(round_up(_TILE, fmt.group_size), numel))

    def task(first: int, last: int) -> None:
        kept, side = tensor_side(groups)
        convert(first, last, *((side, coded) if encodes else (coded, side)), job, _UNCHANGED)
        del kept

    threads.run(task, math.ceil(numel / job.tile), numel)


def _launch(
    source: Side,
    target: Side,
    numel: int,
    row_length: int,
    factors: Factors,
    summed: Tensor | None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    seed: Tensor | None = None,
) -> None:
    """Share the tiles among threads. `summed` is the source payloads, or None when encoding."""
    tile = min(round_up(_TILE, math.lcm(source.groups.size, target.groups.size)), row_length)
    payloads, payload_bytes, residual_at, residual_row = 1, 0, 0, 0
    if summed is not None and summed.dim() == 2:
        payloads, payload_bytes = summed.shape[0], summed.stride(0)
    if residual is not None:
        residual_at = residual.data_ptr()
        residual_row = residual.stride(0) if residual.dim() == 2 else row_length
        if residual_scale is not None:
            factors = factors._replace(residual_scale=float(residual_scale))
    key, numbers = 0, 0
    if seed is not None:
        key, numbers = (0, seed.data_ptr()) if seed.dim() == 2 else (int(seed), 0)
    job = Job(row_length, tile, payloads, payload_bytes, key, residual_at, residual_row, numbers)
    tiles = numel // row_length * ((row_length + tile - 1) // tile)
    threads.run(
        lambda first, last: convert(first, last, source, target, job, factors),
        tiles,
        numel * payloads,
    )


def _one_tile(
    source: Tensor,
    out: Tensor,
    reader: GroupCoder,
    writer: GroupCoder,
    numel: int,
    factors: Factors,
) -> Callable[[Tensor, Tensor], None]:
    """Convert one dense row, and return a function that repeats the launch on other tensors."""
    job = Job(row_length=numel, tile=numel)

    def again(source: Tensor, out: Tensor) -> None:
        # Numba accepts plain tuples in place of named ones, which are slow to build.
        convert(
            0,
            1,
            (source.data_ptr(), reader, 0, 0, 0),
            (out.data_ptr(), writer, 0, 0, 0),
            job,
            factors,
        )

    again(source, out)
    return again


def _longest_rows(tensor: Tensor, fmt: Format, row_length: int, residual: Tensor | None) -> int:
    """Return the row length to use: contiguous rows that need no padding are joined into one."""
    joined = tensor.is_contiguous() and (residual is None or residual.is_contiguous())
    return tensor.numel() if joined and row_length % fmt.group_size == 0 else row_length


def _source(payload: Tensor, fmt: Format, row_length: int) -> Side:
    return Side(payload.data_ptr(), _source_groups(fmt.spec), fmt.nbytes(row_length))


def _target(out: Tensor, fmt: Format, row_length: int, residual: Tensor | None) -> Side:
    groups = _target_groups(fmt.spec, residual is not None)
    return Side(out.data_ptr(), groups, fmt.nbytes(row_length))


def _tensor_side(tensor: Tensor, row_length: int, written: bool) -> tuple[object, Side]:
    """Return (a layout to keep alive during the kernel, or None; the tensor's `Side`)."""
    groups = _tensor_groups(tensor.dtype, written)
    if tensor.is_contiguous():
        return None, Side(tensor.data_ptr(), groups, row_length * groups.nbytes)
    if tensor.dim() == 2 and tensor.shape[1] == row_length and tensor.stride(1) == 1:
        return None, Side(tensor.data_ptr(), groups, tensor.stride(0) * groups.nbytes)
    layout = strides.layout(tensor)
    address, _ = layout.buffer_info()
    return layout, Side(tensor.data_ptr(), groups, layout=address)


@functools.cache
def _tensor_groups(dtype: torch.dtype, written: bool) -> GroupCoder:
    return _groups(cast_to(str(dtype), dtype), encodes=written, decodes=not written)


@functools.cache
def _source_groups(spec: str) -> GroupCoder:
    return _groups(get_format(spec), encodes=False, decodes=True)


@functools.cache
def _target_groups(spec: str, with_residual: bool) -> GroupCoder:
    """Return the target's coder. Computing a residual needs its decoder too."""
    return _groups(get_format(spec), encodes=True, decodes=with_residual)


def _groups(fmt: Format, encodes: bool, decodes: bool) -> GroupCoder:
    return GroupCoder(
        encoder=_routine(loops.encode, describe(fmt)) if encodes else 0,
        decoder=_routine(loops.decode, describe(fmt)) if decodes else 0,
        size=fmt.group_size,
        nbytes=fmt.group_bytes,
        is_fp32=int(fmt.dtype is torch.float32),
        pads_with_last=int(fmt.pads_with_last),
    )


@functools.cache
def _routine(loop: jit.Staged, wire: Wire) -> int:
    """Compile a loop for `wire` and return its address. The repr of `wire` keys the disk cache."""
    return jit.routine(f"{loop.__name__} {wire!r}", functools.partial(loop, wire))

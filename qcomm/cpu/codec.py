"""Launch the three codec kernels of `ops.py` on the CPU."""

import array
import functools
import math
from typing import Any

import torch
from torch import Tensor

from qcomm.cpu import codec_loops, jit, threads
from qcomm.cpu.codec_tiles import convert
from qcomm.formats import Format, get_format, round_up

_TILE = 1024  # values; two tiles and the lines on their way in and out fit a 32 KiB cache
_ONE_TILE = 8192  # one dense row this short takes less time to convert than to plan

_STORED_AS = {
    torch.float32: get_format("fp32"),
    torch.float16: get_format("fp16"),
    torch.bfloat16: get_format("bf16"),
    torch.float64: Format(name="fp64", codec="cast", code_bits=64, dtype=torch.float64),
}

_routines: dict[str, int] = {}
_descriptions: dict[tuple[str, bool, bool], tuple[int, ...]] = {}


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
    numel = input.numel()
    if row_length == numel <= _ONE_TILE and residual is seed is None and input.is_contiguous():
        source = (input.data_ptr(), 0, 0, *_describe(_STORED_AS[input.dtype], False, True))
        target = (out.data_ptr(), 0, 0, *_describe(fmt, True, False))
        convert(0, 1, source, target, (numel, numel, 1, 0, 0, 0, 0), (scale, 1.0, 1.0))
        return
    row_length = _longest_rows(input, fmt, row_length, residual)
    layout, source = _tensor_side(input, row_length, False)
    target = _payload_side(out, fmt, row_length, True, residual is not None)
    _launch(source, target, numel, row_length, (1, 0), scale, 1.0, residual, residual_scale, seed)
    del layout  # the kernel had only its address


def decode(payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float) -> None:
    numel = out.numel()
    if row_length == numel <= _ONE_TILE and payload.dim() == 1 and out.is_contiguous():
        source = (payload.data_ptr(), 0, 0, *_describe(fmt, False, True))
        target = (out.data_ptr(), 0, 0, *_describe(_STORED_AS[out.dtype], True, False))
        convert(0, 1, source, target, (numel, numel, 1, 0, 0, 0, 0), (1.0, divisor, 1.0))
        return
    row_length = _longest_rows(out, fmt, row_length, None)
    source = _payload_side(payload, fmt, row_length, False, True)
    layout, target = _tensor_side(out, row_length, True)
    _launch(source, target, numel, row_length, _stack(payload), 1.0, divisor)
    del layout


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
    source = _payload_side(payload, fmt, numel, False, True)
    target = _payload_side(out, out_fmt, numel, True, residual is not None)
    stack = _stack(payload)
    _launch(source, target, numel, numel, stack, 1.0, divisor, residual, residual_scale, seed)


def _launch(
    source: tuple[int, ...],
    target: tuple[int, ...],
    numel: int,
    row_length: int,
    stack: tuple[int, int],
    scale: float,
    divisor: float,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    seed: Tensor | None = None,
) -> None:
    """Build the rest of `codec_tiles`' records, and share the tiles among threads."""
    tile = min(round_up(_TILE, math.lcm(source[5], target[5])), row_length)
    feedback, factor = (0, 0), 1.0
    if residual is not None:
        feedback = (residual.data_ptr(), residual.stride(0) if residual.dim() == 2 else row_length)
        factor = 1.0 if residual_scale is None else float(residual_scale)
    job = (row_length, tile, *stack, 0 if seed is None else int(seed), *feedback)
    factors = (scale, divisor, factor)
    tiles = numel // row_length * ((row_length + tile - 1) // tile)
    threads.run(
        lambda first, last: convert(first, last, source, target, job, factors),
        tiles,
        numel * stack[0],
    )


def _longest_rows(tensor: Tensor, fmt: Format, row_length: int, residual: Tensor | None) -> int:
    """Rows that follow one another and need no padding may as well be one row."""
    joined = tensor.is_contiguous() and (residual is None or residual.is_contiguous())
    return tensor.numel() if joined and row_length % fmt.group_size == 0 else row_length


def _stack(payload: Tensor) -> tuple[int, int]:
    return (1, 0) if payload.dim() == 1 else (len(payload), payload.stride(0))


def _payload_side(
    payload: Tensor, fmt: Format, row_length: int, encodes: bool, decodes: bool
) -> tuple[int, ...]:
    return (payload.data_ptr(), fmt.nbytes(row_length), 0, *_describe(fmt, encodes, decodes))


def _tensor_side(tensor: Tensor, row_length: int, written: bool) -> tuple[Any, tuple[int, ...]]:
    """The tensor's layout, if it needs one, which must outlive the call; and its `Side`."""
    fmt = _STORED_AS[tensor.dtype]
    layout, layout_address, row_stride = None, 0, row_length
    if not tensor.is_contiguous():
        if tensor.dim() == 2 and tensor.shape[1] == row_length and tensor.stride(1) == 1:
            row_stride = tensor.stride(0)
        else:
            dims = [d for d in zip(tensor.shape, tensor.stride(), strict=True) if d[0] > 1]
            layout = array.array("q", [len(dims), *(n for dim in reversed(dims) for n in dim)])
            layout_address = layout.buffer_info()[0]
    place = (tensor.data_ptr(), row_stride * fmt.group_bytes, layout_address)
    return layout, place + _describe(fmt, written, not written)


def _describe(fmt: Format, encodes: bool, decodes: bool) -> tuple[int, ...]:
    """The fields of a `Side` that depend on the format alone."""
    key = (fmt.spec, encodes, decodes)
    description = _descriptions.get(key)
    if description is None:
        description = _descriptions[key] = (
            _routine(codec_loops.encode, fmt, fmt.options) if encodes else 0,
            _routine(codec_loops.decode, fmt, ("ebits", "mbits", "bias")) if decodes else 0,
            fmt.group_size,
            fmt.group_bytes,
            int(fmt.dtype is torch.float32),
            int(fmt.pads_with_last),
        )
    return description


def _routine(loop: jit.Staged, fmt: Format, options: tuple[str, ...]) -> int:
    """The address of a loop, compiled for a format's `options` and the `Width` of its groups."""
    settings = [getattr(fmt, option) for option in options if option != "group_size"]
    key = f"{loop.__name__} {fmt.name} {settings} {codec_loops.Width.of(fmt)}"
    if key not in _routines:
        _routines[key] = jit.routine(key, functools.partial(loop, fmt))
    return _routines[key]

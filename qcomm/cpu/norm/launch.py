"""Launch the CPU norm kernels. `ref/norm.py` states the contract.

Work is cut up by size alone, so results do not depend on the number of threads.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.norm import channels_first, channels_last, rows
from qcomm.cpu.norm.blocks import WIDEST, Blocks, table_size
from qcomm.cpu.norm.statistics import add_parts
from qcomm.cpu.simd.vector import F64, I64
from qcomm.norm_view import NormView

_SLAB_VALUES = 1 << 18  # a slab is worth a thread and a row of sums only if it has this many,
_SLAB_ROWS = 64  # in this many rows
_SLABS = 64  # in all, at most
_STREAMED_BYTES = 8 << 20  # an output this large would not stay in cache beside its inputs


class _Phase(NamedTuple):
    """What one call of a channels-last kernel does."""

    summing: int
    applying: int


_SUM, _APPLY, _BOTH = _Phase(1, 0), _Phase(0, 1), _Phase(1, 1)


def forward(
    x: Tensor,
    view: NormView,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistics: Tensor,
    measure: bool,
    out: Tensor | None,
) -> None:
    tensors = (x, out, _fp32(weight, 1.0, x, view), _fp32(bias, 0.0, x, view), statistics)
    blocks, arguments = _blocks(x, view, out), (eps, *_addresses(*tensors))
    if view.kind in ("layer", "rms"):
        _by_rows(rows.forward, blocks, x, view, (*arguments, view.outer, view.channels), view.outer)
    elif view.channels_last:
        parts = _parts(x, view, _column_slabs(view)) if measure else None
        _channels_last(channels_last.forward, blocks, x, view, arguments, parts)
    else:
        _channels_first(channels_first.forward, blocks, x, view, (*arguments, int(measure)))


def backward(
    grad: Tensor,
    x: Tensor,
    view: NormView,
    weight: Tensor | None,
    eps: float,
    statistics: Tensor,
    means: Tensor | None,
    grad_input: Tensor | None,
    grad_parameters: tuple[Tensor, Tensor] | None,
) -> None:
    tensors = (grad, x, grad_input, _fp32(weight, 1.0, x, view), statistics)
    blocks, arguments = _blocks(x, view, grad_input), (eps, *_addresses(*tensors))
    summing = means is None or grad_parameters is not None
    parts: Tensor | None
    if view.kind in ("layer", "rms"):
        count = _slabs(view.outer, view.channels, _SLABS)
        parts = _parts(x, view, count)
        sizes = (parts.data_ptr(), view.outer, view.channels, count)
        _by_rows(rows.backward, blocks, x, view, arguments + sizes, count)
    elif view.channels_last:
        count = _column_slabs(view)
        parts = _parts(x, view, count) if summing else None
        _channels_last(
            channels_last.backward, blocks, x, view, (*arguments, *_addresses(means)), parts
        )
    else:
        count = view.sets // view.groups
        parts = _parts(x, view, count) if summing else None
        _channels_first(
            channels_first.backward, blocks, x, view, (*arguments, *_addresses(means, parts))
        )
    if grad_parameters is not None:
        grad_weight, grad_bias = grad_parameters
        targets = _addresses(grad_weight, None if view.kind == "rms" else grad_bias)
        _kernel(add_parts)((*_addresses(parts), count, view.channels, *targets))


def _by_rows(
    body: Any, blocks: Blocks, x: Tensor, view: NormView, arguments: tuple[Any, ...], items: int
) -> None:
    kernel = _kernel(body, blocks, view.kind == "layer")
    _run(kernel, x, arguments, items, scratch=3 * table_size(view.channels))


def _channels_first(
    body: Any, blocks: Blocks, x: Tensor, view: NormView, arguments: tuple[Any, ...]
) -> None:
    kernel = _kernel(body, blocks)
    runs = view.outer if view.kind == "batch" else 1
    width = view.channels // view.groups
    sizes = (view.sets, view.groups, width, runs, view.inner)
    threads.run(lambda *span: kernel(arguments + sizes + span), view.sets, x.numel())


def _channels_last(
    body: Any,
    blocks: Blocks,
    x: Tensor,
    view: NormView,
    arguments: tuple[Any, ...],
    parts: Tensor | None,
) -> None:
    """Sum into `parts`, if there are any, and then apply."""
    kernel = _kernel(body, blocks)
    items, samples = _column_slabs(view), view.sets // view.groups
    width, slabs = view.channels // view.groups, items // samples
    arguments += (*_addresses(parts), view.sets, view.groups, width, view.set_size // width, slabs)
    phases = [_APPLY] if parts is None else [_BOTH] if slabs == 1 else [_SUM, _APPLY]
    for phase in phases:
        _run(kernel, x, arguments + phase, items, scratch=channels_last.scratch_size(view.channels))


def _blocks(x: Tensor, view: NormView, out: Tensor | None) -> Blocks:
    length = view.channels if view.channels_last else view.inner
    target = 0 if out is None else out.data_ptr()
    lanes = WIDEST if length >= WIDEST else 4 if length >= 4 else 1
    streams = x.nbytes >= _STREAMED_BYTES and length % WIDEST == 0 and target % 64 == 0
    return Blocks(x.dtype, lanes, streams)


def _run(kernel: Any, x: Tensor, arguments: tuple[Any, ...], items: int, scratch: int) -> None:
    """Share out a kernel that needs `scratch` fp32 values for each thread."""

    def task(start: int, stop: int) -> None:
        tables = x.new_empty(scratch, dtype=torch.float32)
        kernel((*arguments, tables.data_ptr(), start, stop))

    threads.run(task, items, x.numel())


def _slabs(height: int, width: int, most: int) -> int:
    return max(1, min(most, height // _SLAB_ROWS, height * width // _SLAB_VALUES))


def _column_slabs(view: NormView) -> int:
    """The slabs of all samples. With enough samples for the threads, each is kept whole."""
    if view.kind == "batch":
        return _slabs(view.set_size, view.channels, _SLABS)
    return view.outer * _slabs(view.inner, view.channels, _SLABS // view.outer)


def _parts(x: Tensor, view: NormView, count: int) -> Tensor:
    return x.new_empty((count, 2, view.channels), dtype=torch.float64)


def _fp32(parameter: Tensor | None, default: float, x: Tensor, view: NormView) -> Tensor:
    if parameter is None:
        return x.new_full((view.channels,), default, dtype=torch.float32)
    return parameter.float()


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


@functools.cache
def _kernel(body: Callable[..., None], *variant: Any) -> Callable[[tuple[Any, ...]], None]:
    """Compile `body` for its leading arguments. Of the rest, all but `eps` are integers."""
    staged = functools.partial(body, *variant)
    lanes = [F64 if name == "eps" else I64 for name in inspect.signature(staged).parameters]
    return jit.kernel(f"{body.__module__}.{body.__name__}{variant}", staged, lanes)

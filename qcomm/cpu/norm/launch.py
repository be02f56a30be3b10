"""Launch the CPU norm kernels. `qcomm/ref/norm.py` states the contract.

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
from qcomm.cpu.norm.running import add_parts, gather, track
from qcomm.cpu.simd.vector import F64, I64
from qcomm.ref.norm_view import NormView

_SLAB_VALUES = 1 << 18  # the fewest values that make a slab worth a thread and a row of sums
_SLAB_ROWS = 64  # the fewest rows in a slab
_SLABS = 64  # the most slabs to cut a tensor into
_STREAMED_BYTES = 8 << 20  # an output this large would not stay in cache beside its inputs
_FLOATS = ("eps", "momentum", "correction")
_FP32, _CPU = torch.float32, torch.device("cpu")

_Job = Callable[[tuple[Any, ...], int], None]  # takes the per-call arguments and `out`'s address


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
    plan_forward(x, view, eps, measure)(x, weight, bias, statistics, out)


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
    grad_weight, grad_bias = grad_parameters or (None, None)
    outputs = (grad_input, grad_weight, None if view.kind == "rms" else grad_bias)
    plan_backward(x, view, eps)(grad, x, weight, statistics, means, *outputs)


def plan_forward(x: Tensor, view: NormView, eps: float, measure: bool) -> Callable[..., None]:
    channels, by_rows, new_parts = view.channels, view.kind in ("layer", "rms"), None
    if by_rows:
        job = _by_rows(rows.forward, x, view, (view.outer, channels), view.outer)
    elif view.channels_last:
        job = _channels_last(channels_last.forward, x, view)
        new_parts = _parts(view, _column_slabs(view)) if measure else None
    else:
        job = _channels_first(channels_first.forward, x, view, int(measure))
    narrow, has_bias = _narrow_dtype(x, view), view.kind != "rms"

    def run(x: Tensor, weight: Any, bias: Any, statistics: Tensor, out: Tensor | None) -> None:
        bias = bias if has_bias else weight  # RMS norm never reads this stand-in
        are_narrow = (
            weight is not None and bias is not None and weight.dtype is bias.dtype is narrow
        )
        if not are_narrow:
            weight = _fp32(weight, 1.0, channels)
            bias = _fp32(bias, 0.0, channels) if has_bias else weight
        target = 0 if out is None else out.data_ptr()
        tables = (weight.data_ptr(), bias.data_ptr(), statistics.data_ptr())
        arguments: tuple[Any, ...] = (eps, x.data_ptr(), target, *tables)
        if by_rows:
            arguments += (int(are_narrow),)
        elif view.channels_last:
            parts = new_parts() if new_parts else None
            arguments += (_address(parts),)
        job(arguments, target)

    return run


def plan_backward(x: Tensor, view: NormView, eps: float) -> Callable[..., None]:
    channels, by_rows = view.channels, view.kind in ("layer", "rms")
    if by_rows:
        count = _slabs(view.outer, channels, _SLABS)
        job = _by_rows(rows.backward, x, view, (view.outer, channels, count), count)
    elif view.channels_last:
        count, job = _column_slabs(view), _channels_last(channels_last.backward, x, view)
    else:
        count, job = view.sets // view.groups, _channels_first(channels_first.backward, x, view)
    new_parts, narrow = _parts(view, count), _narrow_dtype(x, view)

    def run(grad: Tensor, x: Tensor, weight: Any, statistics: Tensor, *rest: Any) -> None:
        means, grad_input, grad_weight, grad_bias = rest
        is_narrow = weight is not None and weight.dtype is narrow
        weight = weight if is_narrow else _fp32(weight, 1.0, channels)
        parts = new_parts() if means is None or grad_weight is not None else None
        target, sums = _address(grad_input), _address(parts)
        tables = (weight.data_ptr(), statistics.data_ptr())
        last = (sums, int(is_narrow)) if by_rows else (_address(means), sums)
        job((eps, grad.data_ptr(), x.data_ptr(), target, *tables, *last), target)
        if grad_weight is not None:
            dtypes = grad_weight.dtype, None if grad_bias is None else grad_bias.dtype
            add = _kernel(add_parts, *dtypes)
            add((sums, count, channels, grad_weight.data_ptr(), _address(grad_bias)))

    return run


def plan_gather(mean: Tensor, variance: Tensor) -> Callable[..., None]:
    compiled, channels = _kernel(gather, mean.dtype, variance.dtype), mean.numel()

    def run(mean: Tensor, variance: Tensor, statistics: Tensor) -> None:
        compiled((mean.data_ptr(), variance.data_ptr(), statistics.data_ptr(), channels))

    return run


def plan_track(
    view: NormView, mean: Tensor, variance: Tensor, momentum: float | Tensor
) -> Callable[..., None]:
    compiled = _kernel(track, mean.dtype, variance.dtype)
    channels, correction = view.channels, 1 / (view.set_size - 1)

    def run(statistics: Tensor, mean: Tensor, variance: Tensor, momentum: Any) -> None:
        addresses = (statistics.data_ptr(), mean.data_ptr(), variance.data_ptr())
        compiled((*addresses, channels, float(momentum), correction))

    return run


def _by_rows(body: Any, x: Tensor, view: NormView, sizes: tuple[int, ...], items: int) -> _Job:
    scratch = 3 * table_size(view.channels)
    return _job(body, x, view, (view.kind == "layer",), sizes, items, scratch)


def _channels_first(body: Any, x: Tensor, view: NormView, *flags: int) -> _Job:
    runs = view.outer if view.kind == "batch" else 1
    sizes = (view.sets, view.groups, view.channels // view.groups, runs, view.inner)
    return _job(body, x, view, (), flags + sizes, view.sets, scratch=0)


def _channels_last(body: Any, x: Tensor, view: NormView) -> _Job:
    """Return a job that sums into its last argument, `parts`, unless null, and then applies."""
    items, samples = _column_slabs(view), view.sets // view.groups
    width, slabs = view.channels // view.groups, items // samples
    sizes = (view.sets, view.groups, width, view.set_size // width, slabs)
    scratch = channels_last.scratch_size(view.channels)
    add_up, apply = (
        _job(body, x, view, (), sizes + phase, items, scratch) for phase in (_SUM, _APPLY)
    )
    both = _job(body, x, view, (), sizes + _BOTH, samples, scratch, together=slabs)

    def run(arguments: tuple[Any, ...], target: int) -> None:
        if not arguments[-1]:
            apply(arguments, target)
        elif slabs == 1 or torch.get_num_threads() == 1:
            both(arguments, target)
        else:
            add_up(arguments, target)
            apply(arguments, target)

    return run


def _job(
    body: Any,
    x: Tensor,
    view: NormView,
    variant: tuple[Any, ...],
    sizes: tuple[int, ...],
    items: int,
    scratch: int,
    together: int = 1,
) -> _Job:
    """Return a job that shares a kernel among threads, each with `scratch` fp32 values of room.

    Each of the `items` that a thread may take is `together` of the kernel's own.
    """
    length, values = view.channels if view.channels_last else view.inner, x.numel()
    blocks = Blocks(x.dtype, WIDEST if length >= WIDEST else 4 if length >= 4 else 1, False)
    may_stream = x.nbytes >= _STREAMED_BYTES and length % WIDEST == 0
    streaming = Blocks(x.dtype, blocks.lanes, True)
    usual = _kernel(body, streaming if may_stream else blocks, *variant)

    def task(compiled: Any, arguments: tuple[Any, ...], start: int, stop: int) -> None:
        start, stop = start * together, stop * together
        if scratch:
            tables = torch.empty(scratch, dtype=_FP32, device=_CPU)
            compiled((*arguments, *sizes, tables.data_ptr(), start, stop))
        else:
            compiled((*arguments, *sizes, start, stop))

    def run(arguments: tuple[Any, ...], target: int) -> None:
        compiled = _kernel(body, blocks, *variant) if may_stream and target % 64 else usual
        threads.run(functools.partial(task, compiled, arguments), items, values)

    return run


def _slabs(height: int, width: int, most: int) -> int:
    return max(1, min(most, height // _SLAB_ROWS, height * width // _SLAB_VALUES))


def _column_slabs(view: NormView) -> int:
    """Count the slabs of all samples. With enough samples for the threads, each is one slab."""
    if view.kind == "batch":
        return _slabs(view.set_size, view.channels, _SLABS)
    return view.outer * _slabs(view.inner, view.channels, _SLABS // view.outer)


def _parts(view: NormView, count: int) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, count, 2, view.channels, dtype=torch.float64, device=_CPU)


def _narrow_dtype(x: Tensor, view: NormView) -> torch.dtype | None:
    """The 16-bit dtype, if any, in which the kernel reads parameters with no fp32 copy."""
    return x.dtype if view.kind in ("layer", "rms") and x.dtype is not _FP32 else None


def _fp32(parameter: Tensor | None, default: float, channels: int) -> Tensor:
    if parameter is None:
        return torch.full((channels,), default, dtype=_FP32, device=_CPU)
    return parameter if parameter.dtype is _FP32 else parameter.float()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def _kernel(body: Callable[..., None], *variant: Any) -> Callable[[tuple[Any, ...]], None]:
    """Compile `body` with `variant` bound. Its other arguments are int64, except `_FLOATS`."""
    staged = functools.partial(body, *variant)
    lanes = [F64 if name in _FLOATS else I64 for name in inspect.signature(staged).parameters]
    return jit.kernel(f"{body.__module__}.{body.__name__}{variant}", staged, lanes)

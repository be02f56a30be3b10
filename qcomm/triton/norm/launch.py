"""Launch the Triton norm kernels. `ref/norm.py` states the contract.

A kernel is compiled for a dtype, a layout, the channels rounded up to a power of two, and whether
contiguous runs are aligned to 16 bytes. Batch, sequence and image sizes are run-time values.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.ref.norm_view import NormView
from qcomm.triton.norm import channels as channel_kernels
from qcomm.triton.norm import rows as row_kernels
from qcomm.triton.norm.statistics import CHANNELS_TO_ADD, add_parts, merge_moments, weigh_parts
from qcomm.triton.norm.step import Step
from qcomm.triton.runtime import power_of_two

_TILE = 2048  # values per tile in `channels.py`: 16 per thread of 4 warps, or 8 on AMD
_FORWARD_TILE = 512  # least values per tile in `rows.py`; a single warp needs no barrier
_BACKWARD_TILE = 4096  # larger, to leave fewer partial sums of the parameters' gradients
_WIDEST_ROW = 8192  # the widest row that stays in registers
_ROW_SLABS = (256, 1024)  # backward programs: enough to fill a GPU, yet few partial sums
_PROGRAMS = 1024  # slabs are sized, within the next bounds, to give about this many programs
_FEWEST_TILES, _MOST_TILES = 4, 64  # per slab: amortize set-up, keep fp32 sums accurate
_MOST_CHANNELS = 2**30  # channel indices are 32-bit; offsets are 64-bit

Planned = Callable[..., None]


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


def plan_forward(x: Tensor, view: NormView, eps: float, measure: bool) -> Planned:
    if view.kind in ("layer", "rms"):
        return _forward_rows(x, view, eps)
    slabs = _slabs(view, x.itemsize)
    new_parts = _maker(x, slabs.parts, 4, view.channels)
    add_up = slabs.step(channel_kernels.add_up, eps)
    merge = Step(merge_moments, view.sets, view.sets, *slabs.set_sizes, num_warps=1)
    apply = slabs.step(channel_kernels.apply, 1.0, eps)

    def run(x: Tensor, weight: Any, bias: Any, statistics: Tensor, out: Tensor | None) -> None:
        if measure:
            parts = new_parts()
            add_up.run(None, x, None, parts)
            merge.run(parts, statistics)
        if out is not None:
            apply.run(None, x, out, weight, bias, statistics, None)

    return run


def plan_backward(x: Tensor, view: NormView, eps: float) -> Planned:
    if view.kind in ("layer", "rms"):
        return _backward_rows(x, view, eps)
    slabs, is_batch = _slabs(view, x.itemsize), view.kind == "batch"
    new_parts, new_sums = _maker(x, slabs.parts, 2, view.channels), _maker(x, 2, view.sets)
    add_up = slabs.step(channel_kernels.add_up, eps)
    add_channels = _adding(slabs.parts, view.channels)
    weigh = Step(weigh_parts, view.sets, view.sets, *slabs.set_sizes, num_warps=1)
    apply_sums = slabs.step(channel_kernels.apply, 1 / view.set_size, eps)
    apply_means = slabs.step(channel_kernels.apply, 1.0, eps)

    def run(
        grad: Tensor, x: Tensor, weight: Any, statistics: Tensor, means: Any, *outputs: Any
    ) -> None:
        grad_input, grad_weight, grad_bias = outputs
        sums = new_sums() if grad_input is not None and means is None else None
        if sums is not None or grad_weight is not None:
            parts = new_parts()
            add_up.run(grad, x, statistics, parts)
            if is_batch or grad_weight is not None:
                add_channels.run(parts, grad_weight, grad_bias, sums if is_batch else None)
        if sums is not None:
            if not is_batch:
                weigh.run(parts, weight, sums)
            apply_sums.run(grad, x, grad_input, weight, None, statistics, sums)
        elif grad_input is not None:
            apply_means.run(grad, x, grad_input, weight, None, statistics, means)

    return run


def _forward_rows(x: Tensor, view: NormView, eps: float) -> Planned:
    rows = _rows(view, x.itemsize, _FORWARD_TILE)
    sizes = (view.outer, rows.vectors, 1 / view.channels, eps)
    step = Step(row_kernels.forward, rows.tiles, *sizes, WIDE=rows.chunks > 1, **rows.options)
    return lambda x, weight, bias, statistics, out: step.run(x, out, weight, bias, statistics)


def _backward_rows(x: Tensor, view: NormView, eps: float) -> Planned:
    rows, add_up = _rows(view, x.itemsize, _BACKWARD_TILE), None
    if rows.chunks > 1:
        options = {name: rows.options[name] for name in ("COLUMNS", "VECTOR", "num_warps")}
        add_up = Step(row_kernels.add_up, view.outer, view.outer, rows.vectors, eps, **options)
    fewest, most = (-(-bound // rows.chunks) for bound in _ROW_SLABS)
    slabs = min(rows.tiles, max(fewest, view.outer // 32), most)  # 32 rows each, within bounds
    sizes = (view.outer, rows.vectors, slabs, 1 / view.channels, eps)
    apply = Step(row_kernels.backward, slabs * rows.chunks, *sizes, **rows.options)
    add_channels = _adding(slabs, view.channels)
    new_sums, new_parts = _maker(x, 2, view.outer), _maker(x, slabs, 2, view.channels)

    def run(grad: Tensor, x: Tensor, weight: Any, statistics: Tensor, *rest: Any) -> None:
        _, grad_input, grad_weight, grad_bias = rest
        sums, parts = None, None if grad_weight is None else new_parts()
        if add_up and grad_input is not None:
            sums = new_sums()
            add_up.run(grad, x, weight, statistics, sums)
        apply.run(grad, x, grad_input, weight, statistics, sums, parts)
        if parts is not None:
            add_channels.run(parts, grad_weight, grad_bias, None)

    return run


class _Rows(NamedTuple):
    tiles: int  # the number of tiles down the rows
    chunks: int  # the number of tiles along one row
    vectors: int
    options: dict[str, Any]


@functools.lru_cache(maxsize=256)
def _rows(view: NormView, itemsize: int, tile: int) -> _Rows:
    _check_channels(view)
    columns = (
        max(32, power_of_two(view.channels)) if view.channels <= _WIDEST_ROW else _BACKWARD_TILE
    )
    rows, vector = max(1, tile // columns), _vector(view.channels, itemsize)
    options = {"CENTERED": view.kind == "layer", "ROWS": rows, "COLUMNS": columns, "VECTOR": vector}
    options["num_warps"] = rows * columns // 512  # 16 values for each thread
    tiles, chunks = -(-view.outer // rows), -(-view.channels // columns)
    return _Rows(tiles, chunks, view.channels // vector, options)


class _Sizes(NamedTuple):
    """The last arguments of the kernels in `channels.py`."""

    sets: int
    width: int
    outer: int
    channels: int
    inner: int
    slab_samples: int
    slab_tiles: int
    inner_slabs: int


class _SetSizes(NamedTuple):
    """The last arguments of the kernels that merge a set's parts."""

    groups: int
    width: int  # channels in a group
    slabs: int  # per sample, or in all for batch norm


class _Slabs(NamedTuple):
    parts: int  # the number of partial sums: one per slab
    programs: int
    sizes: _Sizes
    set_sizes: _SetSizes
    options: dict[str, Any]

    def step(self, kernel: Any, *numbers: float) -> Step:
        return Step(kernel, self.programs, *numbers, *self.sizes, **self.options)


@functools.lru_cache(maxsize=256)
def _slabs(view: NormView, itemsize: int) -> _Slabs:
    _check_channels(view)
    outer, channels, inner, last = view.outer, view.channels, view.inner, view.channels_last
    batch, width = view.kind == "batch", channels // view.groups
    if batch and last:
        outer, inner = 1, outer * inner
    tile_channels = min(power_of_two(channels), 64 if last else 16)
    positions = _TILE // tile_channels
    across, along = -(-channels // tile_channels), -(-inner // positions)
    tiles = min(max(outer * across * along // _PROGRAMS, _FEWEST_TILES), _MOST_TILES)
    inner_slabs = -(-along // tiles)
    slab_tiles = -(-along // inner_slabs)
    slab_samples = tiles // slab_tiles if batch else 1
    count = -(-outer // slab_samples) * inner_slabs
    vector = _vector(channels if last else inner, itemsize)
    shape = (outer, channels // vector, inner) if last else (outer, channels, inner // vector)
    sizes = _Sizes(view.sets, width, *shape, slab_samples, slab_tiles, inner_slabs)
    options = {"BATCH": batch, "LAST": last, "CHANNELS": tile_channels, "POSITIONS": positions}
    options |= {"VECTOR": vector, "num_warps": 4}
    set_sizes = _SetSizes(view.groups, width, count if batch else inner_slabs)
    return _Slabs(count, count * across, sizes, set_sizes, options)


def _adding(count: int, channels: int) -> Step:
    return Step(add_parts, -(-channels // CHANNELS_TO_ADD.value), count, channels, num_warps=8)


def _check_channels(view: NormView) -> None:
    if view.channels > _MOST_CHANNELS:
        raise ValueError(
            f"input has {view.channels} channels or normalized values, and the triton backend "
            f"takes {_MOST_CHANNELS}; use qcomm.use_backend('ref')"
        )


def _vector(length: int, itemsize: int) -> int:
    """Return the values per 16-byte access, or 1 if runs of `length` values are not so aligned."""
    return 1 if length * itemsize % 16 else 16 // itemsize


def _maker(x: Tensor, *shape: int) -> Callable[[], Tensor]:
    """Return an allocator of per-call scratch, which streams, threads and graphs never share."""
    return functools.partial(torch.empty, *shape, dtype=torch.float32, device=x.device)

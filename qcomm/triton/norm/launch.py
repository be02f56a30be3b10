"""Launch the Triton norm kernels. `ref/norm.py` states the contract.

A kernel is compiled for a dtype, a layout, the channels rounded up to a power of two, and whether
its runs are aligned to 16 bytes. Batch, sequence and image sizes are run-time values.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.norm_view import NormView
from qcomm.triton.norm import channels as channel_kernels
from qcomm.triton.norm import rows as row_kernels
from qcomm.triton.norm.statistics import CHANNELS_TO_ADD, add_parts, merge_moments, weigh_parts
from qcomm.triton.runtime import launch, power_of_two

_TILE = 2048  # values in a tile of channels: 16 for each thread of 4 warps, or 8 on AMD
_FORWARD_TILE = 512  # of rows, unless one needs more. Small programs wait on no other warp,
_BACKWARD_TILE = 4096  # while large ones leave fewer parts
_WIDEST_ROW = 8192  # that stays in registers
_ROW_SLABS = (256, 1024)  # enough to fill a GPU, and few enough that their parts are small
_PROGRAMS = 1024  # slabs grow, within the next bounds, to leave about this many
_FEWEST_TILES, _MOST_TILES = 4, 64  # in a slab: to repay a program's set-up, yet sum in fp32
_MOST_CHANNELS = 2**30  # channels alone are counted in 32 bits
_ON_AMD = torch.version.hip is not None  # whose limit on a grid counts threads, not programs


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
    if view.kind in ("layer", "rms"):
        rows = _rows(view, x.itemsize, _FORWARD_TILE)
        tensors = (x, out, weight, bias, statistics)
        sizes = (view.outer, rows.vectors, 1 / view.channels, eps)
        options = {"WIDE": rows.chunks > 1, **rows.options}
        _launch(row_kernels.forward, rows.tiles, x, *tensors, *sizes, **options)
        return
    slabs = _slabs(view, x.itemsize)
    if measure:
        parts = _empty(x, slabs.parts, 4, view.channels)
        slabs.launch(channel_kernels.add_up, None, x, None, parts, eps)
        arguments = (parts, statistics, view.sets, *slabs.set_sizes)
        _launch(merge_moments, view.sets, x, *arguments, num_warps=1)
    if out is not None:
        unused = _SetSums()
        slabs.launch(channel_kernels.apply, None, x, out, weight, bias, statistics, *unused, eps)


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
    if view.kind in ("layer", "rms"):
        _backward_rows(grad, x, view, weight, eps, statistics, grad_input, grad_parameters)
        return
    slabs = _slabs(view, x.itemsize)
    if view.kind == "batch" and means is None and grad_parameters is None:
        grad_parameters = (_empty(x, view.sets), _empty(x, view.sets))  # they are its two sums
    if means is None or grad_parameters is not None:
        parts = _empty(x, slabs.parts, 2, view.channels)
        slabs.launch(channel_kernels.add_up, grad, x, statistics, parts, eps)
    if grad_parameters is not None:
        _add_parts(parts, *grad_parameters)
    if grad_input is None:
        return
    pair: Any = grad_parameters if means is None else means.unbind()
    if view.kind == "group":
        pair = (_empty(x, view.sets), _empty(x, view.sets))
        _launch(weigh_parts, view.sets, x, parts, weight, *pair, *slabs.set_sizes, num_warps=1)
    slopes, levels = pair
    sums = _SetSums(slopes, levels, inverse_count=1 / view.set_size if means is None else 1.0)
    slabs.launch(channel_kernels.apply, grad, x, grad_input, weight, None, statistics, *sums, eps)


def _backward_rows(
    grad: Tensor,
    x: Tensor,
    view: NormView,
    weight: Tensor | None,
    eps: float,
    statistics: Tensor,
    grad_input: Tensor | None,
    grad_parameters: tuple[Tensor, Tensor] | None,
) -> None:
    rows, sums = _rows(view, x.itemsize, _BACKWARD_TILE), None
    if rows.chunks > 1 and grad_input is not None:
        sums = _empty(x, 2, view.outer)
        arguments = (grad, x, weight, statistics, sums, view.outer, rows.vectors, eps)
        options = {name: rows.options[name] for name in ("COLUMNS", "VECTOR", "num_warps")}
        _launch(row_kernels.add_up, view.outer, x, *arguments, **options)
    fewest, most = (-(-bound // rows.chunks) for bound in _ROW_SLABS)
    slabs = min(rows.tiles, max(fewest, view.outer // 32), most)  # 32 rows each, within bounds
    parts = None if grad_parameters is None else _empty(x, slabs, 2, view.channels)
    tensors = (grad, x, grad_input, weight, statistics, sums, parts)
    sizes = (view.outer, rows.vectors, slabs, 1 / view.channels, eps)
    _launch(row_kernels.backward, slabs * rows.chunks, x, *tensors, *sizes, **rows.options)
    if parts is not None and grad_parameters is not None:
        grad_weight, grad_bias = grad_parameters
        _add_parts(parts, grad_weight, grad_bias if view.kind == "layer" else None)


class _Rows(NamedTuple):
    tiles: int  # down the rows
    chunks: int  # tiles along a row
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


class _SetSums(NamedTuple):
    """What `channels.apply` needs for the input's gradient alone."""

    slopes: Tensor | None = None
    levels: Tensor | None = None
    inverse_count: float = 1.0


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
    slabs: int  # in a sample


class _Slabs(NamedTuple):
    parts: int  # one for each slab
    programs: int
    sizes: _Sizes
    set_sizes: _SetSizes
    options: dict[str, Any]

    def launch(self, kernel: Any, grad: Tensor | None, x: Tensor, *rest: Any) -> None:
        _launch(kernel, self.programs, x, grad, x, *rest, *self.sizes, **self.options)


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


def _add_parts(parts: Tensor, grad_weight: Tensor, grad_bias: Tensor | None) -> None:
    count, _, channels = parts.shape
    programs = -(-channels // CHANNELS_TO_ADD.value)
    arguments = (parts, grad_weight, grad_bias, count, channels)
    _launch(add_parts, programs, parts, *arguments, num_warps=8)


def _launch(kernel: Any, programs: int, beside: Tensor, *arguments: Any, **options: Any) -> None:
    # A warp has 64 threads on AMD.
    most = (2**32 - 1) // (64 * options["num_warps"]) if _ON_AMD else 2**31 - 1
    if programs > most:
        raise ValueError(
            f"this norm needs {programs} programs, and the GPU takes {most}; split the batch"
        )
    launch(kernel, (programs,), beside.get_device(), *arguments, **options)


def _check_channels(view: NormView) -> None:
    if view.channels > _MOST_CHANNELS:
        raise ValueError(
            f"input has {view.channels} channels or normalized values, and the triton back end "
            f"takes {_MOST_CHANNELS}; use qcomm.use_backend('ref')"
        )


def _vector(length: int, itemsize: int) -> int:
    """The values in 16 bytes, if runs of `length` values are aligned to that."""
    return 1 if length * itemsize % 16 else 16 // itemsize


def _empty(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)

"""Kernels for batch and group norm, in both layouts, on an input of (outer, channels, inner).

A tile is CHANNELS channels by POSITIONS inner positions. A program takes CHANNELS channels of one
*slab*: `slab_samples` samples by `slab_tiles` tiles of positions. Group norm's slabs hold one
sample. Each program writes its partial sums to `parts`, which is [slabs, rows, channels].

The size of the contiguous dimension (channels if LAST) is passed in units of VECTOR values, which
tells the compiler that accesses are aligned. `width` is the number of channels per group.
"""

import triton
import triton.language as tl

from qcomm.triton.floats import narrow
from qcomm.triton.norm.statistics import kernel, load, load_or, load_statistics


@kernel
def add_up(
    grad: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    parts: tl.tensor,
    eps: tl.float32,
    sets: tl.int64,
    width: tl.int32,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    slab_samples: tl.int32,
    slab_tiles: tl.int32,
    inner_slabs: tl.int32,
    BATCH: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Reduce a slab to per-channel partial sums. Its rows in `parts` are:

        forward, if `grad` is None:   pivot, sum(x - pivot), sum((x - pivot)**2), count
        backward:                     sum(dy * x_hat), sum(dy)

    The pivot, which limits cancellation, is the mean of the slab's first and fullest tile.
    """
    channels, inner = _sizes(channels, inner, LAST, VECTOR)
    slab, channel, first_sample, last_sample, start, stop = _place(
        outer, channels, inner, slab_samples, slab_tiles, inner_slabs, CHANNELS, POSITIONS
    )
    exists = channel < channels
    if grad is None:
        offsets, mask = _tile(first_sample, channel, start, channels, inner, LAST, POSITIONS)
        count = tl.minimum(stop - start, POSITIONS).to(tl.float32)
        pivot = tl.sum(load(x + offsets, mask), 1, keep_dims=True) / count
    else:
        index = _set(first_sample, channel, channels, width, BATCH)
        pivot, remainder, scale = load_statistics(statistics, sets, index, exists, eps)
    sums = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    products = sums
    for sample in range(first_sample, last_sample):
        for position in range(start, stop, POSITIONS):
            offsets, mask = _tile(sample, channel, position, channels, inner, LAST, POSITIONS)
            shifted = tl.where(mask, load(x + offsets, mask) - pivot, 0.0)
            factor = shifted if grad is None else load(grad + offsets, mask)
            sums += factor
            products += factor * shifted
    total, product = tl.sum(sums, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)
    row = channels.to(tl.int64)
    if grad is None:
        part = parts + slab * 4 * row + channel
        tl.store(part, pivot, exists)
        tl.store(part + row, total, exists)
        tl.store(part + 2 * row, product, exists)
        count = ((last_sample - first_sample) * (stop - start)).to(tl.float32)
        tl.store(part + 3 * row, count, exists)
    else:
        part = parts + slab * 2 * row + channel
        tl.store(part, (product - remainder * total) * scale, exists)
        tl.store(part + row, total, exists)


@kernel
def apply(
    grad: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    inverse_count: tl.float32,
    eps: tl.float32,
    sets: tl.int64,
    width: tl.int32,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    slab_samples: tl.int32,
    slab_tiles: tl.int32,
    inner_slabs: tl.int32,
    BATCH: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Write a slab of the output, or of the input's gradient. With g = dy * weight:

        forward, if `grad` is None:   y  = x_hat * weight + bias
        backward:                     dx = (g - mean(g) - x_hat * mean(g * x_hat)) * scale

    Both are (x - mean) * a + b, and backward adds dy * gain. The two rows of `sums`, times
    `inverse_count`, are each set's mean(g * x_hat) and mean(g). Batch norm's leave out the weight.
    """
    channels, inner = _sizes(channels, inner, LAST, VECTOR)
    _, channel, first_sample, last_sample, start, stop = _place(
        outer, channels, inner, slab_samples, slab_tiles, inner_slabs, CHANNELS, POSITIONS
    )
    exists, index = channel < channels, _set(first_sample, channel, channels, width, BATCH)
    mean, remainder, scale = load_statistics(statistics, sets, index, exists, eps)
    gain = load_or(weight, channel, exists, 1.0) * scale
    if grad is None:
        a, b = gain, load_or(bias, channel, exists, 0.0)
    else:
        factor = -inverse_count * (gain if BATCH else scale)
        slope, level = load(sums + index, exists), load(sums + sets + index, exists)
        a, b = slope * factor * scale, level * factor
    b -= remainder * a
    for sample in range(first_sample, last_sample):
        for position in range(start, stop, POSITIONS):
            offsets, mask = _tile(sample, channel, position, channels, inner, LAST, POSITIONS)
            y = (load(x + offsets, mask) - mean) * a + b
            if grad is not None:
                y += load(grad + offsets, mask) * gain
            tl.store(out + offsets, narrow(y, out.dtype.element_ty), mask)


@triton.jit
def _sizes(
    channels: tl.tensor, inner: tl.tensor, LAST: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    return channels * (VECTOR if LAST else 1), inner * (1 if LAST else VECTOR)


@triton.jit
def _place(
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    slab_samples: tl.tensor,
    slab_tiles: tl.tensor,
    inner_slabs: tl.tensor,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's slab, [CHANNELS, 1] channels, and sample and position ranges."""
    across = tl.cdiv(channels, CHANNELS)
    slab = tl.program_id(0) // across
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    sample = (slab // inner_slabs).to(tl.int64) * slab_samples
    start = (slab % inner_slabs).to(tl.int64) * slab_tiles * POSITIONS
    last_sample = tl.minimum(sample + slab_samples, outer)
    stop = tl.minimum(start + slab_tiles * POSITIONS, inner)
    return slab.to(tl.int64), channel[:, None], sample, last_sample, start, stop


@triton.jit
def _set(
    sample: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    BATCH: tl.constexpr,
) -> tl.tensor:
    return channel if BATCH else sample * (channels // width) + channel // width


@triton.jit
def _tile(
    sample: tl.tensor,
    channel: tl.tensor,
    start: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    LAST: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's offsets and its mask."""
    position = (start + tl.arange(0, POSITIONS).to(tl.int64))[None, :]
    within = position * channels + channel if LAST else channel * inner + position
    return sample * inner * channels + within, (channel < channels) & (position < inner)

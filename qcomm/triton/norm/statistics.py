"""Arithmetic on a norm's statistics (see `ref/norm.py`), and kernels that reduce partial sums.

Each program of the other norm kernels writes one *part*: a few fp32 rows of per-channel sums. Parts
are added in a fixed order, without atomics, so results are deterministic.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from qcomm.triton.floats import narrow, widen

CHANNELS_TO_ADD = tl.constexpr(32)  # channels per program of `add_parts`
_PARTS_AT_ONCE = tl.constexpr(64)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, never specialised on the value of an integer, so sizes may change freely."""
    parameters = inspect.signature(function).parameters.values()
    sizes = [each.name for each in parameters if each.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def load_or(
    table: tl.tensor, index: tl.tensor, mask: tl.tensor, default: tl.constexpr
) -> tl.tensor:
    """Load a weight or a bias, or return `default` if `table` is None."""
    if table is None:
        values = tl.full(index.shape, default, tl.float32)
    else:
        values = load(table + index, mask)
    return values


@triton.jit
def settle(pivot: tl.tensor, offset: tl.tensor, square: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return (mean, remainder, variance), given the means of (x - pivot) and of its square."""
    mean = (pivot + offset).to(tl.float32)
    variance = square - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    return mean, ((pivot - mean) + offset).to(tl.float32), variance.to(tl.float32)


@triton.jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    poison = variance - variance  # NaN if the variance is infinite, else 0
    return tl.div_rn(1.0 + poison, tl.sqrt_rn(variance + eps))


@triton.jit
def load_statistics(
    statistics: tl.tensor, sets: tl.tensor, index: tl.tensor, mask: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return (mean, remainder, scale), for x_hat = (x - mean - remainder) * scale."""
    entry = statistics + index
    variance = tl.load(entry + 2 * sets, mask, other=1.0)
    return load(entry, mask), load(entry + sets, mask), inverse_deviation(variance, eps)


@kernel
def merge_moments(
    parts: tl.tensor,
    statistics: tl.tensor,
    sets: tl.int64,
    groups: tl.int32,
    width: tl.int32,
    slabs: tl.int32,
) -> None:
    """mean = pivot + mean(x - pivot), variance = mean((x - pivot)**2) - mean(x - pivot)**2.

    Each program merges one set: `width` channels in its sample's `slabs` parts. A part's four rows
    are its own pivot, the sums of (x - pivot) and of its square, and their count. Every part's sums
    are shifted to the first part's pivot before they are added.
    """
    channels = (groups * width).to(tl.int64)
    first = parts + _first_entry(4, groups, width, slabs)
    pivot = tl.load(first).to(tl.float64)
    sums = tl.zeros([_PARTS_AT_ONCE], tl.float64)
    squares, counts = sums, sums
    for start in range(0, slabs * width, _PARTS_AT_ONCE):
        index = start + tl.arange(0, _PARTS_AT_ONCE)
        entry, mask = first + index // width * 4 * channels + index % width, index < slabs * width
        distance = load(entry, mask).to(tl.float64) - pivot
        total = load(entry + channels, mask).to(tl.float64)
        count = load(entry + 3 * channels, mask).to(tl.float64)
        moved = total + count * distance
        sums += moved
        squares += load(entry + 2 * channels, mask).to(tl.float64) + distance * (total + moved)
        counts += count
    inverse_count = 1.0 / tl.sum(counts)
    mean, remainder, variance = settle(
        pivot, tl.sum(sums) * inverse_count, tl.sum(squares) * inverse_count
    )
    target = statistics + tl.program_id(0)
    tl.store(target, mean)
    tl.store(target + sets, remainder)
    tl.store(target + 2 * sets, variance)


@kernel
def weigh_parts(
    parts: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    sets: tl.int64,
    groups: tl.int32,
    width: tl.int32,
    slabs: tl.int32,
) -> None:
    """slope = sum(weight * sum(dy * x_hat)) and level = sum(weight * sum(dy)), over a set.

    Each program takes one set. A part's two rows hold the inner sums. `sums` is [2, sets].
    """
    channels = (groups * width).to(tl.int64)
    first = parts + _first_entry(2, groups, width, slabs)
    slope = tl.zeros([_PARTS_AT_ONCE], tl.float32)
    level = slope
    for start in range(0, slabs * width, _PARTS_AT_ONCE):
        index = start + tl.arange(0, _PARTS_AT_ONCE)
        entry, mask = first + index // width * 2 * channels + index % width, index < slabs * width
        gain = load_or(weight, tl.program_id(0) % groups * width + index % width, mask, 1.0)
        slope += gain * load(entry, mask)
        level += gain * load(entry + channels, mask)
    tl.store(sums + tl.program_id(0), tl.sum(slope))
    tl.store(sums + sets + tl.program_id(0), tl.sum(level))


@triton.jit
def _first_entry(
    ROWS: tl.constexpr, groups: tl.tensor, width: tl.tensor, slabs: tl.tensor
) -> tl.tensor:
    sample, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    return (sample.to(tl.int64) * slabs * ROWS * groups + group) * width


@kernel
def add_parts(
    parts: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    channels: tl.int64,
) -> None:
    """Sum `parts`, [count, 2, channels], into `grad_weight` and `grad_bias`.

    `sums` gets an fp32 copy of both. Any of the three outputs may be None.
    """
    channel = tl.program_id(0).to(tl.int64) * CHANNELS_TO_ADD + tl.arange(0, CHANNELS_TO_ADD)
    weights = tl.zeros([_PARTS_AT_ONCE, CHANNELS_TO_ADD], tl.float32)
    biases = weights
    for start in range(0, count, _PARTS_AT_ONCE):
        part = (start + tl.arange(0, _PARTS_AT_ONCE))[:, None]
        entry = parts + part * (2 * channels) + channel[None, :]
        mask = (part < count) & (channel[None, :] < channels)
        weights += load(entry, mask)
        if grad_bias is not None or sums is not None:
            biases += load(entry + channels, mask)
    exists, product, total = channel < channels, tl.sum(weights, 0), tl.sum(biases, 0)
    if grad_weight is not None:
        store(grad_weight + channel, product, exists)
    if grad_bias is not None:
        store(grad_bias + channel, total, exists)
    if sums is not None:
        tl.store(sums + channel, product, exists)
        tl.store(sums + channels + channel, total, exists)

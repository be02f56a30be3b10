"""Staged kernels on per-channel vectors of any dtype, such as the running statistics."""

import torch

from qcomm.cpu.simd.floats import STORAGE, narrow, widen
from qcomm.cpu.simd.flow import Pointer, loop
from qcomm.cpu.simd.vector import F32, F64, Vector, constant


def gather(
    mean_dtype: torch.dtype,
    variance_dtype: torch.dtype,
    mean: Vector,
    variance: Vector,
    statistics: Vector,
    channels: Vector,
) -> None:
    """statistics = (mean, 0, variance)."""
    rows = Pointer(statistics, F32)
    for channel in loop(0, channels):
        rows.store(channel, _load(mean, mean_dtype, channel))
        rows.store(channels + channel, constant(0.0, F32))
        rows.store(2 * channels + channel, _load(variance, variance_dtype, channel))


def track(
    mean_dtype: torch.dtype,
    variance_dtype: torch.dtype,
    statistics: Vector,
    running_mean: Vector,
    running_var: Vector,
    channels: Vector,
    momentum: Vector,
    correction: Vector,
) -> None:
    """running += momentum * (batch - running), with the batch's variance made unbiased.

    `correction` is 1 / (count - 1). The update is in float64, so that a running value far above the
    batch's does not absorb it.
    """
    rows = Pointer(statistics, F32)
    for channel in loop(0, channels):
        mean, variance = (rows.load(row * channels + channel).to(F64) for row in (0, 2))
        for address, dtype, batch in (
            (running_mean, mean_dtype, mean),
            (running_var, variance_dtype, variance + variance * correction),
        ):
            running = _load(address, dtype, channel).to(F64)
            _store(address, dtype, channel, (running + (batch - running) * momentum).to(F32))


def add_parts(
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    parts: Vector,
    count: Vector,
    channels: Vector,
    grad_weight: Vector,
    grad_bias: Vector,
) -> None:
    """grad_weight, grad_bias = sum(parts), which is float64 [count, 2, channels].

    The first part is overwritten. Without a `bias_dtype` there is no grad_bias.
    """
    sums = Pointer(parts, F64)
    for part in loop(1, count):
        for index in loop(0, 2 * channels):
            sums.store(index, sums.load(index) + sums.load(part * 2 * channels + index))
    for row, (address, dtype) in enumerate([(grad_weight, weight_dtype), (grad_bias, bias_dtype)]):
        if dtype:
            for channel in loop(0, channels):
                _store(address, dtype, channel, sums.load(channels * row + channel).to(F32))


def _load(address: Vector, dtype: torch.dtype, channel: Vector) -> Vector:
    return widen(Pointer(address, STORAGE[dtype]).load(channel), dtype)


def _store(address: Vector, dtype: torch.dtype, channel: Vector, x: Vector) -> None:
    Pointer(address, STORAGE[dtype]).store(channel, narrow(x, dtype))

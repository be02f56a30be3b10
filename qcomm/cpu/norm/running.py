"""Staged kernels for one value of any dtype in each channel, such as a running statistic."""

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
    """running += momentum * (batch - running), where the batch's variance gains `correction`.

    That is 1 / (count - 1), which makes it unbiased. In float64, a running value far above the
    batch's does not swallow it.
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


def convert(dtype: torch.dtype, source: Vector, target: Vector, channels: Vector) -> None:
    """target = source, from fp32 to `dtype`."""
    for channel in loop(0, channels):
        _store(target, dtype, channel, Pointer(source, F32).load(channel))


def _load(address: Vector, dtype: torch.dtype, channel: Vector) -> Vector:
    return widen(Pointer(address, STORAGE[dtype]).load(channel), dtype)


def _store(address: Vector, dtype: torch.dtype, channel: Vector, x: Vector) -> None:
    Pointer(address, STORAGE[dtype]).store(channel, narrow(x, dtype))

"""Read and update batch norm's running statistics. `ref/norm.py` states the contract."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from qcomm.ref.norm_view import NormView
from qcomm.triton.norm.statistics import kernel, load, store
from qcomm.triton.norm.step import Step

_CHANNELS = tl.constexpr(128)  # per program: one for each thread of 4 warps


def plan_gather(mean: Tensor, variance: Tensor) -> Callable[..., None]:
    return _step(gather, mean.numel()).run


def plan_track(
    view: NormView, mean: Tensor, variance: Tensor, momentum: float | Tensor
) -> Callable[..., None]:
    correction = 1 / (view.set_size - 1)
    if isinstance(momentum, Tensor):
        return _step(track, view.channels, 0.0, correction).run
    step = _step(track, view.channels, float(momentum), correction)
    return lambda statistics, mean, variance, _: step.run(statistics, mean, variance, None)


def _step(body: object, channels: int, *numbers: float) -> Step:
    return Step(body, -(-channels // _CHANNELS.value), channels, *numbers, num_warps=4)


@kernel
def gather(mean: tl.tensor, variance: tl.tensor, statistics: tl.tensor, channels: tl.int64) -> None:
    """statistics = (mean, 0, variance)."""
    channel = tl.program_id(0).to(tl.int64) * _CHANNELS + tl.arange(0, _CHANNELS)
    exists = channel < channels
    tl.store(statistics + channel, load(mean + channel, exists), exists)
    tl.store(statistics + channels + channel, 0.0, exists)
    tl.store(statistics + 2 * channels + channel, load(variance + channel, exists), exists)


@kernel
def track(
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    stored_momentum: tl.tensor,
    channels: tl.int64,
    momentum: tl.float32,
    correction: tl.float32,
) -> None:
    """running += momentum * (batch - running), with the batch variance times 1 + `correction`.

    `correction` is 1 / (count - 1), Bessel's. `stored_momentum`, unless None, overrides `momentum`.
    The update is in float64, so that a much larger running value does not absorb the batch's.
    """
    channel = tl.program_id(0).to(tl.int64) * _CHANNELS + tl.arange(0, _CHANNELS)
    exists = channel < channels
    step = momentum if stored_momentum is None else tl.load(stored_momentum)
    mean = load(statistics + channel, exists).to(tl.float64)
    variance = load(statistics + 2 * channels + channel, exists).to(tl.float64)
    _move(running_mean + channel, mean, step, exists)
    _move(running_var + channel, variance + variance * correction, step, exists)


@triton.jit
def _move(pointers: tl.tensor, batch: tl.tensor, step: tl.tensor, mask: tl.tensor) -> None:
    running = load(pointers, mask).to(tl.float64)
    store(pointers, (running + (batch - running) * step).to(tl.float32), mask)

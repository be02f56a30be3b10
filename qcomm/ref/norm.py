"""The norms as plain torch operations: promote, compute, narrow. The other backends follow this.

    x_hat = (x - mean) / sqrt(variance + eps)          over each set of values
    y     = x_hat * weight + bias                      with one weight and bias for each channel

    grad_bias   = sum(dy)                              over each channel
    grad_weight = sum(dy * x_hat)
    grad_input  = (g - mean(g) - x_hat * mean(g * x_hat)) / sqrt(variance + eps),  g = dy * weight

RMS norm takes the mean of x, and with it mean(g), to be zero.

`statistics` is [3, sets]: the mean rounded to fp32, the remainder of that rounding, and the biased
variance. The second row keeps x_hat accurate however far the mean is from zero. An infinite
variance makes its set NaN, where the formula would give plausible zeros.

Every backend has `forward` and `backward`. They write into the caller's buffers, which are not
empty. `out`, `grad` and `grad_input` have the dtype and the dense layout of `x`, and the rest are
contiguous. `statistics` and `means` are fp32. In this backend alone, any tensor may be float64.

Every backend also has the four `plan_` functions, which choose kernels and sizes once, and keep no
tensor. The function that they return may be called repeatedly, if each argument stays None, or
keeps the shape, strides, dtype, device and address modulo 16 that it had at first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcomm.ref.norm_view import NormView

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
    """Write `statistics` if `measure`, or else read them. Then write `out`, if there is one.

    Only batch norm ever skips one of the two steps.
    """
    if measure:
        statistics.copy_(moments(x, view, statistics.dtype))
    if out is not None:
        out.copy_(normalize(x, view, weight, bias, eps, statistics))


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
    """Write `grad_input`, `grad_parameters` (the weight's, then the bias's), or both.

    For batch norm, `means` may supply mean(dy * x_hat) and mean(dy) as [2, channels]: they are
    zeros in inference, and span all ranks in a synced norm. RMS norm writes no bias gradient.
    """
    grad_weight, grad_bias = grad_parameters or (None, None)
    outputs = (grad_input, grad_weight, None if view.kind == "rms" else grad_bias)
    plan_backward(x, view, eps)(grad, x, weight, statistics, means, *outputs)


def plan_forward(x: Tensor, view: NormView, eps: float, measure: bool) -> Planned:
    """`forward`, as a function of (x, weight, bias, statistics, out)."""

    def run(x: Tensor, weight: Any, bias: Any, statistics: Tensor, out: Tensor | None) -> None:
        forward(x, view, weight, bias, eps, statistics, measure, out)

    return run


def plan_backward(x: Tensor, view: NormView, eps: float) -> Planned:
    """`backward`, taking (grad, x, weight, statistics, means, grad_input, grad_weight, grad_bias).

    `grad_bias` may always be None. It must be None for RMS norm, or if `grad_weight` is None.
    """

    def run(
        grad: Tensor, x: Tensor, weight: Any, statistics: Tensor, means: Any, *outputs: Any
    ) -> None:
        results = gradients(grad, x, view, weight, eps, statistics, means)
        for output, result in zip(outputs, results, strict=True):
            if output is not None:
                output.copy_(result.view_as(output))

    return run


def plan_gather(mean: Tensor, variance: Tensor) -> Planned:
    """`given`, as a function of (mean, variance, statistics), which writes `statistics`."""

    def run(mean: Tensor, variance: Tensor, statistics: Tensor) -> None:
        statistics.copy_(given(mean, variance, statistics.dtype))

    return run


def plan_track(view: NormView, mean: Tensor, variance: Tensor, momentum: float | Tensor) -> Planned:
    """`track`, as a function of (statistics, running_mean, running_var, momentum).

    A float `momentum` must not change between calls. In other backends a tensor is one fp32 value.
    """

    def run(statistics: Tensor, running_mean: Tensor, running_var: Tensor, momentum: Any) -> None:
        mean, _, variance = statistics.unbind()
        track(running_mean, running_var, mean, variance, view.set_size, momentum)

    return run


def given(mean: Tensor, variance: Tensor, dtype: torch.dtype) -> Tensor:
    """Build `statistics` from a known mean and variance."""
    rounded = mean.to(dtype)
    wider = mean.dtype.itemsize > dtype.itemsize
    remainder = (mean - rounded).to(dtype) if wider else torch.zeros_like(rounded)
    return torch.stack([row.flatten() for row in (rounded, remainder, variance.to(dtype))])


def track(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    variance: Tensor,
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Move the running statistics towards a batch's, rounding each to its own dtype once."""
    if (
        running_mean.dtype is running_var.dtype is mean.dtype
        and running_mean.dim() == running_var.dim() == 1
        and not (isinstance(momentum, Tensor) or isinstance(count, Tensor))
        and not torch.compiler.is_compiling()  # where `alpha` would fix the batch size
    ):
        running_mean.lerp_(mean, momentum)  # the usual case, in the fewest calls
        running_var.lerp_(variance, momentum).add_(variance, alpha=momentum / (count - 1))
        return
    for running, batch in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        dtype = torch.promote_types(running.dtype, batch.dtype)
        step = momentum.to(dtype) if isinstance(momentum, Tensor) else momentum
        moved = running.to(dtype).lerp(batch.to(dtype).view_as(running), step)
        if isinstance(count, Tensor):  # the count is zero if every rank's batch is empty
            moved = moved.where(count.view_as(running) > 0, running)
        running.copy_(moved)


def moments(x: Tensor, view: NormView, dtype: torch.dtype) -> Tensor:
    """Compute `statistics` in `dtype`. Differentiable, as `normalize` and `gradients` are."""
    values = _split(x, view).to(dtype)
    if view.kind == "rms":
        variance = _mean(values.square(), view)
        mean = remainder = torch.zeros_like(variance)
    else:
        rough = _mean(values, view)
        mean = (rough + _mean(values - rough, view)).detach()
        shifted = values - mean
        remainder = _mean(shifted, view)
        variance = _mean((shifted - remainder).square(), view)
    return torch.stack((mean, remainder, variance)).flatten(1)


def normalize(
    x: Tensor,
    view: NormView,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistics: Tensor,
) -> Tensor:
    y, _ = _standardize(x, view, eps, statistics)
    if weight is not None:
        y = y * _by_channel(weight, view, y.dtype)
    if bias is not None:
        y = y + _by_channel(bias, view, y.dtype)
    return y.to(x.dtype).reshape(x.shape)


def gradients(
    grad: Tensor,
    x: Tensor,
    view: NormView,
    weight: Tensor | None,
    eps: float,
    statistics: Tensor,
    means: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = statistics.dtype
    dy = _split(grad, view).to(dtype)
    x_hat, scale = _standardize(x, view, eps, statistics)
    gain = 1.0 if weight is None else _by_channel(weight, view, dtype)
    g = dy * gain
    if means is None:
        slope = _mean(g * x_hat, view)
        level = 0.0 if view.kind == "rms" else _mean(g, view)
    else:
        slope, level = (_by_channel(row, view, dtype) * gain for row in means)
    dx = ((g - level - x_hat * slope) * scale).to(x.dtype).reshape(x.shape)
    return dx, (dy * x_hat).sum(3).sum(0).flatten(), dy.sum(3).sum(0).flatten()


def _standardize(
    x: Tensor, view: NormView, eps: float, statistics: Tensor
) -> tuple[Tensor, Tensor]:
    outer = 1 if view.kind == "batch" else view.outer
    mean, remainder, variance = statistics.reshape(3, outer, view.groups, 1, 1)
    scale = (variance + eps).rsqrt().masked_fill(variance.isinf(), torch.nan)
    return (_split(x, view).to(statistics.dtype) - mean - remainder) * scale, scale


def _split(x: Tensor, view: NormView) -> Tensor:
    return x.reshape(view.outer, view.groups, _group_width(view), view.inner)


def _by_channel(parameter: Tensor, view: NormView, dtype: torch.dtype) -> Tensor:
    return parameter.to(dtype).reshape(view.groups, _group_width(view), 1)


def _group_width(view: NormView) -> int:
    return view.channels and view.channels // view.groups


def _mean(values: Tensor, view: NormView) -> Tensor:
    """Average each set one dimension at a time: over several, torch may not sum pairwise."""
    return values.mean(3, keepdim=True).mean(0 if view.kind == "batch" else 2, keepdim=True)

"""The norms as plain torch operations: promote, compute, narrow. The other back ends follow this.

    x_hat = (x - mean) / sqrt(variance + eps)          over each set of values
    y     = x_hat * weight + bias                      with one weight and bias for each channel

    grad_bias   = sum(dy)                              over each channel
    grad_weight = sum(dy * x_hat)
    grad_input  = (g - mean(g) - x_hat * mean(g * x_hat)) / sqrt(variance + eps),  g = dy * weight

RMS norm takes the mean of x, and with it mean(g), to be zero.

`statistics` is [3, sets]: the mean rounded to fp32, what that rounding left over, and the biased
variance. The second row keeps x_hat accurate however far the mean is from zero. An infinite
variance makes its set NaN, where the formula would give plausible zeros.

Every back end has `forward` and `backward`. They write into the caller's buffers, which are not
empty. `out`, `grad` and `grad_input` have the dtype and the dense layout of `x`, and the rest are
contiguous. `statistics`, `means` and the parameters' gradients are fp32, or float64 here alone.
"""

import torch
from torch import Tensor

from qcomm.norm_view import NormView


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

    Only batch norm goes without either half.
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
    zeros in inference, and span all ranks in a synced norm. RMS norm leaves the bias's unwritten.
    """
    dx, grad_weight, grad_bias = gradients(grad, x, view, weight, eps, statistics, means)
    if grad_input is not None:
        grad_input.copy_(dx)
    if grad_parameters is not None:
        for_weight, for_bias = grad_parameters
        for_weight.copy_(grad_weight)
        if view.kind != "rms":
            for_bias.copy_(grad_bias)


def moments(x: Tensor, view: NormView, dtype: torch.dtype) -> Tensor:
    """The statistics of `x`, computed in `dtype`. This and the next two are differentiable."""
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
    """One dimension at a time: over several, torch does not always sum pairwise."""
    return values.mean(3, keepdim=True).mean(0 if view.kind == "batch" else 2, keepdim=True)

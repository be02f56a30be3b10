"""Allocate a norm's results and call its back end, for tensors that `views.py` has checked.

Without `run`, only the allocation happens, which makes each function its own fake.
"""

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from qcomm import backends
from qcomm.norm import views
from qcomm.norm_view import NormView
from qcomm.ref import norm as ref

Gradients = tuple[Tensor, Tensor, Tensor]


def forward(
    run: bool,
    view: NormView,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the statistics, which are measured unless a mean and a variance are given."""
    x, dtype = views.dense(input, view), views.precision(input, weight, bias)
    out = torch.empty_like(x)
    if mean is None or variance is None:
        statistics = x.new_empty((3, view.sets), dtype=dtype)
    else:
        statistics = _given_statistics(mean, variance, dtype)
    if run:
        name = label(view.kind, "forward", weight, bias, variance)
        kernels, measure = _kernels(name, input, dtype), mean is None
        if x.numel():
            kernels.forward(x, view, _packed(weight), _packed(bias), eps, statistics, measure, out)
        elif measure:
            statistics.zero_()
    return out, statistics


def moments(run: bool, view: NormView, input: Tensor) -> Tensor:
    statistics = input.new_zeros((3, view.sets), dtype=views.precision(input))
    if run:
        kernels = _kernels(label(view.kind, "moments"), input, statistics.dtype)
        if input.numel():
            kernels.forward(views.dense(input, view), view, None, None, 0.0, statistics, True, None)
    return statistics


def backward(
    run: bool,
    view: NormView,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    output_mask: Sequence[bool],
    eps: float,
    means: Tensor | None = None,
) -> Gradients:
    for_input, for_parameters = output_mask
    x = views.dense(input, view)
    grad_input = torch.empty_like(x) if for_input else x.new_empty(0)
    grad_weight = statistics.new_empty(view.channels if for_parameters else 0)
    grad_bias = statistics.new_empty(view.channels if for_parameters and view.kind != "rms" else 0)
    if run:
        kernels = _kernels(label(view.kind, "backward", weight), input, statistics.dtype)
        if x.numel() and (for_input or for_parameters):
            outputs = (
                grad_input if for_input else None,
                (grad_weight, grad_bias) if for_parameters else None,
            )
            dy = views.dense(grad, view)
            kernels.backward(dy, x, view, _packed(weight), eps, statistics, means, *outputs)
        else:
            grad_weight.zero_()
            grad_bias.zero_()
    return grad_input, grad_weight, grad_bias


def differentiable_forward(
    view: NormView,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None,
    variance: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`forward` as the reference's torch operations, which transforms can see through."""
    if not torch.compiler.is_compiling():
        backends.log(label(view.kind, "forward", weight, bias, variance), "ref", input)
    dtype = views.precision(input, weight, bias)
    if mean is None or variance is None:
        statistics = ref.moments(input, view, dtype)
    else:
        statistics = _given_statistics(mean, variance, dtype)
    return ref.normalize(input, view, weight, bias, eps, statistics), statistics.detach()


def differentiable_backward(
    view: NormView,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    eps: float,
    means: Tensor | None,
) -> Gradients:
    """Likewise for `backward`. Measured statistics are measured again, to depend on the input."""
    backends.log(label(view.kind, "backward", weight), "ref", input)
    if means is None:
        statistics = ref.moments(input, view, statistics.dtype)
    return ref.gradients(grad, input, view, weight, eps, statistics, means)


def label(kind: str, direction: str, *tensors: Tensor | None) -> str:
    """What the log calls a norm of this weight, bias and variance. It adds the input's dtype."""
    return _label(kind, direction, *[None if t is None else t.dtype for t in tensors])


@functools.cache
def _label(kind: str, direction: str, *dtypes: torch.dtype | None) -> str:
    pairs = zip(("weight", "bias", "variance"), dtypes, strict=False)
    words = [f"{name}={str(dtype).removeprefix('torch.')}" for name, dtype in pairs if dtype]
    return " ".join([f"{kind}_norm", direction, *words])


def _given_statistics(mean: Tensor, variance: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = mean.to(dtype)
    wider = mean.dtype.itemsize > dtype.itemsize
    remainder = (mean - rounded).to(dtype) if wider else torch.zeros_like(rounded)
    return torch.stack([row.flatten() for row in (rounded, remainder, variance.to(dtype))])


def _kernels(name: str, input: Tensor, dtype: torch.dtype) -> ModuleType:
    return backends.kernels("norm", name, input, "ref" if dtype is torch.float64 else None)


def _packed(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()

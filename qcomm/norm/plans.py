"""Plan a norm's allocations and kernels, for tensors that `views.py` has checked.

Each `plan_` function logs the call that it is given, and returns a plan: a function that makes the
call. The launch cache reuses a plan for later calls, so it must not refer to this call's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.codec import backends
from qcomm.norm import views
from qcomm.ref import norm as ref
from qcomm.ref.norm_view import NormView

Gradients = tuple[Tensor, Tensor, Tensor]
ShapeAndDtype = tuple[Sequence[int], torch.dtype]


def plan_forward(
    view: NormView,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    momentum: float | Tensor | None = None,
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return `forward(input, weight, bias, mean, variance, momentum) -> (out, statistics)`.

    Only batch norm has the last three. With a `momentum`, `mean` and `variance` are moved towards
    the input's statistics. Without one, they are used in place of the input's.
    """
    dtype, measure = views.precision(input, weight, bias), mean is None or momentum is not None
    name = label(view.kind, "forward", weight, bias, None if measure else variance)
    kernels = _kernels(name, input, dtype)
    gather = track = None
    if mean is not None and variance is not None and input.numel():
        updater = kernels if _kernels_take_running(input, mean, variance, momentum) else ref
        if momentum is None:
            gather = updater.plan_gather(mean, variance)
        else:
            track = updater.plan_track(view, mean, variance, momentum)
    launch = kernels.plan_forward(input, view, eps, measure) if input.numel() else None
    copies = not (views.is_dense(input, view) and _are_contiguous(weight, bias))
    new_statistics = _allocator((3, view.sets), dtype, input.device)

    def forward(x: Tensor, weight: Any, bias: Any, *running: Any) -> tuple[Tensor, Tensor]:
        if copies:
            x, weight, bias = views.dense(x, view), _contiguous(weight), _contiguous(bias)
        out, statistics = torch.empty_like(x), new_statistics()
        if launch is None:
            return out, statistics.zero_() if measure else ref.given(running[0], running[1], dtype)
        if gather:
            gather(running[0], running[1], statistics)
        launch(x, weight, bias, statistics, out)
        if track:
            track(statistics, *running)
            _torch.tensors.mark_written(running[:2])
        return out, statistics

    return forward


def plan_moments(view: NormView, input: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `moments(input) -> statistics`."""
    dtype = views.precision(input)
    kernels = _kernels(label(view.kind, "moments"), input, dtype)
    launch = kernels.plan_forward(input, view, 0.0, True) if input.numel() else None
    new_statistics = _allocator((3, view.sets), dtype, input.device)

    def moments(x: Tensor) -> Tensor:
        statistics = new_statistics()
        if launch is None:
            return statistics.zero_()
        launch(views.dense(x, view), None, None, statistics, None)
        return statistics

    return moments


def plan_backward(
    view: NormView,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    eps: float,
    for_input: bool,
    like_weight: ShapeAndDtype | None,
    like_bias: ShapeAndDtype | None,
) -> Callable[..., tuple[Any, Any, Any]]:
    """Return `backward(grad, input, weight, statistics, means)`, which gives three gradients.

    The input's gradient is None unless `for_input`, and a parameter's is None unless its shape and
    dtype are given. `like_bias` requires `like_weight`.
    """
    kernels = _kernels(label(view.kind, "backward", weight), input, statistics.dtype)
    runs = input.numel() and (for_input or like_weight)
    launch = kernels.plan_backward(input, view, eps) if runs else None
    copies = not (
        views.is_dense(grad, view) and views.is_dense(input, view) and _are_contiguous(weight)
    )
    new_grad_weight, new_grad_bias = (
        like and _allocator(*like, input.device) for like in (like_weight, like_bias)
    )

    def backward(
        dy: Tensor, x: Tensor, weight: Any, statistics: Tensor, means: Tensor | None
    ) -> tuple[Any, Any, Any]:
        if copies:
            dy, x, weight = views.dense(dy, view), views.dense(x, view), _contiguous(weight)
        grad_input = torch.empty_like(x) if for_input else None
        grad_weight = new_grad_weight() if new_grad_weight else None
        grad_bias = new_grad_bias() if new_grad_bias else None
        if launch is None:
            return grad_input, _zeroed(grad_weight), _zeroed(grad_bias)
        launch(dy, x, weight, statistics, means, grad_input, grad_weight, grad_bias)
        return grad_input, grad_weight, grad_bias

    return backward


def differentiable_forward(
    view: NormView,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None,
    variance: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Run forward as the ref backend's torch operations, which transforms can differentiate."""
    if not torch.compiler.is_compiling():
        backends.log(label(view.kind, "forward", weight, bias, variance), "ref", input)
    dtype = views.precision(input, weight, bias)
    if mean is None or variance is None:
        statistics = ref.moments(input, view, dtype)
    else:
        statistics = ref.given(mean, variance, dtype)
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
    """Run backward as the ref backend's torch operations, for a second derivative.

    Statistics that came from the input are computed again, so that autograd sees that dependence.
    """
    backends.log(label(view.kind, "backward", weight), "ref", input)
    if means is None:
        statistics = ref.moments(input, view, statistics.dtype)
    return ref.gradients(grad, input, view, weight, eps, statistics, means)


def label(kind: str, direction: str, *tensors: Tensor | None) -> str:
    """Name a call for the log, with the dtypes of `tensors`: its weight, bias and variance."""
    return _label(kind, direction, *[None if t is None else t.dtype for t in tensors])


@functools.cache
def _label(kind: str, direction: str, *dtypes: torch.dtype | None) -> str:
    pairs = zip(("weight", "bias", "variance"), dtypes, strict=False)
    words = [f"{name}={str(dtype).removeprefix('torch.')}" for name, dtype in pairs if dtype]
    return " ".join([f"{kind}_norm", direction, *words])


def _kernels(name: str, input: Tensor, dtype: torch.dtype) -> ModuleType:
    return backends.kernels("norm", name, input, "ref" if dtype is torch.float64 else None)


def _kernels_take_running(input: Tensor, mean: Tensor, variance: Tensor, momentum: Any) -> bool:
    """Whether compiled kernels take these running statistics, and torch would not refuse them."""
    if not _are_contiguous(mean, variance) or views.precision(mean, variance) is torch.float64:
        return False
    if momentum is None:
        return True
    if mean.is_inference() or variance.is_inference():
        return False
    if isinstance(momentum, Tensor):
        traits = (momentum.shape, momentum.dtype, momentum.device)
        return traits == ((), torch.float32, input.device)
    return isinstance(momentum, (int, float))


def _allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    sizes: Any = shape or [()]  # torch parses separate sizes sooner than a tuple
    return functools.partial(torch.empty, *sizes, dtype=dtype, device=device)


def _are_contiguous(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def _contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.zero_()

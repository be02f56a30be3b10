"""The norm kernels as `torch.ops.qcomm.*`, with fakes and autograd. None modifies its arguments.

layer_norm(input, weight, bias, eps, normalized_shape, centered) -> (out, statistics)
    RMS norm if not `centered`.
group_norm(input, weight, bias, eps, num_groups) -> (out, statistics)
batch_norm(input, weight, bias, eps, mean, variance) -> (out, statistics)
    Training if `mean` and `variance` are None.
batch_norm_moments(input) -> statistics
<norm>_backward(grad, input, weight, statistics, output_mask, eps, ...)
    -> (grad_input, grad_weight, grad_bias)
    `output_mask` asks for the input's gradient and for the parameters', which are flat and have
    the statistics' dtype. One not asked for comes back empty. Batch norm's is for training
    unless it is given `means`.

`ref/norm.py` defines `statistics` and `means`. Compiled kernels trust their arguments, so
everything that bounds an access is checked here. An op's fake is the op without its kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qcomm import backends, checks, ops
from qcomm.norm import views
from qcomm.ref import norm as ref
from qcomm.ref.norm import View

Gradients = tuple[Tensor, Tensor, Tensor]


def label(kind: str, direction: str, **tensors: Tensor | None) -> str:
    """What a call is named in the log, which adds the input's dtype."""
    dtypes = (f"{name}={str(t.dtype)[6:]}" for name, t in tensors.items() if t is not None)
    return " ".join((f"{kind}_norm", direction, *dtypes))


def given_statistics(mean: Tensor, variance: Tensor, dtype: torch.dtype) -> Tensor:
    """Batch norm's `statistics` for a known mean and variance."""
    rounded = mean.to(dtype)
    wider = mean.dtype.itemsize > dtype.itemsize
    remainder = (mean - rounded).to(dtype) if wider else torch.zeros_like(rounded)
    return torch.stack([row.flatten() for row in (rounded, remainder, variance.to(dtype))])


def _kernels(name: str, input: Tensor, statistics: Tensor) -> Any:
    wide = statistics.dtype is torch.float64
    return backends.kernels("norm", name, input, "ref" if wide else None)


def _packed(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _forward(
    run: bool,
    view: View,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, dtype = views.dense(input, view), views.precision(input, weight, bias)
    out = torch.empty_like(x)
    if mean is None or variance is None:
        statistics = x.new_empty((3, view.sets), dtype=dtype)
    else:
        statistics = given_statistics(mean, variance, dtype)
    if run:
        name = label(view.kind, "forward", weight=weight, bias=bias, variance=variance)
        kernels, measure = _kernels(name, input, statistics), mean is None
        if x.numel():
            kernels.forward(x, view, _packed(weight), _packed(bias), eps, statistics, measure, out)
        elif measure:
            statistics.zero_()
    return out, statistics


def _backward(
    run: bool,
    view: View,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    output_mask: Sequence[bool],
    eps: float,
    means: Tensor | None = None,
) -> Gradients:
    checks.same_device("grad", grad, "input", input)
    if grad.shape != input.shape or grad.dtype is not input.dtype:
        raise ValueError(
            f"grad is {grad.dtype} of shape {tuple(grad.shape)}; pass one like input, which is "
            f"{input.dtype} of shape {tuple(input.shape)}"
        )
    views.check_table("statistics", statistics, (3, view.sets), input)
    if means is not None:
        views.check_table("means", means, (2, view.sets), input)
        means = means.to(statistics.dtype)
    for_input, for_parameters = output_mask
    x = views.dense(input, view)
    grad_input = torch.empty_like(x) if for_input else x.new_empty(0)
    grad_weight = statistics.new_empty(view.channels if for_parameters else 0)
    grad_bias = statistics.new_empty(view.channels if for_parameters and view.kind != "rms" else 0)
    if run:
        kernels = _kernels(label(view.kind, "backward", weight=weight), input, statistics)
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


def _layer_norm(
    run: bool,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    normalized_shape: Sequence[int],
    centered: bool,
) -> tuple[Tensor, Tensor]:
    view = views.of_rows(input, weight, bias, normalized_shape, centered)
    return _forward(run, view, input, weight, bias, eps)


def _group_norm(
    run: bool, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, groups: int
) -> tuple[Tensor, Tensor]:
    view = views.of_channels(input, groups, weight=weight, bias=bias)
    return _forward(run, view, input, weight, bias, eps)


def _batch_norm(
    run: bool,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None,
    variance: Tensor | None,
) -> tuple[Tensor, Tensor]:
    view = views.of_channels(input, None, weight=weight, bias=bias, mean=mean, variance=variance)
    if (mean is None) != (variance is None):
        raise ValueError("only one of mean and variance is given; pass both or neither")
    if mean is None:
        views.check_enough_values(view.set_size, input)
    return _forward(run, view, input, weight, bias, eps, mean, variance)


def _batch_norm_moments(run: bool, input: Tensor) -> Tensor:
    view = views.of_channels(input, None)
    statistics = input.new_zeros((3, view.sets), dtype=views.precision(input))
    if run:
        kernels = _kernels(label("batch", "moments"), input, statistics)
        if input.numel():
            kernels.forward(views.dense(input, view), view, None, None, 0.0, statistics, True, None)
    return statistics


def _layer_norm_backward(
    run: bool, grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    *shared, normalized_shape, centered = rest
    view = views.of_rows(input, weight, None, normalized_shape, centered)
    return _backward(run, view, grad, input, weight, *shared)


def _group_norm_backward(
    run: bool, grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    *shared, groups = rest
    view = views.of_channels(input, groups, weight=weight)
    return _backward(run, view, grad, input, weight, *shared)


def _batch_norm_backward(
    run: bool, grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    view = views.of_channels(input, None, weight=weight)
    if rest[-1] is None:  # no means
        views.check_enough_values(view.set_size, input)
    return _backward(run, view, grad, input, weight, *rest)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, ctx.eps, *options = inputs
    ctx.save_for_backward(input, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.bias_shape = None if bias is None else bias.shape
    ctx.options = options


def _save_batch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    if any(ctx.needs_input_grad[4:6]):
        raise ValueError("mean or variance requires grad, but batch norm has none; detach it")
    _save(ctx, inputs[:4], output)
    ctx.training = inputs[4] is None


def _layer_norm_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:
    def view(input: Tensor) -> View:
        return views.of_rows(input, None, None, *ctx.options)

    return *_gradients(ctx, grad, layer_norm_backward, view), None, None, None


def _group_norm_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:
    def view(input: Tensor) -> View:
        return views.of_channels(input, *ctx.options)

    return *_gradients(ctx, grad, group_norm_backward, view), None, None


def _batch_norm_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:
    def op(grad: Tensor, input: Tensor, weight: Tensor, statistics: Tensor, *rest: Any) -> Any:
        means = None if ctx.training else statistics.new_zeros((2, statistics.shape[1]))
        return batch_norm_backward(grad, input, weight, statistics, *rest, means)

    view = functools.partial(views.of_channels, groups=None)
    return *_gradients(ctx, grad, op, view, ctx.training), None, None, None


def _gradients(
    ctx: Any,
    grad: Tensor | None,
    op: Callable[..., Gradients],
    view: Callable[[Tensor], View],
    measured: bool = True,
) -> Sequence[Tensor | None]:
    """Gradients for the input, weight and bias. Autograd narrows each to its tensor's dtype."""
    if grad is None:
        return None, None, None
    input, weight, statistics = ctx.saved_tensors
    needs = ctx.needs_input_grad
    if torch.is_grad_enabled():
        grads = _differentiable(grad, input, view(input), weight, ctx.eps, statistics, measured)
    else:
        mask = (needs[0], needs[1] or needs[2])
        grads = op(grad, input, weight, statistics, mask, ctx.eps, *ctx.options)
    return (
        grads[0] if needs[0] else None,
        _shaped(grads[1], weight.shape) if needs[1] else None,
        _shaped(grads[2], ctx.bias_shape) if needs[2] else None,
    )


def _shaped(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat if len(shape) == 1 else flat.reshape(shape)


def _differentiable(
    grad: Tensor,
    input: Tensor,
    view: View,
    weight: Tensor | None,
    eps: float,
    statistics: Tensor,
    measured: bool,
) -> Gradients:
    """Backward under `create_graph`: the reference's, with statistics that depend on the input."""
    backends.log(label(view.kind, "backward", weight=weight), "ref", input)
    if measured:
        statistics = ref.moments(input, view, statistics.dtype)
    means = None if measured else statistics.new_zeros((2, view.sets))
    return ref.gradients(grad, input, view, weight, eps, statistics, means)


def _no_gradient(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "this qcomm op has no derivative; differentiate the functions of qcomm.norm instead"
    )


def register(
    schema: str,
    op: Callable[..., Any],
    gradients: Callable[..., Any] = _no_gradient,
    save: Callable[..., None] | None = None,
) -> Any:
    """Define an op whose first argument says whether this is the real one and not its fake."""
    real, fake = functools.partial(op, True), functools.partial(op, False)
    overload = ops.register(schema, real, fake, torch.Tag.needs_exact_strides)
    torch.library.register_autograd(overload, gradients, setup_context=save, lib=ops.library)
    return overload


_FORWARD = "(Tensor input, Tensor? weight, Tensor? bias, float eps, {}) -> (Tensor, Tensor)"
_BACKWARD = (
    "_backward(Tensor grad, Tensor input, Tensor? weight, Tensor statistics, bool[2] output_mask, "
    "float eps, {}) -> (Tensor, Tensor, Tensor)"
)
_ROWS, _GROUPS = "SymInt[] normalized_shape, bool centered", "SymInt num_groups"

layer_norm = register(
    "layer_norm" + _FORWARD.format(_ROWS), _layer_norm, _layer_norm_gradients, _save
)
group_norm = register(
    "group_norm" + _FORWARD.format(_GROUPS), _group_norm, _group_norm_gradients, _save
)
batch_norm = register(
    "batch_norm" + _FORWARD.format("Tensor? mean, Tensor? variance"),
    _batch_norm,
    _batch_norm_gradients,
    _save_batch,
)
batch_norm_moments = register("batch_norm_moments(Tensor input) -> Tensor", _batch_norm_moments)
layer_norm_backward = register("layer_norm" + _BACKWARD.format(_ROWS), _layer_norm_backward)
group_norm_backward = register("group_norm" + _BACKWARD.format(_GROUPS), _group_norm_backward)
batch_norm_backward = register(
    "batch_norm" + _BACKWARD.format("Tensor? means"), _batch_norm_backward
)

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
everything that bounds an access is checked here. The functions come in through `normalize`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qcomm import _torch, checks, ops
from qcomm.norm import calls, views
from qcomm.norm_view import NormView


def normalize(
    view: NormView,
    options: tuple[Any, ...],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Run the forward op for checked tensors. `options` are its arguments after `eps`.

    Two trips through the dispatcher cost more than a small norm, so plain tensors in eager mode
    go round it. `torch.func` and forward-mode AD get the reference: an op would drop tangents.
    """
    given = options if view.kind == "batch" else (None, None)
    if _torch.under_transform():
        return calls.differentiable_forward(view, input, weight, bias, eps, *given)
    if not ops.are_plain(input, weight, bias, *given):
        op = {"batch": batch_norm, "group": group_norm}.get(view.kind, layer_norm)
        return op(input, weight, bias, eps, *options)
    if not hasattr(eps, "__float__"):
        raise TypeError(f"eps={eps!r} is not a number; pass a float")
    eps = float(eps)
    if torch.is_grad_enabled():
        return QcommNorm.apply(input, weight, bias, eps, view, options, given)
    return calls.forward(True, view, input, weight, bias, eps, *given)


class QcommNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, eps, view, options, given = arguments
        output = calls.forward(True, view, input, weight, bias, eps, *given)
        _save(ctx, view, (input, weight, bias, eps, *options), output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *grads)


def _save(ctx: Any, view: NormView, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, ctx.eps, *options = inputs
    _, statistics = output
    ctx.save_for_backward(input, weight, statistics)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)
    ctx.view, ctx.bias_shape = view, None if bias is None else bias.shape
    ctx.in_inference = view.kind == "batch" and options[0] is not None
    ctx.options = None if view.kind == "batch" else options


def _gradients(ctx: Any, grad: Tensor | None, _: Any = None) -> tuple[Tensor | None, ...]:
    """Gradients for the input, weight and bias. Autograd narrows each to its tensor's dtype."""
    for_input, for_weight, for_bias, *others = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    view = ctx.view
    input, weight, statistics = ctx.saved_tensors
    tensors, mask = (grad, input, weight, statistics), (for_input, for_weight or for_bias)
    means = statistics.new_zeros((2, view.sets)) if ctx.in_inference else None
    if torch.is_grad_enabled():  # create_graph=True
        grads = calls.differentiable_backward(view, *tensors, ctx.eps, means)
    elif ops.are_plain(*tensors):
        _check_backward(view, *tensors)  # a saved tensor's data can be swapped
        grads = calls.backward(True, view, *tensors, mask, ctx.eps, means)
    elif view.kind == "batch":
        grads = batch_norm_backward(*tensors, mask, ctx.eps, means)
    else:
        op = group_norm_backward if view.kind == "group" else layer_norm_backward
        grads = op(*tensors, mask, ctx.eps, *ctx.options)
    grad_input, grad_weight, grad_bias = grads
    return (
        grad_input if for_input else None,
        _shaped(grad_weight, weight.shape) if for_weight else None,
        _shaped(grad_bias, ctx.bias_shape) if for_bias else None,
        *(None,) * len(others),
    )


def _shaped(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat if len(shape) == 1 else flat.reshape(shape)


def _group_view(input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int) -> NormView:
    return views.of_channels(input, groups, weight=weight, bias=bias)


def _batch_view(input: Tensor, weight: Tensor | None, bias: Tensor | None, *given: Any) -> NormView:
    """`given` is the forward op's mean and variance, or the backward op's means."""
    known = dict(zip(("mean", "variance"), given, strict=True)) if len(given) == 2 else {}
    view = views.of_channels(input, None, weight=weight, bias=bias, **known)
    if (given[0] is None) != (given[-1] is None):
        raise ValueError("only one of mean and variance is given; pass both or neither")
    if given[0] is None:
        views.check_enough_values(view.set_size, input)
    return view


def _check_backward(
    view: NormView, grad: Tensor, input: Tensor, weight: Tensor | None, statistics: Tensor
) -> None:
    if weight is not None and (weight.numel() != view.channels or weight.device != input.device):
        raise ValueError(
            f"weight now has {weight.numel()} values on {weight.device}; leave it unchanged "
            "between forward and backward"
        )
    checks.same_device("grad", grad, "input", input)
    if grad.shape != input.shape or grad.dtype is not input.dtype:
        raise ValueError(
            f"grad is {grad.dtype} of shape {tuple(grad.shape)}; pass one like input, which is "
            f"{input.dtype} of shape {tuple(input.shape)}"
        )
    views.check_table("statistics", statistics, (3, view.sets), input)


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


def _register_pair(
    name: str, view_of: Callable[..., NormView], options: str, backward_options: str = ""
) -> tuple[Any, Any]:
    """Define a norm's two ops. `view_of` checks the input, weight, bias and options."""

    def forward(run: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, eps, *rest = arguments
        view = view_of(input, weight, bias, *rest)
        given = rest if view.kind == "batch" else ()
        return calls.forward(run, view, input, weight, bias, eps, *given)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        if any(ctx.needs_input_grad[4:]):
            raise ValueError("mean or variance requires grad, but batch norm gives none; detach it")
        _save(ctx, view_of(*inputs[:3], *inputs[4:]), inputs, output)

    def backward(run: bool, *arguments: Any) -> Sequence[Tensor]:
        grad, input, weight, statistics, mask, eps, *rest = arguments
        view = view_of(input, weight, None, *rest)
        _check_backward(view, grad, input, weight, statistics)
        means = rest[0] if view.kind == "batch" else None
        if means is not None:
            views.check_table("means", means, (2, view.sets), input)
            means = means.to(statistics.dtype)
        return calls.backward(run, view, grad, input, weight, statistics, mask, eps, means)

    forward_schema = (
        f"{name}(Tensor input, Tensor? weight, Tensor? bias, float eps, {options})"
        " -> (Tensor, Tensor)"
    )
    backward_schema = (
        f"{name}_backward(Tensor grad, Tensor input, Tensor? weight, Tensor statistics, "
        f"bool[2] output_mask, float eps, {backward_options or options})"
        " -> (Tensor, Tensor, Tensor)"
    )
    return register(forward_schema, forward, _gradients, save), register(backward_schema, backward)


layer_norm, layer_norm_backward = _register_pair(
    "layer_norm", views.of_rows, "SymInt[] normalized_shape, bool centered"
)
group_norm, group_norm_backward = _register_pair("group_norm", _group_view, "SymInt num_groups")
batch_norm, batch_norm_backward = _register_pair(
    "batch_norm", _batch_view, "Tensor? mean, Tensor? variance", "Tensor? means"
)
batch_norm_moments = register(
    "batch_norm_moments(Tensor input) -> Tensor",
    lambda run, input: calls.moments(run, views.of_channels(input, None), input),
)

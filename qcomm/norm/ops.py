"""The norm kernels as `torch.ops.qcomm.*`, with fakes and autograd. None modifies its arguments.

layer_norm(input, weight, bias, eps, normalized_shape, centered) -> (out, statistics)
    RMS norm if not `centered`.
group_norm(input, weight, bias, eps, num_groups) -> (out, statistics)
batch_norm(input, weight, bias, eps, mean, variance) -> (out, statistics)
    Training if `mean` and `variance` are None.
batch_norm_moments(input) -> statistics
<norm>_backward(grad, input, weight, statistics, output_mask, eps, ...)
    -> (grad_input, grad_weight, grad_bias)
    The two flags of `output_mask` ask for the input's gradient and for the parameters' gradients.
    The latter are flat and have the statistics' dtype. A gradient not asked for comes back empty.
    Batch norm's backward differentiates through the statistics, unless it is given `means`.

`ref/norm.py` defines `statistics` and `means`. Compiled kernels trust their arguments, so
everything that bounds an access is checked before it is planned. `functional.py` calls
`normalize`, or `run` if the launch cache has a plan for the call.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.codec import launches, ops
from qcomm.norm import plans, views
from qcomm.ref import norm as ref
from qcomm.ref.norm_view import NormView


class _Spec(NamedTuple):
    """What backward needs to know of a forward call, besides its saved tensors."""

    view: NormView
    eps: float
    options: tuple[Any, ...]  # the arguments after `eps` of layer or group norm's op
    in_inference: bool  # batch norm was given its mean and variance
    like_weight: plans.ShapeAndDtype | None
    like_bias: plans.ShapeAndDtype | None


class Plan(NamedTuple):
    """A forward call, as the launch cache holds it for the functions in `functional.py`."""

    norm: _Spec
    forward: Callable[..., tuple[Tensor, Tensor]]


def normalize(
    miss: launches.Miss,
    view: NormView,
    options: tuple[Any, ...],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *running: Any,
) -> Tensor:
    """Run a norm of checked tensors. `options` are its op's arguments after `eps`.

    `running` is batch norm's mean, variance and momentum, as `plans.plan_forward` takes them.

    Two trips through the dispatcher cost more than a small norm, so plain tensors in eager mode
    bypass it. `torch.func` and forward-mode AD run the ref backend, as an op would drop tangents.
    """
    if _torch.tensors.under_transform():
        given = options if view.kind == "batch" else (None, None)
        out, statistics = plans.differentiable_forward(view, input, weight, bias, eps, *given)
    elif not ops.are_plain(input, weight, bias, *[t for t in running if isinstance(t, Tensor)]):
        op = {"batch": batch_norm, "group": group_norm}.get(view.kind, layer_norm)
        out, statistics = op(input, weight, bias, eps, *options)
    else:
        if not hasattr(eps, "__float__"):
            raise TypeError(f"eps={eps!r} is not a number; pass a float")
        norm = _describe(view, weight, bias, float(eps), options)
        plan = Plan(norm, plans.plan_forward(view, input, weight, bias, norm.eps, *running))
        return run(launches.keep(miss, plan), input, weight, bias, *running)
    if running and running[0] is not None and running[2] is not None and view.set_size:
        running_mean, running_var, momentum = running
        mean, _, variance = statistics.unbind()
        ref.track(running_mean, running_var, mean, variance, view.set_size, momentum)
    return out


def run(plan: Plan, input: Tensor, weight: Any, bias: Any, *running: Any) -> Tensor:
    """Run a planned norm, and record it for autograd if grad mode is on."""
    if torch.is_grad_enabled():
        return _torch.tensors.bare_apply(QcommNorm)(input, weight, bias, (plan, running))
    return plan.forward(input, weight, bias, *running)[0]


class QcommNorm(torch.autograd.Function):
    """Autograd for a planned norm. The profiler shows this class's name."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, rest: Any) -> Tensor:
        (ctx.norm, forward), running = rest
        out, statistics = forward(input, weight, bias, *running)
        ctx.save_for_backward(input, weight, statistics)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad)


def _describe(view: NormView, weight: Any, bias: Any, eps: float, options: Any) -> _Spec:
    likes = [None if each is None else (each.shape, each.dtype) for each in (weight, bias)]
    if view.kind == "batch":
        return _Spec(view, eps, (), options[0] is not None, *likes)
    fixed = tuple(options) if view.kind == "group" else (tuple(options[0]), options[1])
    return _Spec(view, eps, fixed, False, *likes)


def _gradients(ctx: Any, grad: Tensor | None, _: Any = None) -> tuple[Tensor | None, ...]:
    """Return gradients for the input, weight and bias. Autograd casts each to its input's dtype."""
    norm, needs = ctx.norm, ctx.needs_input_grad
    others = (None,) * (len(needs) - 3)
    if grad is None:
        return None, None, None, *others
    input, weight, statistics = ctx.saved_tensors
    tensors = (grad, input, weight, statistics)
    means = statistics.new_zeros((2, norm.view.sets)) if norm.in_inference else None
    if torch.is_grad_enabled():  # create_graph=True
        flat = plans.differentiable_backward(norm.view, *tensors, norm.eps, means)
    else:
        backward, miss = launches.look_up((norm, needs), tensors)
        if backward is None and ops.are_plain(*tensors):
            backward = launches.keep(miss, _plan_gradients(norm, needs, *tensors))
        if backward:
            grad_input, grad_weight, grad_bias = backward(*tensors, means)
            return grad_input, grad_weight if needs[1] else None, grad_bias, *others
        arguments = (*tensors, (needs[0], needs[1] or needs[2]), norm.eps)
        if norm.view.kind == "batch":
            flat = batch_norm_backward(*arguments, means)
        else:
            op = group_norm_backward if norm.view.kind == "group" else layer_norm_backward
            flat = op(*arguments, *norm.options)
    return (
        flat[0] if needs[0] else None,
        _shaped(flat[1], weight.shape) if needs[1] else None,
        _shaped(flat[2], norm.like_bias[0]) if needs[2] else None,
        *others,
    )


def _plan_gradients(
    norm: _Spec, needs: Any, grad: Tensor, input: Tensor, weight: Any, statistics: Tensor
) -> Callable[..., Any]:
    tensors = (grad, input, weight, statistics)
    views.check_backward(norm.view, *tensors)
    like_bias = norm.like_bias if needs[2] else None
    # The kernels give the bias's gradient only together with the weight's.
    like_weight = norm.like_weight if needs[1] else like_bias
    return plans.plan_backward(norm.view, *tensors, norm.eps, needs[0], like_weight, like_bias)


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
    """Define an op and its fake from one function, whose extra first argument is `is_real`."""
    real, fake = functools.partial(op, True), functools.partial(op, False)
    overload = ops.register(schema, real, fake, torch.Tag.needs_exact_strides)
    torch.library.register_autograd(overload, gradients, setup_context=save, lib=ops.library)
    return overload


def _tensors_and_options(name: str, rest: list[Any]) -> tuple[Any, Any]:
    """Split an op's arguments after `eps` into tensors and hashable options."""
    if name == "batch_norm":
        return rest, ()
    return (), (tuple(rest[0]), rest[1]) if name == "layer_norm" else rest


def _moments(is_real: bool, input: Tensor) -> Tensor:
    plan, miss = launches.look_up(("moments",), (input,)) if is_real else (None, None)
    if plan is None:
        view = views.of_channels(input, None)
        if not is_real:
            return input.new_empty((3, view.sets), dtype=views.precision(input))
        plan = launches.keep(miss, plans.plan_moments(view, input))
    return plan(input)


def _register_pair(
    name: str, view_of: Callable[..., NormView], options: str, backward_options: str = ""
) -> tuple[Any, Any]:
    """Define a norm's forward and backward ops. `view_of` checks their arguments."""

    def forward(is_real: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, eps, *rest = arguments
        given, fixed = _tensors_and_options(name, rest)
        tensors = (input, weight, bias, *given)
        plan, miss = (
            launches.look_up(("op", name, eps, *fixed), tensors) if is_real else (None, None)
        )
        if plan is None:
            view = view_of(input, weight, bias, *rest)
            if not is_real:
                dtype = views.precision(input, weight, bias)
                x = views.dense(input, view)
                return torch.empty_like(x), x.new_empty((3, view.sets), dtype=dtype)
            plan = launches.keep(miss, plans.plan_forward(view, input, weight, bias, eps, *given))
        return plan(*tensors)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        if any(ctx.needs_input_grad[4:]):
            raise ValueError("mean or variance requires grad, but batch norm gives none; detach it")
        input, weight, bias, eps, *rest = inputs
        ctx.norm = _describe(view_of(input, weight, bias, *rest), weight, bias, eps, rest)
        ctx.save_for_backward(input, weight, output[1])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def backward(is_real: bool, *arguments: Any) -> tuple[Tensor, ...]:
        grad, input, weight, statistics, (for_input, for_parameters), eps, *rest = arguments
        given, fixed = _tensors_and_options(name, rest)
        tensors, means = (grad, input, weight, statistics), given[0] if given else None
        options = ("backward op", name, for_input, for_parameters, eps, *fixed)
        plan, miss = launches.look_up(options, (*tensors, means)) if is_real else (None, None)
        if plan is None:
            view = view_of(input, weight, None, *rest)
            views.check_backward(view, *tensors)
            if means is not None:
                views.check_table("means", means, (2, view.sets), input)
            flat = ((view.channels,), statistics.dtype) if for_parameters else None
            likes = (flat, None if view.kind == "rms" else flat)
            if not is_real:
                x = views.dense(input, view)
                grads = [statistics.new_empty(like[0] if like else 0) for like in likes]
                return torch.empty_like(x) if for_input else x.new_empty(0), *grads
            plan = launches.keep(miss, plans.plan_backward(view, *tensors, eps, for_input, *likes))
        grad_input, *grads = plan(*tensors, None if means is None else means.to(statistics.dtype))
        grads = [statistics.new_empty(0) if each is None else each for each in grads]
        return input.new_empty(0) if grad_input is None else grad_input, *grads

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
batch_norm_moments = register("batch_norm_moments(Tensor input) -> Tensor", _moments)

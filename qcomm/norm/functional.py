"""The norms with `torch.nn.functional`'s signatures.

Each promotes its input to fp32, uses its parameters at full precision, and narrows once, to the
input's dtype. Any pairing of fp32, fp16, bf16 and float64 works, and autocast changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qcomm import _torch, checks
from qcomm.codec import launches
from qcomm.norm import encoder, native, ops, views


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of (batch, channels, ...). The output keeps the input's layout.

    Training uses the batch's statistics and moves the running ones, if given, towards them by
    `momentum`. It refuses exactly one value per channel, and an empty batch moves nothing.
    Inference uses the running statistics.

    Raises:
        TypeError: an argument is not a dense float tensor, or `momentum` is None.
        ValueError: shapes or devices do not fit each other; training has one value per channel; a
            running statistic is missing or requires grad; or `eps` is negative, or zero in
            training.
        RuntimeError: each of those is also this, where torch raises it.
    """
    state = (running_mean, running_var, momentum if training else None)
    # A momentum in a tensor may change between calls, so it counts as a tensor, not an option.
    fixed, stored = ("stored", momentum) if isinstance(momentum, Tensor) else (momentum, None)
    key = ("batch", training, fixed, eps, torch.is_grad_enabled())
    plan, miss = launches.look_up(key, (input, weight, bias, running_mean, running_var, stored))
    if plan and not _torch.tensors.under_transform() and not native.takes_nhwc(plan.norm.view):
        return ops.run(plan, input, weight, bias, *state)
    check_batch_options(running_mean, running_var, training, momentum, eps)
    running = {"running_mean": running_mean, "running_var": running_var}
    parameters = {"weight": weight, "bias": bias, **running}
    try:
        view = views.of_channels(input, None, **parameters)
    except ValueError:
        if input.numel():
            raise
        return _normalize_empty(input, weight, bias)
    if training:
        views.check_enough_values(view.set_size, input)
    if native.is_wanted_for_batch_norm(input, view):
        options = {"training": training, "momentum": float(momentum), "eps": eps}
        written = tuple(running) if training else ()
        return native.call("batch", F.batch_norm, input, parameters, written, **options)
    given = (None, None) if training else (running_mean, running_var)
    return ops.normalize(miss, view, given, input, weight, bias, eps, *state)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over the last dimensions, whose sizes are `normalized_shape`.

    Raises:
        TypeError: an argument is not a dense float tensor, or `normalized_shape` is not a sequence.
        ValueError: shapes or devices do not fit each other.
        RuntimeError: each of those is also this, where torch raises it.
    """
    plan, miss = launches.look_up(
        ("layer", _hashable(normalized_shape), eps), (input, weight, bias)
    )
    if plan and not _torch.tensors.under_transform():
        return ops.run(plan, input, weight, bias)
    if native.is_wanted(input):
        parameters = {"weight": weight, "bias": bias}
        shape = normalized_shape
        if input.is_nested and input.layout is torch.strided and input.size(0):
            return encoder.normalize_nested(
                lambda x: layer_norm(x, shape, weight, bias, eps), input, shape
            )
        return native.call(
            "layer", F.layer_norm, input, parameters, normalized_shape=shape, eps=eps
        )
    return _row_norm(miss, input, normalized_shape, weight, bias, eps, centered=True)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last dimensions.

    As in torch, `eps` defaults to the machine epsilon of fp32, or of float64 for float64 input.

    Raises:
        TypeError: an argument is not a dense float tensor, or `normalized_shape` is not a sequence.
        ValueError: shapes or devices do not fit each other.
        RuntimeError: each of those is also this, where torch raises it.
    """
    plan, miss = launches.look_up(("rms", _hashable(normalized_shape), eps), (input, weight))
    if plan and not _torch.tensors.under_transform():
        return ops.run(plan, input, weight, None)
    if isinstance(input, Tensor) and input.is_complex():
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    if native.is_wanted(input):
        parameters, shape = {"weight": weight}, normalized_shape
        return native.call("rms", F.rms_norm, input, parameters, normalized_shape=shape, eps=eps)
    if eps is None:
        checks.floating("input", input)
        eps = torch.finfo(views.precision(input)).eps
    return _row_norm(miss, input, normalized_shape, weight, None, eps, centered=False)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each sample's groups of channels. The output keeps the input's layout.

    Raises:
        TypeError: an argument is not a dense float tensor, or `num_groups` is not an integer.
        ValueError: shapes or devices do not fit each other, `num_groups` does not divide the
            channels, or a lone sample has one value in each group.
        RuntimeError: each of those is also this, where torch raises it.
    """
    if not hasattr(num_groups, "__index__") or isinstance(num_groups, bool):
        raise TypeError(f"num_groups must be an integer, not {num_groups!r}")
    num_groups = int(num_groups)
    plan, miss = launches.look_up(("group", num_groups, eps), (input, weight, bias))
    if plan and not _torch.tensors.under_transform():
        return ops.run(plan, input, weight, bias)
    parameters = {"weight": weight, "bias": bias}
    view = views.of_channels(input, num_groups, **parameters)
    if view.outer * view.set_size == 1:  # torch refuses a lone value per group too
        views.check_enough_values(1, input)
    if native.is_wanted(input):
        return native.call("group", F.group_norm, input, parameters, num_groups=num_groups, eps=eps)
    return ops.normalize(miss, view, (num_groups,), input, weight, bias, eps)


def check_batch_options(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> None:
    """Refuse running statistics, a `momentum` or an `eps` that batch norm cannot use."""
    if (running_mean is None) != (running_var is None):
        raise checks.RuntimeValueError(
            "only one of running_mean and running_var is given; pass both or neither"
        )
    if running_mean is None and not training:
        raise checks.RuntimeValueError(
            "running_mean and running_var are None; pass them, or training=True"
        )
    for name, value in (("running_mean", running_mean), ("running_var", running_var)):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise checks.RuntimeValueError(
                f"{name} requires grad, but batch norm gives it none; detach it"
            )
    if momentum is None:
        raise TypeError("momentum=None is for the modules only; pass a number")
    if eps < 0 or (training and eps == 0):
        needed = "positive during training" if training else "non-negative"
        raise ValueError(f"batch_norm eps must be {needed}, but got {eps}")


def _normalize_empty(input: Tensor, *parameters: Tensor | None) -> Tensor:
    """Normalize an empty input of any shape, with zero gradients, as torch's batch norm does."""
    zeros = (parameter.flatten()[:0].sum() for parameter in parameters if parameter is not None)
    return sum(zeros, input.clone()).to(input.dtype)


def _hashable(shape: Any) -> Any:
    return tuple(shape) if isinstance(shape, list) else shape


def _row_norm(
    miss: launches.Miss,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
) -> Tensor:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"normalized_shape={shape!r} is not a sequence; pass one such as (768,)")
    view = views.of_rows(input, weight, bias, shape, centered)
    return ops.normalize(miss, view, (shape, centered), input, weight, bias, eps)

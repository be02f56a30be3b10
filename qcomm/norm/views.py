"""Check a norm's tensors against each other, and say how the kernels see its input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qcomm import checks
from qcomm.ref.norm_view import NormView


def of_rows(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], centered: bool
) -> NormView:
    """Check layer norm's tensors, or RMS norm's if not `centered`, and return the view."""
    checks.floating("input", input)
    shape = tuple(shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise checks.RuntimeValueError(
            f"normalized_shape={shape} is not the end of input's shape {tuple(input.shape)}; "
            "pass the sizes of its last one or more dimensions"
        )
    if bias is not None and not centered:
        raise ValueError("bias is given, but RMS norm has none; pass None")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            _check_parameter(name, value, input)
            if value.shape != shape:
                raise checks.RuntimeValueError(
                    f"{name} has shape {tuple(value.shape)}; pass one of normalized_shape={shape}"
                )
    rows, width = math.prod(input.shape[: -len(shape)]), math.prod(input.shape[-len(shape) :])
    return NormView("layer" if centered else "rms", rows, width, 1, 1, True)


def of_channels(input: Tensor, groups: int | None, **by_channel: Tensor | None) -> NormView:
    """Check group norm's tensors, or batch norm's if `groups` is None, and return the view."""
    checks.floating("input", input)
    shape = input.shape
    if len(shape) < 2:
        raise checks.RuntimeValueError(
            f"input has shape {tuple(shape)}; pass one of (batch, channels, ...)"
        )
    channels, inner = shape[1], math.prod(shape[2:])
    for name, value in by_channel.items():
        if value is not None:
            _check_parameter(name, value, input)
            if value.numel() != channels:
                raise checks.RuntimeValueError(
                    f"{name} has {value.numel()} values, but input of shape {tuple(shape)} has "
                    f"{channels} channels; pass one value for each"
                )
    last = inner == 1 or _is_channels_last(input)
    if groups is None:
        return NormView("batch", shape[0], channels, inner, channels, last)
    if groups < 1 or channels % groups:
        raise checks.RuntimeValueError(
            f"num_groups={groups}, but input of shape {tuple(shape)} has {channels} channels; "
            "pass a positive number that divides them"
        )
    return NormView("group", shape[0], channels, inner, groups, last)


def check_enough_values(count: int, input: Tensor, where: str = "") -> None:
    """Refuse a single value, which has no variance. As in torch, an empty batch is allowed."""
    if count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
            f"{where}; use a larger batch, or drop a last batch this small"
        )


def check_backward(
    view: NormView, grad: Tensor, input: Tensor, weight: Tensor | None, statistics: Tensor
) -> None:
    """Check backward's tensors. Saved ones may have had their `.data` replaced since forward."""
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
    check_table("statistics", statistics, (3, view.sets), input)


def check_table(name: str, value: Tensor, shape: tuple[int, int], input: Tensor) -> None:
    """Require statistics or means in the shape, dtype and layout that the kernels read."""
    checks.same_device(name, value, "input", input)
    dtypes = (precision(input), torch.float64)
    if value.shape != shape or value.dtype not in dtypes or not value.is_contiguous():
        raise ValueError(
            f"{name} is {value.dtype} of shape {tuple(value.shape)} and strides {value.stride()}; "
            f"pass contiguous {dtypes[0]} of shape {shape}"
        )


def precision(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that a norm of these tensors computes in."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def is_dense(tensor: Tensor, view: NormView) -> bool:
    """Whether `tensor` is in the view's order in memory."""
    moves = view.channels_last and view.inner != 1
    return (tensor.movedim(1, -1) if moves else tensor).is_contiguous()


def dense(tensor: Tensor, view: NormView) -> Tensor:
    """Return `tensor` in the view's order in memory, copied only if necessary."""
    if not view.channels_last or view.inner == 1:
        return tensor.contiguous()
    moved = tensor.movedim(1, -1)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


def _is_channels_last(input: Tensor) -> bool:
    """Whether the channels have a smaller stride than any position, as in NHWC or a slice of it."""
    if input.is_contiguous():
        return False
    shape, strides = input.shape, input.stride()
    spatial = (strides[dim] for dim in range(2, len(shape)) if shape[dim] > 1)
    return shape[1] > 1 and all(0 < strides[1] < stride for stride in spatial)


def _check_parameter(name: str, value: Tensor, input: Tensor) -> None:
    checks.floating(name, value)
    checks.same_device(name, value, "input", input)

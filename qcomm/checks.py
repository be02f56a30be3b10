"""Argument checks that several layers share. Each error names the argument and the way out."""

from typing import Any

import torch

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class RuntimeValueError(ValueError, RuntimeError):
    """A wrong value for which torch or FBGEMM raises `RuntimeError`. Either handler catches it."""


class RuntimeTypeError(TypeError, RuntimeError):
    """A wrong dtype or layout, for which torch or FBGEMM raises `RuntimeError`."""


def tensor(name: str, value: Any) -> None:
    """Require a dense tensor."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(value).__name__}; use torch.as_tensor({name})"
        )
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise RuntimeTypeError(
            f"{name} is a {kind} tensor; pass a dense one, such as {name}.to_dense()"
        )


def floating(name: str, value: Any) -> None:
    """Require a dense tensor of a dtype that the kernels read and write."""
    tensor(name, value)
    if value.dtype not in KERNEL_DTYPES:
        remedy = f"torch.view_as_real({name})" if value.is_complex() else f"{name}.float()"
        raise RuntimeTypeError(
            f"{name} has dtype {value.dtype}, but must be float32, float16, bfloat16 or float64; "
            f"pass {remedy}"
        )


def payload(name: str, value: Any) -> None:
    """Require a dense uint8 tensor."""
    tensor(name, value)
    if value.dtype is not torch.uint8:
        raise RuntimeTypeError(
            f"{name} has dtype {value.dtype}, but encoded bytes are torch.uint8; "
            "pass a uint8 tensor"
        )


def count(name: str, value: Any, of: str = "values") -> None:
    """Require a non-negative integer that is not a bool."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 0:
        raise ValueError(f"{name}={value} is negative; pass a count of {of}")


def settable(owner: object, name: str, value: Any, allowed: tuple[str, ...] = ()) -> None:
    """Refuse, from `__setattr__`, a public attribute that qcomm would never read.

    Names in `allowed` may be set, and so may any name on a user's subclass.
    """
    kind = type(owner)
    if not name.startswith("_") and name not in allowed and kind.__module__.startswith("qcomm."):
        raise AttributeError(
            f"{kind.__name__} has no {name} to set, so {name}={value!r} would do nothing; its "
            f"options are fixed when it is made{' or by set_format' * hasattr(kind, 'set_format')}"
        )


def same_device(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if not (value.is_cpu and other.is_cpu) and value.device != other.device:
        raise RuntimeValueError(
            f"{name} is on {value.device}, but {other_name} is on {other.device}; "
            "put both on one device"
        )


def distinct_elements(name: str, value: torch.Tensor) -> None:
    """Require that no two elements of a tensor about to be written share memory."""
    if value.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)} and strides {value.stride()}, so its "
                f"elements may share memory and cannot be written; pass {name}.contiguous()"
            )
        reach += stride * (size - 1)


def apart(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Require that two tensors do not overlap in memory."""
    if overlap(value, other):
        raise ValueError(f"{name} overlaps {other_name} in memory; pass a separate buffer")


def overlap(value: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the memory spanned by two real tensors of one device overlaps."""
    start, other_start = value.data_ptr(), other.data_ptr()
    if start > other_start:
        return start < other_start + span(other) and value.numel() > 0
    return other_start < start + span(value) and other.numel() > 0


def span(value: torch.Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    if value.is_contiguous():  # this includes every empty tensor
        return value.nbytes
    reach = sum(step * (size - 1) for step, size in zip(value.stride(), value.shape, strict=True))
    return (reach + 1) * value.element_size()

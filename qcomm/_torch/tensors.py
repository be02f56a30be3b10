"""Private calls on tensors, dispatch modes and transforms."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree


def under_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_wrapped(tensor: Tensor) -> bool:
    """Whether only the dispatcher can get at a tensor's values, or a mode wants to see the call."""
    return (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def likeness(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether as many other objects are distinct tensors just like these.

    It compares class, dtype, device, shape, strides, `requires_grad` and dispatch keys in one call,
    and sees tracing and transforms, but not what `is_watched` does. It keeps no tensor alive.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version(tensor: Tensor) -> int:
    """A count that changes whenever the tensor is written in place, except through `.data`."""
    return tensor._version


def is_watched() -> bool:
    """Whether the profiler, a dispatch mode or a function mode wants to see this thread's ops."""
    return is_profiling() or _dispatch_modes() > 0 or _has_function_mode()


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see this thread's ops."""
    return _dispatch_modes() > 0 or torch._C._is_tracing()


is_profiling = torch.autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled


mark_written = torch._C._increment_version  # takes a tuple, in half the public function's time


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def check_at_run_time(condition: bool) -> None:
    """In compiled code, require something of sizes that depend on data."""
    torch._check(condition)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the one value is nonzero. A GPU's host does not wait, and its next call fails."""
    torch._assert_async(condition, message)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one launch."""
    torch._foreach_copy_(targets, sources)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, value)


def wraps_tensors(kind: type) -> bool:
    """Whether it is a tensor subclass that holds other tensors, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def dense_parts(tensor: Any) -> list[Tensor]:
    """The tensor itself, or those that it wraps. Any without plain memory are left out."""
    if not wraps_tensors(type(tensor)):
        return [tensor] if torch._C._has_storage(tensor) else []
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP that torch is linked to. Without one, an AttributeError."""
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel

"""torch's private API for tensors, dispatch modes and transforms."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def under_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_wrapped(tensor: Tensor) -> bool:
    """Whether only the dispatcher can get at a tensor's values, or a mode wants to see the call."""
    return (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def likeness(*tensors: Tensor) -> Callable[..., bool]:
    """Return a test of whether the same number of objects are distinct tensors like these.

    The test compares class, dtype, device, shape, strides, `requires_grad` and dispatch keys in one
    call. It fails under `torch.jit.trace` or `torch.func` unless it was made there, but ignores the
    profiler and modes. It keeps no tensor alive.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version(tensor: Tensor) -> int:
    """A count that changes whenever the tensor is written in place, except through `.data`."""
    return tensor._version


def is_watched() -> bool:
    """Whether the profiler, a dispatch mode or a function mode wants to see this thread's ops."""
    bindings = torch._C  # `has_mode` is written out, since a call would show in a small `encode`
    return (
        torch.autograd._profiler_enabled()
        or bindings._len_torch_dispatch_stack() > 0
        or bindings._is_torch_function_mode_enabled()
    )


def has_mode() -> bool:
    """Whether a dispatch mode or a function mode is active on this thread."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_torch_function_mode_enabled()


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see this thread's ops."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd of a write in place. The public `increment_version` takes longer."""
    torch._C._increment_version(tensors)


@functools.cache
def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def check_at_run_time(condition: bool) -> None:
    """Have compiled code check a condition on sizes that depend on data."""
    torch._check(condition)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if `condition` is zero. On a GPU the host does not wait, so a later call raises."""
    torch._assert_async(condition, message)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one launch."""
    torch._foreach_copy_(targets, sources)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through tuples, lists and dicts."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def wraps_tensors(kind: type) -> bool:
    """Whether `kind` is a tensor subclass that holds other tensors, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def dense_parts(tensor: Any) -> list[Tensor]:
    """Return `[tensor]`, or the tensors that it wraps, leaving out any that has no storage."""
    if not wraps_tensors(type(tensor)):
        return [tensor] if torch._C._has_storage(tensor) else []
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]


def openmp_parallel() -> Any:
    """Return `GOMP_parallel` of the OpenMP that torch links to, or raise `AttributeError`."""
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel

"""torch's private API for the norms' plans. tests/test_torch_norm_private.py tests each name."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_DEVICES = ("CPU", "CUDA")
_ORDINARY = [prefix + device for prefix in ("", "Autograd", "Autocast") for device in _DEVICES]


def dispatch_keys(tensor: Tensor) -> int:
    """Bits for all that the dispatcher knows of a tensor: its kind of device, layout, wrappers."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def unusual_keys() -> int:
    """The bits that no dense CPU or CUDA tensor has, if its memory holds its values."""
    keys = [getattr(torch.DispatchKey, name) for name in (*_ORDINARY, "ADInplaceOrView")]
    return ~functools.reduce(operator.or_, map(torch.DispatchKeySet, keys)).raw_repr()


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see each operation."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

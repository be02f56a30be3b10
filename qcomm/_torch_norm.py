"""torch's private API for the norms' plans. tests/test_torch_norm_private.py tests each name."""

from collections.abc import Callable
from typing import Any

import torch


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see this thread's ops."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

"""Sync a subclass of torch's batch norm, whose own methods must go on running."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qcomm.norm import synced


def sync(module: nn.Module, uses_ours: bool) -> None:
    """Make the `F.batch_norm` in `module`'s forward span its `process_group`.

    With `uses_ours`, it may call our `forward` instead, which syncs by itself.
    """
    forward = module.forward
    if getattr(forward, "func", None) is not _forward:
        wrapped = functools.partial(_forward, module, forward, uses_ours)
        module.forward = functools.update_wrapper(wrapped, forward)


def _forward(
    module: Any, forward: Callable[..., Any], uses_ours: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not synced.is_needed(module):
        return forward(*args, **kwargs)
    mode = _Syncing(module.process_group)  # torch.compile loses one that `with ... as` names
    with mode:
        out = forward(*args, **kwargs)
    if not (mode.saw_batch_norm or uses_ours):
        warnings.warn(
            f"{type(module).__name__}.forward does not call torch.nn.functional.batch_norm, so "
            "its statistics are not synced; call that, or subclass qcomm.norm.SyncBatchNorm",
            stacklevel=2,
        )
    return out


class _Syncing(TorchFunctionMode):
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group, self.saw_batch_norm = group, False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is F.batch_norm:
            self.saw_batch_norm = True
            function = self._batch_norm
        return function(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = (input, running_mean, running_var, weight, bias)
        if training:
            return synced.batch_norm(*tensors, momentum, eps, self.group)
        return F.batch_norm(*tensors, False, momentum, eps)

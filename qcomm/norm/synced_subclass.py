"""Sync a subclass of torch's batch norm, whose own methods must go on running.

Pickled models name `_forward` by this module, so it must keep its name and place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from qcomm.norm import synced


def sync(module: nn.Module, uses_ours: bool) -> None:
    """Make torch's batch norm in `module`'s forward span its `process_group`.

    The forward may instead run collectives itself. `uses_ours` says that `module` inherits from
    qcomm's batch norm, whose forward does so.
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
    mode = _Syncing(module.process_group)  # torch.compile would lose it in `with ... as mode`
    with mode:
        out = forward(*args, **kwargs)
    # Compiling rewrites collectives, so the mode does not see those of qcomm's batch norm.
    if not (mode.is_synced or (uses_ours and torch.compiler.is_compiling())):
        raise RuntimeError(
            f"{type(module).__name__}.forward calls neither torch's batch_norm nor a collective, "
            "so it cannot be synced; call F.batch_norm in it, or keep it in eval() if it is frozen"
        )
    return out


_STATE, _OPTIONS = ("running_mean", "running_var"), ("training", "momentum", "eps")
_BATCH_NORMS: dict[Any, tuple[str, ...]] = {  # with their arguments' names, in order
    F.batch_norm: ("input", *_STATE, "weight", "bias", *_OPTIONS),
    torch.batch_norm: ("input", "weight", "bias", *_STATE, *_OPTIONS),
}


class _Syncing(TorchFunctionMode):
    """Replaces torch's batch norm with the synced one, and notes whether anything synced."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group, self.is_synced = group, False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _BATCH_NORMS or function in (dist.all_gather, dist.all_reduce):
            self.is_synced = True
        if function in _BATCH_NORMS:
            call = dict(zip(_BATCH_NORMS[function], args, strict=False)) | kwargs
            if call.get("training"):
                input, mean, var = (call[name] for name in ("input", *_STATE))
                options = (call.get("momentum", 0.1), call.get("eps", 1e-5), self.group)
                parameters = (call.get("weight"), call.get("bias"))
                return synced.batch_norm(input, mean, var, *parameters, *options)
        return function(*args, **kwargs)

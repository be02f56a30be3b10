"""Private attributes of `nn.Module` and of the batch norms."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

BatchNormBase = _BatchNorm

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Names that stay the same with and without torch.compile and checkpoint wrappers."""
    for name, parameter in model.named_parameters():
        yield without_wrappers(name), parameter


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def every_child(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children`, with a child that has several names under each."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_members(modules: list[nn.Module]) -> list[Any]:
    """Each one's parameters and children, ten times as fast as `named_parameters` walks them."""
    members: list[Any] = []
    for module in modules:
        members += module._parameters.values()
        members += module._modules.values()
    return members


def cast_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    """`module.to(dtype)`, without its children."""
    module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def check_dimensions(batch_norm: _BatchNorm, input: Tensor) -> None:
    """Raise torch's own error if `input` has the wrong number of them for this class."""
    batch_norm._check_input_dim(input)


def let_ddp_take_on_cpu(kind: type[nn.SyncBatchNorm]) -> None:
    """DDP refuses a CPU model that holds any subclass of torch's GPU-only SyncBatchNorm.

    It has no option for this, so its check is wrapped to pass over `kind` and no other.
    """
    name = "_passing_sync_batchnorm_handle"
    check = getattr(DistributedDataParallel, name, None)
    if check is None:
        return

    def check_others(ddp: DistributedDataParallel, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        if not layers or not all(isinstance(layer, kind) for layer in layers):
            check(ddp, module)

    setattr(DistributedDataParallel, name, check_others)

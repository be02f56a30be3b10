"""Private attributes of `nn.Module` and of the batch norms."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = nn.BatchNorm1d.__base__  # the base of all batch norms, whose name is private

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters, by names that torch.compile and checkpoint wrappers do not change."""
    for name, parameter in model.named_parameters():
        yield without_wrappers(name), parameter


def without_wrappers(name: str) -> str:
    """Remove from a dotted name the parts that torch.compile and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def every_child(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like `named_children`, but list a child that has several names once for each name."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_members(modules: list[nn.Module]) -> list[Any]:
    """List each module's parameters and children, ten times as fast as `named_parameters`."""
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


def is_compiled_checkpoint(op: object) -> bool:
    """Whether `op` is the higher-order op into which torch.compile turns a checkpoint."""
    return op is torch.ops.higher_order.tag_activation_checkpoint


def check_dimensions(batch_norm: BatchNormBase, input: Tensor) -> None:
    """Raise torch's own error if `input` has too many or too few dimensions for the norm."""
    batch_norm._check_input_dim(input)


def let_ddp_take_on_cpu(kind: type[nn.SyncBatchNorm]) -> None:
    """Let DDP accept a CPU model whose SyncBatchNorms are all of class `kind`.

    DDP refuses any subclass of torch's GPU-only SyncBatchNorm on the CPU. It has no option for
    this, so its check is wrapped.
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

"""Cast a model's weights, and leave its norms and constants in fp32. See docs/norms.md."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qcomm import _torch
from qcomm.norm import promoting

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORMS = (_torch.modules.BatchNormBase, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, *_INSTANCE_NORMS)
_DENSE = (nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The parameters of these layers are weights even when they are frozen.
_LAYERS = (*_DENSE, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED, nn.Embedding, nn.EmbeddingBag)


def cast(
    model: nn.Module, dtype: torch.dtype, named: set[Any], runs_ours: Callable[[nn.Module], bool]
) -> None:
    """Cast `model` in place, and add the hooks that let its two dtypes meet.

    Args:
        named: further submodules and tensors to leave in fp32.
        runs_ours: whether a module will run qcomm's norm, which takes mixed dtypes without hooks.
    """
    kept = list(_kept(model, named))
    inside = {part for module in kept for part in module.modules()}
    rest = [module for module in model.modules() if module not in inside]
    weights = {p for layer in rest if isinstance(layer, _LAYERS) for p in layer.parameters(False)}
    weights |= {p for module in rest for p in module.parameters(False) if p.requires_grad}
    wide = {t for t in _floats(model).values() if t not in weights and t.dtype is not dtype}
    wide |= named.union(*(_floats(module).values() for module in kept))
    has_constants = not all(isinstance(module, _NORMS) for module in kept)
    has_constants |= any(t in wide for m in rest for t in _floats(m, recurse=False).values())
    for module in model.modules():
        _cast_own(module, dtype, [name for name, t in _floats(module, False).items() if t in wide])
        promoting.remove_mixing_hooks(module)
    if dtype in promoting.HALVES:
        for module in rest:
            if has_constants or not weights.isdisjoint(module.parameters()):
                promoting.add_mixing_hooks(module, has_constants)
        for module in kept:
            if not runs_ours(module):
                promoting.add_fp32_hooks(module)


def _cast_own(module: nn.Module, dtype: torch.dtype, wide: list[str]) -> None:
    """Cast a module's own tensors to `dtype`, but those named in `wide` to at least fp32.

    torch casts all of a module's tensors at once, so shallow copies stand in for the wide ones.
    """
    if wide:
        _torch.modules.cast_own_tensors(module, torch.promote_types(dtype, torch.float32))
    hidden = {name: getattr(module, name) for name in wide}
    for name, tensor in hidden.items():
        setattr(module, name, copy.copy(tensor))
    _torch.modules.cast_own_tensors(module, dtype)
    for name, tensor in hidden.items():
        setattr(module, name, tensor)


def find_named(model: nn.Module, names: Iterable[str]) -> set[Any]:
    """Return the submodules and tensors that `keep_fp32` names."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"keep_fp32={names!r} is not a list of names; pass one such as ['rope']")
    parts, names = dict(model.named_modules(remove_duplicate=False)) | _floats(model), list(names)
    for name in names:
        if not isinstance(name, str) or name not in parts:
            raise ValueError(
                f"keep_fp32 holds {name!r}, which names no submodule or float tensor; "
                "use a name from model.named_modules() or model.named_parameters()"
            )
    return {parts[name] for name in names}


def _floats(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    parts = (module.named_parameters, module.named_buffers)
    tensors = (item for each in parts for item in each(recurse=recurse, remove_duplicate=False))
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


def _kept(module: nn.Module, named: set[Any]) -> Iterator[nn.Module]:
    """Yield the outermost modules that stay fp32. A named container stands for its members."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if module in named and is_container and type(module).forward is nn.Module.forward:
        named = named.union(module.children())
    elif module in named or isinstance(module, _NORMS) or promoting.has_fp32_hooks(module):
        yield module
        return
    for child in module.children():
        yield from _kept(child, named)

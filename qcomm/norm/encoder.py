"""Keep `nn.TransformerEncoderLayer` on our layer norm.

In inference, that layer hands its norms' parameters to a fused kernel, which never calls their
`forward` and takes only one dtype. Any hook turns the fused kernel off. An empty one goes on the
layer and not on every norm, since a hook costs microseconds for each call.

Pickled models name `_unfused` by this module, so it must keep its name and place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from qcomm import _torch


def unfuse(parent: nn.Module) -> None:
    """Turn the fused kernel off, if `parent` is an encoder layer."""
    if isinstance(parent, nn.TransformerEncoderLayer) and not _torch.modules.has_pre_hook(
        parent, _unfused
    ):
        parent.register_forward_pre_hook(_unfused)


@functools.cache
def unfuse_when_given(kind: type[nn.Module]) -> None:
    """Unfuse any encoder layer that is later assigned a `kind`, as in `layer.norm1 = norm`.

    The hook is global, so call this only once a `kind` exists that could be assigned.
    """

    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, kind):
            unfuse(parent)

    register_module_module_registration_hook(notice)


def normalize_nested(
    norm: Callable[[Tensor], Tensor], input: Tensor, shape: Sequence[int]
) -> Tensor:
    """Run `norm` once on all rows of a nested tensor, the encoder's form of a padded batch."""
    parts = input.unbind()
    rows = [part.unsqueeze(0).flatten(0, -len(shape) - 1) for part in parts]
    results = norm(torch.cat(rows)).split([len(each) for each in rows])
    return torch.nested.as_nested_tensor(
        [result.view(part.shape) for result, part in zip(results, parts, strict=True)]
    )


def _unfused(layer: nn.Module, args: tuple[Any, ...]) -> None:
    pass

"""Subclasses of torch's norm modules that differ only in `forward`, and `convert`."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qcomm import _torch, checks
from qcomm.norm import casting, encoder, functional, synced, synced_subclass, views

Model = TypeVar("Model", bound=nn.Module)


class _BatchNorm(_torch.modules.BatchNormBase):
    qcomm_synced = False  # whether to sync statistics over `process_group`
    process_group: Any

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            checks.tensor("input", input)
        _torch.modules.check_dimensions(self, input)
        mean, var, batches = self.running_mean, self.running_var, None
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
        elif self.training:
            mean = var = None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and batches is not None:  # a plain average over all batches
            momentum = (batches + 1).to(views.precision(input, mean)).reciprocal()
        out = self._normalize(input, mean, var, momentum)
        if batches is not None:
            batches.add_(1)  # last, so that a refused batch is not counted
        return out

    def _normalize(
        self, input: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float | Tensor
    ) -> Tensor:
        if self.qcomm_synced and synced.is_needed(self):
            return synced.batch_norm(
                input, mean, var, self.weight, self.bias, momentum, self.eps, self.process_group
            )
        training = self.training or (mean is None and var is None)
        return functional.batch_norm(
            input, mean, var, self.weight, self.bias, training, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `batch_norm` does.
    """


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `batch_norm` does.
    """


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `batch_norm` does.
    """


class SyncBatchNorm(_BatchNorm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` on qcomm's kernels. It also runs on the CPU, over gloo.

    In training, all ranks of `process_group` must call it, though their batches may differ in
    size or be empty.

    Raises:
        TypeError, ValueError: when it is called, as `batch_norm` does, counting all ranks' values.
        RuntimeError: as `batch_norm` does, and on a second derivative across ranks.
    """

    qcomm_synced = True

    # `torch.nn.utils.skip_init` reads the signature.
    @functools.wraps(nn.SyncBatchNorm.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _let_ddp_take_ours()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _let_ddp_take_ours()

    def forward(self, input: Tensor) -> Tensor:
        if synced.is_needed(self):
            checks.tensor("input", input)
            if input.is_cuda and synced.goes_to_torch(input, self.process_group):
                return nn.SyncBatchNorm.forward(self, input)
        return super().forward(input)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every batch norm in `module` with this class, keeping its tensors and hooks.

        A subclass that has methods of its own keeps its class, and is synced in place. If its
        `forward` takes its statistics by hand, a call that should sync raises `RuntimeError`.
        """
        _check_module("module", module)

        @functools.cache  # a norm with several parents is replaced by one module
        def visit(layer: nn.Module) -> nn.Module:
            for name, child in _torch.modules.every_child(layer):
                if visit(child) is not child:
                    layer.add_module(name, visit(child))
            if isinstance(layer, _torch.modules.BatchNormBase):
                return _synced(layer, cls, process_group)
            return layer

        return visit(module)


def _synced(layer: Any, kind: type[SyncBatchNorm], process_group: Any) -> nn.Module:
    """Return a synced copy of `layer`, or sync it in place if it must keep its class."""
    if not _has_own_methods(layer):
        layer = copy.copy(layer)  # as in torch, the norm that is replaced stays unsynced
        _change_class(layer, kind)
    elif not isinstance(layer, SyncBatchNorm):
        layer.qcomm_synced = True
        if not isinstance(layer, nn.SyncBatchNorm):  # torch's own class syncs itself
            synced_subclass.sync(layer, uses_ours=isinstance(layer, _BatchNorm))
    layer.process_group = process_group
    return layer


def _has_own_methods(layer: nn.Module) -> bool:
    """Whether a change of class would lose more than a constructor."""
    plain = (*_OURS, *_OURS.values())
    added = set(type(layer).__mro__).difference(*(kind.__mro__ for kind in plain))
    names = {name for kind in added for name in vars(kind)}
    return "forward" in vars(layer) or any(n == "__call__" or n[:2] != "__" for n in names)


@functools.cache
def _let_ddp_take_ours() -> None:
    """Let DDP take our `SyncBatchNorm` on the CPU. This patches torch, so it runs on first use."""
    _torch.modules.let_ddp_take_on_cpu(SyncBatchNorm)


def _change_class(module: nn.Module, ours: type[nn.Module]) -> None:
    module.__class__ = ours
    if isinstance(module, SyncBatchNorm):
        _let_ddp_take_ours()


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `layer_norm` does.
    """

    @functools.wraps(nn.LayerNorm.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        encoder.unfuse_when_given(LayerNorm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        encoder.unfuse_when_given(LayerNorm)

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `rms_norm` does.
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError, RuntimeError: when it is called, as `group_norm` does.
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


_OURS: dict[type, type[nn.Module]] = {
    getattr(nn, ours.__name__): ours
    for ours in (
        BatchNorm1d,
        BatchNorm2d,
        BatchNorm3d,
        SyncBatchNorm,
        LayerNorm,
        RMSNorm,
        GroupNorm,
    )
}


def convert(
    model: Model, dtype: torch.dtype | None = None, *, keep_fp32: Iterable[str] = ()
) -> Model:
    """Turn each of torch's norm modules in `model` into ours, in place, and return `model`.

    Modules, parameters, buffers and hooks stay the same objects. A subclass of torch's modules may
    have a `forward` of its own, so it keeps its class.

    Args:
        dtype: also cast the model's weights to this: the parameters that train, and those of
            torch's matrix layers. Its norms, buffers and other frozen parameters stay fp32.
        keep_fp32: the names of more submodules and tensors that the cast must leave in fp32.

    Raises:
        TypeError: `model` is not a module, `dtype` is not a float type that the kernels take, or
            `keep_fp32` is not a list.
        ValueError: `keep_fp32` comes without `dtype`, or names no submodule or float tensor.
    """
    _check_module("model", model)
    if dtype is not None and dtype not in checks.KERNEL_DTYPES:
        raise TypeError(
            f"dtype={dtype!r} cannot hold a model; pass torch.bfloat16 or torch.float16"
        )
    named = casting.find_named(model, keep_fp32)
    if named and dtype is None:
        raise ValueError(f"keep_fp32={keep_fp32!r} is given, but nothing is cast; pass dtype too")
    if dtype is not None:
        casting.cast(model, dtype, named, _will_run_ours)
    for module in model.modules():
        if type(module) in _OURS:
            _change_class(module, _OURS[type(module)])
    for module in model.modules():
        if any(isinstance(child, LayerNorm) for child in module.children()):
            encoder.unfuse(module)
    if isinstance(model, LayerNorm):
        encoder.unfuse_when_given(LayerNorm)
    return model


def _will_run_ours(module: nn.Module) -> bool:
    forward = _OURS.get(type(module), type(module)).forward
    return "forward" not in vars(module) and any(forward is ours.forward for ours in _OURS.values())


def _check_module(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(value).__name__}")

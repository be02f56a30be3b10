"""Subclasses of torch's norm modules that differ only in `forward`, and `convert`."""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm import _torch, checks
from qcomm.norm import functional, native, synced, views

Model = TypeVar("Model", bound=nn.Module)


class _BatchNorm(_torch.BatchNormBase):
    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            checks.tensor("input", input)
        _torch.check_dimensions(self, input)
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
            batches.add_(1)  # only now, so that a refused batch is not counted
        return out

    def _normalize(
        self, input: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float | Tensor
    ) -> Tensor:
        training = self.training or (mean is None and var is None)
        return functional.batch_norm(
            input, mean, var, self.weight, self.bias, training, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `batch_norm` does.
    """


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `batch_norm` does.
    """


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `batch_norm` does.
    """


class SyncBatchNorm(_BatchNorm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` on qcomm's kernels. It also runs on the CPU, over gloo.

    In training, all ranks of `process_group` must call it, though their batches may differ in
    size or be empty.

    Raises:
        TypeError, ValueError: when it is called, as `batch_norm` does, counting all ranks' values.
        RuntimeError: on a second derivative across ranks.
    """

    # `skip_init` and its like read the signature.
    @functools.wraps(nn.SyncBatchNorm.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _let_ddp_take_ours()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _let_ddp_take_ours()

    def forward(self, input: Tensor) -> Tensor:
        if self._syncs():
            view = views.of_channels(input, None)
            if input.is_cuda and native.wanted_for_batch_norm(input, view):
                return nn.SyncBatchNorm.forward(self, input)
        return super().forward(input)

    def _syncs(self) -> bool:
        started = self.training and dist.is_available() and dist.is_initialized()
        return started and dist.get_world_size(self.process_group) > 1

    def _normalize(
        self, input: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float | Tensor
    ) -> Tensor:
        if not self._syncs():
            return super()._normalize(input, mean, var, momentum)
        return synced.batch_norm(
            input, mean, var, self.weight, self.bias, momentum, self.eps, self.process_group
        )

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every batch norm in `module` with this class, keeping its parameters."""
        module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in module.modules():
            if type(layer) is nn.SyncBatchNorm:
                _change_class(layer, cls)
        return module


@functools.cache
def _let_ddp_take_ours() -> None:
    """This changes torch, so it waits until a `SyncBatchNorm` of ours exists."""
    _torch.let_ddp_take_on_cpu(SyncBatchNorm)


def _change_class(module: nn.Module, ours: type[nn.Module]) -> None:
    module.__class__ = ours
    if isinstance(module, SyncBatchNorm):
        _let_ddp_take_ours()


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `layer_norm` does.
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `rms_norm` does.
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on qcomm's kernels.

    Raises:
        TypeError, ValueError: when it is called, as `group_norm` does.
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


def convert(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turn each of torch's norm modules in `model` into ours, in place, and return `model`.

    Modules, parameters, buffers and hooks stay the same objects. A subclass of torch's modules may
    have a `forward` of its own, so it keeps its class.

    With `dtype`, the rest of the model's floating-point tensors are cast to it, while the
    parameters and statistics of all its norms are kept in fp32.

    Raises:
        TypeError: `model` is not a module, or `dtype` is not a float type that the kernels take.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if dtype is not None and dtype not in checks.KERNEL_DTYPES:
        raise TypeError(
            f"dtype={dtype!r} cannot hold a model; pass torch.bfloat16 or torch.float16"
        )
    for module in model.modules():
        if type(module) in _OURS:
            _change_class(module, _OURS[type(module)])
        if dtype is not None:
            is_norm = isinstance(module, (_torch.BatchNormBase, *_OURS))
            _torch.cast_own_tensors(
                module, torch.promote_types(dtype, torch.float32) if is_norm else dtype
            )
    return model

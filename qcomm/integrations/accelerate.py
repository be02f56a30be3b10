"""Compress a model that Accelerate has prepared."""

import weakref
from typing import Any

from torch import nn

from qcomm.integrations import trainer_files
from qcomm.integrations.ddp import HookState
from qcomm.integrations.fsdp import FSDPState
from qcomm.integrations.trainers import Compression, framework
from qcomm.training.policy import Formats

__all__ = ["compress_prepared"]

_accelerate: Any = framework("accelerate", "accelerate")
_models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by accelerator


def compress_prepared(
    accelerator: Any, model: nn.Module, format: Formats | None = None, **options: Any
) -> HookState | FSDPState:
    """Send the gradients of what `accelerator.prepare` returned as `format`, under DDP or FSDP2.

    Call it on every rank, before the first step and before `load_state`. The state then goes with
    `save_state` and `load_state`.

    Args:
        format: as for `compress_ddp`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            accelerator's.

    Returns:
        The hook's state. On one process nothing is hooked, and it counts nothing.

    Raises:
        TypeError: `accelerator` is not an `Accelerator`, `model` is under neither DDP nor FSDP2, or
            an option is unknown or has the wrong type.
        ValueError: as `compress_ddp` or `compress_fsdp` raises it.
    """
    if not isinstance(accelerator, _accelerate.Accelerator):
        raise TypeError(
            f"accelerator must be an accelerate.Accelerator, not {type(accelerator).__name__}; "
            "pass it first, and then the model"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    compression = Compression(format, options)
    state = compression.hook(model, accelerator.scaler)
    if compression.is_hooked:
        index = _models[accelerator] = _models.get(accelerator, -1) + 1
        name = f"qcomm_{index}_state" if index else "qcomm_state"
        accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: trainer_files.save(state, folder, name)
        )
        accelerator.register_load_state_pre_hook(
            lambda models, folder: trainer_files.load(state, folder, name, 0)
        )
    return state

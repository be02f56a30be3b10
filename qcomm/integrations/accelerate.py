"""Compress a model that Accelerate has prepared."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from qcomm.integrations import trainer_files
from qcomm.integrations.trainers import Compression, framework
from qcomm.training.policy import Formats
from qcomm.training.state import HookedState

__all__ = ["compress_prepared"]

_accelerate: Any = framework("accelerate", "accelerate")
_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of saved states


class Prepared:
    """Puts one model's state into an accelerator's checkpoints, and the scalars into its logs.

    A model that has no hook by the first checkpoint gets it then.
    """

    # A copy, such as `datasets.map` makes of an accelerator, serves no model.
    _accelerator: Callable[[], Any] = type(None)
    _model: Callable[[], nn.Module | None] = type(None)

    def __init__(self, accelerator: Any, model: nn.Module, compression: Compression) -> None:
        self._accelerator, self._model = weakref.ref(accelerator), weakref.ref(model)
        self._compression, self._name = compression, ""
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        if accelerator not in _counts:  # the scalars cover all models
            _counts[accelerator] = 0
            theirs = vars(accelerator).get("log") or functools.partial(_log_by_class, accelerator)
            accelerator.log = functools.partial(self._log, theirs)
        compression.begin_log()

    def __getstate__(self) -> dict[str, Any]:
        return {"_compression": self._compression}

    def hook(self) -> HookedState | None:
        accelerator, model = self._accelerator(), self._model()
        if accelerator is None or model is None:
            return None
        self._compression.hook(model, accelerator.scaler)
        if self._compression.managed and not self._name:
            index, _counts[accelerator] = _counts[accelerator], _counts[accelerator] + 1
            self._name = f"qcomm_{index}_state" if index else "qcomm_state"
        return self._compression.managed

    def _save(self, models: object, weights: object, folder: str) -> None:
        if state := self.hook():
            trainer_files.save(state, folder, self._name)

    def _load(self, models: object, folder: str) -> None:
        if self.hook():
            self._compression.resume(
                lambda state, step: trainer_files.load(state, folder, self._name, step), None
            )
            self._compression.begin_log()

    def _log(self, theirs: Callable[..., Any], values: Any, *args: Any, **options: Any) -> Any:
        return theirs({**values, **self._compression.scalars()}, *args, **options)


def _log_by_class(accelerator: Any, /, *args: Any, **options: Any) -> Any:
    """A bound `accelerator.log` would not unpickle, since its function has another name."""
    return type(accelerator).log(accelerator, *args, **options)


def compress_prepared(
    accelerator: Any, model: nn.Module, format: Formats | None = None, **options: Any
) -> HookedState:
    """Send the gradients of what `accelerator.prepare` returned as `format`.

    Call it on every rank, before the first step and before `load_state`. The state then goes with
    `save_state` and `load_state`, and `accelerator.log` adds qcomm's bytes and time.

    Args:
        format: as for `compress_ddp`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            accelerator's.

    Returns:
        The hook's state. On one process nothing is hooked, and it counts nothing.

    Raises:
        TypeError: `accelerator` is not an `Accelerator`, `model` is not under DDP, FSDP2 or
            DeepSpeed, or an option is unknown or has the wrong type.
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
    Prepared(accelerator, model, compression).hook()
    return state

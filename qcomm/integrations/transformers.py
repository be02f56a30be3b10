"""Compress what transformers' `Trainer` sends."""

import functools
from collections.abc import Callable
from typing import Any

from qcomm.integrations import trainer_files
from qcomm.integrations.ddp import HookState
from qcomm.integrations.fsdp import FSDPState
from qcomm.integrations.trainers import Compression, framework
from qcomm.training.policy import Formats

__all__ = ["TrainerCompression", "compress_trainer"]

_transformers: Any = framework("transformers", "transformers")
_Callback: Any = _transformers.TrainerCallback
_FILES = "qcomm_state"


class TrainerCompression(_Callback):
    """The callback that `compress_trainer` adds and returns."""

    def __init__(self, trainer: Any, compression: Compression) -> None:
        self._trainer, self._compression = trainer, compression
        # No callback is told which folder is being saved or resumed from.
        self._run_after("_save_optimizer_and_scheduler", self._save)
        self._run_after("_load_optimizer_and_scheduler", self._load)

    @property
    def state(self) -> HookState | FSDPState | None:
        """The hook's, once training has begun. On one process it counts nothing."""
        return self._compression.state

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._hook()
        self._compression.follow(self._trainer.state.global_step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._compression.follow(self._trainer.state.global_step)

    def _hook(self) -> HookState | FSDPState:
        trainer = self._trainer  # a callback's own `model` is the unwrapped one
        return self._compression.hook(trainer.model_wrapped, trainer.accelerator.scaler)

    def _save(self, folder: str) -> None:
        if self.state is not None and self._compression.is_hooked:
            trainer_files.save(self.state, folder, _FILES)

    def _load(self, folder: str | None) -> None:
        state = self._hook()
        if folder is not None and self._compression.is_hooked:
            step = self._trainer.state.global_step
            trainer_files.load(state, folder, _FILES, step)
            self._compression.resumed(step)

    def _run_after(self, method: str, ours: Callable[[Any], None]) -> None:
        setattr(
            self._trainer, method, functools.partial(_both, getattr(self._trainer, method), ours)
        )


def _both(theirs: Callable[..., Any], ours: Callable[[Any], None], folder: Any) -> None:
    theirs(folder)
    ours(folder)


def compress_trainer(
    trainer: Any, format: Formats | None = None, **options: Any
) -> TrainerCompression:
    """Send a `Trainer`'s gradients as `format`, under DDP or FSDP2. Call it before `train()`.

    The state goes into the trainer's checkpoints, and comes back with `resume_from_checkpoint`.

    Args:
        format: as for `compress_ddp`. A step is one of the trainer's `global_step`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            trainer's.

    Returns:
        The callback that it has added, which holds the hook's state.

    Raises:
        TypeError: `trainer` is not a `Trainer`, or an option is unknown or has the wrong type. In
            `train()`, the model is under neither DDP nor FSDP2.
        ValueError: a format hides NaN or Inf.
        RuntimeError: the trainer is compressed already.
    """
    if not isinstance(trainer, _transformers.Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, not {type(trainer).__name__}; pass the "
            "trainer, and not its model"
        )
    compression = Compression(format, options)
    if any(isinstance(each, TrainerCompression) for each in trainer.callback_handler.callbacks):
        raise RuntimeError(
            "trainer is compressed already; to change its format, call state.set_format on what "
            "the first compress_trainer returned"
        )
    callback = TrainerCompression(trainer, compression)
    trainer.add_callback(callback)
    return callback

"""Compress what transformers' `Trainer` sends."""

import functools
from collections.abc import Callable
from typing import Any

from qcomm.integrations import trainer_files
from qcomm.integrations.deepspeed_internals import is_engine
from qcomm.integrations.trainers import Compression, framework
from qcomm.training.policy import Formats
from qcomm.training.state import HookedState

__all__ = ["TrainerCompression", "compress_trainer"]

_transformers: Any = framework("transformers", "transformers")
_Callback: Any = _transformers.TrainerCallback
_FILES = "qcomm_state"


class TrainerCompression(_Callback):
    """The callback that `compress_trainer` adds and returns."""

    def __init__(self, trainer: Any, compression: Compression) -> None:
        self._trainer, self._compression = trainer, compression
        # No callback is told which folder is being saved or resumed from, or can add to a log.
        _wrap(trainer, "_save_optimizer_and_scheduler", self._save)
        _wrap(trainer, "_load_optimizer_and_scheduler", self._load)
        _wrap(trainer, "log", self._log)
        if trainer.is_deepspeed_enabled:
            _wrap(trainer.accelerator, "prepare", self._prepare)
        trainer.add_callback(self)

    @property
    def state(self) -> HookedState | None:
        """The hook's, once training has begun. On one process it counts nothing."""
        return self._compression.state

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._hook()
        self._compression.follow(self._trainer.state.global_step)
        self._compression.begin_log()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._compression.follow(self._trainer.state.global_step)

    def _hook(self) -> None:
        trainer = self._trainer  # a callback's own `model` is the unwrapped one
        self._compression.hook(trainer.model_wrapped, trainer.accelerator.scaler)

    def _prepare(self, theirs: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A DeepSpeed engine needs its hook before the trainer has it load a checkpoint."""
        result = theirs(*args, **options)
        for each in result if isinstance(result, tuple) else ():  # with its optimizer
            if is_engine(each):
                self._compression.hook(each, None)
        return result

    def _save(self, theirs: Callable[[str], None], folder: str) -> None:
        theirs(folder)
        if state := self._compression.managed:
            trainer_files.save(state, folder, _FILES)

    def _load(self, theirs: Callable[[str | None], None], folder: str | None) -> None:
        theirs(folder)
        self._hook()
        if folder is not None:
            self._compression.resume(
                lambda state, step: trainer_files.load(state, folder, _FILES, step),
                self._trainer.state.global_step,
            )

    def _log(self, theirs: Callable[..., Any], logs: Any, *args: Any, **options: Any) -> Any:
        if self._trainer.control.should_log:  # unlike the logs of an evaluation, or the last one
            logs.update(self._compression.scalars())
        return theirs(logs, *args, **options)


def _wrap(owner: Any, method: str, ours: Callable[..., Any]) -> None:
    setattr(owner, method, functools.partial(ours, getattr(owner, method)))


def is_compressed(trainer: Any) -> bool:
    return any(isinstance(each, TrainerCompression) for each in trainer.callback_handler.callbacks)


def compress_trainer(
    trainer: Any, format: Formats | None = None, **options: Any
) -> TrainerCompression:
    """Send a `Trainer`'s gradients as `format`, under DDP, FSDP2 or DeepSpeed.

    Call it before `train()`. The state goes into the trainer's checkpoints, and comes back with
    `resume_from_checkpoint`. The trainer's logs get qcomm's bytes and time.

    Args:
        format: as for `compress_ddp`. A step is one of the trainer's `global_step`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            trainer's.

    Returns:
        The callback that it has added, which holds the hook's state.

    Raises:
        TypeError: `trainer` is not a `Trainer`, or an option is unknown or has the wrong type. In
            `train()`, the model is under none of the three.
        ValueError: a format hides NaN or Inf.
        RuntimeError: the trainer is compressed already.
    """
    if not isinstance(trainer, _transformers.Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, not {type(trainer).__name__}; pass the "
            "trainer, and not its model"
        )
    compression = Compression(format, options)
    if is_compressed(trainer):
        raise RuntimeError(
            "trainer is compressed already; to change its format, call state.set_format on what "
            "the first compress_trainer returned"
        )
    return TrainerCompression(trainer, compression)

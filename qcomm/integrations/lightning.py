"""Compress what Lightning's `Trainer` sends."""

import importlib.util
from typing import Any

from qcomm.integrations.trainer_files import restart
from qcomm.integrations.trainers import Compression, framework
from qcomm.training.policy import Formats
from qcomm.training.state import HookedState

__all__ = ["CompressionCallback"]

# Lightning comes as two packages, and each takes only its own callbacks.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_installed = [module for name, module in _PACKAGES.items() if importlib.util.find_spec(name)]
_bases = (framework(each, "lightning").Callback for each in _installed or ["lightning.pytorch"])
_Callback: Any = type("Callback", tuple(_bases), {"__module__": "lightning"})


class CompressionCallback(_Callback):
    """Sends a `Trainer`'s gradients as `format`, under DDP, FSDP2 or DeepSpeed.

    The state goes into the trainer's checkpoints, and comes back with `ckpt_path`. The trainer's
    loggers get qcomm's bytes and time.

    Args:
        format: as for `compress_ddp`. A step is one of the trainer's `global_step`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            precision plugin's.

    Raises:
        TypeError: an option is unknown or has the wrong type. In `fit`, the model is under none
            of the three.
        ValueError: a format hides NaN or Inf.
    """

    def __init__(self, format: Formats | None = None, **options: Any) -> None:
        self._compression = Compression(format, options)
        self._loaded: dict[str, Any] | None = None  # a loaded state, until there is a hook for it
        self._fitted: int | None = None  # the id of the module of the latest `fit`

    @property
    def state(self) -> HookedState | None:
        """The hook's, once `fit` has begun. On one process it counts nothing."""
        return self._compression.state

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        earlier, scaler = (
            self._compression.managed,
            getattr(trainer.precision_plugin, "scaler", None),
        )
        self._compression.hook(trainer.strategy.model, scaler)
        # Each `fit` wraps the model anew. A trainer's later `fit` continues its earlier one.
        state, goes_on = self._compression.managed, self._fitted == id(pl_module)
        if earlier and state and earlier is not state and goes_on and trainer.global_step:
            state.load_state_dict(earlier.state_dict())
        self._fitted = id(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loaded is None and trainer.ckpt_path is not None:
            reason = f"{trainer.ckpt_path} has no state of qcomm's"
            self._compression.resume(
                lambda state, step: restart(state, {"step": step}, reason), trainer.global_step
            )
        self._follow(trainer)
        self._compression.begin_log()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._follow(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._follow(trainer)
        # Lightning's own monitors log like this. `pl_module.log` would go through the GPU.
        loop, logs = trainer.fit_loop, trainer._logger_connector  # noqa: SLF001
        is_due = logs.should_update_logs and not loop._should_accumulate()  # noqa: SLF001
        if is_due and (scalars := self._compression.scalars()):
            for logger in trainer.loggers:
                logger.log_metrics(scalars, loop.epoch_loop._batches_that_stepped)  # noqa: SLF001

    def _follow(self, trainer: Any) -> None:
        """Lightning may restore a checkpoint at any time, as its learning rate finder does."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            self._compression.resume(
                lambda state, _: state.load_state_dict(loaded), trainer.global_step
            )
        self._compression.follow(trainer.global_step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and saves rank 0's."""
        state = self._compression.managed
        return (self._loaded or state.gather_state_dict() or {}) if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


def callback_for(compression: Compression) -> CompressionCallback:
    callback = CompressionCallback()
    callback._compression = compression  # noqa: SLF001
    return callback

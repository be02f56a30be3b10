"""Compress what Lightning's `Trainer` sends."""

import importlib.util
from typing import Any

from qcomm.integrations.ddp import HookState
from qcomm.integrations.fsdp import FSDPState
from qcomm.integrations.trainers import Compression, framework, restart
from qcomm.training.policy import Formats

__all__ = ["CompressionCallback"]

# Lightning comes as two packages, and each takes only its own callbacks.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_installed = [module for name, module in _PACKAGES.items() if importlib.util.find_spec(name)]
_bases = (framework(each, "lightning").Callback for each in _installed or ["lightning.pytorch"])
_Callback: Any = type("Callback", tuple(_bases), {"__module__": "lightning"})


class CompressionCallback(_Callback):
    """Sends a `Trainer`'s gradients as `format`, under DDP or `ModelParallelStrategy`'s FSDP2.

    The state goes into the trainer's checkpoints, and comes back with `ckpt_path`.

    Args:
        format: as for `compress_ddp`. A step is one of the trainer's `global_step`.
        options: any of `compress_ddp`'s or `compress_fsdp`'s. `grad_scaler` is by default the
            precision plugin's.

    Raises:
        TypeError: an option is unknown or has the wrong type. In `fit`, the model is under neither
            DDP nor FSDP2.
        ValueError: a format hides NaN or Inf.
    """

    def __init__(self, format: Formats | None = None, **options: Any) -> None:
        self._compression = Compression(format, options)
        self._loaded: dict[str, Any] | None = None  # a loaded state, until there is a hook for it
        self._fitted: int | None = None  # the id of the module of the latest `fit`

    @property
    def state(self) -> HookState | FSDPState | None:
        """The hook's, once `fit` has begun. On one process it counts nothing."""
        return self._compression.state

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        earlier = self.state if self._compression.is_hooked else None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        state = self._compression.hook(trainer.strategy.model, scaler)
        # Each `fit` wraps the model anew. A trainer's later `fit` continues its earlier one.
        goes_on = trainer.global_step and self._fitted == id(pl_module)
        if earlier is not None and earlier is not state and goes_on:
            state.load_state_dict(earlier.state_dict())
        self._fitted = id(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        is_missing = self._loaded is None and trainer.ckpt_path is not None
        if is_missing and self.state is not None and self._compression.is_hooked:
            reason = f"{trainer.ckpt_path} has no state of qcomm's"
            restart(self.state, {"step": trainer.global_step}, reason)
        self._follow(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._follow(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._follow(trainer)

    def _follow(self, trainer: Any) -> None:
        """Lightning may restore a checkpoint at any time, as its learning rate finder does."""
        loaded, self._loaded = self._loaded, None
        if loaded and self.state is not None and self._compression.is_hooked:
            self.state.load_state_dict(loaded)
            self._compression.resumed(trainer.global_step)
        else:
            self._compression.follow(trainer.global_step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and saves rank 0's."""
        if self.state is None or not self._compression.is_hooked:
            return {}
        return self._loaded or self.state.gather_state_dict() or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

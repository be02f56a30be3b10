"""What the trainers' adapters share: choose the hook for a model that a framework has wrapped."""

import importlib
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.integrations.ddp import HookState, compress_ddp
from qcomm.integrations.deepspeed import compress_engine
from qcomm.integrations.deepspeed_internals import is_engine
from qcomm.integrations.fsdp import FSDPState, compress_fsdp
from qcomm.integrations.fsdp_weights import check_place
from qcomm.integrations.trainer_files import Load
from qcomm.integrations.trainer_logs import Log
from qcomm.training.policy import Formats
from qcomm.training.state import HookedState

DDP, FSDP2, DEEPSPEED = "DDP", "FSDP2", "DeepSpeed"
_HOOKS: dict[str, Callable[..., HookedState]]
_HOOKS = {DDP: compress_ddp, FSDP2: compress_fsdp, DEEPSPEED: compress_engine}
_SHARED = ["overrides", "start_step", "error_feedback", "monitor"]
_OPTIONS = {
    DDP: ["gather_format", "group", "grad_scaler", *_SHARED],
    FSDP2: ["weight_copy", "grad_scaler", *_SHARED],
    DEEPSPEED: ["weight_copy", *_SHARED],
}


def framework(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"qcomm.integrations.{extra} needs {module}, which does not import ({error}); install "
            f"it with: pip install {extra}"
        ) from error


def wrapper_of(model: nn.Module) -> str | None:
    """Name what averages the gradients of an uncompiled model, if qcomm has a hook for it."""
    if isinstance(model, DistributedDataParallel):
        return DDP
    if is_engine(model):
        return DEEPSPEED
    return FSDP2 if _torch.fsdp.sharded_groups(model) else None


class Compression:
    """A hook's arguments, checked at once, for a model that a trainer wraps later or repeatedly.

    A trainer's adapter tells it of the model, of each step and of each checkpoint that is loaded.
    """

    state: HookedState | None = None  # on a single process, one that serves no model
    # The state that the trainer must save and step. A DeepSpeed engine does both by itself.
    managed: HookedState | None = None
    _model: "weakref.ref[nn.Module] | None" = None
    _trainers_step: int | None = None  # the trainer's step when it was last read
    _log: Log | None = None

    def __init__(self, format: Formats | None, options: Mapping[str, Any]) -> None:
        known = list(dict.fromkeys(name for names in _OPTIONS.values() for name in names))
        for name in options.keys() - known:
            raise TypeError(f"{name}={options[name]!r} is no option; use any of {', '.join(known)}")
        self._format, self._options = format, dict(options)
        self._idle_state()  # checks DDP's options
        check_place(options.get("weight_copy"))

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle themselves to start their ranks, which hook their own models."""
        return {"_format": self._format, "_options": self._options}

    def hook(self, model: nn.Module, scaler: object) -> HookedState:
        """Hook the wrapped model, unless that is done. `scaler` is the framework's loss scaler."""
        wrapped = _torch.modules.uncompiled(model)
        if self.state is not None and self._model and self._model() is wrapped:
            return self.state
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        state = None if is_alone else self._attach(wrapped, scaler)
        self.managed = state if isinstance(state, HookState | FSDPState) else None
        self.state = state or self._idle_state()
        self._model, self._trainers_step = weakref.ref(wrapped), None
        return self.state

    def follow(self, step: int) -> None:
        """Take the trainer's count of optimizer steps, whenever that has changed.

        The trainer may count a step that a loss scaler skipped, or go back to an earlier one.
        """
        before, self._trainers_step = self._trainers_step, step
        if self.managed and step != before:
            self._go_to(self.managed, step, rewound=before is not None and step < before)

    def resume(self, load: Load, step: int | None) -> None:
        """Load the checkpoint of the trainer's `step`, which is None if the trainer counts none."""
        if self.managed:
            self._load(self.managed, load, step or 0)
            self._trainers_step = None
            if step is not None:
                self.follow(step)

    def begin_log(self) -> None:
        """Call this as training begins or resumes."""
        self._log = Log(self.state.bytes_sent if self.state else 0)

    def scalars(self) -> dict[str, float]:
        return self._log.scalars() if self._log else {}

    def _attach(self, model: nn.Module, scaler: object) -> HookedState | None:
        wrapper, options = wrapper_of(model), dict(self._options)
        if wrapper is None:
            raise TypeError(
                f"the model is a {type(model).__name__} on {dist.get_world_size()} ranks, but "
                "qcomm has hooks only for DDP, FSDP2 and DeepSpeed; pass the model that the "
                "framework has wrapped, or for FSDP1 and others use `qcomm run` or train inside "
                "`with qcomm.compress(format):`. Accelerate wraps no model that was first prepared "
                "for evaluation, and then averages no gradient; with Trainer, use "
                "eval_on_start=True"
            )
        if isinstance(scaler, torch.amp.GradScaler) and options.get("grad_scaler") is None:
            options["grad_scaler"] = None if wrapper == DEEPSPEED else scaler
        return _HOOKS[wrapper](model, self._format, **_only(wrapper, options))

    def _go_to(self, state: HookedState, step: int, rewound: bool) -> None:
        state.follow_trainer(step, rewound=rewound)

    def _load(self, state: HookedState, load: Load, step: int) -> None:
        load(state, step)

    def _idle_state(self) -> HookState:
        """Return a state that serves no model, so that code for several ranks also runs on one."""
        options = {name: value for name, value in self._options.items() if name in _OPTIONS[DDP]}
        return HookState(self._format, **options)


def _only(wrapper: str, options: Mapping[str, Any]) -> dict[str, Any]:
    names = _OPTIONS[wrapper]
    for name, value in options.items():
        if name not in names and value is not None:
            warnings.warn(
                f"{name}={value!r} does nothing, since the model is wrapped in {wrapper}",
                RuntimeWarning,
                stacklevel=2,
            )
    return {name: value for name, value in options.items() if name in names}

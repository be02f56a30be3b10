"""What the trainers' adapters share: choose the hook for a model that a framework has wrapped."""

import importlib
import inspect
import warnings
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.integrations.ddp import HookState, compress_ddp
from qcomm.integrations.fsdp import FSDPState, compress_fsdp
from qcomm.training.policy import Formats, Policy

_DDP, _FSDP2 = (
    [
        name
        for name, each in inspect.signature(hook).parameters.items()
        if each.kind is each.KEYWORD_ONLY
    ]
    for hook in (compress_ddp, compress_fsdp)
)


def framework(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"qcomm.integrations.{extra} needs {module}, which does not import ({error}); install "
            f"it with: pip install {extra}"
        ) from error


class Compression:
    """A format and options, checked at once, for a model that may be wrapped later and again."""

    def __init__(self, format: Formats | None, options: Mapping[str, Any]) -> None:
        known = list(dict.fromkeys(_DDP + _FSDP2))
        for name in options.keys() - known:
            raise TypeError(f"{name}={options[name]!r} is no option; use any of {', '.join(known)}")
        self._format, self._options = format, dict(options)
        self._idle_state()
        Policy.of(format, 0, param_format=options.get("param_format"))
        self.state: HookState | FSDPState | None = None
        self.is_hooked = False  # which on one process it never is
        self._model: weakref.ref[nn.Module] | None = None
        self._trainers_step: int | None = None  # when it was last read

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle themselves to start their ranks, which hook their own models."""
        return {**vars(self), "state": None, "is_hooked": False, "_model": None}

    def hook(self, model: nn.Module, scaler: object) -> HookState | FSDPState:
        """Compress what the framework calls to train, unless this has. `scaler` is its own."""
        wrapped = _torch.modules.uncompiled(model)
        if self.state is not None and self._model and self._model() is wrapped:
            return self.state
        options = dict(self._options)
        if isinstance(scaler, torch.amp.GradScaler) and options.get("grad_scaler") is None:
            options["grad_scaler"] = scaler
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if is_alone:
            self.state = self._idle_state()
        elif isinstance(wrapped, DistributedDataParallel):
            self.state = compress_ddp(wrapped, self._format, **_only(_DDP, options, "DDP"))
        elif _torch.fsdp.sharded_groups(wrapped):
            self.state = compress_fsdp(wrapped, self._format, **_only(_FSDP2, options, "FSDP2"))
        else:
            raise TypeError(
                f"the model is a {type(wrapped).__name__} on {dist.get_world_size()} ranks, but "
                "qcomm has hooks only for DDP and FSDP2; pass the model that the framework has "
                "wrapped, or for FSDP1 and others train inside `with qcomm.compress(format):`. "
                "Accelerate wraps no model that was first prepared for evaluation, and then "
                "averages no gradient; with Trainer, use eval_on_start=True"
            )
        self.is_hooked, self._model, self._trainers_step = not is_alone, weakref.ref(wrapped), None
        return self.state

    def follow(self, step: int) -> None:
        """Take the trainer's count of optimiser steps, whenever that has changed.

        It may have counted a step that a loss scaler skipped, or have gone back to an earlier one.
        """
        before, self._trainers_step = self._trainers_step, step
        if self.state is not None and self.is_hooked and step != before:
            self.state.follow_trainer(step, rewound=before is not None and step < before)

    def resumed(self, step: int) -> None:
        """The state is now that of the trainer's checkpoint, which is of this step."""
        self._trainers_step = None
        self.follow(step)

    def _idle_state(self) -> HookState:
        """It counts nothing, but lets code for several ranks run on one."""
        return HookState(self._format, **{k: v for k, v in self._options.items() if k in _DDP})


def restart(state: HookState | FSDPState, header: Mapping[str, Any], reason: str) -> None:
    """For a checkpoint without the whole state: take `header`'s fields, and no residuals."""
    saved, rank = state.state_dict(), str(dist.get_rank())
    (record,) = saved["ranks"][rank]
    saved["ranks"][rank] = ({**record, "residuals": {}, "residual_count": 0},)
    state.load_state_dict({**saved, **header})
    if dist.get_rank() == 0:
        warnings.warn(
            f"{reason}, so qcomm goes on from step {state.step} with no residuals",
            RuntimeWarning,
            stacklevel=2,
        )


def _only(names: list[str], options: Mapping[str, Any], wrapper: str) -> dict[str, Any]:
    for name, value in options.items():
        if name not in names and value is not None:
            warnings.warn(
                f"{name}={value!r} does nothing, since the model is wrapped in {wrapper}",
                RuntimeWarning,
                stacklevel=2,
            )
    return {name: value for name, value in options.items() if name in names}

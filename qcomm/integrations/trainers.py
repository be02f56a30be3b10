"""What the trainers' adapters share: choose the hook for a model that a framework has wrapped."""

import importlib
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
from qcomm.integrations.fsdp_weights import check_place
from qcomm.training.policy import Formats

_SHARED = ["overrides", "start_step", "error_feedback", "grad_scaler", "monitor"]
_DDP, _FSDP2 = ["gather_format", "group", *_SHARED], ["weight_copy", *_SHARED]


def framework(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"qcomm.integrations.{extra} needs {module}, which does not import ({error}); install "
            f"it with: pip install {extra}"
        ) from error


class Compression:
    """A hook's arguments, checked at once, for a model that a trainer wraps later or repeatedly."""

    _trainers_step: int | None = None  # the trainer's step when it was last read

    def __init__(self, format: Formats | None, options: Mapping[str, Any]) -> None:
        known = list(dict.fromkeys(_DDP + _FSDP2))
        for name in options.keys() - known:
            raise TypeError(f"{name}={options[name]!r} is no option; use any of {', '.join(known)}")
        self._format, self._options = format, dict(options)
        self._idle_state()  # checks DDP's options
        check_place(options.get("weight_copy"))
        self.state: HookState | FSDPState | None = None
        self.is_hooked = False  # it stays False on a single process
        self._model: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle themselves to start their ranks, which hook their own models."""
        return {**vars(self), "state": None, "is_hooked": False, "_model": None}

    def hook(self, model: nn.Module, scaler: object) -> HookState | FSDPState:
        """Hook the wrapped model, unless that is done. `scaler` is the framework's loss scaler."""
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
        """Take the trainer's count of optimizer steps, whenever that has changed.

        The trainer may count a step that a loss scaler skipped, or go back to an earlier one.
        """
        before, self._trainers_step = self._trainers_step, step
        if self.state is not None and self.is_hooked and step != before:
            self.state.follow_trainer(step, rewound=before is not None and step < before)

    def resumed(self, step: int) -> None:
        """Note that the state was loaded from the trainer's checkpoint of this step."""
        self._trainers_step = None
        self.follow(step)

    def _idle_state(self) -> HookState:
        """Return a state that serves no model, so that code for several ranks also runs on one."""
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

"""What the states of the DDP and FSDP2 hooks share: their options, formats and steps."""

from collections.abc import Mapping
from typing import Any

import torch

from qcomm import _torch
from qcomm.metrics.monitor import Monitor
from qcomm.training import checkpoint
from qcomm.training.feedback import Residuals
from qcomm.training.gradients import Reducer
from qcomm.training.policy import OFF, Formats, Policy
from qcomm.training.state import State
from qcomm.training.steps import Steps


class GradientState(State):
    _built: Policy = OFF  # from the options, before any `set_format`
    _steps: Steps

    def follow_trainer(self, step: int, *, rewound: bool) -> None:
        """For the trainers' adapters alone. Residuals of steps that were undone are dropped."""
        reducer = self._reducer
        if rewound:
            reducer.restore(step, reducer.traffic, Residuals())
        self._steps.go_to(step)

    def _next_step(self) -> int:
        return self._steps.next

    def _in_force(self) -> Policy:
        return self._built.with_changes(self._formats)

    def _asked_for(self, format: Formats, **options: Any) -> Policy:
        """The policy that a call of `set_format` wants."""
        if self._reducer.in_pass and _torch.autograd.in_backward():
            raise RuntimeError("set_format was called during backward; call it between steps")
        return self._in_force().changed(format, **options)

    def _check_formats(self, formats: Mapping[str, Any]) -> None:
        with checkpoint.reading():
            self._built.with_changes(formats)

    def _loaded(self) -> None:
        self._steps.go_to(self._reducer.step)


def new_reducer(
    error_feedback: bool, grad_scaler: torch.amp.GradScaler | None, monitor: Monitor | None
) -> Reducer:
    if not isinstance(error_feedback, bool):
        raise TypeError(f"error_feedback must be True or False, not {error_feedback!r}")
    if grad_scaler is not None and not callable(getattr(grad_scaler, "scale", None)):
        raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}")
    if monitor is not None and not isinstance(monitor, Monitor):
        raise TypeError(f"monitor must be a qcomm.Monitor, not {monitor!r}")
    return Reducer(error_feedback, grad_scaler, monitor)

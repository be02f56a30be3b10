"""Check the options that the DDP and FSDP2 hooks share."""

from typing import Any

import torch

from qcomm import _torch
from qcomm.collectives.reducer import Reducer
from qcomm.formats import Format
from qcomm.integrations.policy import Policy
from qcomm.metrics.monitor import Monitor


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


def changed(policy: Policy, reducer: Reducer, format: str | Format, **options: Any) -> Policy:
    """What `set_format` asks for: the same object if that is no change, so that plans are kept."""
    if reducer.in_step and _torch.in_backward():
        raise RuntimeError("set_format was called during backward; call it between steps")
    new = policy.changed(format, **options)
    return policy if new == policy else new

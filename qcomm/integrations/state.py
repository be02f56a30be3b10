"""What the DDP and FSDP2 hooks keep between steps: counters, residuals and a monitor."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qcomm.collectives import arguments
from qcomm.collectives.feedback import Feedback, Residuals
from qcomm.collectives.link import Traffic
from qcomm.collectives.slicing import Observer
from qcomm.formats import Format
from qcomm.metrics.monitor import Monitor

_VERSION = 1  # of the state_dict
_KEYS = (
    "version",
    "kind",
    "layout",
    "rank",
    "parameters",
    "bytes_sent",
    "bytes_saved",
    "residuals",
)
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Names that stay the same with and without torch.compile and checkpoint wrappers."""
    for name, parameter in model.named_parameters():
        yield ".".join(part for part in name.split(".") if part not in _WRAPPERS), parameter


class State:
    """One rank's state. Each rank saves and loads its own `state_dict`."""

    _kind: str

    def __init__(
        self,
        format: str | Format,
        error_feedback: bool,
        grad_scaler: torch.amp.GradScaler | None,
        monitor: Monitor | None,
    ) -> None:
        self._fmt = arguments.wire_format("format", format)
        if not isinstance(error_feedback, bool):
            raise TypeError(f"error_feedback must be True or False, not {error_feedback!r}")
        if grad_scaler is not None and not callable(getattr(grad_scaler, "scale", None)):
            raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}")
        if monitor is not None and not isinstance(monitor, Monitor):
            raise TypeError(f"monitor must be a qcomm.Monitor, not {monitor!r}")
        self._grad_scaler, self._monitor = grad_scaler, monitor
        self._residuals = Residuals() if error_feedback else None
        self._traffic = Traffic()
        self._shapes: dict[str, list[int]] = {}  # by parameter
        self._layout: list[int] = []  # the ranks along each dimension of the mesh
        self._rank = 0

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other ranks; with two levels, to other nodes."""
        return self._traffic.sent

    @property
    def bytes_saved(self) -> int:
        """How many more it would have sent without compression."""
        return self._traffic.plain - self._traffic.sent

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's counters and residuals. It loads with `weights_only=True`."""
        return {
            "version": _VERSION,
            "kind": self._kind,
            "layout": list(self._layout),
            "rank": self._rank,
            "parameters": dict(self._shapes),
            "bytes_sent": self.bytes_sent,
            "bytes_saved": self.bytes_saved,
            "residuals": self._residuals.state() if self._residuals else [],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what this rank saved. The format may differ; the model and the ranks may not."""
        if not isinstance(state_dict, Mapping) or any(key not in state_dict for key in _KEYS):
            held = list(state_dict)[:8] if isinstance(state_dict, Mapping) else type(state_dict)
            raise ValueError(f"state_dict holds {held}; pass what this state's state_dict() gave")
        if state_dict["version"] > _VERSION:
            raise ValueError(
                f"state_dict has version {state_dict['version']}, but this qcomm reads up to "
                f"{_VERSION}; upgrade qcomm"
            )
        for key, what, ours in (
            ("kind", "wrapper", self._kind),
            ("layout", "world size", self._layout),
            ("rank", "rank", self._rank),
        ):
            if state_dict[key] != ours:
                raise ValueError(
                    f"state_dict was saved with {what} {_spell(state_dict[key])}, but this is "
                    f"{what} {_spell(ours)}; load each rank's own state into a run of the same "
                    "shape, or start without it"
                )
        if state_dict["residuals"] and not self._residuals:
            raise ValueError(
                "state_dict holds residuals, which would be lost with error_feedback=False; "
                "turn it on, or start without the state"
            )
        residuals = Residuals.from_state(state_dict["residuals"])
        self._adopt_shapes(state_dict["parameters"])
        self._residuals = self._residuals and residuals
        self._traffic.sent = state_dict["bytes_sent"]
        self._traffic.plain = state_dict["bytes_sent"] + state_dict["bytes_saved"]

    def _adopt_shapes(self, saved: Mapping[str, Sequence[int]]) -> None:
        for name in {**saved, **self._shapes}:
            check_shape(name, saved.get(name), self._shapes.get(name))

    def _feedback(
        self,
        widths: Mapping[str, int],
        rows: int,
        owned: Sequence[slice],
        divisor: float,
        device: torch.device,
    ) -> Feedback | None:
        if self._residuals is None:
            return None
        feedback = self._residuals.of(widths, rows, owned, divisor, device)
        if self._grad_scaler is None:
            return feedback
        # Unlike get_scale(), this does not make the host wait for a GPU.
        one = torch.ones((), dtype=torch.float32, device=device)
        return feedback._replace(scale=self._grad_scaler.scale(one))

    def _observer(self, widths: Mapping[str, int]) -> Observer | None:
        """What shows the monitor each parameter's columns, if it samples this step."""
        monitor = self._monitor
        if monitor is None or not monitor._due:
            return None

        def observe(first: int, values: Tensor, decoded: Tensor) -> None:
            start = -first
            for name, width in widths.items():
                if start < values.shape[1] and start + width > 0:
                    span = slice(max(start, 0), start + width)
                    monitor._record(name, values[:, span], decoded[:, span])
                start += width

        return observe

    @contextlib.contextmanager
    def _counting(self, widths: Mapping[str, int]) -> Iterator[None]:
        """Share the traffic caused inside among parameters by size, for the monitor."""
        sent, saved = self.bytes_sent, self.bytes_saved
        yield
        if self._monitor is not None and self._monitor._due:
            sent, saved = self.bytes_sent - sent, self.bytes_saved - saved
            total = max(1, sum(widths.values()))
            for name, width in widths.items():
                self._monitor._count(name, sent * width / total, saved * width / total)


def check_shape(name: str, saved: Sequence[int] | None, ours: Sequence[int] | None) -> None:
    if saved is None or ours is None or list(saved) != list(ours):
        there, here = ("is missing" if s is None else f"has shape {list(s)}" for s in (saved, ours))
        raise ValueError(
            f"state_dict was saved for another model: parameter {name!r} {there} in it and {here} "
            "in this one; load it into the same model, or start without it"
        )


def _spell(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)

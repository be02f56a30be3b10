"""What the DDP and FSDP2 hooks show their users: options, counters and a `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from qcomm.collectives.reducer import ALL_REDUCE, REDUCE_SCATTER, Reducer
from qcomm.metrics.monitor import Monitor

_VERSION = 2  # of the state_dict
_KEYS = (  # of every version
    "version",
    "kind",
    "layout",
    "rank",
    "parameters",
    "bytes_sent",
    "bytes_saved",
    "residuals",
)


def new_reducer(
    error_feedback: bool, grad_scaler: torch.amp.GradScaler | None, monitor: Monitor | None
) -> Reducer:
    """Check the options that both hooks take."""
    if not isinstance(error_feedback, bool):
        raise TypeError(f"error_feedback must be True or False, not {error_feedback!r}")
    if grad_scaler is not None and not callable(getattr(grad_scaler, "scale", None)):
        raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}")
    if monitor is not None and not isinstance(monitor, Monitor):
        raise TypeError(f"monitor must be a qcomm.Monitor, not {monitor!r}")
    return Reducer(error_feedback, grad_scaler, monitor)


class State:
    """One rank's state. Each rank saves and loads its own `state_dict`."""

    _kind: str

    def __init__(
        self, reducer: Reducer, layout: list[int], rank: int, shapes: dict[str, list[int]]
    ) -> None:
        self._reducer, self._rank = reducer, rank
        self._layout = layout  # the ranks along each dimension of the mesh
        self._shapes = shapes  # by parameter

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other nodes; on one node, to other ranks."""
        return self._reducer.traffic.sent

    @property
    def bytes_saved(self) -> int:
        """This rank's part of what an uncompressed ring would have sent, less `bytes_sent`."""
        return self._reducer.traffic.saved

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's counters and residuals. It loads with `weights_only=True`."""
        return {
            "version": _VERSION,
            "kind": self._kind,
            "layout": list(self._layout),
            "rank": self._rank,
            "parameters": dict(self._shapes),
            **self._reducer.state(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what this rank saved. The format may differ; the model and the ranks may not.

        Raises:
            ValueError: it is damaged, newer than this qcomm, or from another model, wrapper, rank
                or world size; or it holds residuals, and `error_feedback` is off. Nothing is
                changed.
        """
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
        if state_dict["version"] == 1:
            state_dict = self._from_version_1(state_dict)
        self._load(state_dict)

    def _from_version_1(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """It had no step or seed, and each wrapper had one collective."""
        collective = ALL_REDUCE if self._kind == "DDP" else REDUCE_SCATTER
        residuals = [{**entry, "collective": collective} for entry in state_dict["residuals"]]
        return {**state_dict, "step": 0, "seed": self._reducer.seed, "residuals": residuals}

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict["parameters"]
        for name in {**saved, **self._shapes}:
            check_shape(name, saved.get(name), self._shapes.get(name))
        self._reducer.load(state_dict)


def check_shape(name: str, saved: Sequence[int] | None, ours: Sequence[int] | None) -> None:
    if saved is None or ours is None or list(saved) != list(ours):
        there, here = ("is missing" if s is None else f"has shape {list(s)}" for s in (saved, ours))
        raise ValueError(
            f"state_dict was saved for another model: parameter {name!r} {there} in it and {here} "
            "in this one; load it into the same model, or start without it"
        )


def _spell(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)

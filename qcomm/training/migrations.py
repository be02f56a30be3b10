"""Read what earlier releases stored: a `state_dict` of version 1, and pickled states.

Each function returns today's form. Nothing else in the package knows an older one.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qcomm.training import checkpoint
from qcomm.training.checkpoint import Record, Unsuitable
from qcomm.training.placement import Placement
from qcomm.training.residuals import BEFORE_SUM, SCATTER, BufferResiduals, Piece

_Pieces = dict[str, list[Piece]]


def read_version_1(
    saved: Mapping[str, Any],
    mesh_shape: list[int],
    rank: int,
    placements: Mapping[str, Placement],
    divisor: Callable[[str], float],
) -> Record:
    """Version 1 held one rank's whole buffers, so it loads only into the same rank and mesh."""
    with checkpoint.reading():
        for key, what, ours in (("layout", "world size", mesh_shape), ("rank", "rank", rank)):
            if saved[key] != ours:
                there, here = (_spell(value) for value in (saved[key], ours))
                raise Unsuitable(
                    f"state_dict was saved with {what} {there}, but this is {what} {here}; load "
                    "each rank's own state of version 1 into a run of the same shape, or start "
                    "without it"
                )
        stage = BEFORE_SUM if saved["kind"] == "DDP" else SCATTER
        pieces = _pieces([_read_buffer(entry, stage) for entry in saved["residuals"]], divisor)
        theirs = _placements(saved["parameters"], pieces)
        for name in theirs.keys() & placements.keys():  # the ranks are the same, so the shards are
            if theirs[name].shape == placements[name].shape:
                theirs[name] = placements[name]
        return Record(checkpoint.read_count(saved), theirs, pieces)


def _read_buffer(entry: Mapping[str, Any], stage: str) -> BufferResiduals:
    widths, owned = entry["widths"], [slice(*pair) for pair in entry["owned"]]
    names = ", ".join(widths)
    first, second = (checkpoint.read_values(names, entry[key]) for key in ("first", "second"))
    needed = (len(first), sum(widths.values())), (sum(s.stop - s.start for s in owned),)
    if (first.shape, second.shape) != needed:
        raise ValueError(
            f"the residuals of {names} have shapes {tuple(first.shape)} and "
            f"{tuple(second.shape)}, not {needed[0]} and {needed[1]}"
        )
    return _buffer(stage, widths, first, owned, second)


def _buffer(
    stage: str, widths: Mapping[str, int], first: Any, owned: Sequence[slice], second: Any
) -> BufferResiduals:
    """Release 4212b55 padded nothing, and every rank had residuals for all of a buffer."""
    *starts, _ = itertools.accumulate(widths.values(), initial=0)
    rows, columns = list(range(len(first))), [slice(0, first.shape[1])]
    return BufferResiduals(stage, widths, starts, rows, columns, first, owned, second)


def _pieces(buffers: Sequence[BufferResiduals], divisor: Callable[[str], float]) -> _Pieces:
    """Release 4212b55 kept the residuals from before the sum undivided."""
    pieces: _Pieces = {}
    for buffer in buffers:
        for name, piece in buffer.pieces():
            by = divisor(name) if piece.stage == buffer.stage else 1
            pieces.setdefault(name, []).append(piece._replace(values=(piece.values / by).cpu()))
    return pieces


def _placements(shapes: Mapping[str, Sequence[int]], pieces: _Pieces) -> dict[str, Placement]:
    """A complex parameter shows only in having twice as many residuals as values."""
    widths = {name: some[0].values.shape[1] for name, some in pieces.items()}
    return {
        name: Placement.whole(shape, widths.get(name) == 2 * math.prod(shape))
        for name, shape in shapes.items()
    }


def _spell(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)


class PickledObject:
    """Stands in for an internal class that an old pickle names, and keeps its fields."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.fields = fields


class PickledTuple(tuple[Any, ...]):
    """Stands in for an internal named tuple that an old pickle names."""

    def __new__(cls, *values: Any) -> "PickledTuple":
        return super().__new__(cls, values)


def public_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that a user's subclass has set on a state, which a pickle keeps."""
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def upgrade_pickle(fields: dict[str, Any]) -> dict[str, Any]:
    """Return what `State.__getstate__` gives today, from what it gave in any release."""
    if "pickle_version" in fields:
        return fields
    return _from_4212b55(fields) if "_traffic" in fields else _from_1a8ee1b(fields)


def _from_4212b55(fields: dict[str, Any]) -> dict[str, Any]:
    """Only a `HookState` could be pickled."""
    residuals, ranks = fields["_residuals"], math.prod(fields["_layout"])
    homes = residuals.fields["_homes"].values() if residuals else ()
    buffers = [_buffer(BEFORE_SUM, *each[:4]) for each in {id(h): h for h in homes}.values()]
    pieces = _pieces(buffers, lambda _: ranks)
    return {
        "options": {
            "format": fields["_fmt"],
            "error_feedback": residuals is not None,
            "grad_scaler": fields["_grad_scaler"],
        },
        "changes": {},
        "step": 0,
        "count": fields["_traffic"].fields,
        "loss_scale": None,
        "residuals": pieces,
        "placements": {n: p._asdict() for n, p in _placements(fields["_shapes"], pieces).items()},
        "used_as": (fields["_rank"], ranks),
        "attributes": public_attributes(fields),
    }


def _from_1a8ee1b(fields: dict[str, Any]) -> dict[str, Any]:
    """A `HookState` chose its fields. `FSDPState` and `ErrorFeedback` stored their attributes."""
    is_ddp = "reducer" in fields
    reducer = fields["reducer" if is_ddp else "_reducer"].fields
    residuals, policy = reducer["residuals"], fields["policy"] if is_ddp else {}
    if is_ddp:
        placements, attributes = fields["placements"], fields["of_subclass"]
    else:
        placements = {name: Placement(*each)._asdict() for name, each in fields["_known"].items()}
        attributes = public_attributes(fields)
    return {
        "options": {
            "format": policy.get("fmt", "fp32"),
            "gather_format": policy.get("gather_fmt"),
            "overrides": dict(policy.get("overrides", ())),
            "start_step": policy.get("start_step", 0),
            "error_feedback": residuals is not None,
            "grad_scaler": reducer["grad_scaler"],
        },
        "changes": {"format": {0: "fp32"}, "is_off": True} if policy.get("is_off") else {},
        "step": reducer["step"],
        "count": reducer["traffic"].fields,
        "loss_scale": reducer["_loss_scale"],
        "residuals": residuals.fields["pieces"] if residuals else {},
        "placements": placements,
        "used_as": fields.get("used_as"),
        "ranks": fields.get("_ranks"),
        "attributes": attributes,
    }

"""The hooks' `state_dict`: write it, check it and read it. `migrations.py` reads version 1.

Version 3 is {"version", "kind", "world_size", "step", "ranks"}, where "ranks" maps the number of
each rank in the job to its `Record`.

`torch.distributed.checkpoint` keeps one copy of each key, and loads only the keys that a new state
has, all of which must exist. So "ranks" has the same slots at any world size, most of them None.
Of W ranks, rank r has slots r, r + W, ...: it saves into the first, and loads what any of them
holds. A record is wrapped in a tuple, which the checkpoint stores whole, whatever is inside.

"kind" is the wrapper's name, or after `set_format` a tuple of that and the changed formats.
Version 2 has only the name. A key for the formats would keep distributed checkpoints of version 2
from loading, and a rank that is new in a larger world has no record to find them in.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.comm.traffic import ByteCount
from qcomm.formats import round_up
from qcomm.training.placement import Placement, check_same_model, moved
from qcomm.training.residuals import SCATTER, STAGES, Piece

VERSION = 3
_FEW_SLOTS, _MANY_SLOTS = 1024, 32768  # each costs a checkpoint about a kilobyte


class Record(NamedTuple):
    """One rank's part of a state."""

    bytes: ByteCount
    placements: Mapping[str, Placement]
    pieces: dict[str, list[Piece]]  # on the CPU


def write(
    kind: str, changes: Mapping[str, Any], step: int, world_size: int, records: Mapping[int, Record]
) -> dict[str, Any]:
    slots = _FEW_SLOTS if world_size <= _FEW_SLOTS else round_up(world_size, _MANY_SLOTS)
    ranks: dict[str, Any] = {}
    for rank, record in records.items():
        ranks |= dict.fromkeys(map(str, range(rank, slots, world_size)))
        ranks[str(rank)] = (_written(record),)
    return {
        "version": VERSION,
        "kind": (kind, copy.deepcopy(dict(changes))) if changes else kind,
        "world_size": world_size,
        "step": step,
        "ranks": ranks,
    }


def _written(record: Record) -> dict[str, Any]:
    return {
        "bytes_sent": record.bytes.sent,
        "bytes_saved": record.bytes.saved,
        "parameters": {name: each._asdict() for name, each in record.placements.items()},
        "residuals": {
            name: [piece._asdict() for piece in pieces]
            for name, pieces in record.pieces.items()
            if pieces
        },
        "residual_count": _residual_count(record),
    }


def version_of(state_dict: Mapping[str, Any], kind: str) -> int:
    if not isinstance(state_dict, Mapping) or not {"version", "kind"} <= state_dict.keys():
        held = list(state_dict)[:8] if isinstance(state_dict, Mapping) else type(state_dict)
        raise ValueError(f"state_dict holds {held}; pass what this state's state_dict() gave")
    version = _integer_in(state_dict, "version", least=1)
    if version > VERSION:
        raise ValueError(
            f"state_dict has version {version}, but this qcomm reads up to {VERSION}; upgrade qcomm"
        )
    saved = state_dict["kind"]
    saved = saved[0] if isinstance(saved, tuple) and saved else saved
    if saved != kind:
        raise ValueError(
            f"state_dict was saved with wrapper {saved}, but this is wrapper {kind}; "
            "load it into a run of the same kind, or start without it"
        )
    return version


def changes_in(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    with reading():
        kind = state_dict["kind"]
        return {} if isinstance(kind, str) else copy.deepcopy({**kind[1]})


def read(state_dict: Mapping[str, Any], rank: int, world_size: int) -> tuple[int, list[Record]]:
    """Return the step, and the records that this rank is to load."""
    with reading():
        saved_size, ranks = _integer_in(state_dict, "world_size", least=1), state_dict["ranks"]
        records = []
        for number in range(rank, saved_size, world_size):
            if ranks.get(str(number)) is None:
                held = [key for key, record in ranks.items() if record is not None]
                raise Unsuitable(
                    f"state_dict holds rank {', '.join(held[:8]) or 'none'} of world size "
                    f"{saved_size}, but rank {rank} of world size {world_size} needs rank "
                    f"{number}; load each rank's own at the same world size, or save with "
                    "torch.distributed.checkpoint or gather_state_dict()"
                )
            (record,) = ranks[str(number)]
            records.append(_read_record(record))
        return _integer_in(state_dict, "step"), records


def _read_record(saved: Mapping[str, Any]) -> Record:
    pieces = {
        name: [Piece(**{**each, "values": read_values(name, each["values"])}) for each in some]
        for name, some in saved["residuals"].items()
    }
    placements = {name: Placement(**each) for name, each in saved["parameters"].items()}
    record = Record(read_count(saved), placements, pieces)
    if _residual_count(record) != saved["residual_count"]:
        raise ValueError(
            f"it has {_residual_count(record)} of its {saved['residual_count']} residuals"
        )
    return record


def pieces_for(records: Sequence[Record], ours: Mapping[str, Placement]) -> dict[str, list[Piece]]:
    """Check that the records are of this sharded model, and fit their residuals to our shards."""
    pieces: dict[str, list[Piece]] = {}
    for record in records:
        check_same_model(record.placements, ours)
        check_pieces(record)
        for name, some in record.pieces.items():
            pieces.setdefault(name, []).extend(moved(some, record.placements[name], ours[name]))
    return pieces


def check_pieces(record: Record) -> None:
    """Raise unless each piece lies inside its parameter."""
    with reading():
        for name, pieces in record.pieces.items():
            placement = record.placements[name]
            width = math.prod(placement.shard_shape)
            for stage, rows, start, values in pieces:
                height = placement.shards if stage == SCATTER else 1
                fits = isinstance(start, int) and 0 <= start <= width - values.shape[-1]
                has_rows = values.dim() == 2 and len(values) == len({*rows} & {*range(height)})
                if not (stage in STAGES and fits and has_rows and len(rows) == len(values)):
                    raise ValueError(
                        f"the {stage} residuals of {name} have shape {tuple(values.shape)}, rows "
                        f"{rows} and start {start}, which do not fit {height} by {width} values"
                    )


class Unsuitable(ValueError):
    """An error whose message is complete, so that `reading` lets it through."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turn any error in reading a `state_dict` into one that says that it is damaged."""
    try:
        yield
    except Unsuitable:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"state_dict is damaged: {fault}; load what state_dict() gave, unchanged, or start "
            "without it"
        ) from error


def read_values(name: str, saved: Tensor) -> Tensor:
    """Copy residuals to the CPU. A GPU's copy is made later, on the stream that will use it."""
    if not isinstance(saved, Tensor) or not saved.is_floating_point() or saved.is_meta:
        raise ValueError(f"the residuals of {name} are no floats, but {saved!r:.60}")
    values = saved.detach().to("cpu", torch.float32, copy=True)
    if not values.isfinite().all():
        raise ValueError(f"the residuals of {name} hold NaN or Inf")
    return values


def read_count(saved: Mapping[str, Any]) -> ByteCount:
    sent = _integer_in(saved, "bytes_sent")
    return ByteCount(sent, sent + _integer_in(saved, "bytes_saved", least=-sent))


def _integer_in(saved: Mapping[str, Any], key: str, least: int = 0) -> int:
    value = saved[key]
    if type(value) is not int or value < least:
        raise Unsuitable(
            f"state_dict is damaged: its {key} is {value!r}; load what state_dict() gave, "
            "unchanged, or start without it"
        )
    return value


def _residual_count(record: Record) -> int:
    return sum(piece.values.numel() for pieces in record.pieces.values() for piece in pieces)

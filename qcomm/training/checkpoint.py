"""The hooks' `state_dict`: write it, check it, and read every version.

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.comm.link import Traffic
from qcomm.formats import round_up
from qcomm.training.feedback import BEFORE_SUM, SCATTER, STAGES, Feedback, Piece
from qcomm.training.placement import Placement

VERSION = 3
_FEW_SLOTS, _MANY_SLOTS = 1024, 32768  # each costs a checkpoint about a kilobyte


class Record(NamedTuple):
    """All that is one rank's own."""

    traffic: Traffic
    placements: Mapping[str, Placement]
    pieces: dict[str, list[Piece]]  # on the CPU


def write(
    kind: str, formats: Mapping[str, Any], step: int, world_size: int, records: Mapping[int, Record]
) -> dict[str, Any]:
    slots = _FEW_SLOTS if world_size <= _FEW_SLOTS else round_up(world_size, _MANY_SLOTS)
    ranks: dict[str, Any] = {}
    for rank, record in records.items():
        ranks |= dict.fromkeys(map(str, range(rank, slots, world_size)))
        ranks[str(rank)] = (_written(record),)
    return {
        "version": VERSION,
        "kind": (kind, copy.deepcopy(dict(formats))) if formats else kind,
        "world_size": world_size,
        "step": step,
        "ranks": ranks,
    }


def _written(record: Record) -> dict[str, Any]:
    return {
        "bytes_sent": record.traffic.sent,
        "bytes_saved": record.traffic.saved,
        "parameters": {name: each._asdict() for name, each in record.placements.items()},
        "residuals": {
            name: [piece._asdict() for piece in pieces]
            for name, pieces in record.pieces.items()
            if pieces
        },
        "residual_count": _count(record),
    }


def version_of(state_dict: Mapping[str, Any], kind: str) -> int:
    if not isinstance(state_dict, Mapping) or not {"version", "kind"} <= state_dict.keys():
        held = list(state_dict)[:8] if isinstance(state_dict, Mapping) else type(state_dict)
        raise ValueError(f"state_dict holds {held}; pass what this state's state_dict() gave")
    version = _count_in(state_dict, "version", least=1)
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


def formats_in(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    with reading():
        kind = state_dict["kind"]
        return {} if isinstance(kind, str) else copy.deepcopy({**kind[1]})


def read(state_dict: Mapping[str, Any], rank: int, world_size: int) -> tuple[int, list[Record]]:
    """The step, and the records that fall to this rank."""
    with reading():
        saved_size, ranks = _count_in(state_dict, "world_size", least=1), state_dict["ranks"]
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
        return _count_in(state_dict, "step"), records


def _read_record(saved: Mapping[str, Any]) -> Record:
    pieces = {
        name: [Piece(**{**each, "values": _values(name, each["values"])}) for each in some]
        for name, some in saved["residuals"].items()
    }
    placements = {name: Placement(**each) for name, each in saved["parameters"].items()}
    record = Record(_traffic(saved), placements, pieces)
    if _count(record) != saved["residual_count"]:
        raise ValueError(f"it has {_count(record)} of its {saved['residual_count']} residuals")
    return record


def read_version_1(
    saved: Mapping[str, Any],
    layout: list[int],
    rank: int,
    placements: Mapping[str, Placement],
    divisor: Callable[[str], float],
) -> Record:
    """It held one rank's buffers, for these very ranks, and before their `divisor`."""
    with reading():
        for key, what, ours in (("layout", "world size", layout), ("rank", "rank", rank)):
            if saved[key] != ours:
                there, here = (_spell(value) for value in (saved[key], ours))
                raise Unsuitable(
                    f"state_dict was saved with {what} {there}, but this is {what} {here}; load "
                    "each rank's own state of version 1 into a run of the same shape, or start "
                    "without it"
                )
        stage = BEFORE_SUM if saved["kind"] == "DDP" else SCATTER
        pieces: dict[str, list[Piece]] = {}
        for entry in saved["residuals"]:
            widths, owned = entry["widths"], [slice(*pair) for pair in entry["owned"]]
            names = ", ".join(widths)
            first, second = (_values(names, entry[key]) for key in ("first", "second"))
            needed = (len(first), sum(widths.values())), (sum(s.stop - s.start for s in owned),)
            if (first.shape, second.shape) != needed:
                raise ValueError(
                    f"the residuals of {names} have shapes {tuple(first.shape)} and "
                    f"{tuple(second.shape)}, not {needed[0]} and {needed[1]}"
                )
            for name, piece in Feedback(widths, first, owned, second, stage=stage).pieces():
                pieces.setdefault(name, []).append(in_new_units(piece, divisor(name)))
        theirs = placements_of_version_1(saved["parameters"], pieces)
        for name in theirs.keys() & placements.keys():  # the ranks are the same, so the shards are
            if theirs[name].shape == placements[name].shape:
                theirs[name] = placements[name]
        return Record(_traffic(saved), theirs, pieces)


def placements_of_version_1(
    shapes: Mapping[str, Sequence[int]], pieces: Mapping[str, Sequence[Piece]]
) -> dict[str, Placement]:
    """A complex parameter shows only in having twice as many residuals as values."""
    widths = {name: some[0].values.shape[1] for name, some in pieces.items()}
    return {
        name: Placement.whole(shape, widths.get(name) == 2 * math.prod(shape))
        for name, shape in shapes.items()
    }


def in_new_units(piece: Piece, divisor: float) -> Piece:
    """Version 1 kept the residuals of the first rounding undivided."""
    is_first = piece.stage in (SCATTER, BEFORE_SUM)
    return piece._replace(values=piece.values / divisor) if is_first else piece


def check_pieces(record: Record) -> None:
    """That each lies inside its parameter."""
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
    """Its message is whole, so `reading` lets it through."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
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


def _values(name: str, saved: Tensor) -> Tensor:
    """A copy. It waits on the CPU, so that a GPU's copy belongs to the stream that uses it."""
    if not isinstance(saved, Tensor) or not saved.is_floating_point() or saved.is_meta:
        raise ValueError(f"the residuals of {name} are no floats, but {saved!r:.60}")
    values = saved.detach().to("cpu", torch.float32, copy=True)
    if not values.isfinite().all():
        raise ValueError(f"the residuals of {name} hold NaN or Inf")
    return values


def _traffic(saved: Mapping[str, Any]) -> Traffic:
    sent = _count_in(saved, "bytes_sent")
    return Traffic(sent, sent + _count_in(saved, "bytes_saved", least=-sent))


def _count_in(saved: Mapping[str, Any], key: str, least: int = 0) -> int:
    value = saved[key]
    if type(value) is not int or value < least:
        raise Unsuitable(
            f"state_dict is damaged: its {key} is {value!r}; load what state_dict() gave, "
            "unchanged, or start without it"
        )
    return value


def _count(record: Record) -> int:
    return sum(piece.values.numel() for pieces in record.pieces.values() for piece in pieces)


def _spell(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)

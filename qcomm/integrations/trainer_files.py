"""Keep a hook's state in a trainer's checkpoint folder, in a file for each rank.

Saving sends nothing, and needs no disk that all nodes share.
"""

import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from qcomm.training.state import HookedState

Folder = str | os.PathLike[str]
Load = Callable[[HookedState, int], None]  # it goes on from that step if it finds no saved state


def save(state: HookedState, folder: Folder, name: str) -> None:
    path = _path(folder, name, dist.get_rank())
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state.state_dict(), path)


def load(state: HookedState, folder: Folder, name: str, trainers_step: int) -> None:
    """Every rank calls it. If any lacks a file or finds it damaged, none loads."""
    rank, world, damage = dist.get_rank(), dist.get_world_size(), list[str]()
    ours = _read(_path(folder, name, rank), damage)
    header = _from_all(ours and {key: ours[key] for key in ours.keys() - {"ranks"}})[0]
    ranks, missing = {}, None
    for number in range(rank, header["world_size"] if header else 0, world):
        saved = ours if number == rank else _read(_path(folder, name, number), damage)
        if saved is None or any(saved[key] != value for key, value in header.items()):
            missing = number  # the file is absent, or left from an earlier save
        else:
            ranks[str(number)] = saved["ranks"].get(str(number))
    everyones = _from_all((missing, damage))
    for fault in damage + [fault for _, some in everyones for fault in some]:
        raise ValueError(f"{fault}; restore it, or delete it to resume without qcomm's residuals")
    if header is None:
        restart(state, {"step": trainers_step}, f"{folder} has no {_path('', name, 0)}")
    elif absent := [number for number, _ in everyones if number is not None]:
        reason = f"{folder} has no {_path('', name, absent[0])} of the same step as rank 0's"
        restart(state, {key: header[key] for key in ("step", "kind")}, reason)
    else:
        state.load_state_dict({**header, "ranks": ranks})


def restart(state: HookedState, header: Mapping[str, Any], reason: str) -> None:
    """For a checkpoint without the whole state: take `header`'s fields, and no residuals."""
    saved, rank = state.state_dict(), str(dist.get_rank())
    (record,) = saved["ranks"][rank]
    saved["ranks"][rank] = ({**record, "residuals": {}, "residual_count": 0},)
    state.load_state_dict({**saved, **header})
    if dist.get_rank() == 0:
        warnings.warn(
            f"{reason}, so qcomm's schedule of formats goes on from step {header['step']}, with no "
            "residuals",
            RuntimeWarning,
            stacklevel=2,
        )


def load_or_warm_up(state: HookedState, load: Load) -> None:
    """Load a state if there is one that fits, and else go back to step 0, as a new run starts."""
    try:
        load(state, 0)
    except ValueError as error:
        restart(state, {"step": 0}, str(error).partition(";")[0])


def _path(folder: Folder, name: str, rank: int) -> Path:
    return Path(folder, f"{name}_{rank}.pt")


def _read(path: Path, damage: list[str]) -> dict[str, Any] | None:
    """Return None for a file that is absent or damaged. `damage` gets a line for the latter."""
    try:
        saved = torch.load(path, weights_only=True)
        return {key: saved[key] for key in ("version", "kind", "world_size", "step", "ranks")}
    except FileNotFoundError:
        return None
    except (
        OSError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
        LookupError,
        TypeError,
    ) as error:
        damage.append(f"{path} is damaged ({type(error).__name__})")
        return None


def _from_all(ours: Any) -> list[Any]:
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, ours)
    return everyones

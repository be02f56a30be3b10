"""Where a parameter's values lie on a rank, and how residuals follow them to another world size."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.training.residuals import BEFORE_SUM, SCATTER, Piece


class Placement(NamedTuple):
    """Which part of a parameter a rank holds. A `state_dict` stores these fields by name."""

    shape: list[int]
    local_shape: list[int]  # what tensor parallelism leaves on this rank, in real numbers
    part: list[list[int]]  # which part that is: [rank, ranks] along each of its dimensions
    dim: int = 0  # the dimension along which FSDP cuts that part
    shards: int = 1
    shard: int = 0
    is_replicated: bool = True  # whether other ranks hold the same shard

    @classmethod
    def whole(cls, shape: Sequence[int], is_complex: bool = False) -> "Placement":
        return cls(list(shape), [*shape, 2] if is_complex else list(shape), [])

    @property
    def shard_shape(self) -> list[int]:
        """The shape of one shard, with FSDP's padding."""
        return [
            math.ceil(size / self.shards) if dim == self.dim else size
            for dim, size in enumerate(self.local_shape)
        ]


def check_same(name: str, saved: Placement | None, ours: Placement | None) -> None:
    if saved is None or ours is None or saved.shape != ours.shape:
        there, here = ("is missing" if p is None else f"has shape {p.shape}" for p in (saved, ours))
        raise ValueError(
            f"state_dict was saved for another model: parameter {name!r} {there} in it and {here} "
            "in this one; load it into the same model, or start without it"
        )
    # Version 1 did not say which parameters are complex.
    if (saved.local_shape, saved.part) != (ours.local_shape[: len(saved.local_shape)], ours.part):
        there, here = (f"{p.local_shape} at {p.part} ([rank, ranks])" for p in (saved, ours))
        raise ValueError(
            f"state_dict holds another part of parameter {name!r}: {there}, where this rank has "
            f"{here}; keep the tensor-parallel size and make it the mesh's last dimension, or "
            "start without the state"
        )


def check_same_model(saved: Mapping[str, Placement], ours: Mapping[str, Placement]) -> None:
    for name in {**saved, **ours}:
        check_same(name, saved.get(name), ours.get(name))


def moved(pieces: Sequence[Piece], saved: Placement, ours: Placement) -> list[Piece]:
    """Fit a parameter's residuals to `ours`. If the shards have changed, they become one sum."""
    if saved == ours or not pieces:
        return list(pieces)
    return [summed([(saved, piece) for piece in pieces], ours)]


def summed(pieces: Sequence[tuple[Placement, Piece]], ours: Placement) -> Piece:
    """Return the sum of the pieces as one, for the first stage that `ours` goes through."""
    sizes = ours.local_shape
    total = torch.zeros(sizes, dtype=torch.float32, device="cpu")
    for saved, piece in pieces:
        rows = piece.rows if piece.stage == SCATTER else [saved.shard]
        for row, values in zip(rows, piece.values, strict=True):
            shard = total.new_zeros(saved.shard_shape)
            shard.view(-1)[piece.start : piece.start + len(values)] = values
            target = _shard_of(total, saved, row)
            target += _unpadded(shard, target)

    rows = list(range(ours.shards))
    shards = total.new_zeros(ours.shards, *ours.shard_shape)
    for row in rows:
        values = _shard_of(total, ours, row)
        _unpadded(shards[row], values).copy_(values)
    return Piece(SCATTER if ours.shards > 1 else BEFORE_SUM, rows, 0, shards.view(len(rows), -1))


def _unpadded(shard: Tensor, like: Tensor) -> Tensor:
    return shard[tuple(map(slice, like.shape))]


def _shard_of(total: Tensor, placement: Placement, shard: int) -> Tensor:
    """Return a view of one shard without its padding, so the last may be short or empty."""
    if placement.shards == 1:
        return total
    size = placement.shard_shape[placement.dim]
    return total[(slice(None),) * placement.dim + (slice(shard * size, (shard + 1) * size),)]

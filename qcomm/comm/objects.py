"""Bring a large Python object from every rank to rank 0, over the default process group.

The ranks broadcast in turn. Unlike sends, broadcasts need no connection that the group lacks.
Unlike `gather_object`, they leave rank 0 with one rank's bytes at a time, and a GPU with one piece.
"""

import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qcomm.comm.link import Link
from qcomm.comm.private_groups import sending_device

_Sent = TypeVar("_Sent")

_PIECE = 1 << 24  # bytes


def gather(ours: _Sent) -> Iterator[_Sent]:
    """Yield each rank's value on rank 0, and nothing elsewhere. All ranks must exhaust it."""
    world: Any = dist.group.WORLD
    rank, device = world.rank(), sending_device(world)
    data = bytearray(pickle.dumps(ours) if rank else b"")
    lengths = Link(world, device).gather_ints(len(data))
    if rank == 0:
        yield ours
    for sender, length in enumerate(lengths[1:], 1):
        if rank == 0:
            data = bytearray(length)
        for start in range(0, length, _PIECE):
            piece = torch.empty(min(_PIECE, length - start), dtype=torch.uint8, device=device)
            if rank == sender:
                piece.copy_(_part(data, start, len(piece)))
            dist.broadcast(piece, sender)
            if rank == 0:
                _part(data, start, len(piece)).copy_(piece)
        if rank == 0:
            yield pickle.loads(data)


def _part(data: bytearray, start: int, count: int) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8, count=count, offset=start)

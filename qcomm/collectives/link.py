"""The one implementation of "encode chunks, exchange, decode" that all collectives share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import ops
from qcomm.collectives.scratch import Lease
from qcomm.formats import Format

# Newer torch deprecates the first name for the second.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Filler = Callable[[Tensor], None]  # writes or reads the encoded bytes that it is given


@dataclass
class Traffic:
    """Bytes that this rank sent to other ranks, and what it would have sent uncompressed."""

    sent: int = 0
    plain: int = 0


class Transfer:
    """Encoded bytes on their way. It holds no process group: gloo's threads may drop it last."""

    def __init__(self, work: dist.Work, received: Lease, sent: Lease | None = None) -> None:
        self.work, self._received, self._sent = work, received, sent

    def wait(self) -> Tensor:
        """The bytes received. With NCCL this orders the current stream, and does not block."""
        self.work.wait()
        return self.arrived()

    def arrived(self) -> Tensor:
        """The bytes received, for a caller who knows that the work is done."""
        if self._sent is not None:
            self._sent.release()
        return self._received.bytes

    def release(self) -> None:
        self._received.release()


class Link:
    """A process group that carries encoded bytes."""

    def __init__(self, group: dist.ProcessGroup, traffic: Traffic | None = None) -> None:
        self.group, self.traffic = group, traffic or Traffic()
        self.world, self.rank = group.size(), group.rank()

    def seed(self, fmt: Format, device: torch.device) -> Tensor | None:
        """Ranks often share torch's seed, but their noise must differ to average out."""
        seed = ops.draw_seed(fmt, device)
        return seed if seed is None else seed + self.rank * 0x632BE5AB

    def swap(
        self, sent: Sequence[int], received: Sequence[int], device: torch.device, fill: Filler
    ) -> Transfer:
        """Start an all-to-all of so many bytes to and from each rank. `fill` writes all of ours."""
        outbox, inbox = Lease(sum(sent), device), Lease(sum(received), device)
        fill(outbox.bytes)
        work = dist.all_to_all_single(
            inbox.bytes, outbox.bytes, list(received), list(sent), self.group, async_op=True
        )
        self.traffic.sent += sum(sent) - sent[self.rank]
        _let_it_start(device)
        return Transfer(work, inbox, outbox)

    def gather(self, nbytes: int, device: torch.device, fill: Filler) -> Transfer:
        """Start an all-gather of `nbytes` from each rank. `fill` writes ours."""
        box = Lease(self.world * nbytes, device)
        ours = box.bytes[self.rank * nbytes : (self.rank + 1) * nbytes]
        fill(ours)
        work = all_gather_single(box.bytes, ours, self.group, async_op=True)
        self.traffic.sent += (self.world - 1) * nbytes
        _let_it_start(device)
        return Transfer(work, box)


def _let_it_start(device: torch.device) -> None:
    """With no core to spare, gloo's threads would send nothing until every slice was encoded."""
    if device.type == "cpu" and hasattr(os, "sched_yield"):
        os.sched_yield()

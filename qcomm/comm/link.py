"""A process group that moves buffers, with its back end's own collectives.

Each method prepares a `Transfer`. The caller fills the buffer, calls `send()`, and later `wait()`.
Buffers are contiguous, and most have a row for each rank.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.comm import tape

# Newer torch deprecates the first names for the second.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

MOST_ATTACHED = 1 << 17  # bytes in a `Notice`, to all peers together


@dataclass
class Traffic:
    """This rank's bytes between nodes: what it sent, and the fewest that plain bf16 could."""

    sent: int = 0
    plain: int = 0

    @property
    def saved(self) -> int:
        return self.plain - self.sent

    def add(self, sent: int, plain: int) -> None:
        self.sent += sent
        self.plain += plain


class Transfer:
    """A collective that runs in `send`, on the current stream if there is one."""

    def __init__(self, collective: Callable[..., object], *arguments: object) -> None:
        self._collective, self._arguments = collective, arguments

    def send(self) -> "Transfer":
        tape.do(self._collective, *self._arguments)
        return self

    def wait(self) -> None:
        pass


class Notice:
    """A digest that all ranks compare, with a few bytes attached: fill `ours`, then `exchange`.

    Unlike a transfer it is safe between ranks that disagree, if the digest settles its size.
    """

    def __init__(self, link: "Link", nbytes: int) -> None:
        self._link = link
        self.ours = torch.empty(nbytes, dtype=torch.uint8, device=link.device)

    def exchange(self, digest: int) -> Tensor | None:
        """Every rank's bytes as rows, or None if the digests differ."""
        if len(set(self._link.gather_ints(digest))) > 1:
            return None
        return self._link.gather_bytes(self.ours) if len(self.ours) else self.ours


class Link:
    alignment = 16  # bytes; NCCL copies a payload that is less aligned byte by byte
    overlaps = False  # whether kernels can run between a `send` and its `wait`

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # a lane lasts only as long as the user's group
        self.device, self.size, self.rank = device, group.size(), group.rank()
        self.sent = 0  # bytes, to other nodes
        self.neighbours = [self.rank]  # the ranks on this node

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group was destroyed; use one that still exists")
        return group

    def all_to_all(
        self,
        inbox: Tensor,
        outbox: Tensor,
        received: Sequence[int] | None = None,
        sent: Sequence[int] | None = None,
    ) -> Transfer:
        """Row r of the bytes goes to rank r; or, of flat bytes, so many go to and from each."""
        self._count(outbox, sent)
        flat = inbox.view(-1), outbox.view(-1)
        return Transfer(self._call, dist.all_to_all_single, *flat, received, sent)

    def all_gather(self, rows: Tensor) -> Transfer:
        """Each rank's own row reaches all, in place."""
        self._count_ring(rows)
        return Transfer(self._call, all_gather_single, rows.view(-1), rows[self.rank])

    def to_rank_0(self, inbox: Tensor, outbox: Tensor) -> Transfer:
        """Each rank's bytes become a row of rank 0's `inbox`."""
        received = [0 if self.rank else outbox.nbytes] * self.size
        sent = [outbox.nbytes] + [0] * (self.size - 1)
        return self.all_to_all(inbox.view(-1)[: sum(received)], outbox.view(-1), received, sent)

    def from_rank_0(self, buffer: Tensor) -> Transfer:
        """Rank 0's bytes reach all, in place."""
        self._count_ring(buffer)
        return Transfer(lambda bytes: dist.broadcast(bytes, None, self.group, False, 0), buffer)

    def sum_rows(self, out: Tensor, rows: Tensor, take: Callable[..., Tensor]) -> None:
        """Sum row r of every rank into rank r's `out`, in their dtype. `take` gives scratch."""
        tape.do(self._call, reduce_scatter_single, out, rows.view(-1), dist.ReduceOp.SUM)

    def largest(self, values: Tensor) -> None:
        """Replace each value with the largest that any rank has there."""
        for _ in ("reduce-scatter", "all-gather"):
            self._count_ring(values)
        tape.do(self._call, dist.all_reduce, values, dist.ReduceOp.MAX)

    def notice(self, nbytes: int = 0) -> Notice:
        return Notice(self, nbytes)

    def gather_ints(self, value: int) -> list[int]:
        """Every rank's `value`. On a GPU the host waits for them."""
        self.check_host_may_wait()
        rows = torch.full((self.size, 1), value, dtype=torch.int64, device=self.device)
        all_gather_single(rows.view(-1), rows[self.rank], self.group)
        return rows.view(-1).tolist()

    def check_host_may_wait(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "qcomm's ranks must compare notes, which a CUDA graph cannot capture; run this "
                "collective or step before capturing it, and unset QCOMM_CHECK"
            )

    def gather_bytes(self, ours: Tensor) -> Tensor:
        rows = ours.new_empty(self.size, len(ours))
        all_gather_single(rows.view(-1), ours, self.group)
        return rows

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        # By position: given `group=`, torch replaces any error on a private group with its own.
        collective(*arguments, self.group)  # which a tape must not keep alive

    def _count_ring(self, buffer: Tensor) -> None:
        """The back end passes `buffer` round a ring, which leaves each node once."""
        self.sent += (self.size - 1) * buffer.nbytes // self.size // len(self.neighbours)

    def _count(self, outbox: Tensor, sent: Sequence[int] | None) -> None:
        if sent is None:
            self.sent += outbox.nbytes // self.size * (self.size - len(self.neighbours))
        else:
            self.sent += sum(sent) - sum(sent[rank] for rank in self.neighbours)

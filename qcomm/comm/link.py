"""Move buffers among the ranks of one process group.

Each method of a link prepares a `Transfer`. The caller fills the buffer, calls `send()`, and later
`wait()`. Buffers are contiguous, and most have a row for each rank. `Link` uses the backend's own
collectives, and `GlooLink` uses gloo's sends and receives.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm._torch import collectives
from qcomm.comm import tape
from qcomm.comm.private_groups import PrivateGroups
from qcomm.comm.traffic import ring_bytes
from qcomm.formats import round_up

# Newer torch deprecates the first names for the second.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

MOST_ATTACHED = 1 << 17  # bytes attached to a `Handshake`, to all peers together
_HEADER = 16  # bytes before the attachment of a handshake on gloo; the first eight are the digest
_LEAST_ROOM = 64  # bytes for that attachment, however many ranks there are
_TAGS = 2**30  # the tag of every transfer on gloo is below this


class Transfer:
    """A collective that runs in `send`, on the current stream if there is one."""

    def __init__(self, collective: Callable[..., object], *arguments: object) -> None:
        self._collective, self._arguments = collective, arguments

    def send(self) -> "Transfer":
        tape.do(self._collective, *self._arguments)
        return self

    def wait(self) -> None:
        pass


class Handshake:
    """A digest that all ranks compare, with a few bytes attached: fill `ours`, then `exchange`.

    Unlike a transfer, a handshake is safe between ranks that disagree, provided that equal digests
    imply attachments of equal size.
    """

    def __init__(self, link: "Link", nbytes: int) -> None:
        self._link = link
        self.ours = torch.empty(nbytes, dtype=torch.uint8, device=link.device)

    def exchange(self, digest: int) -> Tensor | None:
        """Return every rank's attachment as a row, or None if the digests differ."""
        if len(set(self._link.gather_ints(digest))) > 1:
            return None
        return self._link.gather_bytes(self.ours) if len(self.ours) else self.ours


class Link:
    alignment = 16  # bytes; NCCL copies a payload that is less aligned byte by byte
    overlaps = False  # whether kernels can run between a `send` and its `wait`

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, neighbours: Sequence[int] = ()
    ) -> None:
        self._group = weakref.ref(group)  # a lane must not keep the user's group alive
        self.device, self.size, self.rank = device, group.size(), group.rank()
        self.sent = 0  # bytes sent to other nodes
        self.neighbours = neighbours or [self.rank]  # the link's ranks that are on this node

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
        """Send row r of `outbox` to rank r. `received` and `sent` give uneven splits, in bytes."""
        self._count_direct(outbox, sent)
        flat = inbox.view(-1), outbox.view(-1)
        return Transfer(self._call, collectives.all_to_all, *flat, received or (), sent or ())

    def all_gather(self, rows: Tensor) -> Transfer:
        """Send each rank's own row to all the others, in place."""
        self._count_ring(rows)
        return Transfer(self._call, collectives.all_gather, rows.view(-1), rows[self.rank])

    def to_rank_0(self, inbox: Tensor, outbox: Tensor) -> Transfer:
        """Send each rank's `outbox` to a row of rank 0's `inbox`."""
        received = [0 if self.rank else outbox.nbytes] * self.size
        sent = [outbox.nbytes] + [0] * (self.size - 1)
        return self.all_to_all(inbox.view(-1)[: sum(received)], outbox.view(-1), received, sent)

    def from_rank_0(self, buffer: Tensor) -> Transfer:
        """Broadcast rank 0's `buffer`, in place."""
        self._count_ring(buffer)
        return Transfer(lambda bytes: dist.broadcast(bytes, None, self.group, False, 0), buffer)

    def share(self, parts: Sequence[Tensor]) -> Transfer:
        """Send each rank's own part to all the others, in place. Parts may have any length."""
        self._count_shared(parts)
        return Transfer(self._share, parts)

    def _share(self, parts: Sequence[Tensor]) -> None:
        senders = [rank for rank, part in enumerate(parts) if len(part)]
        if len(senders) == 1:
            dist.broadcast(parts[senders[0]], None, self.group, False, senders[0])
        elif senders:  # an all-gather would pad every part to the longest
            own, lengths = parts[self.rank], [len(part) for part in parts]
            inbox, sent = own.new_empty(sum(lengths)), [len(own)] * self.size
            self._call(collectives.all_to_all, inbox, own.repeat(self.size), lengths, sent)
            _torch.tensors.copy_each(list(parts), list(inbox.split_with_sizes(lengths)))

    def hang_up(self) -> None:
        """After a failure, make the peers' calls fail at once, where the backend allows it."""

    def sum_dtype(self, dtype: torch.dtype, divisor: float) -> torch.dtype:
        """Return the dtype for a sum that will be divided: its own, as in NCCL's collectives.

        Only a sum of fp16 can overflow where the mean would not, so that one is widened.
        """
        return torch.float32 if dtype is torch.float16 and divisor != 1 else dtype

    def add_up(self, values: Tensor) -> None:
        """Replace each value with its sum over the ranks."""
        tape.do(self._call, collectives.all_reduce, values, dist.ReduceOp.SUM)

    def average(self, values: Tensor, divisor: float) -> None:
        """Divide, and sum in place with the backend's own all-reduce, just as DDP does."""
        if divisor != 1:
            tape.do(Tensor.div_, values, divisor)
        self.add_up(values)

    def average_rows(self, out: Tensor, rows: Tensor, divisor: float) -> None:
        """Sum and divide with the backend's own reduce-scatter, as in FSDP2. `rows` may change."""
        is_mean = divisor == self.size
        if not is_mean and divisor != 1:
            tape.do(Tensor.div_, rows, divisor)
        op = dist.ReduceOp.AVG if is_mean else dist.ReduceOp.SUM
        tape.do(self._call, collectives.reduce_scatter, out, rows.view(-1), op)

    def sum_rows(self, out: Tensor, rows: Tensor, take: Callable[..., Tensor]) -> None:
        """Sum row r of every rank into rank r's `out`, in their dtype. `take` gives scratch."""
        tape.do(self._call, collectives.reduce_scatter, out, rows.view(-1), dist.ReduceOp.SUM)

    def largest(self, values: Tensor) -> None:
        """Replace each value with its maximum over the ranks."""
        here = len(self.neighbours)  # these ranks share the bytes that leave the node
        self.sent += 2 * values.nbytes * (self.size - here) // (self.size * here)
        tape.do(self._call, collectives.all_reduce, values, dist.ReduceOp.MAX)

    def handshake(self, nbytes: int = 0) -> Handshake:
        return Handshake(self, nbytes)

    def gather_ints(self, value: int) -> list[int]:
        """Return every rank's `value`. On a GPU the host waits for them."""
        self.check_host_may_wait()
        rows = torch.full((self.size, 1), value, dtype=torch.int64, device=self.device)
        collectives.all_gather(rows.view(-1), rows[self.rank], self.group)
        return rows.view(-1).tolist()

    def check_host_may_wait(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "qcomm's ranks must compare notes, which a CUDA graph cannot capture; run this "
                "collective or step before capturing it, and unset QCOMM_CHECK"
            )

    def gather_bytes(self, ours: Tensor) -> Tensor:
        rows = ours.new_empty(self.size, len(ours))
        collectives.all_gather(rows.view(-1), ours, self.group)
        return rows

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        # The group is looked up here so that a tape does not keep it alive.
        collective(*arguments, self.group)

    def _count_ring(self, buffer: Tensor) -> None:
        """A ring leaves each node once, so the node's ranks share those bytes."""
        self.sent += ring_bytes(buffer.nbytes, self.size) // len(self.neighbours)

    def _count_shared(self, parts: Sequence[Tensor]) -> None:
        """A part's sender counts each copy of it, whichever rank passes that on."""
        self.sent += parts[self.rank].nbytes * (self.size - len(self.neighbours))

    def _count_direct(self, outbox: Tensor, sent: Sequence[int] | None) -> None:
        if sent is None:
            self.sent += outbox.nbytes // self.size * (self.size - len(self.neighbours))
        else:
            self.sent += sum(sent) - sum(sent[rank] for rank in self.neighbours)


class GlooLink(Link):
    """A link for CPU tensors, made of gloo's sends and receives.

    Gloo's own collectives pass through a worker thread and copy through fresh buffers, and its
    reduce-scatter sends as much as an all-reduce. A send starts only once the peer has announced
    its receive. So receives are posted when a transfer is prepared, before bulk data can delay
    that announcement.
    """

    alignment = 1
    overlaps = True

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, private: PrivateGroups
    ) -> None:
        super().__init__(group, device)
        self.private = private
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.tag = 0
        room = max(round_up(MOST_ATTACHED // len(self.peers), _HEADER), _LEAST_ROOM)
        with torch.inference_mode(False):
            messages = torch.empty(self.size, _HEADER + room, dtype=torch.uint8, device=device)
        self.digests = messages.numpy().view("int64")[:, 0]
        self.handshake_views = functools.lru_cache(64)(
            functools.partial(_handshake_views, messages, self.rank)
        )

    def all_to_all(
        self,
        inbox: Tensor,
        outbox: Tensor,
        received: Sequence[int] | None = None,
        sent: Sequence[int] | None = None,
    ) -> Transfer:
        self._count_direct(outbox, sent)
        return _GlooTransfer(self, self._split(inbox, received), self._split(outbox, sent))

    def all_gather(self, rows: Tensor) -> Transfer:
        self._count_direct(rows, None)
        inbox = rows.unbind()
        return _GlooTransfer(self, inbox, [inbox[self.rank]] * self.size)

    def share(self, parts: Sequence[Tensor]) -> Transfer:
        if self.size > 3 and sum(len(part) > 0 for part in parts) == 1:
            return super().share(parts)  # down gloo's tree, a lone sender sends fewer copies
        self._count_shared(parts)
        return _GlooTransfer(self, parts, [parts[self.rank]] * self.size)

    def hang_up(self) -> None:
        """Gloo closes all the connections of a group when a receive times out."""
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                buffer = torch.empty(1, device=self.device)
                self.group.recv([buffer], peer, _TAGS).wait(timedelta(milliseconds=1))

    def sum_dtype(self, dtype: torch.dtype, divisor: float) -> torch.dtype:
        return torch.promote_types(dtype, torch.float32)

    def sum_rows(self, out: Tensor, rows: Tensor, take: Callable[..., Tensor]) -> None:
        outbox = rows.unbind()
        inbox = [
            row if r == self.rank else take(len(row), dtype=row.dtype)
            for r, row in enumerate(outbox)
        ]
        _GlooTransfer(self, inbox, outbox).send().wait()
        torch.add(inbox[0], inbox[1], out=out)
        for row in inbox[2:]:
            out.add_(row)

    def largest(self, values: Tensor) -> None:
        """Two ranks swap all their values. More ranks reduce a part each, to send fewer bytes."""
        if self.size > 2:
            ours = torch.nn.functional.pad(values.view(-1), (0, -values.numel() % self.size))
            rows = torch.empty_like(ours).view(self.size, -1)
            self.all_to_all(rows, ours).send().wait()
            rows[self.rank] = rows.amax(0)
            self.all_gather(rows).send().wait()
            values.view(-1).copy_(rows.view(-1)[: values.numel()])
        else:
            rows = values.expand(self.size, *values.shape).contiguous()
            self.all_gather(rows).send().wait()
            torch.amax(rows, 0, out=values)

    def handshake(self, nbytes: int = 0) -> Handshake:
        return _GlooHandshake(self, nbytes)

    def _split(self, buffer: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        if sizes is None:
            return buffer.view(self.size, buffer.numel() // self.size).unbind()
        return buffer.split_with_sizes(sizes)


class _GlooTransfer(Transfer):
    """Receives `inbox[r]` from each other rank r, and sends it `outbox[r]`."""

    def __init__(self, link: GlooLink, inbox: Sequence[Tensor], outbox: Sequence[Tensor]) -> None:
        link.tag = (link.tag + 1) % _TAGS  # gloo spreads tags over its network interfaces
        self._group, self._peers, self._tag = link.group, link.peers, link.tag
        self._timeout = link.private.timeout  # gloo's sends ignore a timeout that was set later
        self._is_short = outbox[link.rank].nbytes <= MOST_ATTACHED
        self._outbox, self._own = outbox, (inbox[link.rank], outbox[link.rank])
        self._works = self._post(self._group.recv, inbox)

    def send(self) -> Transfer:
        self._works += self._post(self._group.send, self._outbox)
        target, source = self._own
        if target is not source:
            target.copy_(source)
        return self

    def wait(self) -> None:
        for work in self._works:
            work.wait(self._timeout)

    def _post(self, call: Callable[..., dist.Work], buffers: Sequence[Tensor]) -> list[dist.Work]:
        _let_gloo_run(self._is_short)
        works = [call([buffers[r]], r, self._tag) for r in self._peers if buffers[r].numel()]
        _let_gloo_run(self._is_short)
        return works


def _let_gloo_run(is_short: bool) -> None:
    """Yield the core to gloo's thread, before and after posting a message.

    With no core to spare, a post that finds that thread at work can stall for milliseconds. When a
    lane's thread yields, backward may take the core instead. So a lane's thread yields only around
    a short message, whose answer it is about to wait for anyway.
    """
    yields = is_short or threading.current_thread() is threading.main_thread()
    if yields and hasattr(os, "sched_yield"):
        os.sched_yield()


class _GlooHandshake(Handshake):
    """One message each way. It relies on gloo accepting fewer bytes than a receive has room for."""

    def __init__(self, link: GlooLink, nbytes: int) -> None:
        self._digests, self._rank = link.digests, link.rank
        inbox, outbox, self.ours, self._rows = link.handshake_views(nbytes)
        self._transfer = _GlooTransfer(link, inbox, outbox)

    def exchange(self, digest: int) -> Tensor | None:
        self._digests[self._rank] = digest
        self._transfer.send().wait()
        return self._rows if len(set(self._digests.tolist())) == 1 else None


def _handshake_views(
    messages: Tensor, rank: int, nbytes: int
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """Return the inbox, the outbox, this rank's attachment and every rank's attachment."""
    inbox, attachments = list(messages), messages[:, _HEADER : _HEADER + nbytes]
    inbox[rank] = inbox[rank][: _HEADER + nbytes]
    return inbox, [inbox[rank]] * len(inbox), attachments[rank], attachments

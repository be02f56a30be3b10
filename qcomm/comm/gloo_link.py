"""A `Link` made of gloo's sends and receives, for CPU tensors.

Gloo's own collectives pass through a worker thread and copy through fresh buffers, and its
reduce-scatter sends as much as an all-reduce. A send also starts only once the peer has said that
it is ready, so each receive is posted as its transfer is prepared, before bulk data can hold that
word up.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.comm.link import MOST_ATTACHED, Link, Notice, Transfer
from qcomm.comm.private_groups import Family
from qcomm.formats import round_up

_HEADER = 16  # bytes before an attachment; the first eight are the digest
_LEAST_ROOM = 64  # for an attachment, however many ranks there are


class _Exchange(Transfer):
    """Receives `inbox[r]` from each other rank r, and sends it `outbox[r]`."""

    def __init__(self, link: "GlooLink", inbox: Sequence[Tensor], outbox: Sequence[Tensor]) -> None:
        link.tag = (link.tag + 1) % 2**30  # gloo spreads tags over its network interfaces
        self._group, self._peers, self._tag = link.group, link.peers, link.tag
        self._timeout = link.family.timeout  # left alone, gloo keeps the one that it began with
        self._is_brief = outbox[link.rank].nbytes <= MOST_ATTACHED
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
        _let_gloo_run(self._is_brief)
        works = [call([buffers[r]], r, self._tag) for r in self._peers if buffers[r].numel()]
        _let_gloo_run(self._is_brief)
        return works


def _let_gloo_run(is_brief: bool) -> None:
    """With no core to spare, a post that meets gloo's thread at work can stall for milliseconds.

    So that thread gets the core before and after each. A lane's thread may hand it to backward
    instead, so it yields only around a brief message, whose answer it is about to wait for anyway.
    """
    yields = is_brief or threading.current_thread() is threading.main_thread()
    if yields and hasattr(os, "sched_yield"):
        os.sched_yield()


class _Notice(Notice):
    """One message each way. Gloo accepts fewer bytes than a receive has room for."""

    def __init__(self, link: "GlooLink", nbytes: int) -> None:
        self._digests, self._rank = link.digests, link.rank
        inbox, outbox, self.ours, self._rows = link.notice_views(nbytes)
        self._exchange = _Exchange(link, inbox, outbox)

    def exchange(self, digest: int) -> Tensor | None:
        self._digests[self._rank] = digest
        self._exchange.send().wait()
        return self._rows if len(set(self._digests.tolist())) == 1 else None


def _notice_views(
    notices: Tensor, rank: int, nbytes: int
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """What to receive into and to send, this rank's attachment, and every rank's."""
    inbox, attachments = list(notices), notices[:, _HEADER : _HEADER + nbytes]
    inbox[rank] = inbox[rank][: _HEADER + nbytes]
    return inbox, [inbox[rank]] * len(inbox), attachments[rank], attachments


class GlooLink(Link):
    alignment = 1
    overlaps = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, family: Family) -> None:
        super().__init__(group, device)
        self.family = family
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.tag = 0
        room = max(round_up(MOST_ATTACHED // len(self.peers), _HEADER), _LEAST_ROOM)
        with torch.inference_mode(False):
            notices = torch.empty(self.size, _HEADER + room, dtype=torch.uint8, device=device)
        self.digests = notices.numpy().view("int64")[:, 0]
        self.notice_views = functools.lru_cache(64)(
            functools.partial(_notice_views, notices, self.rank)
        )

    def all_to_all(
        self,
        inbox: Tensor,
        outbox: Tensor,
        received: Sequence[int] | None = None,
        sent: Sequence[int] | None = None,
    ) -> Transfer:
        self._count(outbox, sent)
        return _Exchange(self, self._cut(inbox, received), self._cut(outbox, sent))

    def all_gather(self, rows: Tensor) -> Transfer:
        self._count(rows, None)
        inbox = rows.unbind()
        return _Exchange(self, inbox, [inbox[self.rank]] * self.size)

    def sum_rows(self, out: Tensor, rows: Tensor, take: Callable[..., Tensor]) -> None:
        outbox = rows.unbind()
        inbox = [
            row if r == self.rank else take(len(row), dtype=row.dtype)
            for r, row in enumerate(outbox)
        ]
        _Exchange(self, inbox, outbox).send().wait()
        torch.add(inbox[0], inbox[1], out=out)
        for row in inbox[2:]:
            out.add_(row)

    def largest(self, values: Tensor) -> None:
        """Two ranks swap their values. More first reduce a part each, which sends fewer bytes."""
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

    def notice(self, nbytes: int = 0) -> Notice:
        return _Notice(self, nbytes)

    def _cut(self, buffer: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        if sizes is None:
            return buffer.view(self.size, buffer.numel() // self.size).unbind()
        return buffer.split_with_sizes(sizes)

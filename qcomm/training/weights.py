"""All-gather a sharded model's weights from a copy on each node, so that only changes cross.

Each carrier holds the shards of the ranks that it serves, on all nodes. A gather has three steps:

1. `measure`: every rank compares its shard with the copy, and ranks agree on the messages' length.
2. Where anything changed, each rank's message goes to one carrier on every node, which applies it.
3. The node's ranks gather from the copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.codec import lossless
from qcomm.collectives import slicing
from qcomm.collectives.all_gather import to_carriers
from qcomm.collectives.reduce_scatter import pick_rows
from qcomm.comm.route import Route
from qcomm.formats import round_up
from qcomm.formats.lossless import GROUP, words_of

_HEADER = 4  # int32 before a message. The first two are the checksum of what it decodes to
_DAMAGED = (
    "qcomm's copy of the weights no longer matches their owner's, so memory or a message was "
    "damaged; restart from a checkpoint"
)


@dataclass
class _Window:
    span: slice  # of a shard's words
    table: Tensor  # of this rank's next message
    rows: Tensor | None = None  # the copy, from the first gather on


class WeightCopy:
    """This rank's part of its node's copy of one buffer of shards. Use it in a lane's job.

    `like` is this rank's flat shard. A copy `on_host` visits the device one window at a time.
    """

    def __init__(self, route: Route, like: Tensor, on_host: bool) -> None:
        self.route, self._on_host, self._kind = route, on_host, (like.dtype, len(like))
        # FSDP2 gathers mixed dtypes as bytes. The code of bf16 suits most of those that change.
        self._words = words_of(torch.bfloat16 if like.dtype is torch.uint8 else like.dtype)
        carried = route.carried(route.local_rank) or [route.rank]
        self._height, self._own = len(carried), carried.index(route.rank)

        # torch rounds pinned memory up to a power of two, so all windows but the last are full.
        unit, length = GROUP * self._words.per_value, (like.nbytes + 1) // 2
        width = max(slicing.WINDOW // (route.size * route.spread * unit), 1) * unit
        self._windows = []
        with torch.inference_mode(False):
            for start in range(0, length, width):
                span = slice(start, min(start + width, length))
                entries = self._words.groups(slicing.length(span))
                self._windows.append(_Window(span, like.new_empty(entries, dtype=torch.int32)))

    def fits(self, shard: Tensor) -> bool:
        return (shard.dtype, len(shard)) == self._kind

    def measure(self, shard: Tensor) -> list[Tensor]:
        """Return the length of this rank's change in each window. Nothing is sent."""
        words, lengths = lossless.as_words(shard), []
        for window in self._windows:
            with self.route.scratch:
                base = None if window.rows is None else self._fetch(window.rows[self._own])
                lossless.measure(words[window.span], base, self._words, window.table)
            lengths.append(lossless.body_length(window.table))
        return lengths

    def gather(self, output: Tensor, shard: Tensor, lengths: Sequence[int]) -> None:
        """Put rank r's `shard` in row r of the flat `output`.

        `lengths` are the largest that `measure` gave on any rank, for these very shards.
        """
        words, rows = lossless.as_words(shard), output.view(torch.uint8).view(self.route.size, -1)
        for window, length in zip(self._windows, lengths, strict=True):
            with self.route.scratch:
                if length or window.rows is None:
                    held = self._update(window, words[window.span], length)
                else:
                    held = self._fetch(window.rows)
                self._spread(held, rows[:, 2 * window.span.start : 2 * window.span.stop])

    def _fetch(self, stored: Tensor) -> Tensor:
        if not self._on_host:
            return stored
        visiting = self.route.scratch.take(*stored.shape, dtype=stored.dtype)
        return visiting.copy_(stored, non_blocking=True)

    def _update(self, window: _Window, words: Tensor, length: int) -> Tensor:
        """Bring one window of the copy up to date, and return it on the device."""
        route, stored = self.route, window.rows
        if stored is None:
            stored, base = self._allocate(words), None
            held = route.scratch.take(*stored.shape, dtype=words.dtype) if self._on_host else stored
        else:
            held = base = self._fetch(stored)

        def write(payload: Tensor) -> None:
            payload[:8].view(torch.int64).copy_(lossless.checksum(words[None]))
            own = None if base is None else base[self._own]
            message = payload.view(torch.int32)[_HEADER:]
            lossless.write(words, own, window.table, message, self._words)

        with route.scratch:
            room = 4 * round_up(_HEADER + len(window.table) + length, 4)
            inbox = route.scratch.take(len(route.carried(0)), room)
            if transfer := to_carriers(route, inbox, write):
                transfer.wait()
                inbox = inbox[: self._height]
                lossless.decode(inbox.view(torch.int32)[:, _HEADER:], base, held, self._words)
                is_whole = lossless.checksum(held) == inbox.view(torch.int64)[:, 0]
                _torch.tensors.assert_on_device(is_whole.all(), _DAMAGED)
            else:  # a rank that is no carrier keeps only its own shard, to compare with
                held[0].copy_(words)
        if self._on_host:
            stored.copy_(held, non_blocking=True)
        window.rows = stored
        return held

    def _allocate(self, words: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(
                (self._height, len(words)),
                dtype=words.dtype,
                device="cpu" if self._on_host else words.device,
                pin_memory=self._on_host and words.is_cuda,
            )

    def _spread(self, held: Tensor, out: Tensor) -> None:
        """Gather the carriers' rows inside the node, into the bytes `out` in the order of ranks."""
        route, by_carrier, (height, width) = self.route, held[None], held.shape
        if route.back:
            shape = route.node_size, len(route.carried(0)), round_up(width, route.alignment)
            by_carrier = route.scratch.take(*shape, dtype=held.dtype)
            by_carrier[route.local_rank, :height, :width].copy_(held)
            route.back.all_gather(by_carrier.flatten(1).view(torch.uint8)).send().wait()
        if route.order is None:
            source = by_carrier.transpose(0, 1)
        else:
            source = pick_rows(route, by_carrier.flatten(0, 1), route.order.slots)
        # Words are copied faster than bytes, but shards of an odd size do not hold whole words.
        dtype = torch.uint8 if out.stride(0) % 2 else held.dtype
        target = out.view(dtype).unflatten(0, source.shape[:-1])
        target.copy_(source.view(dtype)[..., : target.shape[-1]])

"""Refresh: give every rank the senders' bits, and send only what has changed.

A broadcast has one sender, and an all-gather has many. The receivers' own tensors are their base.

1. The ranks compare a checksum of each slice. A slice that every receiver holds is not sent.
2. A sender encodes a round of slices: as a change if all bases agree, and otherwise with no base.
3. The ranks exchange the lengths of the messages.
4. Each message crosses to every other node once, and spreads inside it.
5. The receivers decode in place, and take the checksum of the result.

A GPU's host waits once in step 1, and once in each round in step 3.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.collectives import packing
from qcomm.collectives.kept import KeptCopy
from qcomm.collectives.packing import Slice
from qcomm.comm.route import Route

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class _Entry(NamedTuple):
    sender: int
    number: int  # among the sender's slices
    target: Slice
    is_overlapped: bool  # writing another slice may change this one, so it is no base


class Refresh:
    """One call. `targets[r]` are the tensors in which rank r's values end, on every rank.

    `source` is this rank's `KeptCopy` if its own targets hold its values already. Otherwise it
    lists those values, and the targets are the base: the caller writes them afterwards.
    """

    def __init__(
        self, route: Route, targets: Sequence[Sequence[Tensor]], source: KeptCopy | list[Tensor]
    ) -> None:
        self._route, self._scratch, self._device = route, route.scratch, route.links[0].device
        senders = sum(any(tensor.numel() for tensor in some) for some in targets)
        nbytes, self._per_round = packing.sizes(self._device, max(senders, 1))
        overlapped, first = packing.overlapping([t for some in targets for t in some]), 0
        self._entries: list[_Entry] = []
        for sender, some in enumerate(targets):
            for index, each in enumerate(packing.cut(some, nbytes, self._device)):
                is_overlapped = any(first + tensor in overlapped for tensor in each.tensors)
                self._entries.append(_Entry(sender, index, each, is_overlapped))
            first += len(some)

        self._kept = source if isinstance(source, KeptCopy) else None
        if isinstance(source, KeptCopy):
            self._values = [entry.target for entry in self._entries if entry.sender == route.rank]
        else:
            self._values = packing.cut(source, nbytes, self._device)
        # For each entry: the checksum that it has here, and the one that it should have.
        self._found = self._wanted = torch.empty(0, dtype=torch.int64, device=self._device)
        self._news: list[int] = []  # `_wanted`, on the host
        self._bases: list[int | None] = []  # the checksum that all receivers had, if they agreed
        self._written: set[int] = set()

    def run(self) -> None:
        """Send and receive. The caller then checks `is_wrong()`."""
        if self._kept:
            self._kept.fit([math.ceil(each.nbytes / 2) for each in self._values])
        if not self._entries:
            return
        self._compare()
        due: list[list[int]] = [[] for _ in range(self._route.size)]
        for place, (sender, index, target, _) in enumerate(self._entries):
            new = self._news[place]
            if self._bases[place] != new:
                due[sender].append(place)
            elif sender == self._route.rank and self._kept and not self._kept.holds(index, new):
                with self._scratch:
                    self._kept.keep(index, new, target.read(self._scratch))
        rounds = (
            self._send([some[start : start + self._per_round] for some in due])
            for start in range(0, max(map(len, due)), self._per_round)
        )
        packing.run_rounds(rounds, self._route.links[0])

    def is_wrong(self) -> Tensor:
        """Return whether any slice here lacks its sender's checksum, on the device."""
        return (self._found != self._wanted).any()

    def take_checksums(self) -> None:
        """Call this after `run` if a later write may have changed a finished slice."""
        self._found = packing.checksums([entry.target for entry in self._entries], self._scratch)

    def progress(self) -> tuple[set[int], set[int]] | None:
        """Return a lone sender's tensors that are not new here, and those that were written to.

        Returns None if the ranks never compared their checksums, and so nothing was written.
        """
        if self._entries and not self._news:
            return None
        pairs = zip(self._entries, self._found.tolist(), self._news, strict=True)
        stale = {t for entry, found, new in pairs if found != new for t in entry.target.tensors}
        return stale, {t for place in self._written for t in self._entries[place].target.tensors}

    def _compare(self) -> None:
        """The largest `~x` gives the least x, so one maximum shows whether all bases agree."""
        entries, scratch = self._entries, self._scratch
        self.take_checksums()
        table = torch.stack([self._found, ~self._found, torch.full_like(self._found, _LOWEST)])
        for place, entry in enumerate(entries):
            if entry.is_overlapped:
                table[:2, place].fill_(_HIGHEST)
        if self._values:
            first = [entry.sender for entry in entries].index(self._route.rank)
            own = slice(first, first + len(self._values))
            if self._kept:
                table[:2, own].fill_(_LOWEST)
            else:
                self._found[own] = packing.checksums(self._values, scratch)
            table[2, own] = self._found[own]
        self._route.largest_ints(table)
        self._wanted, (highs, lows, self._news) = table[2], table.tolist()
        self._bases = [h if h == ~low else None for h, low in zip(highs, lows, strict=True)]

    def _send(self, by_sender: list[list[int]]) -> Callable[[], None]:
        """Start a round of these entries, and return a function that receives it."""
        route, scratch = self._route, self._scratch
        # In this order, the messages of each carrier are adjacent, and so are those of each node.
        order = [rank for local in range(route.carriers) for rank in route.carried(local)]
        places = [place for rank in order for place in by_sender[rank]]
        # A header is twice a message's length, plus 1 if the message is a change.
        headers = torch.zeros(len(places), dtype=torch.int64, device=self._device)
        with scratch:
            ours = {}
            for place in by_sender[route.rank]:
                ours[place] = self._entries[place].target.take_message(scratch)
                headers[places.index(place)] = self._encode(place, ours[place])
            route.largest_ints(headers)
            header = dict(zip(places, headers.tolist(), strict=True))
            lengths = [header[place] // 2 for place in places]
            buffer = headers.new_empty(sum(lengths), dtype=torch.int32)
            messages = dict(zip(places, buffer.split_with_sizes(lengths), strict=True))
            for place, message in ours.items():
                messages[place].copy_(message[: len(messages[place])])
        nbytes = [sum(messages[place].nbytes for place in some) for some in by_sender]
        wait = _spread(route, buffer.view(torch.uint8), nbytes)

        def receive() -> None:
            wait()
            for place, message in messages.items():
                sender, _, target, _ = self._entries[place]
                if sender != route.rank:
                    self._written.add(place)
                    is_change = header[place] % 2 == 1
                    self._found[place : place + 1] = target.decode(message, is_change, scratch)

        return receive

    def _encode(self, place: int, message: Tensor) -> Tensor:
        """Write the message of one of this rank's entries, and return its header."""
        (_, index, target, _), kept, scratch = self._entries[place], self._kept, self._scratch
        with scratch:
            words, old, base = self._values[index].read(scratch), self._bases[place], None
            if old is not None and not kept:
                base = target.read(scratch)
            elif old is not None and kept and kept.holds(index, old):
                base = kept.read(index, words, scratch)
            length = target.encode(words, base, message)
            if kept and not kept.holds(index, self._news[place]):
                kept.keep(index, self._news[place], words)
        return 2 * length + (base is not None)


def _spread(route: Route, buffer: Tensor, nbytes: Sequence[int]) -> Callable[[], None]:
    """Start giving all ranks each rank r's `nbytes[r]`, and return a function that finishes.

    `buffer` holds the ranks' bytes by carrier, in the order of `route.carried`.
    """
    by_node = [
        [sum(nbytes[rank] for rank in some) for some in route.served(local)]
        for local in range(route.node_size)
    ]
    by_carrier = buffer.split_with_sizes([sum(each) for each in by_node])
    if route.inside and route.node_size > route.carriers:  # the others hand theirs to the carriers
        parts = [buffer[:0]] * route.node_size
        for local in range(route.carriers, route.node_size):
            rank, carried = route.grid[route.node][local], route.carried(local % route.carriers)
            start = sum(nbytes[other] for other in carried[: carried.index(rank)])
            parts[local] = by_carrier[local % route.carriers][start : start + nbytes[rank]]
        route.inside.share(parts).send().wait()
    transfer = None
    if route.across:
        ours = by_carrier[route.local_rank].split_with_sizes(by_node[route.local_rank])
        transfer = route.across.share(ours).send()

    def finish() -> None:
        if transfer:
            transfer.wait()
        if route.inside:
            route.inside.share(by_carrier).send().wait()

    return finish

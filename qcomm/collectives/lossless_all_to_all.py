"""An all-to-all in the lossless code, with no base. A gather or scatter is one with empty splits.

In each round a rank sends every peer a header, and then the messages of its next few slices. The
header has each message's length and the checksum of its values, and says whether the rank has
more to send to anyone. A GPU's host waits once in each round, for the headers.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qcomm.codec import lossless
from qcomm.collectives import packing
from qcomm.collectives.packing import Slice
from qcomm.comm.link import Link
from qcomm.comm.tape import Scratch


class AllToAll:
    """Sends `inputs[r]` to rank r, and gets `outputs[r]` from it. No input overlaps an output."""

    def __init__(
        self, link: Link, scratch: Scratch, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        self._link, self._scratch = link, scratch
        self._own = outputs[link.rank], inputs[link.rank]
        nbytes, self._per_round = packing.sizes(link.device, link.size)
        self._targets, self._sources = (
            [packing.cut([t] * (r != link.rank), nbytes, link.device) for r, t in enumerate(side)]
            for side in (outputs, inputs)
        )
        self._has_more = True  # whether any rank has slices left to send
        self._is_wrong = torch.zeros((), dtype=torch.bool, device=link.device)

    def run(self) -> None:
        """Send and receive. The caller then checks `is_wrong()`."""
        packing.run_rounds(iter(self._send, None), self._link)
        packing.copy(*self._own)

    def is_wrong(self) -> Tensor:
        """Return whether any output lacks its sender's checksum, on the device."""
        return self._is_wrong

    def _send(self) -> Callable[[], None] | None:
        """Start the next round, if there is one, and return a function that receives it."""
        if not self._has_more:
            return None
        link, scratch, count = self._link, self._scratch, self._per_round
        targets, sources = _pop(self._targets, count), _pop(self._sources, count)
        headers = torch.zeros(2, link.size, count + 1, 2, dtype=torch.int64, device=link.device)
        theirs, ours = headers
        ours[:, -1].fill_(any(self._sources))
        with scratch:
            messages = [each.take_message(scratch) for _, _, each in sources]
            for (peer, place, each), message in zip(sources, messages, strict=True):
                with scratch:
                    words = each.read(scratch)
                    ours[peer, place, 0] = each.encode(words, None, message)
                    ours[peer, place, 1:] = lossless.checksum(words[None])
            link.all_to_all(theirs.view(torch.uint8), ours.view(torch.uint8)).send().wait()
            received, sent = headers[..., 0].tolist()
            self._has_more = any(lengths[-1] for lengths in received)
            sizes = [[4 * sum(lengths[:-1]) for lengths in side] for side in (received, sent)]
            inbox, outbox = (headers.new_empty(sum(each), dtype=torch.uint8) for each in sizes)
            parts = _messages(outbox, sent, sources)
            for part, message in zip(parts, messages, strict=True):
                part.copy_(message[: len(part)])
        transfer = link.all_to_all(inbox, outbox, *sizes).send()

        def receive() -> None:
            transfer.wait()
            parts = _messages(inbox, received, targets)
            for (peer, place, each), part in zip(targets, parts, strict=True):
                self._is_wrong |= each.decode(part, False, scratch)[0] != theirs[peer, place, 1]

        return receive


_Placed = list[tuple[int, int, Slice]]  # each slice of a round, after its peer and its place


def _pop(by_peer: list[list[Slice]], count: int) -> _Placed:
    """Remove each peer's first `count` slices, and return them."""
    found = [(peer, *each) for peer, some in enumerate(by_peer) for each in enumerate(some[:count])]
    for some in by_peer:
        del some[:count]
    return found


def _messages(buffer: Tensor, lengths: list[list[int]], slices: _Placed) -> list[Tensor]:
    parts = buffer.split_with_sizes([4 * lengths[peer][place] for peer, place, _ in slices])
    return [part.view(torch.int32) for part in parts]

"""All-to-all: each split goes straight to its rank, and no group of values spans two rows."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.collectives import slicing
from qcomm.collectives.encoder import Encoder, decode, no_wider
from qcomm.collectives.slicing import length
from qcomm.comm.link import Link
from qcomm.comm.tape import Scratch
from qcomm.formats import Format, get_format, round_up


def all_to_all(
    link: Link,
    scratch: Scratch,
    output: Tensor,
    input: Tensor,
    received: Sequence[int] | None,
    sent: Sequence[int] | None,
    fmt: Format,
    most_sent: int,
    encoder: Encoder,
) -> None:
    """Send `sent[r]` values of the flat `input` to rank r. None stands for equal splits.

    All ranks must cut the same number of slices, so that follows `most_sent`, the largest input of
    any rank.
    """
    weights = slicing.taper(link, fmt.nbytes(most_sent))
    sources = _slices(link, input, sent, fmt, weights)
    targets = _slices(link, output, received, fmt, weights)
    with scratch:
        trips = []
        for source, target in zip(sources, targets, strict=True):
            outbox, inbox = scratch.take(sum(source.sizes)), scratch.take(sum(target.sizes))
            sizes = (None, None) if sent is received is None else (target.sizes, source.sizes)
            transfer = link.all_to_all(inbox, outbox, *sizes)
            if len(outbox):
                encoder.encode(source.padded(scratch), outbox, fmt)
            trips.append((target, inbox, transfer.send()))

        for target, inbox, transfer in trips:
            transfer.wait()
            if len(inbox):
                target.fill(inbox, scratch)


def by_rows(
    link: Link,
    scratch: Scratch,
    output: Tensor,
    input: Tensor,
    received: Sequence[int] | None,
    sent: Sequence[int] | None,
    fmt: Format,
    row: int,
    encoder: Encoder,
) -> None:
    """`all_to_all` for rows of `row` values that are not whole groups. Each is padded by itself."""
    fmt = _for_rows(fmt, row, input.dtype)
    with scratch:
        outbox, sent_rooms, sources = _payloads(link, scratch, len(input), sent, fmt, row)
        inbox, received_rooms, targets = _payloads(link, scratch, len(output), received, fmt, row)
        rooms = (None, None) if sent is received is None else (received_rooms, sent_rooms)
        transfer = link.all_to_all(inbox, outbox, *rooms)
        if len(input):
            sizes = list(map(len, sources))
            packed = outbox if sum(sizes) == len(outbox) else scratch.take(sum(sizes))
            encoder.encode(input.view(-1, row), packed, fmt)
            if packed is not outbox:
                _torch.tensors.copy_each(sources, list(packed.split_with_sizes(sizes)))
        transfer.send().wait()
        if len(output):
            size = sum(map(len, targets))
            packed = inbox if size == len(inbox) else torch.cat(targets, out=scratch.take(size))
            decode(packed, output.view(-1, row), fmt)


def _for_rows(fmt: Format, row: int, dtype: torch.dtype) -> Format:
    """Return `fmt`, or a finer format if that takes fewer bytes than a row padded for `fmt`."""
    finer = [get_format("int8")] * (fmt.codec == "rot")
    finer.append(no_wider(get_format("fp32"), dtype))
    return min(fmt, *finer, key=lambda each: each.nbytes(row))


def _payloads(
    link: Link, scratch: Scratch, numel: int, splits: Sequence[int] | None, fmt: Format, row: int
) -> tuple[Tensor, list[int], list[Tensor]]:
    """Return a buffer for the encoded splits, the aligned size of each, and a view of each."""
    sizes = [count // row * fmt.nbytes(row) for count in splits or [numel // link.size] * link.size]
    rooms = [round_up(size, link.alignment) for size in sizes]
    buffer = scratch.take(sum(rooms))
    parts = zip(buffer.split_with_sizes(rooms), sizes, strict=True)
    return buffer, rooms, [part[:size] for part, size in parts]


class _Slice:
    """A span of each split of a tensor. One kernel serves them all, however ragged they are."""

    def __init__(
        self, link: Link, flat: Tensor, splits: Sequence[int], spans: Sequence[slice], fmt: Format
    ) -> None:
        self._flat, self._fmt, self._spans = flat, fmt, spans
        self._lengths = [length(span) for span in spans]
        unit = slicing.aligned_run(link.alignment, fmt)
        self._rooms = [round_up(count, unit) for count in self._lengths]
        self.sizes = [fmt.nbytes(room) for room in self._rooms]

        self._view: Tensor | None = None  # set if the kernels need no padded copy
        if list(splits) == self._lengths == self._rooms:
            self._view = flat
        elif len(set(splits)) == 1 and fmt.nbytes(self._lengths[0]) == self.sizes[0]:
            self._view = flat.view(len(splits), splits[0])[:, spans[0]]

    def padded(self, scratch: Scratch) -> Tensor:
        """Return the values to encode, with each span padded as the format itself would pad it."""
        if self._view is not None:
            return self._view
        pieces = [self._flat[span] for span in self._spans if length(span)]
        gaps = [
            room - count for room, count in zip(self._rooms, self._lengths, strict=True) if count
        ]
        if self._fmt.pads_with_last:
            fillers = torch.cat([piece[-1:] for piece in pieces])
        else:
            fillers = self._flat.new_zeros(len(pieces))
        fillers = fillers[:, None].repeat(1, max(gaps))
        joined = [each for r, gap in enumerate(gaps) for each in (pieces[r], fillers[r, :gap])]
        return torch.cat(joined, out=scratch.take(sum(self._rooms), dtype=self._flat.dtype))

    def fill(self, payload: Tensor, scratch: Scratch) -> None:
        if self._view is not None:
            decode(payload, self._view, self._fmt)
            return
        padded = scratch.take(sum(self._rooms), dtype=self._flat.dtype)
        decode(payload, padded, self._fmt)
        rooms = padded.split_with_sizes(self._rooms)
        pieces = [room[:count] for room, count in zip(rooms, self._lengths, strict=True)]
        _torch.tensors.copy_each([self._flat[span] for span in self._spans], pieces)


def _slices(
    link: Link, flat: Tensor, splits: Sequence[int] | None, fmt: Format, weights: list[int]
) -> Iterator[_Slice]:
    """Cut each split in the same proportions, which its sender and receiver both can work out."""
    splits = splits or [len(flat) // link.size] * link.size
    edges = itertools.pairwise(itertools.accumulate(splits, initial=0))
    unit = slicing.unit(link.alignment, fmt)
    cuts = [slicing.cut(slice(*edge), unit, weights) for edge in edges]
    return (_Slice(link, flat, splits, spans, fmt) for spans in zip(*cuts, strict=True))

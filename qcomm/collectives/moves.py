"""All-gather and all-to-all, which round each value once and sum nothing."""

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from qcomm import ops
from qcomm.collectives.link import Link
from qcomm.collectives.operation import Arrival, Steps
from qcomm.collectives.slicing import Source, cut, unit
from qcomm.formats import Format, round_up


def all_gather(link: Link, output: Tensor, input: Tensor, fmt: Format) -> list[Steps]:
    """Put rank r's `input` in row r of every `output`, its own too. Both are flat."""

    def steps(values: Tensor, out: Tensor) -> Steps:
        fill = functools.partial(Source(values).encode, fmt, link)
        transfer = link.gather(fmt.nbytes(values.numel()), values.device, fill)
        yield Arrival(transfer, functools.partial(_decode_pieces, [out], fmt))

    length = input.numel()
    link.traffic.plain += (link.world - 1) * length * input.element_size()
    rows = output.view(link.world, length)
    spans = cut(length, unit(fmt), link.world * fmt.nbytes(length), input.device)
    return [steps(input[None, span], rows[:, span]) for span in spans]


def all_to_all(
    link: Link,
    output: Tensor,
    input: Tensor,
    received: Sequence[int],
    sent: Sequence[int],
    fmt: Format,
    longest: int | None,
) -> list[Steps]:
    """Send `sent[r]` values of the flat `input` to rank r. Each split is padded by itself.

    Ranks must cut their splits into as many slices as each other, so they need to know the
    `longest` split anywhere. Without it there is one slice.
    """

    def steps(span: slice) -> Steps:
        sent_sizes, sources = _pieces(input, sent, span, fmt)
        received_sizes, targets = _pieces(output, received, span, fmt)
        fill = functools.partial(_encode_pieces, sources, fmt, link)
        transfer = link.swap(sent_sizes, received_sizes, input.device, fill)
        yield Arrival(transfer, functools.partial(_decode_pieces, targets, fmt))

    if longest is None:
        return [steps(slice(0, round_up(max(*sent, *received), fmt.group_size)))]
    return list(map(steps, cut(longest, unit(fmt), link.world * fmt.nbytes(longest), input.device)))


def _pieces(
    flat: Tensor, splits: Sequence[int], span: slice, fmt: Format
) -> tuple[list[int], list[Tensor]]:
    """The encoded size of `span` of each split, and those values as few sets of rows."""
    lengths = [len(range(split)[span]) for split in splits]
    sizes = [fmt.nbytes(length) for length in lengths]
    if lengths == list(splits) and not any(split % fmt.group_size for split in splits):
        return sizes, [flat[None]]  # nothing needs padding, so one kernel does it all
    runs = [(len(list(run)), split) for split, run in itertools.groupby(splits)]
    parts = flat.split([count * split for count, split in runs])
    return sizes, [part.view(shape)[:, span] for part, shape in zip(parts, runs, strict=True)]


def _payloads(pieces: Sequence[Tensor], fmt: Format, payload: Tensor) -> Sequence[Tensor]:
    return payload.split([len(piece) * fmt.nbytes(piece.shape[1]) for piece in pieces])


def _encode_pieces(pieces: Sequence[Tensor], fmt: Format, link: Link, out: Tensor) -> None:
    for piece, part in zip(pieces, _payloads(pieces, fmt, out), strict=True):
        Source(piece).encode(fmt, link, part)


def _decode_pieces(pieces: Sequence[Tensor], fmt: Format, received: Tensor) -> None:
    for piece, part in zip(pieces, _payloads(pieces, fmt, received), strict=True):
        ops.decode(part, piece, fmt.spec, piece.shape[1])

"""All-reduce: each chunk goes to an owner, who sums it in fp32 and sends it back.

For each window of the buffer:
1. The ranks of a node sum it without quantizing, and each carrier is left with a share.
2. A carrier encodes its share in `fmt`, and sends a chunk to the owner on each node.
3. An owner decodes and sums what arrives, divides, and encodes the result in `gather_fmt`.
4. The owners' results are gathered between nodes, and then inside each node.
5. Every rank, the owner too, decodes the same bytes.

On gloo a share is sent in slices, so that kernels overlap with the network. On NCCL whole windows
overlap. Every path here gives the same bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor

from qcomm.collectives import slicing
from qcomm.collectives.encoder import Encoder, decode, divide, pad
from qcomm.collectives.slicing import length
from qcomm.comm import agreement, tape
from qcomm.comm.lane import Lane
from qcomm.comm.link import MOST_ATTACHED, Link, Transfer
from qcomm.comm.route import Route
from qcomm.formats import Format, round_up


class Slice(NamedTuple):
    span: slice
    owners: int  # the span is cut into a chunk for each owner
    chunk: int  # the padded length of a chunk, in values
    owned: slice  # this rank's chunk


class Window(NamedTuple):
    """Columns of the buffer that are reduced by themselves. Spans count from the buffer's start."""

    span: slice
    fmt: Format
    gather_fmt: Format
    room: int  # the padded length of a share, in values
    share: slice  # the columns that this rank carries between nodes
    slices: Sequence[Slice]  # of the share


class _RoundTrip(NamedTuple):
    """The buffers and transfers that take one slice to its owners and back."""

    outbox: Tensor
    inbox: Tensor
    replies: Tensor
    scatter: Transfer  # outbox -> inbox
    gather: Transfer  # of replies


def plan(route: Route, span: slice, fmt: Format, gather_fmt: Format) -> list[Window]:
    """Cut `span` into windows, shares, slices and chunks."""
    across = route.across
    unit = slicing.unit(route.alignment, fmt, gather_fmt)
    windows = []
    step = unit * route.nodes * route.carriers
    for window in slicing.windows(span, step, route.spread * route.in_flight):
        room = round_up(math.ceil(length(window) / route.carriers), unit * route.nodes)
        share = slicing.part(window, route.local_rank, room)
        slices = []
        if across:
            spans = slicing.slices(across, share, unit * route.nodes, fmt.nbytes(room))
            slices = [_plan_slice(across, each, unit, fmt) for each in spans]
        windows.append(Window(window, fmt, gather_fmt, room, share, slices))
    return windows


def _plan_slice(link: Link, span: slice, unit: int, fmt: Format) -> Slice:
    owners, chunk = link.size, round_up(math.ceil(length(span) / link.size), unit)
    # Padding a chunk for every rank would make a tiny tensor larger than it is in bf16.
    if chunk <= 4 * unit and owners * fmt.nbytes(chunk) > 2 * length(span):
        owners, chunk = 1, round_up(length(span), unit)
    return Slice(span, owners, chunk, slicing.part(span, link.rank, chunk))


def all_reduce(
    route: Route, windows: Sequence[Window], values: Tensor, divisor: float, encoder: Encoder
) -> None:
    """Sum the flat `values` over the ranks and divide, in place."""

    def reduce(window: Window) -> None:
        share = _sum_in_node(route, window, values, divisor)
        if route.crosses:
            _between_nodes(route, window, share, values, divisor, encoder)
        elif route.inside:
            results = route.scratch.take(route.node_size, window.room, dtype=values.dtype)
            tape.do(divide, results[route.local_rank], share, divisor)
            route.inside.all_gather(results).send().wait()
            tape.do(Tensor.copy_, values[window.span], results.view(-1)[: length(window.span)])

    route.scratch.for_each(windows, reduce)


def _sum_in_node(route: Route, window: Window, values: Tensor, divisor: float) -> Tensor:
    """Return this rank's share of its node's sum, followed by any padding."""
    values = values[window.span]
    if route.inside is None:
        return values
    take, dtype = route.scratch.take, route.inside.sum_dtype(values.dtype, divisor)
    numel = route.node_size * window.room
    if (values.dtype, len(values)) != (dtype, numel):
        padded = take(numel, dtype=dtype)
        pad(padded, values)
        values = padded
    share = take(window.room, dtype=dtype)
    route.inside.sum_rows(share, values.view(route.node_size, -1), take)
    return share


def _between_nodes(
    route: Route, window: Window, share: Tensor, values: Tensor, divisor: float, encoder: Encoder
) -> None:
    fmt, gather_fmt = window.fmt, window.gather_fmt
    link = cast(Link, route.across)  # a rank that is no carrier has no slices
    result = route.scratch.take(route.node_size, gather_fmt.nbytes(window.room))

    trips = []
    for each in window.slices:
        trip = _prepare(route, link, window, each, result)
        ours = share[slicing.relative(each.span, window.share)]
        encoder.encode(ours, trip.outbox, fmt, each.span)
        trip.scatter.send()
        trips.append((each, trip))

    for each, trip in trips:
        trip.scatter.wait()
        if length(each.owned):
            reply = trip.replies[link.rank]
            encoder.recode(trip.inbox, reply, fmt, gather_fmt, divisor, each.owned)
        trip.gather.send()

    for each, trip in trips:
        trip.gather.wait()
        if route.inside is None:
            encoder.decode(trip.replies, values[each.span], gather_fmt, each.span)

    if route.back:  # the shares are smaller while they are still encoded
        route.back.all_gather(result).send().wait()
        decode(result, values[window.span], gather_fmt)


def _prepare(route: Route, link: Link, window: Window, each: Slice, result: Tensor) -> _RoundTrip:
    """Replies are received side by side in `result`, as one payload of the whole window."""
    nbytes, reply_bytes = window.fmt.nbytes(each.chunk), window.gather_fmt.nbytes(each.chunk)
    start = window.gather_fmt.nbytes(each.span.start - window.share.start)
    replies = result[route.local_rank, start : start + each.owners * reply_bytes].view(
        each.owners, -1
    )
    # An owner replies only once it has our chunk, so its reply can take that chunk's place.
    outbox = replies if nbytes == reply_bytes else route.scratch.take(each.owners, nbytes)
    inbox = route.scratch.take(link.size, nbytes)
    if each.owners == 1:
        return _RoundTrip(
            outbox, inbox, replies, link.to_rank_0(inbox, outbox), link.from_rank_0(replies)
        )
    return _RoundTrip(
        outbox, inbox, replies, link.all_to_all(inbox, outbox), link.all_gather(replies)
    )


def fits_one_phase(lane: Lane, values: Tensor, fmt: Format, gather_fmt: Format) -> bool:
    """Whether `in_one_phase` suits. The answer is the same on all ranks that agree."""
    ranks, nbytes = lane.links[0].size, fmt.nbytes(values.numel())
    if gather_fmt.is_stochastic or not 0 < (ranks - 1) * nbytes <= MOST_ATTACHED:
        return False  # ranks would draw different noise, or two phases are quicker
    # Among more than two ranks, one phase sends more bytes than two. Only a node's links can
    # afford that.
    return ranks == 2 or (lane.is_on_one_node and ranks * nbytes <= 2 * values.nbytes)


def in_one_phase(
    lane: Lane,
    settings: agreement.Settings,
    values: Tensor,
    fmt: Format,
    gather_fmt: Format,
    divisor: float,
    encoder: Encoder,
) -> None:
    """Every rank gathers all the payloads, along with the check, and does the owners' work."""
    link, numel = lane.links[0], values.numel()
    handshake = link.handshake(round_up(fmt.nbytes(numel), link.alignment))
    encoder.encode(values, handshake.ours, fmt)
    if agreement.wanted(link.device):
        payloads = agreement.check_and_gather(link, handshake, settings)
    else:
        lane.agree(settings)
        payloads = link.gather_bytes(handshake.ours)
    result = handshake.ours.new_empty(gather_fmt.nbytes(numel))
    encoder.recode(payloads, result, fmt, gather_fmt, divisor, slice(0, numel))
    decode(result, values, gather_fmt)

"""Reduce-scatter: row r of every rank's input is summed on rank r, after one quantization."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcomm.collectives import slicing
from qcomm.collectives.encoder import Encoder, decode_sum, divide, pad
from qcomm.collectives.slicing import length
from qcomm.comm import tape
from qcomm.comm.link import Link
from qcomm.comm.route import Route
from qcomm.formats import Format, round_up


def reduce_scatter(
    route: Route,
    output: Tensor,
    rows: Tensor,
    columns: slice,
    fmt: Format,
    divisor: float,
    encoder: Encoder,
) -> None:
    """Sum those `columns` of the [ranks, length] `rows`, and divide, into the flat `output`."""

    def scatter(window: slice) -> None:
        share = sum_in_node(route, rows[:, window], divisor)
        if not route.crosses:
            tape.do(divide, output[window], share[0], divisor)
            return
        served = len(route.served(route.local_rank)[route.node])
        others = route.scratch.take(max(served - 1, 0), length(window), dtype=output.dtype)
        if route.across:
            results = [output[window], *others]
            _between_nodes(route, route.across, window, share, results, fmt, divisor, encoder)
        if route.back and route.node_size > route.carriers:
            _pass_on(route, route.back, others, output[window])

    unit, height = slicing.unit(Link.alignment, fmt), route.size * route.spread * route.in_flight
    route.scratch.for_each(slicing.windows(columns, unit, height), scatter)


def rows_carried(route: Route) -> list[int]:
    """Return the rows that this rank carries between nodes."""
    return route.carried(route.local_rank) if route.crosses else []


def pick_rows(route: Route, rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, in scratch memory."""
    picked = route.scratch.take(len(indices), rows.shape[1], dtype=rows.dtype)
    tape.do(lambda rows, out: torch.index_select(rows, 0, indices, out=out), rows, picked)
    return picked


def sum_in_node(route: Route, rows: Tensor, divisor: float = 1) -> Tensor:
    """Return this node's sum of the rows that this rank carries, before `divisor` is applied."""
    width = rows.shape[1]
    if route.order is not None:
        by_carrier = pick_rows(route, rows, route.order.ranks).view(route.node_size, -1, width)
    else:
        by_carrier = rows.unflatten(0, (route.nodes, -1)).transpose(0, 1)
    if route.inside is None:
        return by_carrier[0]
    take, depth = route.scratch.take, by_carrier.shape[1]
    dtype = route.inside.sum_dtype(rows.dtype, divisor)
    room = round_up(width, route.inside.alignment)
    terms = take(route.node_size, depth, room, dtype=dtype)
    pad(terms, by_carrier)
    share = take(depth, room, dtype=dtype)
    route.inside.sum_rows(share.view(-1), terms.flatten(1), take)
    return share[: len(route.carried(route.local_rank)), :width]


def _between_nodes(
    route: Route,
    link: Link,
    window: slice,
    share: Tensor,
    results: Sequence[Tensor],
    fmt: Format,
    divisor: float,
    encoder: Encoder,
) -> None:
    """`results` has a row for each rank that this carrier serves, itself first."""
    unit, nbytes = slicing.unit(link.alignment, fmt), link.size * fmt.nbytes(length(window))
    trips = []
    for span in slicing.slices(link, window, unit, nbytes):
        room = round_up(fmt.nbytes(length(span)), link.alignment)
        within = slicing.relative(span, window)
        outbox = route.scratch.take(len(share), room)
        inbox = route.scratch.take(link.size, len(results), room)
        sent = [len(some) * room for some in route.served(route.local_rank)]
        sizes = (None, None) if route.is_even else ([len(results) * room] * link.size, sent)
        transfer = link.all_to_all(inbox.view(-1), outbox.view(-1), *sizes)
        encoder.encode_rows(share[:, within], outbox, fmt, span, route.scratch)
        trips.append((within, inbox, transfer.send()))

    for within, inbox, transfer in trips:
        transfer.wait()
        for index, result in enumerate(results):
            decode_sum(inbox[:, index], result[within], fmt, divisor)


def _pass_on(route: Route, inside: Link, others: Tensor, output: Tensor) -> None:
    """Each carrier sends the rows of `others` to the further ranks that it serves."""
    ranks, width = range(route.node_size), len(output)
    carrier_of = {rank: rank % route.carriers for rank in ranks[route.carriers :]}
    sent = [width * (carrier_of.get(rank) == route.local_rank) for rank in ranks]
    received = [width * (carrier_of.get(route.local_rank) == rank) for rank in ranks]
    inbox = route.scratch.take(sum(received), dtype=output.dtype)
    inside.all_to_all(inbox, others.view(-1), received, sent).send().wait()
    if len(inbox):
        tape.do(Tensor.copy_, output, inbox)

"""Reduce-scatter: row r of every rank's input is summed on rank r, after one rounding."""

import torch
from torch import Tensor

from qcomm.collectives import slicing, tape
from qcomm.collectives.encoder import Encoder, decode_sum, divide, sum_dtype
from qcomm.collectives.link import Link
from qcomm.collectives.nodes import Route
from qcomm.collectives.slicing import length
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
    unit = slicing.unit(Link.alignment, fmt)
    for window in slicing.windows(columns, unit, route.size):
        with route.scratch:
            share = sum_in_node(route, rows[:, window])
            if route.across:
                _between_nodes(route, route.across, window, share, output, fmt, divisor, encoder)
            else:
                tape.do(divide, output[window], share[0], divisor)


def rows_carried(route: Route) -> list[int]:
    """The rows that this rank carries between nodes: those of the ranks in its place."""
    return [node[route.place] for node in route.grid] if route.across else []


def pick_rows(route: Route, rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, in scratch memory."""
    picked = route.scratch.take(len(indices), rows.shape[1], dtype=rows.dtype)
    tape.do(lambda rows, out: torch.index_select(rows, 0, indices, out=out), rows, picked)
    return picked


def sum_in_node(route: Route, rows: Tensor) -> Tensor:
    """This node's sum of the rows that this rank carries, as [nodes, width]."""
    if route.inside is None:
        return rows
    take, dtype, width = route.scratch.take, sum_dtype(rows), rows.shape[1]
    if route.order is not None:
        rows = pick_rows(route, rows, route.order)
    room = round_up(width, route.inside.alignment)
    by_place = take(route.node_size, route.nodes, room, dtype=dtype)
    tape.do(
        Tensor.copy_, by_place[..., :width], rows.unflatten(0, (route.nodes, -1)).transpose(0, 1)
    )
    share = take(route.nodes, room, dtype=dtype)
    route.inside.sum_rows(share.view(-1), by_place.flatten(1), take)
    return share[:, :width]


def _between_nodes(
    route: Route,
    link: Link,
    window: slice,
    share: Tensor,
    output: Tensor,
    fmt: Format,
    divisor: float,
    encoder: Encoder,
) -> None:
    unit, nbytes = slicing.unit(link.alignment, fmt), link.size * fmt.nbytes(length(window))
    trips = []
    for span in slicing.slices(link, window, unit, nbytes):
        room = round_up(fmt.nbytes(length(span)), link.alignment)
        outbox, inbox = route.scratch.take(link.size, room), route.scratch.take(link.size, room)
        transfer = link.all_to_all(inbox, outbox)
        encoder.encode_rows(
            share[:, slicing.relative(span, window)], outbox, fmt, span, route.scratch
        )
        trips.append((span, inbox, transfer.send()))

    for span, inbox, transfer in trips:
        transfer.wait()
        decode_sum(inbox, output[span], fmt, divisor)

"""All-gather: each rank's values are quantized once, and reach each other node once."""

import functools
from collections.abc import Callable

from torch import Tensor

from qcomm.collectives import slicing
from qcomm.collectives.encoder import Encoder, decode_rows
from qcomm.collectives.reduce_scatter import pick_rows
from qcomm.collectives.slicing import length
from qcomm.comm import tape
from qcomm.comm.link import Transfer
from qcomm.comm.route import Route
from qcomm.formats import Format, round_up


def all_gather(route: Route, rows: Tensor, values: Tensor, fmt: Format, encoder: Encoder) -> None:
    """Put rank r's flat `values` in row r of every rank's `rows`, its own too."""
    link = route.links[0]  # some ranks have no link across, and all links are of one class
    unit, depth = slicing.unit(route.alignment, fmt), len(route.carried(0))

    def gather(window: slice) -> None:
        trips = []
        for span in slicing.slices(link, window, unit, depth * fmt.nbytes(length(window))):
            room = round_up(fmt.nbytes(length(span)), route.alignment)
            by_carrier = route.scratch.take(route.node_size, depth, room)
            encode = functools.partial(encoder.encode, values[span], fmt=fmt)
            transfer = to_carriers(route, by_carrier[route.local_rank], encode)
            trips.append((span, by_carrier, transfer))

        for span, by_carrier, transfer in trips:
            if transfer:
                transfer.wait()
            if route.back:
                route.back.all_gather(by_carrier.flatten(1)).send().wait()
            decode_rows(_by_rank(route, by_carrier), rows[:, span], fmt, route.scratch)

    height = route.size * route.spread * route.in_flight
    route.scratch.for_each(slicing.windows(slice(0, len(values)), unit, height), gather)


def to_carriers(route: Route, inbox: Tensor, fill: Callable[[Tensor], None]) -> Transfer | None:
    """Start sending every rank's payload to one carrier on each node, its own included.

    `fill(payload)` writes this rank's bytes. `inbox` has `len(route.carried(0))` rows, and after
    the transfer's `wait` it holds the payloads of `route.carried(route.local_rank)`.
    """
    if route.across and route.is_even:
        transfer = route.across.all_gather(inbox)
        fill(inbox[route.node])
        return transfer.send()
    payloads = route.scratch.take(route.node_size, inbox.shape[1])
    fill(payloads[route.local_rank])
    if route.inside:
        route.inside.all_gather(payloads).send().wait()
    return _for_others(route, payloads, inbox)


def _for_others(route: Route, payloads: Tensor, inbox: Tensor) -> Transfer | None:
    """Among unequal nodes, a carrier sends the `payloads` of all the ranks that it serves."""
    across = route.across
    if across is None:
        return None
    ours, room = payloads[route.local_rank :: route.carriers], payloads.shape[1]
    outbox = route.scratch.take(across.size, *ours.shape)
    tape.do(Tensor.copy_, outbox, ours)
    received = [len(some) * room for some in route.served(route.local_rank)]
    inbox, sent = inbox.view(-1)[: sum(received)], [ours.numel()] * across.size
    return across.all_to_all(inbox, outbox.view(-1), received, sent).send()


def _by_rank(route: Route, by_carrier: Tensor) -> Tensor:
    """[ranks in a node, the rows that each carries, bytes] -> [ranks, bytes]."""
    if route.order is not None:
        return pick_rows(route, by_carrier.flatten(0, 1), route.order.slots)
    if route.inside is None:
        return by_carrier[0]
    rows = route.scratch.take(route.nodes, route.node_size, by_carrier.shape[2])
    tape.do(Tensor.copy_, rows, by_carrier.transpose(0, 1))
    return rows.flatten(0, 1)

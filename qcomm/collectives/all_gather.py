"""All-gather: each rank's values are rounded once, and reach each other node once."""

from typing import cast

from torch import Tensor

from qcomm.collectives import slicing, tape
from qcomm.collectives.encoder import Encoder, decode_rows
from qcomm.collectives.link import Link
from qcomm.collectives.nodes import Route
from qcomm.collectives.slicing import length
from qcomm.formats import Format, round_up


def all_gather(route: Route, rows: Tensor, values: Tensor, fmt: Format, encoder: Encoder) -> None:
    """Put rank r's flat `values` in row r of every rank's `rows`, its own too."""
    link = cast(Link, route.across)  # with nothing to compress, callers use torch's all-gather
    unit = slicing.unit(link.alignment, fmt)
    for window in slicing.windows(slice(0, len(values)), unit, route.size):
        with route.scratch:
            trips = []
            for span in slicing.slices(link, window, unit, link.size * fmt.nbytes(length(window))):
                room = round_up(fmt.nbytes(length(span)), link.alignment)
                by_place = route.scratch.take(route.node_size, route.nodes, room)
                transfer = link.all_gather(by_place[route.place])
                encoder.encode(values[span], by_place[route.place, link.rank], fmt)
                trips.append((span, by_place, transfer.send()))

            for span, by_place, transfer in trips:
                transfer.wait()
                if route.inside:
                    route.inside.all_gather(by_place.flatten(1)).send().wait()
                decode_rows(_by_rank(route, by_place), rows[:, span], fmt, route.scratch)


def _by_rank(route: Route, by_place: Tensor) -> Tensor:
    """[ranks in a node, nodes, bytes] -> [ranks, bytes]."""
    if route.inside is None:
        return by_place[0]
    by_rank = route.scratch.take(route.nodes, route.node_size, by_place.shape[2])
    tape.do(Tensor.copy_, by_rank, by_place.transpose(0, 1))
    if route.order is None:
        return by_rank.flatten(0, 1)
    tape.do(Tensor.index_copy_, by_place.flatten(0, 1), 0, route.order, by_rank.flatten(0, 1))
    return by_place.flatten(0, 1)

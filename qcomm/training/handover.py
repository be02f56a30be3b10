"""Move residuals into a new buffer, on the ranks that quantize their values from now on.

A buffer is new after a load, a change of format or of nodes, and when DDP rebuilds its buckets. A
residual arrives with every bit and at the same stage, so no result depends on which rank held it.
The `for_*` functions are collectives.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from qcomm.collectives import slicing
from qcomm.collectives.all_reduce import Window
from qcomm.collectives.reduce_scatter import rows_carried, sum_in_node
from qcomm.collectives.slicing import length
from qcomm.comm.link import Link
from qcomm.comm.route import Route
from qcomm.training.layout import Layout
from qcomm.training.residuals import AFTER_SUM, BEFORE_SUM, SCATTER, BufferResiduals, Piece

_Parcel = tuple[slice, Tensor]  # columns of the buffer, and their flat residuals
_Home = tuple[slice, int]  # columns, and the rank that is to have them


def zeros(stage: str, route: Route, layout: Layout, windows: Sequence[Window]) -> BufferResiduals:
    """Make zero residuals for the values of `layout` that this rank quantizes."""
    owned = [each.owned for window in windows for each in window.slices]
    if stage == SCATTER:
        rows, columns = rows_carried(route), [slice(0, layout.width)] if route.crosses else []
    else:
        rows, columns = [0], [window.share for window in windows if window.slices]
    starts, new = [span.start for span in layout.spans.values()], layout.table.new_zeros
    before_sum = new(len(rows), sum(map(length, columns)), dtype=torch.float32)
    after_sum = new(sum(map(length, owned)), dtype=torch.float32)
    return BufferResiduals(
        stage, layout.widths, starts, rows, columns, before_sum, owned, after_sum
    )


def add(buffer: Tensor, pieces: Iterable[Piece], scale: Tensor | float = 1) -> None:
    """Add `pieces`, whose starts are columns of `buffer`."""
    for piece in pieces:
        values = piece.values.to(buffer.device) * scale
        columns = buffer[:, piece.start : piece.start + values.shape[1]]
        columns[list(piece.rows)] += values


def for_reduce_scatter(route: Route, pieces: Sequence[Piece], new: BufferResiduals) -> None:
    """Residuals stay in their node, where links are fast, and most often on their rank."""
    kept = new.before_sum
    if route.inside is None and route.order is None:
        add(kept, pieces)
        return
    spread = kept.new_zeros(route.size, kept.shape[1])
    add(spread, pieces)
    for window in slicing.windows(slice(0, kept.shape[1]), 1, route.size * route.spread):
        with route.scratch:
            kept[:, window] = sum_in_node(route, spread[:, window])


def for_all_reduce(
    route: Route, windows: Sequence[Window], pieces: Sequence[Piece], new: BufferResiduals
) -> None:
    """Residuals from before the sum stay in their node. Those from after it go to the new owner."""
    carriers = [
        (slicing.part(window.span, local_rank, window.room), local_rank)
        for window in windows
        for local_rank in range(route.node_size)
    ]
    owners = [
        (slicing.part(each.span, owner, each.chunk), owner)
        for window in windows
        for each in window.slices
        for owner in range(each.owners)
    ]

    def to_carriers(stage: str) -> list[_Parcel]:
        parcels = [
            (slice(piece.start, piece.start + piece.values.numel()), piece.values[0].to(device))
            for piece in pieces
            if piece.stage == stage
        ]
        return _deliver(route.inside, parcels, carriers)

    device = new.before_sum.device
    for columns, values in to_carriers(BEFORE_SUM):
        new.before_sum_at(columns).add_(values)
    for columns, values in _deliver(route.across, to_carriers(AFTER_SUM), owners):
        new.after_sum_at(columns).add_(values)


def _deliver(
    link: Link | None, parcels: Sequence[_Parcel], homes: Sequence[_Home]
) -> list[_Parcel]:
    """Send each parcel to its home, and return those whose home is this rank.

    Ranks exchange the parcels' number, then their columns, then their values. A GPU's host waits.
    """
    by_rank: list[list[_Parcel]] = [[] for _ in range(link.size if link else 1)]
    for rank, parcel in _cut(parcels, homes):
        by_rank[rank].append(parcel)
    if link is None:
        return by_rank[0]

    arrived, by_rank[link.rank] = by_rank[link.rank], []
    counted = link.sent
    nothing = torch.empty(0, dtype=torch.float32, device=link.device)
    theirs, ours = torch.tensor([[0] * link.size, list(map(len, by_rank))], device=link.device)
    link.all_to_all(theirs.view(torch.uint8), ours.view(torch.uint8)).send().wait()
    edges = [[edge for span, _ in each for edge in (span.start, span.stop)] for each in by_rank]
    labels = [nothing.new_tensor(each, dtype=torch.int64) for each in edges]
    spans = [  # by sender
        [slice(*pair) for pair in each.view(-1, 2).tolist()]
        for each in _swap(link, labels, [2 * count for count in theirs.tolist()])
    ]
    link.sent = counted  # only residuals count, so a resumed run has the same counters
    outgoing = [torch.cat([nothing, *(values for _, values in each)]) for each in by_rank]
    incoming = _swap(link, outgoing, [sum(map(length, each)) for each in spans])
    for some, values in zip(spans, incoming, strict=True):
        arrived += zip(some, values.split_with_sizes(list(map(length, some))), strict=True)
    return arrived


def _cut(parcels: Sequence[_Parcel], homes: Sequence[_Home]) -> Iterator[tuple[int, _Parcel]]:
    """Cut parcels where their home changes. `homes` are in order, and cover the parcels."""
    stops = [span.stop for span, _ in homes]
    for columns, values in parcels:
        start = columns.start
        while start < columns.stop:
            span, rank = homes[bisect.bisect_right(stops, start)]
            part = slice(start, min(span.stop, columns.stop))
            yield rank, (part, values[slicing.relative(part, columns)])
            start = part.stop


def _swap(link: Link, outgoing: Sequence[Tensor], counts: list[int]) -> Sequence[Tensor]:
    """Send the flat `outgoing[r]` to rank r, and return the `counts[r]` values that it sends."""
    outbox = torch.cat(list(outgoing))
    inbox, size = outbox.new_empty(sum(counts)), outbox.element_size()
    received, sent = [count * size for count in counts], [each.nbytes for each in outgoing]
    link.all_to_all(inbox.view(torch.uint8), outbox.view(torch.uint8), received, sent).send().wait()
    return inbox.split_with_sizes(counts)

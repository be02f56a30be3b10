"""Turn each rank's ledger into rows, once the nodes are known, and add those up by node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from qcomm.comm.topology import ranks_by_node
from qcomm.comm.traffic import least_share
from qcomm.interception.ledger import COMPRESSED, COULD, Entry, Key, Members
from qcomm.metrics.text import counted

_LABELS = 6  # the fields of a `Row` that tell it from others


class Row(NamedTuple):
    """A rank's, or the sum of a node's."""

    collective: str
    group: str
    dtype: str
    status: str
    detail: str
    spans_nodes: bool
    calls: int  # on each rank
    bytes: int
    bytes_between_nodes: int
    link_bytes: float  # what takes the link's time, since a pipeline's two ways take turns
    link_values: float  # the same if qcomm compressed it, in values
    values: int  # on each rank


class Node(NamedTuple):
    ranks: list[int]
    seconds: float
    idle_seconds: float  # at most so many went in waiting for the network
    rows: list[Row]

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Node":
        """From JSON, which has only lists."""
        ranks, seconds, idle_seconds, rows = fields
        return cls(ranks, seconds, idle_seconds, [Row(*row) for row in rows])


def row(key: Key, entry: Entry, rank: int, nodes: Sequence[int]) -> Row:
    """`nodes` has the node of each rank in the job."""

    def is_away(peer: int) -> bool:
        return nodes[peer] != nodes[rank]

    size, grid = len(key.members.ranks), ranks_by_node([nodes[r] for r in key.members.ranks])
    leaving = sum(n for ring, n in entry.rings.items() if _ring_leaves(ring, rank, nodes))
    is_tree = (key.collective, key.members.backend, len(grid)) == ("all_reduce", "nccl", 2)
    if is_tree and key.status != COMPRESSED:  # which sends the tensor once, and a ring nearly twice
        leaving = leaving * size // (2 * (size - 1))
    leaving += sum(nbytes for peer, nbytes in entry.sent.items() if is_away(peer))
    link_bytes: float = leaving
    if key.collective == "send":
        arriving = sum(nbytes for peer, nbytes in entry.received.items() if is_away(peer))
        peers = set(filter(is_away, entry.sent | entry.received))
        link_bytes = (leaving + arriving) / max(1, len(peers))

    link_values = 0.0
    if key.status == COULD:
        here = sum(not is_away(r) for r in key.members.ranks)
        link_values = entry.values * least_share(key.collective, len(grid), here, size)
    return Row(
        collective=key.collective,
        group=f"{_name(key.members)} on {counted(len(grid), 'node')}",
        dtype=str(key.dtype or "").removeprefix("torch."),
        status=key.status,
        detail=key.detail,
        spans_nodes=len(grid) > 1,
        calls=entry.calls,
        bytes=entry.sent.total() + entry.rings.total(),
        bytes_between_nodes=leaving,
        link_bytes=link_bytes,
        link_values=link_values,
        values=entry.values,
    )


def _ring_leaves(ring: Members, rank: int, nodes: Sequence[int]) -> bool:
    """Whether this rank's next is on another node. NCCL's rings leave each node only once."""
    ranks = list(ring.ranks)
    if ring.backend != "gloo":
        ranks.sort(key=nodes.__getitem__)
    return nodes[ranks[(ranks.index(rank) + 1) % len(ranks)]] != nodes[rank]


def _name(members: Members) -> str:
    name = {"default_pg": "world", "undefined": ""}.get(members.name, members.name)
    return f"{name}{': ' * bool(name)}{counted(len(members.ranks), 'rank')}"


def by_node(ranks: Sequence[Node], nodes: Sequence[int]) -> list[Node]:
    """From one for each rank. The node that sends the most to others is first."""
    summed = [_add([ranks[rank] for rank in members]) for members in ranks_by_node(nodes)]
    return sorted(summed, key=lambda node: _weight(node.rows), reverse=True)


def _add(ranks: Sequence[Node]) -> Node:
    alike: dict[tuple[Any, ...], list[Row]] = {}
    for rank in ranks:
        for each in rank.rows:
            alike.setdefault(each[:_LABELS], []).append(each)
    rows = [
        some[0]._replace(
            calls=max(each.calls for each in some),
            bytes=sum(each.bytes for each in some),
            bytes_between_nodes=sum(each.bytes_between_nodes for each in some),
            link_bytes=sum(each.link_bytes for each in some),
            link_values=sum(each.link_values for each in some),
            values=max(each.values for each in some),
        )
        for some in alike.values()
    ]
    return Node(
        ranks=[each.ranks[0] for each in ranks],
        seconds=max(each.seconds for each in ranks),
        idle_seconds=min(each.idle_seconds for each in ranks),
        rows=sorted(rows, key=lambda each: _weight([each]), reverse=True),
    )


def _weight(rows: Sequence[Row]) -> tuple[int, int]:
    return sum(each.bytes_between_nodes for each in rows), sum(each.bytes for each in rows)

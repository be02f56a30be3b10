"""Turn each rank's ledger into rows, and add the rows of all ranks up by node.

The ranks exchange them through the job's store, so a profile adds no call to any process group.
Pickled profiles name `Row` and `Node`, so keep their module and their fields.
"""

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from qcomm.comm.roll_call import Absent, RollCall
from qcomm.comm.topology import node_id, ranks_by_node
from qcomm.comm.traffic import least_share
from qcomm.interception.ledger import COMPRESSED, COULD, Entry, GroupInfo, Key, Ledger
from qcomm.metrics.text import counted

_LABELS = 6  # the number of leading fields that identify a `Row`
_ENTRY_TIMEOUT = timedelta(seconds=30)  # for the other ranks to enter the profile

_profile_counts: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Row(NamedTuple):
    """One line of a profile's table, for one rank or summed over a node."""

    collective: str
    group: str
    dtype: str
    status: str
    detail: str
    spans_nodes: bool
    calls: int  # on each rank
    bytes: int
    bytes_between_nodes: int
    link_bytes: float  # bytes that take the link's time; sends count both ways, as they take turns
    link_values: float  # values that would cross the link if qcomm compressed the calls
    values: int  # on each rank
    # A profile that release 1a8ee1b pickled takes these defaults.
    ranks_on_node: int = 1  # of the group
    intranode_bytes: int = 0  # the most that one rank sends to others on its node


class Node(NamedTuple):
    """The traffic of one node, or of one rank before the ranks are added up."""

    ranks: list[int]
    seconds: float
    idle_seconds: float  # an upper bound on the time spent waiting for the network
    rows: list[Row]


class Exchange:
    """The ranks' exchange for one profile. Every rank makes one on entry, which does not block."""

    def __init__(self) -> None:
        world: Any = dist.group.WORLD
        count = _profile_counts[world] = _profile_counts.get(world, 0) + 1
        self._ranks, self._rank = RollCall(f"profile/{count}"), world.rank()
        self._ranks.post("node", node_id())

    def add_up(self, ledger: Ledger, seconds: float, idle_seconds: float) -> list[Node]:
        """Wait for all ranks, and return each node's traffic. The busiest node comes first."""
        try:
            nodes = self._ranks.combine("node", list, _ENTRY_TIMEOUT)
            with ledger.lock:
                rows = [_row(*item, self._rank, nodes) for item in ledger.entries.items()]
            self._ranks.post("rows", Node([self._rank], seconds, idle_seconds, rows))
            summed = self._ranks.combine("rows", lambda ranks: _by_node(_from_json(ranks), nodes))
        except Absent as absent:
            raise RuntimeError(
                f"ranks {absent} have not entered qcomm.profile(), or not left it, and it adds up "
                "the traffic of all; enter it on every rank"
            ) from None
        self._ranks.close()
        return _from_json(summed)


def _from_json(nodes: Sequence[Any]) -> list[Node]:
    return [
        Node(ranks, seconds, idle_seconds, [Row(*row) for row in rows])
        for ranks, seconds, idle_seconds, rows in nodes
    ]


def _row(key: Key, entry: Entry, rank: int, nodes: Sequence[int]) -> Row:
    """The row of one of this rank's entries. `nodes` has the node of each rank in the job."""

    def is_remote(peer: int) -> bool:
        return nodes[peer] != nodes[rank]

    size, grid = len(key.group.ranks), ranks_by_node([nodes[r] for r in key.group.ranks])
    leaving = sum(n for ring, n in entry.rings.items() if _ring_leaves(ring, rank, nodes))
    direct = sum(nbytes for peer, nbytes in entry.sent.items() if is_remote(peer))
    sent = entry.sent.total() + entry.rings.total()
    intranode_bytes = sent - leaving - direct
    is_tree = (key.collective, key.group.backend, len(grid)) == ("all_reduce", "nccl", 2)
    if is_tree and key.status != COMPRESSED:  # a tree sends the tensor once, a ring nearly twice
        leaving = leaving * size // (2 * (size - 1))
    leaving += direct
    link_bytes: float = leaving
    if key.collective == "send":
        arriving = sum(nbytes for peer, nbytes in entry.received.items() if is_remote(peer))
        peers = set(filter(is_remote, entry.sent | entry.received))
        link_bytes = (leaving + arriving) / max(1, len(peers))

    link_values, here = 0.0, sum(not is_remote(r) for r in key.group.ranks)
    if key.status == COULD:
        link_values = entry.values * least_share(key.collective, len(grid), here, size)
    return Row(
        collective=key.collective,
        group=f"{_name(key.group)} on {counted(len(grid), 'node')}",
        dtype=str(key.dtype or "").removeprefix("torch."),
        status=key.status,
        detail=key.detail,
        spans_nodes=len(grid) > 1,
        calls=entry.calls,
        bytes=sent,
        bytes_between_nodes=leaving,
        link_bytes=link_bytes,
        link_values=link_values,
        values=entry.values,
        ranks_on_node=here,
        intranode_bytes=intranode_bytes,
    )


def _ring_leaves(ring: GroupInfo, rank: int, nodes: Sequence[int]) -> bool:
    """Whether the next rank of a ring is on another node. NCCL's rings leave each node once."""
    ranks = list(ring.ranks)
    if ring.backend != "gloo":
        ranks.sort(key=nodes.__getitem__)
    return nodes[ranks[(ranks.index(rank) + 1) % len(ranks)]] != nodes[rank]


def _name(group: GroupInfo) -> str:
    name = {"default_pg": "world", "undefined": ""}.get(group.name, group.name)
    return f"{name}{': ' * bool(name)}{counted(len(group.ranks), 'rank')}"


def _by_node(ranks: Sequence[Node], nodes: Sequence[int]) -> list[Node]:
    """Add up the ranks of each node, and put the node that sends the most to others first."""
    summed = [_add([ranks[rank] for rank in members]) for members in ranks_by_node(nodes)]
    return sorted(summed, key=lambda node: _sort_key(node.rows), reverse=True)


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
            intranode_bytes=max(each.intranode_bytes for each in some),
        )
        for some in alike.values()
    ]
    return Node(
        ranks=[each.ranks[0] for each in ranks],
        seconds=max(each.seconds for each in ranks),
        idle_seconds=min(each.idle_seconds for each in ranks),
        rows=sorted(rows, key=lambda each: _sort_key([each]), reverse=True),
    )


def _sort_key(rows: Sequence[Row]) -> tuple[int, int]:
    return sum(each.bytes_between_nodes for each in rows), sum(each.bytes for each in rows)

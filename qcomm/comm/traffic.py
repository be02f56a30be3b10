"""The model of traffic: how many bytes a collective sends, and the fewest that it could.

The hooks' counters and the profile both count with these functions.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class ByteCount:
    """One rank's bytes between nodes."""

    sent: int = 0
    plain: int = 0  # the fewest that plain bf16 could have sent in their place

    @property
    def saved(self) -> int:
        return self.plain - self.sent

    def add(self, sent: int, plain: int) -> None:
        self.sent += sent
        self.plain += plain


def ring_bytes(nbytes: int, ranks: int) -> int:
    """Return what each rank sends to the next when a buffer of `nbytes` goes once round a ring."""
    return nbytes * (ranks - 1) // ranks


def least_share(collective: str, nodes: int, node_size: int, ranks: int) -> float:
    """Return the least fraction of the whole tensor that must leave a node, for each rank on it.

    No algorithm sends less than one that sums inside each node, and sends between nodes once. For
    an all-reduce on two nodes, NCCL's tree does so.
    """
    if collective == "all_reduce":
        return 2 * (nodes - 1) / nodes / node_size
    if collective == "reduce_scatter":
        return (ranks - node_size) / ranks / node_size
    return (nodes - 1) / ranks


def backend_bytes(
    collective: str,
    backend: str,
    nbytes: int,
    rank: int,
    ranks: int,
    root: int = 0,
    splits: Sequence[int] = (),
) -> tuple[int, dict[int, int]]:
    """Return what `rank` sends in one of torch's own collectives on a tensor of `nbytes`.

    The result is the bytes to the next rank of a ring, and the bytes sent straight to other ranks.
    `root` is also the peer of a send, and `splits` are an all-to-all's bytes for each rank. Gloo's
    counts are tested against its sockets. Any other backend is taken to use NCCL's rings.
    """
    once_round, on_gloo = ring_bytes(nbytes, ranks), backend == "gloo"
    others = (peer for peer in range(ranks) if peer != rank)
    match collective:
        case "all_reduce":
            return 2 * once_round, {}
        case "reduce_scatter" if on_gloo:  # gloo runs it as an all-reduce
            return 2 * once_round, {}
        case "reduce" if on_gloo:
            return once_round, {} if rank == root else {root: nbytes // ranks}
        case "broadcast" if on_gloo:  # down a binomial tree
            place = (rank - root) % ranks
            steps = (2**level for level in range(place.bit_length(), ranks.bit_length()))
            return 0, {(rank + step) % ranks: nbytes for step in steps if place + step < ranks}
        case "reduce_scatter" | "all_gather" | "reduce" | "broadcast":
            return once_round, {}
        case "all_to_all":
            return 0, {peer: splits[peer] for peer in others if peer < len(splits)}
        case "send":
            return 0, {root: nbytes}
        case "gather" if rank != root:
            return 0, {root: nbytes}
        case "scatter" if rank == root:
            return 0, dict.fromkeys(others, nbytes)
    return 0, {}

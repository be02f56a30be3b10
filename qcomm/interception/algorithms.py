"""How many bytes the back ends send for a call, and to whom.

Gloo's are tested against its sockets' counters. Any other is taken to use NCCL's rings;
`summary.py`, which knows the nodes, allows for its tree.
"""

from collections.abc import Sequence

from torch import Tensor

from qcomm.interception.calls import Call, Tensors


def bytes_sent(call: Call, rank: int, ranks: int, backend: str) -> tuple[int, dict[int, int]]:
    """This rank's: to the next rank of a ring, and straight to others, by rank in the group."""
    nbytes = sum(_nbytes(tensor) for piece in call.pieces for tensor in call.whole(piece))
    once_round, on_gloo = nbytes * (ranks - 1) // ranks, backend == "gloo"
    root, others = call.peer or 0, (peer for peer in range(ranks) if peer != rank)
    match call.collective:
        case "all_reduce" if call.pieces[0][1][0].is_sparse:  # which is gathered
            return nbytes * (ranks - 1), {}
        case "all_reduce":
            return 2 * once_round, {}
        case "reduce_scatter" if on_gloo:  # which is an all-reduce there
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
            parts = _parts(call.pieces[0][1], call.splits[1], ranks)
            return 0, {peer: parts[peer] for peer in others if peer < len(parts)}
        case "send":
            return 0, {root: nbytes}
        case "gather" if rank != root:
            return 0, {root: nbytes}
        case "scatter" if rank == root:
            return 0, dict.fromkeys(others, nbytes)
    return 0, {}


def _parts(inputs: Tensors, rows: Sequence[int], ranks: int) -> list[int]:
    """The bytes of an all-to-all's input for each rank."""
    if len(inputs) > 1:
        return [each.nbytes for each in inputs]
    if rows:
        return [inputs[0].nbytes * count // max(1, sum(rows)) for count in rows]
    return [inputs[0].nbytes // ranks] * ranks


def _nbytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return merged.values().nbytes + merged.indices().nbytes
    return tensor.nbytes

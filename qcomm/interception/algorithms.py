"""Apply the model of traffic to an intercepted call."""

from collections.abc import Sequence

from torch import Tensor

from qcomm.comm import traffic
from qcomm.interception.calls import Call, Tensors


def bytes_sent(call: Call, rank: int, ranks: int, backend: str) -> tuple[int, dict[int, int]]:
    """Return this rank's bytes to the next rank of a ring, and those sent straight to others."""
    nbytes = sum(_nbytes(tensor) for piece in call.pieces for tensor in call.whole(piece))
    if call.collective == "all_reduce" and call.pieces[0][1][0].is_sparse:  # it is an all-gather
        return nbytes * (ranks - 1), {}
    is_split = call.collective == "all_to_all"
    splits = _split_bytes(call.pieces[0][1], call.splits[1], ranks) if is_split else ()
    root = call.peer or 0
    return traffic.backend_bytes(call.collective, backend, nbytes, rank, ranks, root, splits)


def _split_bytes(inputs: Tensors, rows: Sequence[int], ranks: int) -> list[int]:
    """Return the bytes of an all-to-all's input that go to each rank."""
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

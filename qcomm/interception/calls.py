"""Read the arguments of each `c10d::*` op as a `Call`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from qcomm import _torch_c10d

Tensors = Sequence[Tensor]
# The outputs and the inputs of one collective. Each is one tensor, or a tensor for each rank.
Piece = tuple[Tensors, Tensors]


class Call(NamedTuple):
    collective: str
    boxed_group: Any
    pieces: Sequence[Piece]  # several if it is coalesced
    is_async: bool = True
    boxed_reduction: Any = None
    peer: int | None = None  # or the root, as a rank of the group
    tag: int = 0
    splits: tuple[Sequence[int], Sequence[int]] = ((), ())  # rows received, and sent

    @property
    def group(self) -> dist.ProcessGroup:
        return _torch_c10d.unbox_group(self.boxed_group)

    def whole(self, piece: Piece) -> Tensors:
        """The side that holds every rank's part."""
        return piece[self.collective != "all_gather"]


class Op(NamedTuple):
    read: Callable[..., Call]  # takes the op's arguments, less the last ones that have defaults
    echoes: bool = False  # it returns its first argument before its Work
    join: Callable[[Sequence[Piece]], tuple[Any, ...]] | None = None  # pieces -> first arguments


def _all_reduce(
    tensors: Tensors, group: Any, op: Any, _: Any, is_async: bool = True, timeout: int = -1
) -> Call:
    return Call("all_reduce", group, [(tensors, tensors)], is_async, op)


def _all_reduce_each(tensors: Tensors, group: Any, op: Any, is_async: bool = True, *_: Any) -> Call:
    return Call("all_reduce", group, _pairs(tensors, tensors), is_async, op)


def _reduce_scatters(pieces: Callable[[Any, Any], Sequence[Piece]]) -> Callable[..., Call]:
    def read(out: Any, input: Any, group: Any, op: Any, is_async: bool = True, *_: Any) -> Call:
        return Call("reduce_scatter", group, pieces(out, input), is_async, op)

    return read


def _moves(collective: str, pieces: Callable[[Any, Any], Sequence[Piece]]) -> Callable[..., Call]:
    def read(out: Any, input: Any, group: Any, is_async: bool = True, *_: Any) -> Call:
        return Call(collective, group, pieces(out, input), is_async)

    return read


def _all_to_all(
    out: Tensor, input: Tensor, group: Any, received: Any, sent: Any, is_async: bool = True, *_: Any
) -> Call:
    return Call("all_to_all", group, _pair(out, input), is_async, None, None, 0, (received, sent))


def _messages(collective: str) -> Callable[..., Call]:
    def read(tensors: Tensors, group: Any, peer: int, tag: int) -> Call:
        return Call(collective, group, [(tensors, tensors)], True, None, peer, tag)

    return read


def _from_any_rank(tensors: Tensors, group: Any, tag: int) -> Call:
    return Call("recv", group, [(tensors, tensors)], True, None, None, tag)


def _broadcast(
    tensors: Tensors, group: Any, root: int, _: int, is_async: bool = True, *__: Any
) -> Call:
    return Call("broadcast", group, [(tensors, tensors)], is_async, None, root)


def _reduce(tensors: Tensors, group: Any, _: Any, *rest: Any) -> Call:
    return _broadcast(tensors, group, *rest)._replace(collective="reduce")


def _gather(
    _: Any, inputs: Tensors, group: Any, root: int, is_async: bool = True, *__: Any
) -> Call:
    return Call("gather", group, [(inputs, inputs)], is_async, None, root)


def _scatter(outputs: Tensors, _: Any, *rest: Any) -> Call:
    return _gather(None, outputs, *rest)._replace(collective="scatter")


def _barrier(tensor: Tensor, group: Any, _: Any, is_async: bool = True, *__: Any) -> Call:
    return Call("barrier", group, [([tensor], [tensor])], is_async)


def _pair(out: Tensor, input: Tensor) -> list[Piece]:
    return [([out], [input])]


def _pairs(outputs: Tensors, inputs: Tensors) -> list[Piece]:
    return [([out], [input]) for out, input in zip(outputs, inputs, strict=False)]


def _unpaired(pieces: Sequence[Piece]) -> tuple[Tensors, Tensors]:
    return [out for (out,), _ in pieces], [input for _, (input,) in pieces]


def _columns(by_rank: Sequence[Tensors], inputs: Tensors) -> list[Piece]:
    return [(out, [input]) for out, input in zip(zip(*by_rank, strict=False), inputs, strict=False)]


def _rows(pieces: Sequence[Piece]) -> tuple[list[Tensors], Tensors]:
    by_rank = zip(*(outputs for outputs, _ in pieces), strict=True)
    return list(map(list, by_rank)), [input for _, (input,) in pieces]


def _flat(lists: Sequence[Tensors]) -> Tensors:
    return lists[0] if len(lists) == 1 else [tensor for some in lists for tensor in some]


OPS = {
    "allreduce_": Op(_all_reduce, echoes=True),
    "allreduce_coalesced_": Op(_all_reduce_each, join=lambda pieces: _unpaired(pieces)[:1]),
    "_reduce_scatter_base_": Op(_reduce_scatters(_pair), echoes=True),
    "reduce_scatter_tensor_coalesced_": Op(_reduce_scatters(_pairs), join=_unpaired),
    "reduce_scatter_": Op(_reduce_scatters(lambda out, input: [(out, _flat(input))]), echoes=True),
    "_allgather_base_": Op(_moves("all_gather", _pair), echoes=True),
    "allgather_into_tensor_coalesced_": Op(_moves("all_gather", _pairs), join=_unpaired),
    "allgather_": Op(_moves("all_gather", lambda out, input: [(_flat(out), input)]), echoes=True),
    "allgather_coalesced_": Op(_moves("all_gather", _columns), join=_rows),
    "alltoall_base_": Op(_all_to_all),
    "alltoall_": Op(_moves("all_to_all", lambda out, input: [(out, input)]), echoes=True),
    "send": Op(_messages("send")),
    "recv_": Op(_messages("recv")),
    "recv_any_source_": Op(_from_any_rank),
    "broadcast_": Op(_broadcast, echoes=True),
    "reduce_": Op(_reduce),
    "gather_": Op(_gather),
    "scatter_": Op(_scatter, echoes=True),
    "barrier": Op(_barrier),
}

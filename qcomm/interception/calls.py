"""Read the arguments of each `c10d::*` op as a `Call`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from qcomm import _torch

Tensors = Sequence[Tensor]
# A piece is the outputs and inputs of one collective. Each side is one tensor, or one per rank.
Piece = tuple[Tensors, Tensors]


class Call(NamedTuple):
    """One call of a `c10d::*` op, in a form that all of the ops share."""

    collective: str
    boxed_group: Any
    pieces: Sequence[Piece]  # a coalesced call has several
    is_async: bool = True
    boxed_reduction: Any = None
    peer: int | None = None  # of a send or receive, or the root; a rank of the group
    splits: tuple[Sequence[int], Sequence[int]] = ((), ())  # all-to-all: rows received, sent

    @property
    def group(self) -> dist.ProcessGroup:
        return _torch.c10d.unbox_group(self.boxed_group)

    def whole(self, piece: Piece) -> Tensors:
        """The full-size side of a piece: an all-gather's outputs, and otherwise the inputs."""
        return piece[self.collective != "all_gather"]


class Op(NamedTuple):
    """How to read the arguments of one `c10d::*` op, and what it returns."""

    collective: str
    # `read(collective, *arguments)`. torch leaves out trailing arguments that have their defaults.
    read: Callable[..., Call]
    returns_outputs: bool = False  # it returns its first argument and a Work, not a Work alone
    # For a coalesced op: the leading arguments of a call that has only the given pieces.
    join: Callable[[Sequence[Piece]], tuple[Any, ...]] | None = None
    # The number of values on the full-size side, if the arguments give it cheaply.
    numel: Callable[[Sequence[Any]], int] | None = None


def _all_reduce(
    name: str, tensors: Tensors, group: Any, op: Any, _: Any, is_async: bool = True, *__: Any
) -> Call:
    return Call(name, group, [(tensors, tensors)], is_async, op)


def _all_reduce_each(
    name: str, tensors: Tensors, group: Any, op: Any, is_async: bool = True, *_: Any
) -> Call:
    return Call(name, group, _pairs(tensors, tensors), is_async, op)


def _sums(pieces: Callable[[Any, Any], Sequence[Piece]]) -> Callable[..., Call]:
    def read(
        name: str, out: Any, input: Any, group: Any, op: Any, is_async: bool = True, *_: Any
    ) -> Call:
        return Call(name, group, pieces(out, input), is_async, op)

    return read


def _copies(pieces: Callable[[Any, Any], Sequence[Piece]]) -> Callable[..., Call]:
    def read(name: str, out: Any, input: Any, group: Any, is_async: bool = True, *_: Any) -> Call:
        return Call(name, group, pieces(out, input), is_async)

    return read


def _all_to_all(
    name: str, out: Tensor, input: Tensor, group: Any, received: Any, sent: Any, *options: Any
) -> Call:
    return Call(name, group, _pair(out, input), _is_async(options), splits=(received, sent))


def _message(name: str, tensors: Tensors, group: Any, peer: int | None, *_: Any) -> Call:
    return Call(name, group, [(tensors, tensors)], peer=peer)


def _from_any_rank(name: str, tensors: Tensors, group: Any, *_: Any) -> Call:
    return _message(name, tensors, group, None)


def _rooted(tensors: int, group: int, root: int, options: int) -> Callable[..., Call]:
    """A reader for a collective with a root, given the position of each argument."""

    def read(name: str, *arguments: Any) -> Call:
        pieces, is_async = [(arguments[tensors],) * 2], _is_async(arguments[options:])
        return Call(name, arguments[group], pieces, is_async, peer=arguments[root])

    return read


def _barrier(name: str, tensor: Tensor, group: Any, _: Any, *options: Any) -> Call:
    return Call(name, group, _pair(tensor, tensor), _is_async(options))


def _is_async(options: Sequence[Any]) -> bool:
    return not options or options[0]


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


_SCATTER, _GATHER = "reduce_scatter", "all_gather"
OPS = {
    "allreduce_": Op("all_reduce", _all_reduce, True, numel=lambda a: a[0][0].numel()),
    "allreduce_coalesced_": Op("all_reduce", _all_reduce_each, join=lambda p: _unpaired(p)[:1]),
    "_reduce_scatter_base_": Op(_SCATTER, _sums(_pair), True, numel=lambda a: a[1].numel()),
    "reduce_scatter_tensor_coalesced_": Op(_SCATTER, _sums(_pairs), join=_unpaired),
    "reduce_scatter_": Op(_SCATTER, _sums(lambda out, input: [(out, _flat(input))]), True),
    "_allgather_base_": Op(_GATHER, _copies(_pair), True, numel=lambda a: a[0].numel()),
    "allgather_into_tensor_coalesced_": Op(_GATHER, _copies(_pairs), join=_unpaired),
    "allgather_": Op(_GATHER, _copies(lambda out, input: [(_flat(out), input)]), True),
    "allgather_coalesced_": Op(_GATHER, _copies(_columns), join=_rows),
    "alltoall_base_": Op("all_to_all", _all_to_all),
    "alltoall_": Op("all_to_all", _copies(lambda out, input: [(out, input)]), True),
    "send": Op("send", _message),
    "recv_": Op("recv", _message),
    "recv_any_source_": Op("recv", _from_any_rank),
    "broadcast_": Op("broadcast", _rooted(tensors=0, group=1, root=2, options=4), True),
    "reduce_": Op("reduce", _rooted(tensors=0, group=1, root=3, options=5)),
    "gather_": Op("gather", _rooted(tensors=1, group=2, root=3, options=4)),
    "scatter_": Op("scatter", _rooted(tensors=0, group=2, root=3, options=4), True),
    "barrier": Op("barrier", _barrier),
}

"""Read the arguments of each `c10d::*` op as a `Call`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm.collectives import arguments
from qcomm.comm.agreement import Splits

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
        """The full-size side of a piece. In a gather or a scatter, the side that all ranks have."""
        return piece[self.collective not in ("all_gather", "scatter")]

    def split_values(self) -> Splits:
        """The number of values that an all-to-all sends to, and receives from, each rank."""
        ((outputs, inputs),), ranks = self.pieces, self.group.size()
        if len(inputs) > 1:
            return Splits([t.numel() for t in inputs], [t.numel() for t in outputs])
        return Splits(
            arguments.splits("input_split_sizes", self.splits[1], "input", inputs[0], ranks),
            arguments.splits("output_split_sizes", self.splits[0], "output", outputs[0], ranks),
            row=arguments.row_length(outputs[0], inputs[0]),
        )


class Op(NamedTuple):
    """How to read the arguments of one `c10d::*` op, and what it returns."""

    collective: str
    pieces: Callable[..., Sequence[Piece]]  # it takes the tensors, which come before the group
    signature: Sequence[str]  # the later arguments, by their fields in `Call`; "_" has none
    returns_outputs: bool = False  # it returns its first argument and a Work, not a Work alone
    # For a coalesced op: the leading arguments of a call that has only the given pieces.
    join: Callable[[Sequence[Piece]], tuple[Any, ...]] | None = None
    # The number of values on the full-size side, if the arguments give it cheaply.
    numel: Callable[[Sequence[Any]], int] | None = None

    def read(self, given: Sequence[Any]) -> Call:
        """torch leaves out the trailing arguments that have their defaults."""
        count = 1 + isinstance(given[1], Tensor | list)
        fields = dict(zip(self.signature, given[count + 1 :], strict=False))
        fields.pop("_", None)
        if "sent" in fields:
            fields["splits"] = fields.pop("received"), fields.pop("sent")
        return Call(self.collective, given[count], self.pieces(*given[:count]), **fields)


def _in_place(tensors: Tensors) -> list[Piece]:
    return [(tensors, tensors)]


def _to_lists(outputs: Sequence[Tensors], inputs: Tensors) -> list[Piece]:
    return [(_flat(outputs), inputs)]


def _from_lists(outputs: Tensors, inputs: Sequence[Tensors]) -> list[Piece]:
    return [(outputs, _flat(inputs))]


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


def _numel_of_first(given: Sequence[Any]) -> int:
    return given[0][0].numel()


_REDUCE, _SCATTER, _GATHER = "all_reduce", "reduce_scatter", "all_gather"
_SUM, _COPY, _ROOTED = ("boxed_reduction", "is_async"), ("is_async",), ("peer", "is_async")
OPS = {
    "allreduce_": Op(
        _REDUCE, _in_place, ("boxed_reduction", "_", "is_async"), True, numel=_numel_of_first
    ),
    "allreduce_coalesced_": Op(
        _REDUCE, lambda t: _pairs(t, t), _SUM, join=lambda p: _unpaired(p)[:1]
    ),
    "_reduce_scatter_base_": Op(_SCATTER, _pair, _SUM, True, numel=lambda a: a[1].numel()),
    "reduce_scatter_tensor_coalesced_": Op(_SCATTER, _pairs, _SUM, join=_unpaired),
    "reduce_scatter_": Op(_SCATTER, _from_lists, _SUM, True),
    "_allgather_base_": Op(_GATHER, _pair, _COPY, True, numel=lambda a: a[0].numel()),
    "allgather_into_tensor_coalesced_": Op(_GATHER, _pairs, _COPY, join=_unpaired),
    "allgather_": Op(_GATHER, _to_lists, _COPY, True),
    "allgather_coalesced_": Op(_GATHER, _columns, _COPY, join=_rows),
    "alltoall_base_": Op("all_to_all", _pair, ("received", "sent", "is_async")),
    "alltoall_": Op("all_to_all", lambda *sides: [sides], _COPY, True),
    "send": Op("send", _in_place, ("peer",)),
    "recv_": Op("recv", _in_place, ("peer",)),
    "recv_any_source_": Op("recv", _in_place, ()),
    "broadcast_": Op(
        "broadcast", _in_place, ("peer", "_", "is_async"), True, numel=_numel_of_first
    ),
    "reduce_": Op("reduce", _in_place, ("_", "peer", "_", "is_async")),
    "gather_": Op("gather", _to_lists, _ROOTED),
    "scatter_": Op("scatter", _from_lists, _ROOTED, True),
    "barrier": Op("barrier", lambda tensor: _pair(tensor, tensor), ("_", "is_async")),
}

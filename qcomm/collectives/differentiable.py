"""An all-to-all that gradients flow back through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qcomm.collectives import arguments
from qcomm.collectives.api import all_to_all_single, never_compiled
from qcomm.collectives.arguments import Group
from qcomm.formats import Format


@never_compiled
def all_to_all(
    x: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    *,
    format: str | Format,
    backward_format: str | Format | None = None,
) -> Tensor:
    """`all_to_all_single` into a new tensor, for embedding and mixture-of-experts exchange.

    Backward sends the gradient the other way as `backward_format` (by default `format`), and
    treats the rounding as the identity. If one rank runs backward through this, all must.

    Returns:
        The rows that arrived, in order of rank, in the dtype of `x`.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: the sizes do not add up to the rows of `x`, or only one side of uneven ones is
            given; this rank is outside `group`; the format hides NaN or Inf; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    backward_fmt = arguments.wire_format("backward_format", backward_format or fmt)
    arguments.values("x", x)
    groups = arguments.groups(group)
    if not groups:
        raise ValueError("this rank is outside group, so it has no output; call only on members")
    world = groups[0].size()
    arguments.splits("input_split_sizes", input_split_sizes, "x", x, world)
    sent = arguments.row_counts("input_split_sizes", input_split_sizes, world)
    received = arguments.row_counts("output_split_sizes", output_split_sizes, world)
    if received is None and sent and len(set(sent)) > 1:
        raise ValueError(
            f"output_split_sizes is None, but input_split_sizes={sent} is uneven; pass both"
        )
    return _AllToAll.apply(x, received, sent, groups[0], fmt, backward_fmt)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        received: list[int] | None,
        sent: list[int] | None,
        group: Group,
        fmt: Format,
        backward_fmt: Format,
    ) -> Tensor:
        ctx.way_back = (sent, received, group, backward_fmt, fmt)
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        all_to_all_single(out, x, received, sent, group, format=fmt)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None, None, None

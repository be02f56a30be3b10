"""An all-to-all that gradients flow back through, and that the compiler can trace.

Compiled code calls it as one op, which checks and sends just as eager code does. So a rank that has
fallen back to eager still meets the others.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm.codec import ops
from qcomm.collectives import arguments
from qcomm.collectives.arguments import Group
from qcomm.distributed.api import all_to_all_single
from qcomm.formats import Format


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
    treats quantization as the identity. If one rank runs backward through this, all must. It
    traces under `torch.compile(fullgraph=True)`, with sizes that depend on data too.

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
    if not torch.compiler.is_compiling():
        received, sent = _checked_sizes(x, output_split_sizes, input_split_sizes, groups[0])
        return _AllToAll.apply(x, received, sent, groups[0], fmt, backward_fmt)
    received, sent = (_listed(sizes) for sizes in (output_split_sizes, input_split_sizes))
    for size in received:
        _torch.tensors.check_at_run_time(size >= 0)
    if received and not sent:
        sent = _equal_sizes(x, groups[0])
    rows = sum(received) if received else x.shape[0]
    return _op(x, rows, received, sent, groups[0].group_name, fmt.spec, backward_fmt.spec)


def _listed(sizes: Sequence[int] | None) -> list[int]:
    return [] if sizes is None else sizes.tolist() if isinstance(sizes, Tensor) else list(sizes)


def _checked_sizes(
    x: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: dist.ProcessGroup,
) -> tuple[list[int], list[int]]:
    """Return the rows received and sent. An empty list stands for equal splits."""
    world = group.size()
    arguments.splits("input_split_sizes", input_split_sizes, "x", x, world)
    sent = arguments.row_counts("input_split_sizes", input_split_sizes, world)
    received = arguments.row_counts("output_split_sizes", output_split_sizes, world)
    if received is None and sent and len(set(sent)) > 1:
        raise ValueError(
            f"output_split_sizes is None, but input_split_sizes={sent} is uneven; pass both"
        )
    if received and not sent:  # backward receives these, and cannot tell them from its input
        sent = _equal_sizes(x, group)
    return received or [], sent or []


def _equal_sizes(x: Tensor, group: dist.ProcessGroup) -> list[int]:
    return [x.shape[0] // group.size()] * group.size()


def _exchange(
    x: Tensor, received: list[int], sent: list[int], group: Group, format: str | Format
) -> Tensor:
    out = x.new_empty(sum(received) if received else len(x), *x.shape[1:])
    all_to_all_single(out, x, received, sent, group, format=format)
    return out


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        received: list[int],
        sent: list[int],
        group: Group,
        fmt: Format,
        backward_fmt: Format,
    ) -> Tensor:
        ctx.backward_arguments = (sent, received, group, backward_fmt, fmt)
        return _exchange(x, received, sent, group, fmt)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.backward_arguments), None, None, None, None, None


def _kernel(
    x: Tensor, rows: int, received: list[int], sent: list[int], name: str, format: str, _: str
) -> Tensor:
    group = _torch.c10d.group_named(name)
    return _exchange(x, *_checked_sizes(x, received, sent, group), group, format)


def _fake(x: Tensor, rows: int, *_: Any) -> Tensor:
    return x.new_empty(rows, *x.shape[1:])


def _keep_backward_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, received, sent, name, format, backward_format = inputs
    ctx.backward_arguments = x.shape[0], sent, received, name, backward_format, format


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _op(gradient, *ctx.backward_arguments), None, None, None, None, None, None


_op = ops.register(
    "all_to_all(Tensor x, SymInt rows, SymInt[] received, SymInt[] sent, str group, str format, "
    "str backward_format) -> Tensor",
    _kernel,
    _fake,
)
torch.library.register_autograd(
    _op, _backward, setup_context=_keep_backward_arguments, lib=ops.library
)
_torch.c10d.keep_in_order(_op)

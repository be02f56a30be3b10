"""torch.distributed's collectives, with its signatures and a `format`.

Each call issues all its collectives before it returns. If `wait()` started the second phase of an
all-reduce, ranks that waited in different orders would swap data in silence.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import checks
from qcomm.collectives import agreement, arguments, moves, reductions
from qcomm.collectives.arguments import Group
from qcomm.collectives.link import Link
from qcomm.collectives.operation import Operation, Steps, Work, aside
from qcomm.formats import Format

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


@eager
def all_reduce(
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
    gather_format: str | Format | None = None,
) -> dist.Work | None:
    """Sum or average `tensor` over the ranks, in place. All ranks end with the same bits.

    Values are rounded twice, however many ranks there are: to `format` before the sum, and to
    `gather_format` (by default `format`) after it. If `group` is a 2-D `DeviceMesh` of
    [nodes, ranks in a node], the sum inside a node is exact and only the rest is compressed.

    With `async_op`, the last transfer and its decoding are pending; on gloo the first half blocks.
    """
    fmt = arguments.wire_format("format", format)
    gather_fmt = arguments.wire_format("gather_format", gather_format or fmt)
    arguments.values("tensor", tensor)
    checks.distinct_elements("tensor", tensor)
    average = arguments.averages(op)
    groups = _groups("all_reduce", group, most=2)
    if not groups:
        return None
    if agreement.wanted(tensor.device):
        settings = _settings("all_reduce", fmt, tensor, tensor.numel(), average)
        agreement.check_all(groups, tensor.device, {**settings, "gather_format": gather_fmt})
    inner = Link(groups[1]) if len(groups) == 2 else None
    plan = reductions.AllReduce(Link(groups[0]), inner, fmt, gather_fmt, average)
    return _run(lambda out, _: plan.slices(out), tensor, tensor, plan.world, async_op)


@eager
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Sum or average `input` over the ranks, and leave its r-th equal part in rank r's `output`."""
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    average = arguments.averages(op)
    link = _link("reduce_scatter_tensor", group)
    if link is None:
        return None
    arguments.multiple("input", input, "output", output, link.world)
    _agree(link, input, _settings("reduce_scatter_tensor", fmt, output, input.numel(), average))
    divisor = float(link.world if average else 1)
    slices = functools.partial(reductions.reduce_scatter, link, fmt=fmt, divisor=divisor)
    return _run(slices, output, input, link.world, async_op)


@eager
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Join every rank's `input_tensor` in `output_tensor`, which gets the same bits everywhere."""
    fmt = arguments.wire_format("format", format)
    arguments.pair("output_tensor", output_tensor, "input_tensor", input_tensor)
    link = _link("all_gather_into_tensor", group)
    if link is None:
        return None
    arguments.multiple("output_tensor", output_tensor, "input_tensor", input_tensor, link.world)
    settings = _settings("all_gather_into_tensor", fmt, output_tensor, input_tensor.numel())
    _agree(link, input_tensor, settings)
    slices = functools.partial(moves.all_gather, link, fmt=fmt)
    return _run(slices, output_tensor, input_tensor, link.world, async_op)


@eager
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Split `input` along its first dimension, send split r to rank r, and join what arrives.

    Splits may have any size, zero too. Without sizes they are equal.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    link = _link("all_to_all_single", group)
    if link is None:
        return None
    sent = arguments.splits("input_split_sizes", input_split_sizes, "input", input, link.world)
    expected = arguments.splits(
        "output_split_sizes", output_split_sizes, "output", output, link.world
    )
    settings = {"operation": "all_to_all_single", "format": fmt}
    longest = _agree(link, input, settings, (sent, expected))
    slices = functools.partial(
        moves.all_to_all,
        link,
        received=expected,
        sent=sent,
        fmt=fmt,
        longest=longest if input.is_cpu else None,  # a GPU cuts alike with and without the check
    )
    return _run(slices, output, input, link.world, async_op)


def _groups(operation: str, group: Group, most: int = 1) -> list[dist.ProcessGroup]:
    groups = arguments.groups(group, most)
    if not groups:
        warnings.warn(f"{operation} does nothing on a rank outside its group", stacklevel=4)
    return groups


def _link(operation: str, group: Group) -> Link | None:
    return next(map(Link, _groups(operation, group)), None)


def _settings(
    operation: str, fmt: Format, output: Tensor, length: int, average: bool | None = None
) -> dict[str, object]:
    settings = {"operation": operation, "format": fmt, "length": length, "dtype": output.dtype}
    return settings if average is None else {**settings, "op": "AVG" if average else "SUM"}


def _agree(
    link: Link, input: Tensor, settings: dict[str, object], splits: agreement.Splits = ((), ())
) -> int | None:
    if agreement.wanted(input.device):
        return agreement.check(link.group, input.device, settings, splits)
    return None


def _run(
    slices: Callable[[Tensor, Tensor], list[Steps]],
    output: Tensor,
    input: Tensor,
    world: int,
    async_op: bool,
) -> dist.Work | None:
    """Run `slices(flat output, flat input)`, through a contiguous copy where one is needed."""

    def operation() -> Operation:
        target, source = output.detach(), input.detach()
        if world == 1:  # nothing is sent, so nothing need be rounded
            return Operation([], output, lambda: target.copy_(source.reshape(target.shape)))
        source = source.contiguous().view(-1)
        if target.is_contiguous():
            return Operation(slices(target.view(-1), source), output)
        dense = source if output is input else target.new_empty(target.numel())
        write = torch.inference_mode(target.is_inference())(target.copy_)  # on any thread
        return Operation(slices(dense, source), output, lambda: write(dense.view(target.shape)))

    if not async_op:
        operation().finish()
        return None
    with aside(output, input):
        return Work(operation())

"""torch.distributed's collectives, with its signatures and a `format`.

Each checks its arguments on the caller's thread, and hands a job to its group's lane.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from qcomm._torch.compiler import never_compiled
from qcomm.codec import ops
from qcomm.collectives import arguments, jobs
from qcomm.collectives.arguments import Group
from qcomm.collectives.encoder import Encoder
from qcomm.comm import agreement
from qcomm.comm.lane import Job, lane_of
from qcomm.comm.scope import JobLabel
from qcomm.distributed import tensor_lists
from qcomm.distributed.error_feedback import ErrorFeedback
from qcomm.formats import Format


@never_compiled
def all_reduce(
    tensor: Tensor | Sequence[Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
    gather_format: str | Format | None = None,
    error_feedback: ErrorFeedback | None = None,
) -> dist.Work | None:
    """Sum or average `tensor` over the ranks, in place. All ranks end with the same bits.

    Values are quantized twice, however many ranks there are: to `format` before the sum, and to
    `gather_format` (by default `format`) after it. Ranks on several nodes first sum inside each
    node, unquantized. A 2-D `DeviceMesh` of [nodes, ranks in a node] says which ranks share one.

    Args:
        tensor: one tensor, or a list of them on one device. They travel together, but each is
            quantized as a hook's gradient is, so a value that is zero on every rank stays zero.
        error_feedback: a state that adds what quantization lost in each call to the next.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `op` is not SUM or AVG; elements of `tensor` share memory; the format hides NaN
            or Inf; `error_feedback` has served other shapes or ranks; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    gather_fmt = arguments.wire_format("gather_format", gather_format or fmt)
    tensors = arguments.writable("tensor", tensor)
    if not isinstance(error_feedback, ErrorFeedback | None):
        raise TypeError(
            f"error_feedback must be a qcomm.ErrorFeedback, not {error_feedback!r}; make one, and "
            "pass the same one in every call"
        )
    average = arguments.averages(op)
    groups = _groups("all_reduce", group, most=2)
    if not groups:
        return None
    divisor = float(math.prod(each.size() for each in groups) if average else 1)
    if error_feedback or not isinstance(tensor, Tensor):
        reducer = error_feedback.reducer_for(tensors, groups) if error_feedback else None
        outputs = [each.detach() for each in tensors]
        job, inputs = tensor_lists.job(outputs, (fmt, gather_fmt), divisor, reducer), outputs[:1]
    else:
        (encoder, inputs), outputs = _encoder(tensor, fmt, gather_fmt), [tensor]
        job = jobs.all_reduce(tensor, divisor, fmt, gather_fmt, encoder)
    return _call("all_reduce", groups, job, outputs, inputs, async_op)


@never_compiled
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Sum or average `input` over the ranks, and leave its r-th equal part in rank r's `output`.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `op` is not SUM or AVG; `input` is not one `output` for each rank; the format
            hides NaN or Inf; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    average = arguments.averages(op)
    groups = _groups("reduce_scatter_tensor", group)
    if not groups:
        return None
    ranks = groups[0].size()
    arguments.multiple("input", input, "output", output, ranks)
    encoder, inputs = _encoder(input, fmt)
    job = jobs.reduce_scatter(output, input, float(ranks if average else 1), fmt, encoder)
    return _call("reduce_scatter", groups, job, [output], inputs, async_op)


@never_compiled
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Join every rank's `input_tensor` in `output_tensor`, which gets the same bits everywhere.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `output_tensor` is not one `input_tensor` for each rank; the format hides NaN or
            Inf; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output_tensor", output_tensor, "input_tensor", input_tensor)
    groups = _groups("all_gather_into_tensor", group)
    if not groups:
        return None
    ranks = groups[0].size()
    arguments.multiple("output_tensor", output_tensor, "input_tensor", input_tensor, ranks)
    encoder, inputs = _encoder(input_tensor, fmt)
    job = jobs.all_gather(output_tensor, input_tensor, fmt, encoder)
    return _call("all_gather", groups, job, [output_tensor], inputs, async_op)


@never_compiled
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

    Splits may have any size, zero too. Without sizes they are equal. Each row, along the last
    dimension, is quantized by itself, so NaN or a huge value in one never spoils another.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: the sizes do not add up to a tensor's rows; the format hides NaN or Inf; or the
            ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    groups = _groups("all_to_all_single", group)
    if not groups:
        return None
    ranks = groups[0].size()
    splits = agreement.Splits(
        arguments.splits("input_split_sizes", input_split_sizes, "input", input, ranks),
        arguments.splits("output_split_sizes", output_split_sizes, "output", output, ranks),
        input_width=input.numel() // max(1, len(input)),
        output_width=output.numel() // max(1, len(output)),
        row=arguments.row_length(output, input),
    )
    is_even = not any(s is not None and len(s) for s in (output_split_sizes, input_split_sizes))
    encoder, inputs = _encoder(input, fmt)
    job = jobs.all_to_all(output, input, splits, is_even, fmt, encoder)
    return _call("all_to_all", groups, job, [output], inputs, async_op)


def _groups(operation: str, group: Group, most: int = 1) -> list[dist.ProcessGroup]:
    groups = arguments.groups(group, most)
    if not groups:
        warnings.warn(f"{operation} does nothing on a rank outside its group", stacklevel=4)
    return groups


def _call(
    collective: str,
    groups: Sequence[dist.ProcessGroup],
    job: Job,
    outputs: list[Tensor],
    inputs: Sequence[Tensor],
    async_op: bool,
) -> dist.Work | None:
    label = JobLabel(collective, inputs[0], "a direct call")
    return lane_of(groups, outputs[0].device).call(
        job, outputs, *inputs, label=label, async_op=async_op
    )


def _encoder(input: Tensor, *formats: Format) -> tuple[Encoder, list[Tensor]]:
    """Return the encoder of one call, and the tensors that its job reads."""
    stochastic = [fmt for fmt in formats if fmt.is_stochastic]
    seed = ops.draw_seed(stochastic[0], input.device) if stochastic else None
    if seed is None:
        return Encoder(), [input]
    return Encoder(str(dist.get_rank()), seed), [input, seed]

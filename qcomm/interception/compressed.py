"""Run a region's compressed collectives on a lane, in order with the group's own calls.

An empty all-reduce on the user's group keeps that order. On gloo it uses up the call's sequence
number, so a rank that is outside the region times out, and is not matched with its peers' next
call. On NCCL it synchronizes the lane's stream with the group's, before the job and after it.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch, checks
from qcomm.collectives import arguments, jobs
from qcomm.collectives.encoder import Encoder
from qcomm.comm import agreement, private_groups
from qcomm.comm.lane import Job, Lane, lane_of
from qcomm.comm.scope import JobLabel
from qcomm.formats import Format
from qcomm.interception import gradient_sums, rules
from qcomm.interception.calls import Call, Piece, Tensors
from qcomm.interception.gradient_sums import Gradients
from qcomm.interception.rules import Rule


@dataclasses.dataclass
class _Group:
    stochastic_calls: int = 0
    lane: Lane | None = None  # the lane of the group's latest asynchronous call


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _Group] = weakref.WeakKeyDictionary()
# The NCCL groups whose next synchronous call must wait for their lane's stream.
unjoined: set[weakref.ref[dist.ProcessGroup]] = set()
# Each thread's latest barrier, which must outlive the op that returns it. A barrier may follow the
# last region, where `box_work` would give its caller a handle that never reports completion.
_barriers: dict[int, dist.Work] = {}


def start(
    rule: Rule,
    call: Call,
    pieces: Sequence[tuple[Piece, Gradients | None]],
    exact_work: dist.Work | None,
) -> Any:
    """Compress some pieces of a call, and return a boxed `Work` for the whole call.

    A piece whose `Gradients` is None is an activation. `exact_work` is torch's handle for the other
    pieces of a coalesced call.
    """
    group, fmt, first = call.group, cast(Format, rule.fmt), pieces[0][0][1][0]
    device, is_async = first.device, call.is_async
    on_gloo = private_groups.checked_backend(group, device) == "gloo"
    # On NCCL the ranks do not check each call's settings, so only ranks that agree connect.
    channel = "" if on_gloo else f"{fmt.spec} {rule.min_numel} {' '.join(rule.collectives)}"
    lane, encoder = lane_of([group], device, channel), _new_encoder(group, fmt, device)
    parts = [_job(call, *piece, fmt, encoder) for piece in pieces]

    @torch.inference_mode()  # the only mode that can write to both inference and normal tensors
    def job(lane: Lane) -> None:
        if not on_gloo:
            _torch.c10d.reduce_nothing(lane.groups[0], device).wait()
        for part in parts:
            part(lane)
        if exact_work is not None:
            exact_work.wait()
        if is_async and not on_gloo:
            _torch.c10d.reduce_nothing(lane.groups[0], device).wait()

    if on_gloo:
        _torch.c10d.reduce_nothing(group, device)
    label = JobLabel(call.collective, first, f"a region, as {fmt.spec}")
    if not is_async:
        lane.run(job, label)
        return _torch.c10d.finished_work()
    outputs, inputs = ([t for piece in call.pieces for t in piece[side]] for side in (0, 1))
    inputs += [
        k.earlier.values for _, k in pieces if k and k.earlier and k.earlier.values is not None
    ]
    work = lane.start(job, outputs, *inputs, label=label)
    _groups.setdefault(group, _Group()).lane = lane
    if not on_gloo:
        unjoined.add(weakref.ref(group, unjoined.discard))
    return _torch.c10d.box_work(work)


def run_exact(call: Call, original: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Run torch's own kernel for a call.

    A barrier first waits for the group's compressed calls. On NCCL, so does any synchronous call.
    """
    is_barrier = call.collective == "barrier"
    if not (is_barrier or (unjoined and not call.is_async)):
        return original(*arguments)
    group = call.group
    lane, is_unjoined = _groups.get(group, _Group()).lane, weakref.ref(group) in unjoined
    if lane and (is_unjoined or (is_barrier and not call.is_async)):
        unjoined.discard(weakref.ref(group))
        lane.join()
    elif lane and is_barrier and private_groups.checked_backend(group, lane.device) == "gloo":
        barrier: Any = _torch.c10d.unbox_work(original(*arguments))
        waiting = lane.start(lambda _: barrier.wait(), [torch.empty(0, device=lane.device)])
        _barriers[threading.get_ident()] = waiting
        return waiting.boxed()
    return original(*arguments)


def _new_encoder(group: dist.ProcessGroup, fmt: Format, device: torch.device) -> Encoder:
    """Seed noise by rank and call. Drawing it from torch's generator would change dropout."""
    if not fmt.is_stochastic:
        return Encoder()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"format={fmt.spec!r} would repeat its noise in every replay of this CUDA graph; give "
            "the region a deterministic format"
        )
    known = _groups.setdefault(group, _Group())
    known.stochastic_calls += 1
    return Encoder(f"{dist.get_rank()} {group.group_name} {known.stochastic_calls}")


def _job(call: Call, piece: Piece, known: Gradients | None, fmt: Format, encoder: Encoder) -> Job:
    # torch's collectives bump no version counter. `data` has its own, unlike `detach()`.
    outputs, inputs = ([tensor.data for tensor in side] for side in piece)
    for output in outputs:
        checks.distinct_elements(f"the output of {call.collective}", output)
    ranks, (output, *_), (input, *_) = call.group.size(), outputs, inputs
    if call.collective == "all_to_all":
        return _all_to_all(call, outputs, inputs, fmt, encoder)
    if call.collective == "all_gather":
        return _all_gather(outputs, input, fmt, encoder)
    divisor = float(ranks if rules.averages(call) else 1)
    if call.collective == "all_reduce" and known is None:
        return jobs.all_reduce(output, divisor, fmt, fmt, encoder)
    summing = jobs.reduce_scatter if known is None else functools.partial(gradient_sums.job, known)
    if call.collective == "all_reduce" or len(inputs) == 1:
        source = output if call.collective == "all_reduce" else input
        return summing(output, source, divisor, fmt, encoder)

    def job(lane: Lane) -> None:
        rows = _stacked(inputs, max(each.numel() for each in inputs))
        own = rows.new_empty(rows.shape[1])
        summing(own, rows.view(-1), divisor, fmt, encoder)(lane)
        _unstack([own], [output])

    return job


def _all_gather(outputs: Tensors, input: Tensor, fmt: Format, encoder: Encoder) -> Job:
    if len(outputs) == 1:
        return jobs.all_gather(outputs[0], input, fmt, encoder)

    def job(lane: Lane) -> None:
        own = _stacked([input], max(each.numel() for each in outputs))
        rows = own.new_empty(len(outputs), own.numel())
        jobs.all_gather(rows, own, fmt, encoder)(lane)
        _unstack(rows.unbind(), outputs)

    return job


def _all_to_all(
    call: Call, outputs: Tensors, inputs: Tensors, fmt: Format, encoder: Encoder
) -> Job:
    splits = _splits(call)
    if len(inputs) == 1:
        return jobs.all_to_all(outputs[0], inputs[0], splits, not any(call.splits), fmt, encoder)

    def job(lane: Lane) -> None:
        joined = torch.cat([each.reshape(-1) for each in inputs])
        arrived = joined.new_empty(sum(splits.received))
        jobs.all_to_all(arrived, joined, splits, False, fmt, encoder)(lane)
        _unstack(arrived.split_with_sizes(splits.received), outputs)

    return job


def _splits(call: Call) -> agreement.Splits:
    """The number of values that an all-to-all sends to, and receives from, each rank."""
    ((outputs, inputs),), ranks = call.pieces, call.group.size()
    if len(inputs) > 1:
        return agreement.Splits([t.numel() for t in inputs], [t.numel() for t in outputs])
    return agreement.Splits(
        arguments.splits("input_split_sizes", call.splits[1], "input", inputs[0], ranks),
        arguments.splits("output_split_sizes", call.splits[0], "output", outputs[0], ranks),
        row=arguments.row_length(outputs[0], inputs[0]),
    )


def _stacked(tensors: Tensors, width: int) -> Tensor:
    """Copy each tensor into one row of a matrix, padded with zeros to `width`."""
    rows = tensors[0].new_empty(len(tensors), width)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
        row[tensor.numel() :].zero_()
    return rows


def _unstack(rows: Tensors, tensors: Tensors) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))

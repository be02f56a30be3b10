"""Run a region's collectives on a lane, in their place among the group's own.

That place is kept by an all-reduce of no values on the user's group. On gloo it uses up the call's
number, so a rank that is outside the region finds no peer, and not the peers' next call. On NCCL it
ties the lane's stream to the group's, before the job and after it.
"""

import dataclasses
import functools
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
    draws: int = 0  # of noise
    lane: Lane | None = None  # of the latest asynchronous call


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _Group] = weakref.WeakKeyDictionary()
# The groups whose next synchronous call must wait for that lane's stream.
unjoined: set[weakref.ref[dist.ProcessGroup]] = set()
_barriers: dict[int, dist.Work] = {}  # each thread's latest


def start(
    rule: Rule, call: Call, pieces: Sequence[tuple[Piece, Gradients | None]], rest: dist.Work | None
) -> Any:
    """The boxed `Work` of these pieces, and of the `rest` of the call that torch has started.

    A piece that has no gradients is an activation.
    """
    group, fmt, first = call.group, cast(Format, rule.fmt), pieces[0][0][1][0]
    device, is_async = first.device, call.is_async
    on_gloo = private_groups.checked_backend(group, device) == "gloo"
    # On NCCL ranks cannot compare notes in every call, so only those that agree are connected.
    channel = "" if on_gloo else f"{fmt.spec} {rule.min_numel} {' '.join(rule.collectives)}"
    lane, encoder = lane_of([group], device, channel), _new_encoder(group, fmt, device)
    parts = [_job(call, *piece, fmt, encoder) for piece in pieces]

    @torch.inference_mode()  # which alone can write any mix of tensors
    def job(lane: Lane) -> None:
        if not on_gloo:
            _torch.c10d.reduce_nothing(lane.groups[0], device).wait()
        for part in parts:
            part(lane)
        if rest is not None:
            rest.wait()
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
    return _torch.c10d.box_work(work, rule.latest)


def after_ours(call: Call, torchs: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Run a call of torch's. A barrier waits for ours, as on NCCL any synchronous call does."""
    is_barrier = call.collective == "barrier"
    if not (is_barrier or (unjoined and not call.is_async)):
        return torchs(*arguments)
    group = call.group
    lane, is_unjoined = _groups.get(group, _Group()).lane, weakref.ref(group) in unjoined
    if lane and (is_unjoined or (is_barrier and not call.is_async)):
        unjoined.discard(weakref.ref(group))
        lane.join()
    elif lane and is_barrier and private_groups.checked_backend(group, lane.device) == "gloo":
        barrier: Any = _torch.c10d.unbox_work(torchs(*arguments))
        waiting = lane.start(lambda _: barrier.wait(), [torch.empty(0, device=lane.device)])
        return _torch.c10d.box_work(waiting, _barriers)
    return torchs(*arguments)


def _new_encoder(group: dist.ProcessGroup, fmt: Format, device: torch.device) -> Encoder:
    """Its noise goes by the rank and the call. torch's generator would shift dropout."""
    if not fmt.is_stochastic:
        return Encoder()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"format={fmt.spec!r} would repeat its noise in every replay of this CUDA graph; give "
            "the region a deterministic format"
        )
    known = _groups.setdefault(group, _Group())
    known.draws += 1
    return Encoder(f"{dist.get_rank()} {group.group_name} {known.draws}")


def _job(call: Call, piece: Piece, known: Gradients | None, fmt: Format, encoder: Encoder) -> Job:
    # Unlike `detach()`, `data` has a version counter of its own. torch's collectives bump none.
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
        ours = rows.new_empty(rows.shape[1])
        summing(ours, rows.view(-1), divisor, fmt, encoder)(lane)
        _unstack([ours], [output])

    return job


def _all_gather(outputs: Tensors, input: Tensor, fmt: Format, encoder: Encoder) -> Job:
    if len(outputs) == 1:
        return jobs.all_gather(outputs[0], input, fmt, encoder)

    def job(lane: Lane) -> None:
        ours = _stacked([input], max(each.numel() for each in outputs))
        rows = ours.new_empty(len(outputs), ours.numel())
        jobs.all_gather(rows, ours, fmt, encoder)(lane)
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
    """Of an all-to-all, in values."""
    ((outputs, inputs),), ranks = call.pieces, call.group.size()
    if len(inputs) > 1:
        return agreement.Splits([t.numel() for t in inputs], [t.numel() for t in outputs])
    return agreement.Splits(
        arguments.splits("input_split_sizes", call.splits[1], "input", inputs[0], ranks),
        arguments.splits("output_split_sizes", call.splits[0], "output", outputs[0], ranks),
        row=arguments.row_length(outputs[0], inputs[0]),
    )


def _stacked(tensors: Tensors, width: int) -> Tensor:
    """A row for each, filled out with zeros."""
    rows = tensors[0].new_empty(len(tensors), width)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
        row[tensor.numel() :].zero_()
    return rows


def _unstack(rows: Tensors, tensors: Tensors) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))

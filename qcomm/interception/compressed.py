"""Run a region's compressed collectives on a lane, in order with the group's own calls.

An empty all-reduce on the user's group keeps that order. On gloo it uses up the call's sequence
number, so a rank that is outside the region times out, and is not matched with its peers' next
call. On NCCL it synchronizes the lane's stream with the group's, before the job and after it.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from qcomm import _torch, checks
from qcomm.collectives.encoder import Encoder
from qcomm.comm import private_groups
from qcomm.comm.lane import Job, Lane, lane_of
from qcomm.comm.scope import JobLabel
from qcomm.formats import Format
from qcomm.interception import lossless_jobs, quantized_jobs
from qcomm.interception.calls import Call, Piece
from qcomm.interception.rules import Decision, Rule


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
    rule: Rule, call: Call, pieces: Sequence[tuple[Piece, Decision]], exact_work: dist.Work | None
) -> Any:
    """Compress some pieces of a call, and return a boxed `Work` for the whole call.

    `exact_work` is torch's handle for the other pieces of a coalesced call.
    """
    group, fmt, first = call.group, cast(Format, rule.fmt), call.whole(pieces[0][0])[0]
    device, is_async = first.device, call.is_async
    on_gloo = private_groups.checked_backend(group, device) == "gloo"
    # On NCCL the ranks do not check each call's settings, so only ranks that agree connect.
    channel = "" if on_gloo else f"{fmt.spec} {rule.min_numel} {' '.join(rule.collectives)}"
    lane, is_lossless = lane_of([group], device, channel), all(d.is_lossless for _, d in pieces)
    encoder = Encoder() if is_lossless else _new_encoder(group, fmt, device)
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
    how = "a region, losslessly" if is_lossless else f"a region, as {fmt.spec}"
    label = JobLabel(call.collective, first, how)
    if not is_async:
        lane.run(job, label)
        return _torch.c10d.finished_work()
    outputs, inputs = ([t for piece in call.pieces for t in piece[side]] for side in (0, 1))
    earlier = [d.gradients.earlier for _, d in pieces if d.gradients]
    inputs += [each.values for each in earlier if each and each.values is not None]
    # In a gather, only the root has outputs.
    work = lane.start(job, outputs or inputs, *inputs, label=label)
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


def _job(call: Call, piece: Piece, decision: Decision, fmt: Format, encoder: Encoder) -> Job:
    # torch's collectives bump no version counter. `data` has its own, unlike `detach()`.
    outputs, inputs = ([tensor.data for tensor in side] for side in piece)
    if call.collective != "broadcast" or call.peer != call.group.rank():
        for output in outputs:
            checks.distinct_elements(f"the output of {call.collective}", output)
    if decision.is_lossless:
        return lossless_jobs.job(call, outputs, inputs)
    return quantized_jobs.job(call, outputs, inputs, decision.gradients, fmt, encoder)

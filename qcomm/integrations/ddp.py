"""Compress DistributedDataParallel's gradients.

The second half of a bucket's all-reduce is issued by the next hook call. Backward then overlaps
with the first half, and the order of collectives depends on the order of buckets alone. Issuing it
from a future's callback would order it by timing, which hangs on gloo.
"""

# DDP rejects a hook whose annotations are strings: no `from __future__ import annotations` here.
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from qcomm.collectives import agreement, arguments
from qcomm.collectives.api import eager
from qcomm.collectives.arguments import Group
from qcomm.collectives.link import Link
from qcomm.collectives.operation import Operation, aside, new_future
from qcomm.collectives.reductions import AllReduce
from qcomm.formats import Format
from qcomm.integrations.state import State, check_shape, named_parameters
from qcomm.metrics.monitor import Monitor


class _Bucket(NamedTuple):
    operation: Operation
    promised: Future[Tensor]
    widths: Mapping[str, int]


class HookState(State):
    """The state for `allreduce_hook`. `compress_ddp` describes the arguments.

    Registered by hand it cannot see the model, so `group` must be DDP's own (or a mesh of the same
    ranks), and parameters are known by the order in which they first arrive.
    """

    _kind = "DDP"

    def __init__(
        self,
        format: str | Format,
        group: Group = None,
        *,
        gather_format: str | Format | None = None,
        error_feedback: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        super().__init__(format, error_feedback, grad_scaler, monitor)
        gather_fmt = arguments.wire_format("gather_format", gather_format or self._fmt)
        self._groups = arguments.groups(group, most=2)
        if not self._groups:
            raise ValueError("this rank is outside group; pass the group that DDP was given")
        inner = Link(self._groups[1]) if len(self._groups) == 2 else None
        outer = Link(self._groups[0], self._traffic)
        self._plan = AllReduce(outer, inner, self._fmt, gather_fmt, average=True)
        self._layout = [group.size() for group in self._groups]
        self._rank = outer.rank * inner.world + inner.rank if inner else outer.rank
        self._unchecked: dict[str, object] = {
            "operation": "the DDP hook",
            "format": self._fmt,
            "gather_format": gather_fmt,
            "error_feedback": error_feedback,
        }
        self._names: dict[Tensor, str] = {}
        self._knows_model = False
        self._loaded = False  # without the model, `_shapes` came from a state_dict
        self._last_bucket_comes = False
        self._queue: list[_Bucket] = []
        self._in_step = False

    def __getstate__(self) -> dict[str, Any]:
        """Let a DDP model be copied or pickled, which as with any hook leaves it without one."""
        dropped: dict[str, Any]
        dropped = {"_groups": [], "_plan": None, "_queue": [], "_names": {}, "_monitor": None}
        return {**self.__dict__, **dropped}

    def _attach(self, model: DistributedDataParallel) -> None:
        self._names = {parameter: name for name, parameter in named_parameters(model.module)}
        self._shapes = {name: list(parameter.shape) for parameter, name in self._names.items()}
        self._knows_model = True
        self._last_bucket_comes = not model.skip_all_reduce_unused_params
        self._check_ranks(next(p.device for p in self._names if p.requires_grad))

    def _check_ranks(self, device: torch.device) -> None:
        if not self._groups:
            raise RuntimeError("a copied HookState has no process group; use state_dict() instead")
        if self._unchecked:
            agreement.check_all(self._groups, device, self._unchecked)
            self._unchecked = {}

    def _adopt_shapes(self, saved: Mapping[str, Sequence[int]]) -> None:
        if self._knows_model:
            super()._adopt_shapes(saved)
            return
        for name in self._names.values():
            check_shape(name, saved.get(name), self._shapes[name])
        if any(not name.startswith("#") for name in saved):
            raise ValueError("state_dict comes from compress_ddp; load it into the state of one")
        if saved:  # the rest are checked as they arrive
            self._shapes, self._loaded = {name: list(shape) for name, shape in saved.items()}, True

    def _widths(self, parameters: Sequence[Tensor]) -> dict[str, int]:
        """The values that each parameter takes in its bucket."""
        for parameter in parameters:
            if parameter not in self._names:
                name, shape = f"#{len(self._names)}", list(parameter.shape)
                if self._loaded:
                    check_shape(name, self._shapes.get(name), shape)
                self._names[parameter], self._shapes[name] = name, shape
        return {self._names[p]: p.numel() * (1 + p.is_complex()) for p in parameters}

    def _start(self, flat: Tensor, parameters: Sequence[Tensor]) -> Future[Tensor]:
        """Start this bucket, then take the earlier ones a step on."""
        plan, feedback, widths = self._plan, None, {}
        if self._residuals or self._monitor:
            widths = self._widths(parameters)
        if self._residuals and plan.world > 1:
            with aside(flat):
                feedback = self._feedback(widths, 1, plan.owned(flat), plan.divisor, flat.device)
        operation = Operation(plan.slices(flat, feedback, self._observer(widths)), flat)
        bucket = _Bucket(operation, new_future(flat.device), widths)
        self._queue.append(bucket)
        self._advance([bucket, *self._queue[:-1]])
        # Set bare, an exception would reach the user as a failed cast to Tensor.
        return bucket.promised.then(lambda done: done.value())

    def _start_sparse(self, gradient: Tensor) -> Future[Tensor]:
        """A sparse gradient is small already, so it goes as it is."""
        gradient.div_(self._plan.world)
        *earlier, last = self._groups
        for group in earlier:
            dist.all_reduce(gradient, group=group)
        work = dist.all_reduce(gradient, group=last, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def _advance(self, buckets: Sequence[_Bucket]) -> None:
        try:
            for bucket in buckets:
                with aside(bucket.operation.result), self._counting(bucket.widths):
                    if bucket.operation.advance():
                        _forward(bucket.operation.future(), bucket.promised)
                        self._queue = [other for other in self._queue if other is not bucket]
        except Exception as error:
            failed, self._queue = self._queue, []
            for bucket in failed:
                bucket.promised.set_exception(error)  # type: ignore[arg-type]
            raise

    def _drain(self) -> None:
        while self._queue:
            self._advance(self._queue)

    def _end_step(self) -> None:
        self._drain()
        if self._in_step and self._monitor:
            self._monitor._end_step()
        self._in_step = False

    def _check_all_arrived(self) -> None:
        if self._loaded and self._residuals:
            name = f"#{len(self._names)}"
            if name in self._shapes:
                check_shape(name, self._shapes[name], None)


def _forward(source: Future[Tensor], target: Future[Tensor]) -> None:
    def settle(done: Future[Tensor]) -> None:
        try:
            result = done.value()
        except Exception as error:
            target.set_exception(error)  # type: ignore[arg-type]
        else:
            target.set_result(result)

    source.add_done_callback(settle)


@eager
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    """A DDP communication hook that averages gradients as `qcomm.all_reduce` does."""
    if not isinstance(state, HookState):
        raise TypeError(f"state must be a qcomm.HookState, not {state!r}; pass HookState(format)")
    alone = isinstance(bucket, tuple)  # optimize_ddp="python_reducer" has no buckets
    gradient, *parameters = bucket if alone else (bucket.buffer(), *bucket.parameters())  # type: ignore[misc]
    state._check_ranks(gradient.device)
    state._in_step = True
    if gradient.is_sparse:
        future = state._start_sparse(gradient)
    else:
        future = state._start(gradient.detach().contiguous().view(-1), parameters)

    if alone:  # that reducer ignores the future, and expects the gradient to change in place
        state._drain()
        gradient.detach().copy_(future.wait().view(gradient.shape))
    if not alone and bucket.is_last():
        state._end_step()
        state._check_all_arrived()
    elif (alone or not state._last_bucket_comes) and torch._C._current_graph_task_id() != -1:
        # skip_all_reduce_unused_params may skip the last bucket. Join calls hooks outside backward.
        torch.autograd.Variable._execution_engine.queue_callback(state._end_step)
    return future


def compress_ddp(
    model: DistributedDataParallel,
    format: str | Format,
    *,
    gather_format: str | Format | None = None,
    group: Group = None,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> HookState:
    """Send a DDP model's gradients as `format`. Call it on every rank, before the first step.

    Args:
        gather_format: the format of the averaged gradients on their way back; by default `format`.
        group: a 2-D `DeviceMesh` of the model's ranks, [nodes, ranks in a node], to compress only
            between nodes. By default, the model's process group.
        error_feedback: add what rounding lost in each step to the next. This keeps a little over
            four bytes for each parameter.
        grad_scaler: the scaler, if there is one, so that residuals outlive a change of scale.
        monitor: a `Monitor`, to record the error of what is sent.
    """
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"model is a {type(model).__name__}; wrap it in DistributedDataParallel first"
        )
    state = HookState(
        format,
        model.process_group if group is None else group,
        gather_format=gather_format,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        monitor=monitor,
    )
    ranks = set(dist.get_process_group_ranks(model.process_group))
    reached = {rank for level in state._groups for rank in dist.get_process_group_ranks(level)}
    if math.prod(state._layout) != len(ranks) or not reached <= ranks:
        raise ValueError(
            f"group={group} does not hold the model's ranks {sorted(ranks)}; leave it out, or "
            "pass a mesh of those ranks"
        )
    state._attach(model)
    model.register_comm_hook(state, allreduce_hook)
    return state

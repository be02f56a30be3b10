"""Compress DistributedDataParallel's gradients. Each bucket is a job on the group's lane."""

# DDP rejects a hook whose annotations are strings: no `from __future__ import annotations` here.
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from qcomm import backends
from qcomm.collectives import agreement, arguments
from qcomm.collectives.api import eager
from qcomm.collectives.arguments import Group
from qcomm.collectives.lane import Lane, Work, lane_of
from qcomm.collectives.nodes import Network, Route
from qcomm.collectives.reducer import ALL_REDUCE, Reducer, Segment
from qcomm.formats import Format
from qcomm.integrations.state import State, check_shape, named_parameters
from qcomm.metrics.monitor import Monitor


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
        self._gather_fmt = arguments.wire_format("gather_format", gather_format or self._fmt)
        self._groups = arguments.groups(group, most=2)
        if not self._groups:
            raise ValueError("this rank is outside group; pass the group that DDP was given")
        self._layout = [group.size() for group in self._groups]
        for group in self._groups:
            self._rank = self._rank * group.size() + group.rank()
        self._unchecked: dict[str, object] = {
            "operation": "the DDP hook",
            "format": self._fmt.spec,
            "gather_format": self._gather_fmt.spec,
            "error_feedback": error_feedback,
        }
        self._names: dict[Tensor, str] = {}
        self._knows_model = False
        self._loaded = False  # without the model, `_shapes` came from a state_dict
        self._last_bucket_comes = False
        self._latest: Work | None = None  # of this step's buckets

    def __getstate__(self) -> dict[str, Any]:
        """Let a DDP model be copied or pickled, which as with any hook leaves it without one."""
        return {**self.__dict__, "_groups": [], "_names": {}, "_latest": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "_reducer" not in fields:  # pickled by release 4212b55
            residuals = fields.pop("_residuals")
            fields["_reducer"] = reducer = Reducer(
                residuals is not None, fields.pop("_grad_scaler")
            )
            reducer.traffic = fields.pop("_traffic")
            if residuals is not None:
                reducer.residuals[ALL_REDUCE] = residuals
        self.__dict__.update(fields)

    def _attach(self, model: DistributedDataParallel) -> None:
        self._names = {parameter: name for name, parameter in named_parameters(model.module)}
        self._shapes = {name: list(parameter.shape) for parameter, name in self._names.items()}
        self._knows_model = True
        self._last_bucket_comes = not model.skip_all_reduce_unused_params
        self._lane(next(p for p in self._names if p.requires_grad)).run(self._route)

    def _lane(self, tensor: Tensor) -> Lane:
        if not self._groups:
            raise RuntimeError("a copied HookState has no process group; use state_dict() instead")
        backends.resolve(tensor)  # it may refuse, which is better done on the caller's thread
        return lane_of(self._groups, tensor.device)

    def _route(self, network: Network) -> Route:
        if self._unchecked:
            agreement.check(network.links, self._unchecked)
            self._unchecked = {}
        return network.route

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

    def _segments(self, numel: int, parameters: Sequence[Tensor]) -> list[Segment]:
        formats = self._fmt, self._gather_fmt
        if not self._reducer.needs_names:
            return [Segment("", numel, *formats)]
        for parameter in parameters:
            if parameter not in self._names:
                name, shape = f"#{len(self._names)}", list(parameter.shape)
                if self._loaded:
                    check_shape(name, self._shapes.get(name), shape)
                self._names[parameter], self._shapes[name] = name, shape
        return [
            Segment(self._names[p], p.numel() * (1 + p.is_complex()), *formats) for p in parameters
        ]

    def _start(self, gradient: Tensor, parameters: Sequence[Tensor]) -> Work:
        """Average a flat or sparse gradient over the ranks, in place."""
        lane, ranks = self._lane(gradient), math.prod(self._layout)
        if gradient.is_sparse:  # it is small already, so it goes as it is

            def job(network: Network) -> None:
                self._route(network)
                gradient.div_(ranks)
                for link in network.links:
                    dist.all_reduce(gradient, dist.ReduceOp.SUM, link.group)

        else:
            segments = self._segments(len(gradient), parameters)
            reduce = self._reducer.all_reduce(gradient, segments, float(ranks))

            def job(network: Network) -> None:
                reduce(self._route(network))

        self._latest = lane.start(job, gradient)
        return self._latest

    def _end_step(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        # A disagreement is raised here, since DDP would turn it into a RuntimeError.
        if self._reducer.sampling or self._unchecked:
            latest.wait()
        self._reducer.end_step()

    def _check_all_arrived(self) -> None:
        if self._loaded and self._reducer.residuals:
            name = f"#{len(self._names)}"
            if name in self._shapes:
                check_shape(name, self._shapes[name], None)


@eager
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    """A DDP communication hook that averages gradients as `qcomm.all_reduce` does."""
    if not isinstance(state, HookState):
        raise TypeError(f"state must be a qcomm.HookState, not {state!r}; pass HookState(format)")
    alone = isinstance(bucket, tuple)  # optimize_ddp="python_reducer" has no buckets
    gradient, *parameters = bucket if alone else (bucket.buffer(), *bucket.parameters())  # type: ignore[misc]
    flat = gradient if gradient.is_sparse else gradient.detach().contiguous().view(-1)
    work = state._start(flat, parameters)
    if alone:  # that reducer ignores the future, and expects the gradient to change in place
        work.wait()
        if not gradient.is_sparse:
            gradient.detach().copy_(flat.view(gradient.shape))

    last = not alone and bucket.is_last()
    if last:
        state._check_all_arrived()
    if torch._C._current_graph_task_id() == -1:  # Join calls hooks outside backward
        if last:
            state._end_step()
    elif last or alone or not state._last_bucket_comes:  # skip_all_reduce_unused_params skips some
        torch.autograd.Variable._execution_engine.queue_callback(state._end_step)
    return work.get_future().then(lambda done: done.value()[0])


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
        group: a 2-D `DeviceMesh` of the model's ranks, [nodes, ranks in a node], to say which
            ranks share a node. By default, qcomm finds that out.
        error_feedback: add what rounding lost in each step to the next. The ranks of a node keep
            a little over four bytes for each parameter between them.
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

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

from qcomm import _torch, backends
from qcomm.collectives import agreement, arguments
from qcomm.collectives.api import never_compiled
from qcomm.collectives.arguments import Group
from qcomm.collectives.lane import Lane, Work, lane_of
from qcomm.collectives.nodes import Network, Route
from qcomm.collectives.reducer import ALL_REDUCE, Reducer, Segment
from qcomm.formats import Format
from qcomm.integrations.state import State, check_shape, new_reducer
from qcomm.metrics.monitor import Monitor


class HookState(State):
    """The state for `allreduce_hook`. `compress_ddp` describes the arguments.

    Registered by hand it cannot see the model, so `group` must be DDP's own (or a mesh of the same
    ranks), and parameters are known by the order in which they first arrive.

    Raises:
        TypeError: an option has the wrong type.
        ValueError: a format hides NaN or Inf, or this rank is outside `group`.
        RuntimeError: there is no process group.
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
        self._fmt = arguments.wire_format("format", format)
        reducer = new_reducer(error_feedback, grad_scaler, monitor)
        self._gather_fmt = arguments.wire_format("gather_format", gather_format or self._fmt)
        self._groups = arguments.groups(group, most=2)
        if not self._groups:
            raise ValueError("this rank is outside group; pass the group that DDP was given")
        rank = 0
        for level in self._groups:
            rank = rank * level.size() + level.rank()
        super().__init__(reducer, [level.size() for level in self._groups], rank, shapes={})
        self._unchecked: dict[str, object] = {
            "operation": "the DDP hook",
            "format": self._fmt.spec,
            "gather_format": self._gather_fmt.spec,
            "error_feedback": error_feedback,
        }
        self._names: dict[Tensor, str] = {}
        self._knows_model = False
        self._loaded = False  # without the model, `_shapes` came from a state_dict
        self._last_bucket_comes = False  # skip_all_reduce_unused_params may leave it out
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

    def attach(self, model: DistributedDataParallel) -> None:
        """For `compress_ddp` alone: learn the parameters' names, and check that ranks agree."""
        self._names = {parameter: name for name, parameter in _torch.named_parameters(model.module)}
        self._shapes = {name: list(parameter.shape) for parameter, name in self._names.items()}
        self._knows_model = True
        self._last_bucket_comes = not model.skip_all_reduce_unused_params
        self._lane(next(p for p in self._names if p.requires_grad)).run(self._route)

    def reduce_bucket(self, bucket: Any) -> Future[Tensor]:
        """For `allreduce_hook` alone."""
        alone = isinstance(bucket, tuple)  # optimize_ddp="python_reducer" has no buckets
        gradient, *parameters = bucket if alone else (bucket.buffer(), *bucket.parameters())
        flat = gradient if gradient.is_sparse else gradient.detach().contiguous().view(-1)
        work = self._start(flat, parameters)
        if alone:  # that reducer ignores the future, and expects the gradient to change in place
            work.wait()
            if not gradient.is_sparse:
                gradient.detach().copy_(flat.view(gradient.shape))

        last = not alone and bucket.is_last()
        if last:
            self._check_all_arrived()
        if not _torch.in_backward():  # Join calls hooks outside backward
            if last:
                self._end_step()
        elif last or alone or not self._last_bucket_comes:
            _torch.after_backward(self._end_step)
        return work.get_future().then(lambda done: done.value()[0])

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

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        if self._knows_model:
            super()._load(state_dict)
            return
        saved = state_dict["parameters"]
        for name in self._names.values():
            check_shape(name, saved.get(name), self._shapes[name])
        if any(not name.startswith("#") for name in saved):
            raise ValueError("state_dict comes from compress_ddp; load it into the state of one")
        self._reducer.load(state_dict)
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


@never_compiled
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    """A DDP communication hook that averages gradients as `qcomm.all_reduce` does.

    Pass it to `register_comm_hook` with a `HookState`, or let `compress_ddp` do both.

    Returns:
        A future of the averaged bucket. Errors in sending it come out of `backward()`.

    Raises:
        TypeError: `state` is not a `HookState`.
    """
    if not isinstance(state, HookState):
        raise TypeError(f"state must be a qcomm.HookState, not {state!r}; pass HookState(format)")
    return state.reduce_bucket(bucket)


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

    Returns:
        The hook's state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not wrapped in DDP, or an option has the wrong type.
        ValueError: a format hides NaN or Inf, `group` does not hold the model's ranks, or the ranks
            disagree.
        RuntimeError: the model already has a communication hook.
    """
    ddp = _torch.uncompiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"model is a {type(ddp).__name__}; wrap it in DistributedDataParallel first"
        )
    state = HookState(
        format,
        ddp.process_group if group is None else group,
        gather_format=gather_format,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        monitor=monitor,
    )
    if group is not None:
        _check_ranks(ddp, group)
    state.attach(ddp)
    ddp.register_comm_hook(state, allreduce_hook)
    return state


def _check_ranks(model: DistributedDataParallel, group: Group) -> None:
    levels = [dist.get_process_group_ranks(level) for level in arguments.groups(group, most=2)]
    ranks = set(dist.get_process_group_ranks(model.process_group))
    if math.prod(map(len, levels)) != len(ranks) or not all(map(ranks.issuperset, levels)):
        raise ValueError(
            f"group={group} does not hold the model's ranks {sorted(ranks)}; leave it out, or "
            "pass a mesh of those ranks"
        )

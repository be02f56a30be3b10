"""Compress FSDP2's gradient reductions and, if asked, its parameter all-gather.

FSDP runs them on streams of its own, so they stay on whichever stream is current.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm import _torch, _torch_fsdp
from qcomm.collectives import agreement, arguments
from qcomm.collectives.all_gather import all_gather
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.lane import lane_of
from qcomm.collectives.link import all_gather_single
from qcomm.collectives.nodes import Network, Route
from qcomm.collectives.reducer import Reducer, Segment
from qcomm.formats import Format
from qcomm.integrations.state import State, new_reducer
from qcomm.metrics.monitor import Monitor


class FSDPState(State):
    """What `compress_fsdp` returns, and the only way to get one.

    With `param_format`, its counters cover the parameters' all-gathers too.
    """

    _kind = "FSDP2"


class _Steps:
    """Finds where each step ends, which FSDP does not say: once all its reductions have run."""

    def __init__(self, reducer: Reducer) -> None:
        self.expected = 0  # reductions in a step
        self._reducer = reducer
        self._done: set[object] = set()  # those that this step has had

    @contextlib.contextmanager
    def during(self, reduction: object) -> Iterator[None]:
        if reduction in self._done:  # some module took no part in the step before
            self._end()
        yield
        self._done.add(reduction)
        if len(self._done) >= self.expected:
            self._end()

    def _end(self) -> None:
        self._done.clear()
        self._reducer.end_step()


class _Routes:
    """The route of each group of one mesh. If the mesh has several nodes, only they are slow."""

    def __init__(self, mesh: Any, device: torch.device, settings: agreement.Settings) -> None:
        def survey(network: Network) -> bool:
            agreement.check(network.links, settings)
            return network.spans_nodes()

        self._device = device
        self._spans_nodes = lane_of(mesh.get_all_groups(), device).run(survey)
        self._routes: dict[dist.ProcessGroup, Route] = {}
        for group in mesh.get_all_groups():
            self.of(group)

    def of(self, group: dist.ProcessGroup) -> Route:
        if group not in self._routes:
            find = Network.route_between_nodes if self._spans_nodes else attrgetter("route")
            self._routes[group] = lane_of([group], self._device).run(find)
        return self._routes[group]


class _Comm:
    def __init__(self, reducer: Reducer, routes: _Routes, fmt: Format) -> None:
        self._reducer, self._routes, self._fmt = reducer, routes, fmt

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _Gradients(_Comm):
    """One module's reduce-scatter, and under HSDP the all-reduce that follows it."""

    def __init__(
        self, reducer: Reducer, routes: _Routes, fmt: Format, steps: _Steps, names: list[str]
    ) -> None:
        super().__init__(reducer, routes, fmt)
        self._steps, self._names = steps, names
        self._widths: dict[str, int] = {}  # of the parameters that are about to be reduced
        self._rounded = False  # by the reduce-scatter

    def note_widths(self, by_index: dict[int, int]) -> None:
        self._widths = {self._names[index]: width for index, width in by_index.items()}

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        segments, divisor = self._segments(output_tensor), _divisor(op, group)
        with self._steps.during(self):
            job = self._reducer.reduce_scatter(output_tensor, input_tensor, segments, divisor)
            self._rounded = self._run(job, group, output_tensor.device)

    def all_reduce(self, shard: Tensor, group: dist.ProcessGroup, op: Any) -> None:
        segments, divisor = self._segments(shard), _divisor(op, group)
        with self._steps.during((self, group)):
            observed = not self._rounded  # a monitor sees the first rounding
            job = self._reducer.all_reduce(shard, segments, divisor, observed)
            self._run(job, group, shard.device)

    def _run(
        self, job: Callable[[Route], None], group: dist.ProcessGroup, device: torch.device
    ) -> bool:
        """Returns whether values were rounded."""
        route = self._routes.of(group)
        lane_of([group], device).run(lambda _: job(route))
        return route.across is not None

    def _segments(self, shard: Tensor) -> list[Segment]:
        fmt = self._fmt
        if not self._reducer.needs_names:
            return [Segment("", len(shard), fmt, fmt)]
        if sum(self._widths.values()) != len(shard):
            raise RuntimeError(
                f"torch {torch.__version__} lays out FSDP's gradients in a way that qcomm does not "
                "know; upgrade qcomm, or drop error_feedback and monitor"
            )
        return [Segment(name, width, fmt, fmt) for name, width in self._widths.items()]


class _Replicas:
    """Stands in for HSDP's group of replicas, since FSDP takes no custom all-reduce.

    In all else it is that group, even as a key in torch's tables.
    """

    def __init__(self, group: dist.ProcessGroup, gradients: _Gradients) -> None:
        self.group, self._gradients = group, gradients

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> None:
        self._gradients.all_reduce(tensors[0], self.group, options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.group

    def __hash__(self) -> int:
        return hash(self.group)


class _AllGather(_Comm):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        route = self._routes.of(group)
        # Parameters of several dtypes come as raw bytes, which must arrive as they are.
        raw = not input_tensor.is_floating_point() or input_tensor.element_size() == 1
        if raw or route.across is None:
            plain = route.ring_bytes(output_tensor.nbytes)
            self._reducer.traffic.add(plain, plain)
            return all_gather_single(output_tensor, input_tensor, group, async_op)

        def job(network: Network) -> None:
            rows = output_tensor.view(route.size, len(input_tensor))
            with self._reducer.counting(route, output_tensor.nbytes):
                all_gather(route, rows, input_tensor, self._fmt, Encoder())

        lane = lane_of([group], output_tensor.device)
        if async_op:
            return lane.start(job, output_tensor)
        lane.run(job)
        return None


def _divisor(op: Any, group: dist.ProcessGroup) -> float:
    if op == dist.ReduceOp.PREMUL_SUM:
        return 1 / _torch.premultiplier(op)
    return float(group.size() if arguments.averages(op) else 1)


def compress_fsdp(
    model: nn.Module,
    format: str | Format,
    *,
    param_format: str | Format | None = None,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> FSDPState:
    """Send the gradients of every `fully_shard` module in `model` as `format`.

    Call it on every rank, after the last `fully_shard` and before the first step.

    Args:
        param_format: also send parameters in this format. The model then computes with rounded
            weights, while the optimiser keeps exact ones.
        error_feedback: add what rounding lost in each step to the next. The ranks of a node keep
            four bytes for each parameter of the whole model between them; on one node, each does.
        grad_scaler: the scaler, if there is one, so that residuals outlive a change of scale.
        monitor: a `Monitor`, to record the error of the gradients sent.

    Returns:
        The state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not a module, or an option has the wrong type.
        ValueError: nothing in `model` is sharded, a format hides NaN or Inf, `param_format` is
            stochastic, or the ranks disagree.
        NotImplementedError: a module shards its parameters over several meshes.
    """
    from torch.distributed.fsdp import FSDPModule  # takes most of a second

    fmt = arguments.wire_format("format", format)
    reducer = new_reducer(error_feedback, grad_scaler, monitor)
    param_fmt = (
        None if param_format is None else arguments.wire_format("param_format", param_format)
    )
    if param_fmt and param_fmt.is_stochastic:
        raise ValueError(
            f"param_format={param_fmt.spec!r} is stochastic, so backward would see other weights "
            "than forward did; use a deterministic format"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    groups = _torch_fsdp.sharded_groups(modules)
    if not groups:
        raise ValueError(
            f"model ({type(model).__name__}) has no sharded parameters; call fully_shard first"
        )

    for module in modules:
        module.reshard()  # after a forward pass, the model may hold its unsharded parameters
    names: dict[Tensor, str] = {p: name for name, p in _torch.named_parameters(model)}
    settings = {
        "operation": "compress_fsdp",
        "format": fmt,
        "param_format": param_fmt,
        "error_feedback": error_feedback,
        "sharded modules": len(groups),
        "length": sum(parameter.numel() for parameter in names),
    }
    devices = {group.mesh: group.device for group in groups}
    routes = {mesh: _Routes(mesh, device, settings) for mesh, device in devices.items()}

    steps = _Steps(reducer)
    for group in groups:
        own_names = [names[parameter] for parameter in group.parameters]
        gradients = _Gradients(reducer, routes[group.mesh], fmt, steps, own_names)
        group.module.set_custom_reduce_scatter(gradients)
        if reducer.needs_names:
            group.before_reducing(gradients.note_widths)
        if group.replicas > 1:
            group.replace_replica_group(functools.partial(_Replicas, gradients=gradients))
        if any(parameter.requires_grad for parameter in group.parameters):
            steps.expected += (group.shards > 1) + (group.replicas > 1)
        if param_fmt:
            group.module.set_custom_all_gather(_AllGather(reducer, routes[group.mesh], param_fmt))

    shapes = {name: list(parameter.shape) for parameter, name in names.items()}
    return FSDPState(reducer, list(groups[0].mesh.shape), dist.get_rank(), shapes)

"""Compress FSDP2's gradient reductions and, if asked, its parameter all-gather.

FSDP runs them on streams of its own, so they stay on whichever stream is current.
"""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm.collectives import agreement, arguments
from qcomm.collectives.all_gather import all_gather
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.lane import lane_of
from qcomm.collectives.link import all_gather_single
from qcomm.collectives.nodes import Network, Route
from qcomm.collectives.reducer import Segment
from qcomm.formats import Format
from qcomm.integrations.state import State, named_parameters
from qcomm.metrics.monitor import Monitor


class FSDPState(State):
    """What `compress_fsdp` returns."""

    _kind = "FSDP2"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._expected = 0  # reductions in a step
        self._done: set[object] = set()  # those that this step has had

    def _begin(self, reduction: object) -> None:
        if reduction in self._done:  # some module took no part in the step before
            self._end_step()

    def _finish(self, reduction: object) -> None:
        self._done.add(reduction)
        if len(self._done) >= self._expected:
            self._end_step()

    def _end_step(self) -> None:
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
    def __init__(self, state: FSDPState, routes: _Routes) -> None:
        self._state, self._routes = state, routes

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _Gradients(_Comm):
    """One module's reduce-scatter, and under HSDP the all-reduce that follows it."""

    def __init__(
        self, state: FSDPState, routes: _Routes, sharded: Any, names: dict[Tensor, str]
    ) -> None:
        super().__init__(state, routes)
        self._parameters = {names[each.sharded_param]: each for each in sharded.fsdp_params}
        self._widths: dict[str, int] = {}
        self._rounded = False  # by the reduce-scatter
        if state._reducer.needs_names:
            self._watch(sharded)

    def _watch(self, sharded: Any) -> None:
        """FSDP leaves out parameters that got no gradient, and does not tell the collective."""
        post_backward = sharded.post_backward

        def note_parameters(*args: Any) -> None:
            unused_too = getattr(sharded, "reduce_scatter_unused_params", False)
            self._widths = {
                name: each.padded_sharded_param_size.numel()
                for name, each in self._parameters.items()
                if hasattr(each, "_unsharded_param")
                and (
                    each.unsharded_accumulated_grad is not None
                    or each.unsharded_param.grad is not None
                    or (unused_too and each.unsharded_param.requires_grad)
                )
            }
            post_backward(*args)

        sharded.post_backward = note_parameters

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        state, segments = self._state, self._segments(output_tensor)
        state._begin(self)
        job = state._reducer.reduce_scatter(
            output_tensor, input_tensor, segments, _divisor(op, group)
        )
        self._rounded = self._run(job, group, output_tensor.device)
        state._finish(self)

    def all_reduce(self, shard: Tensor, group: dist.ProcessGroup, op: Any) -> None:
        state, segments = self._state, self._segments(shard)
        state._begin((self, group))
        observed = not self._rounded  # a monitor sees the first rounding
        job = state._reducer.all_reduce(shard, segments, _divisor(op, group), observed)
        self._run(job, group, shard.device)
        state._finish((self, group))

    def _run(
        self, job: Callable[[Route], None], group: dist.ProcessGroup, device: torch.device
    ) -> bool:
        """Returns whether values were rounded."""
        route = self._routes.of(group)
        lane_of([group], device).run(lambda _: job(route))
        return route.across is not None

    def _segments(self, shard: Tensor) -> list[Segment]:
        fmt = self._state._fmt
        if not self._state._reducer.needs_names:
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
    def __init__(self, state: FSDPState, routes: _Routes, fmt: Format) -> None:
        super().__init__(state, routes)
        self._fmt = fmt

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        route, traffic = self._routes.of(group), self._state._reducer.traffic
        plain = route.ring_bytes(output_tensor.nbytes)
        # Parameters of several dtypes come as raw bytes, which must arrive as they are.
        raw = not input_tensor.is_floating_point() or input_tensor.element_size() == 1
        if raw or route.across is None:
            traffic.add(plain, plain)
            return all_gather_single(output_tensor, input_tensor, group, async_op)

        def job(network: Network) -> None:
            before, rows = route.sent, output_tensor.view(route.size, len(input_tensor))
            all_gather(route, rows, input_tensor, self._fmt, Encoder())
            traffic.add(route.sent - before, plain)

        lane = lane_of([group], output_tensor.device)
        if async_op:
            return lane.start(job, output_tensor)
        lane.run(job)
        return None


def _divisor(op: Any, group: dist.ProcessGroup) -> float:
    if op == dist.ReduceOp.PREMUL_SUM:
        return 1 / float(op.__getstate__()[1])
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
    """
    from torch.distributed.fsdp import FSDPModule  # takes most of a second

    state = FSDPState(format, error_feedback, grad_scaler, monitor)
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
    # Modules that were sharded together have one group of parameters between them.
    groups = {group: module for module in modules if (group := _parameter_group(module))}
    if not groups:
        raise ValueError(
            f"model ({type(model).__name__}) has no sharded parameters; call fully_shard first"
        )

    for module in modules:
        module.reshard()  # after a forward pass, the model may hold its unsharded parameters
    names: dict[Tensor, str] = {parameter: name for name, parameter in named_parameters(model)}
    state._shapes = {name: list(parameter.shape) for parameter, name in names.items()}
    mesh = next(iter(groups)).mesh_info.mesh
    state._layout, state._rank = list(mesh.shape), dist.get_rank()
    settings = {
        "operation": "compress_fsdp",
        "format": state._fmt,
        "param_format": param_fmt,
        "error_feedback": error_feedback,
        "sharded modules": len(groups),
        "length": sum(parameter.numel() for parameter in names),
    }
    devices = {group.mesh_info.mesh: group.device for group in groups}
    routes = {mesh: _Routes(mesh, device, settings) for mesh, device in devices.items()}

    for group, module in groups.items():
        info = group.mesh_info
        gradients: Any = _Gradients(state, routes[info.mesh], group, names)
        module.set_custom_reduce_scatter(gradients)
        sizes = [
            1 if dim is None else info.mesh.size(dim)
            for dim in (info.shard_mesh_dim, info.replicate_mesh_dim)
        ]
        if sizes[1] > 1:
            group.mesh_info = info = copy.copy(info)  # other modules may share it
            replicas = info.mesh.get_group(info.replicate_mesh_dim)
            info.replicate_process_group = _Replicas(replicas, gradients)
        if any(each.sharded_param.requires_grad for each in group.fsdp_params):
            state._expected += sum(size > 1 for size in sizes)
        if param_fmt:
            gather: Any = _AllGather(state, routes[info.mesh], param_fmt)
            module.set_custom_all_gather(gather)
    return state


def _parameter_group(module: Any) -> Any:
    state = module._get_fsdp_state()
    if len(getattr(state, "_fsdp_param_groups", ())) > 1:
        raise NotImplementedError(
            f"{type(module).__name__} shards its parameters over several meshes, where FSDP takes "
            "no custom collective; call fully_shard once for each mesh"
        )
    return state._fsdp_param_group

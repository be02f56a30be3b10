"""What FSDP2 calls in place of its reduce-scatter and its all-reduce.

FSDP runs them on streams of its own, so they stay on whichever stream is current.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from qcomm import _torch
from qcomm._torch.fsdp import ShardedGroup
from qcomm.collectives import arguments
from qcomm.comm import agreement, topology
from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.integrations import one_node
from qcomm.training.gradients import Reducer, Reduction
from qcomm.training.layout import Segment
from qcomm.training.policy import FP32, OFF, Aliases, Policy
from qcomm.training.steps import Steps

_NAMED = 4  # the most parameters that an error names
HOOK = "the FSDP2 hook"


class Context:
    """What the collectives of one `compress_fsdp` share. Making it is a collective on each mesh.

    `settings` are what ranks must agree on besides the policy.
    """

    def __init__(
        self,
        policy: Policy,
        reducer: Reducer,
        steps: Steps,
        aliases: Mapping[str, Aliases],
        groups: Sequence[ShardedGroup],
        settings: agreement.Settings,
    ) -> None:
        self.policy, self.reducer, self.aliases = policy, reducer, aliases
        self._steps, self._settings = steps, settings
        self._devices: dict[DeviceMesh, torch.device] = {each.mesh: each.device for each in groups}
        self._spans_nodes: dict[DeviceMesh, bool] = {}
        self._routes: dict[tuple[DeviceMesh, dist.ProcessGroup], Route] = {}
        for mesh in self._devices:
            self._agree(mesh, policy)
            self._spans_nodes[mesh] = self._lane(mesh).run(lambda e: topology.spans_nodes(e.links))
            one_node.say_once(mesh.size(), not self._spans_nodes[mesh])
            for group in mesh.get_all_groups():
                self.route(mesh, group)
        policy.check_matches(aliases)
        self._unchecked = set(self._devices)  # some ranks may yet load a state

    def check(self, policy: Policy) -> None:
        for mesh in self._devices:
            self._agree(mesh, policy)
        policy.check_matches(self.aliases)

    def check_later(self) -> None:
        """Make the ranks compare their policies before each mesh's next collective."""
        self._unchecked = set(self._devices)

    def policy_now(self, mesh: DeviceMesh) -> Policy:
        """Return this step's policy, for a collective on `mesh`."""
        self._steps.infer_step()
        if self._unchecked and mesh in self._unchecked:
            self._agree(mesh, self.policy)
            self._unchecked.remove(mesh)
        return self.policy.at(self.reducer.step)

    def route(self, mesh: DeviceMesh, group: dist.ProcessGroup) -> Route:
        """If the mesh spans nodes, a group that lies inside one node quantizes nothing."""

        def find(lane: Lane) -> Route:
            route = lane.route
            if lane.is_on_one_node and self._spans_nodes[mesh]:
                return route.as_one_node()
            route.connect()
            return route

        route = self._routes.get((mesh, group))
        if route is None:
            route = self._routes[mesh, group] = lane_of([group], self._devices[mesh]).run(find)
        return route

    def _agree(self, mesh: DeviceMesh, policy: Policy) -> None:
        settings = {**self._settings, **policy.settings(self._steps.next)}
        self._lane(mesh).run(lambda lane: agreement.check(lane.links, settings))

    def _lane(self, mesh: DeviceMesh) -> Lane:
        return lane_of(mesh.get_all_groups(), self._devices[mesh])


def is_users(kind: type) -> bool:
    """Whether a class of collective is the user's own."""
    return not kind.__module__.startswith(("torch.", "qcomm."))


def warn_of_replacing(kind: type, stacklevel: int) -> None:
    if is_users(kind):
        warnings.warn(
            f"compress_fsdp replaces the model's custom collective {kind.__name__}, which no "
            "longer runs",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )


def segments_of(sharded: ShardedGroup, names: Sequence[str]) -> list[Segment]:
    """Return a segment for each parameter's shard, in fp32."""
    return [
        Segment.of(name, torch.empty(cut.shape, device="meta"), FP32, FP32, cut.dim, sharded.shards)
        for name, cut in zip(names, sharded.cuts, strict=True)
    ]


class ReduceScatter:
    """One module's reduce-scatter, and under HSDP the all-reduce that follows it."""

    _indices: list[int] | None = None  # of the parameters that have gradients in this pass
    _reduced: Sequence[Segment] = ()  # their segments
    _settings: agreement.Settings
    _is_lossy = False  # whether the latest reduce-scatter quantized anything

    def __init__(self, context: Context, sharded: ShardedGroup, names: list[str]) -> None:
        self._context, self._reducer, self.sharded = context, context.reducer, sharded
        self._segments = segments_of(sharded, names)
        self._policy = OFF  # the one that gave the segments their formats

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def expect(self, indices: list[int]) -> None:
        """Prepare for a buffer that holds the gradients of these parameters."""
        policy = self._context.policy_now(self.sharded.mesh)
        if policy != self._policy:
            self._policy, self._indices, aliases = policy, None, self._context.aliases
            self._segments = [
                each.in_formats(*policy.gradient_formats(aliases[each.name]))
                for each in self._segments
            ]
        if indices != self._indices:
            self._indices, self._reduced = indices, [self._segments[index] for index in indices]
            self._settings = _naming(self._reduced)
        if self.sharded.shards > 1 and self.sharded.collectives[0] is not self:
            warnings.warn(
                f"qcomm does not compress the gradients of {type(self.sharded.module).__name__}, "
                "since its reduce-scatter was replaced after compress_fsdp",
                RuntimeWarning,
                stacklevel=1,
            )

    def divisors(self) -> tuple[float, float, float]:
        """Return FSDP's remaining divisor: before the reduce-scatter, after it, and after both."""
        scatter_op, all_reduce_op, last = self.sharded.dividing()
        middle = last * _divisor(all_reduce_op, self.sharded.replicas)
        return middle * _divisor(scatter_op, self.sharded.shards), middle, last

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        route = self._context.route(self.sharded.mesh, group)
        reduction = self._reduction(group, op, stages_done=1)
        reduction = reduction._replace(noise_key=f"replica {self.sharded.replica}")
        lane_of([group], output_tensor.device).run(
            lambda _: self._reducer.reduce_scatter(route, output_tensor, input_tensor, reduction),
            JobLabel("reduce_scatter", input_tensor, HOOK),
        )
        self._is_lossy = route.crosses

    def all_reduce(self, shard: Tensor, group: dist.ProcessGroup, op: Any) -> None:
        route = self._context.route(self.sharded.mesh, group)
        # Of three quantizations, a monitor sees the first and the last.
        reduction = self._reduction(group, op, stages_done=2)
        reduction = reduction._replace(monitors_first=not self._is_lossy)
        lane_of([group], shard.device).run(
            lambda _: self._reducer.all_reduce(route, shard, reduction),
            JobLabel("all_reduce", shard, HOOK),
        )

    def _reduction(self, group: dist.ProcessGroup, op: Any, stages_done: int) -> Reduction:
        later = self.divisors()[stages_done] if self._reducer.residuals else 1
        divisor = _divisor(op, group.size())
        return Reduction(self._reduced, divisor, self._settings, later, policy=self._policy)


class ReplicaGroup:
    """Stands in for HSDP's group of replicas, since FSDP takes no custom all-reduce.

    Apart from `allreduce` it behaves as that group, even as a key in torch's tables.
    """

    def __init__(self, group: dist.ProcessGroup, scatter: ReduceScatter) -> None:
        self.group, self._scatter = group, scatter

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> None:
        self._scatter.all_reduce(tensors[0], self.group, options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.group

    def __hash__(self) -> int:
        return hash(self.group)


def _naming(segments: Sequence[Segment]) -> agreement.Settings:
    names = [segment.name for segment in segments]
    listed = ", ".join(names[:_NAMED])
    if len(names) > _NAMED:
        listed += f", ... ({agreement.digest(names) % 2**32:08x})"
    return {"parameters with gradients (see set_reduce_scatter_unused_params)": listed}


def _divisor(op: Any, ranks: int) -> float:
    if op == dist.ReduceOp.PREMUL_SUM:
        return 1 / _torch.groups.premultiplier(op)
    return float(ranks if arguments.averages(op) else 1)

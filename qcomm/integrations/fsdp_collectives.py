"""What FSDP2 calls in place of its reduce-scatter, all-reduce and all-gather.

FSDP runs them on streams of its own, so they stay on whichever stream is current.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm._torch.fsdp import ShardedGroup
from qcomm.collectives import arguments
from qcomm.collectives.all_gather import all_gather
from qcomm.collectives.encoder import Encoder
from qcomm.comm import agreement
from qcomm.comm.lane import lane_of
from qcomm.comm.link import all_gather_single
from qcomm.comm.scope import Errand
from qcomm.comm.tape import Tape
from qcomm.comm.topology import Network
from qcomm.formats import Format
from qcomm.integrations.fsdp_meshes import Meshes
from qcomm.training.gradients import Reduction
from qcomm.training.layout import Layout, Segment, no_wider, parts
from qcomm.training.policy import FP32, OFF, Policy, Spellings

_NAMED = 4  # the most parameters that an error names
_HOOK = "the FSDP2 hook"


def segments_of(sharded: ShardedGroup, names: Sequence[str]) -> list[Segment]:
    """One for each parameter's shard, in fp32."""
    return [
        Segment.of(name, torch.empty(cut.shape, device="meta"), FP32, FP32, cut.dim, sharded.shards)
        for name, cut in zip(names, sharded.cuts, strict=True)
    ]


class _Collective:
    def __init__(self, meshes: Meshes, sharded: ShardedGroup, names: list[str]) -> None:
        self.meshes, self._reducer, self.sharded = meshes, meshes.reducer, sharded
        self._routes, self._names = meshes.routes[sharded.mesh], names
        self._policy = OFF  # that the segments follow
        self._segments = segments_of(sharded, names)
        self._width = sum(segment.width for segment in self._segments)

    def _follow_policy(self, formats: Callable[[Policy, Spellings], tuple[Format, Format]]) -> bool:
        """Give the segments this step's formats, and say whether those are another policy's."""
        policy = self.meshes.current(self._routes)
        if policy == self._policy:
            return False
        self._policy, spellings = policy, self.meshes.spellings
        self._segments = [s.in_formats(*formats(policy, spellings[s.name])) for s in self._segments]
        return True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class Gradients(_Collective):
    """One module's reduce-scatter, and under HSDP the all-reduce that follows it."""

    _indices: list[int] | None = None  # of the parameters that have gradients this time
    _reduced: Sequence[Segment] = ()  # their segments
    _settings: agreement.Settings
    _rounded = False  # by the reduce-scatter

    def gather_parameters(self) -> None:
        """Give the module the all-gather that the policy needs."""
        gather = self.sharded.collectives[1]
        if isinstance(gather, AllGather) and gather.meshes is self.meshes:
            return
        if self.meshes.policy.param_fmt:
            gather = AllGather(self.meshes, self.sharded, self._names)
            self.sharded.module.set_custom_all_gather(gather)
        elif isinstance(gather, AllGather):  # from an earlier call
            self.sharded.use_torchs_all_gather()

    def expect(self, indices: list[int]) -> None:
        if self._follow_policy(Policy.gradient_formats) or indices != self._indices:
            self._indices, self._reduced = indices, [self._segments[index] for index in indices]
            self._settings = _naming(self._reduced)
        if self.sharded.shards > 1 and self.sharded.collectives[0] is not self:
            _warn(self.sharded, "gradients", "its reduce-scatter was replaced after compress_fsdp")

    def divisors(self) -> tuple[float, float, float]:
        """By what FSDP has yet to divide: before the reduce-scatter, after it, and after both."""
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
        route, reduction = self._routes.of(group), self._reduction(group, op, stages_done=1)
        reduction = reduction._replace(noise_key=f"replica {self.sharded.replica}")
        lane_of([group], output_tensor.device).run(
            lambda _: self._reducer.reduce_scatter(route, output_tensor, input_tensor, reduction),
            Errand("reduce_scatter", input_tensor, _HOOK),
        )
        self._rounded = route.crosses

    def all_reduce(self, shard: Tensor, group: dist.ProcessGroup, op: Any) -> None:
        route, reduction = self._routes.of(group), self._reduction(group, op, stages_done=2)
        reduction = reduction._replace(observed=not self._rounded)  # a monitor skips the middle
        lane_of([group], shard.device).run(
            lambda _: self._reducer.all_reduce(route, shard, reduction),
            Errand("all_reduce", shard, _HOOK),
        )

    def _reduction(self, group: dist.ProcessGroup, op: Any, stages_done: int) -> Reduction:
        later = self.divisors()[stages_done] if self._reducer.residuals else 1
        divisor = _divisor(op, group.size())
        return Reduction(self._reduced, divisor, self._settings, later, is_off=self._policy.is_off)


class Replicas:
    """Stands in for HSDP's group of replicas, since FSDP takes no custom all-reduce.

    In all else it is that group, even as a key in torch's tables.
    """

    def __init__(self, group: dist.ProcessGroup, gradients: Gradients) -> None:
        self.group, self._gradients = group, gradients

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> None:
        self._gradients.all_reduce(tensors[0], self.group, options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.group

    def __hash__(self) -> int:
        return hash(self.group)


class AllGather(_Collective):
    _parts: list[tuple[slice, Layout]] | None = None
    _tape: Tape

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        route = self._routes.of(group)
        # What forward computed with must reach backward as it is: in the same format, and not
        # rounded a second time.
        if not _torch.autograd.in_backward() and self._follow_policy(_weight_formats):
            self._parts = None
        plain = route.fewest_bytes("all_gather", output_tensor)
        if (
            not route.crosses
            or (self._policy.param_fmt or FP32).dtype is torch.float32
            or self.sharded.gathers_again
            or not self._holds_weights(input_tensor)
        ):
            self._reducer.traffic.add(route.ring_bytes(output_tensor.nbytes), plain)
            return all_gather_single(output_tensor, input_tensor, group, async_op)
        if self._parts is None:
            formats = (no_wider(each.fmt, input_tensor.dtype) for each in self._segments)
            segments = [s.in_formats(f, f) for s, f in zip(self._segments, formats, strict=True)]
            self._parts = [
                (span, Layout(some, output_tensor.device))
                for span, some in parts(segments, route.size)
            ]
            self._tape = Tape()
        layouts, tape = self._parts, self._tape

        def gather(output: Tensor, input: Tensor) -> None:
            rows = output.view(route.size, len(input))
            with self._reducer.counting(route, plain):
                for span, layout in layouts:
                    with route.scratch:
                        ours = layout.pad(input[None, span], route)[0]
                        padded = layout.room_for(rows[:, span], route)
                        for run, fmt, _ in layout.runs():
                            all_gather(route, padded[:, run], ours[run], fmt, Encoder())
                        layout.unpad(padded, rows[:, span])

        def job(network: Network) -> None:
            if route.can_be_taped:
                tape.run(route, gather, output_tensor, input_tensor)
            else:
                gather(output_tensor, input_tensor)

        lane = lane_of([group], output_tensor.device)
        errand = Errand("all_gather", input_tensor, _HOOK)
        if async_op:
            return lane.start(job, [output_tensor], errand=errand)
        lane.run(job, errand)
        return None

    def _holds_weights(self, input: Tensor) -> bool:
        if not input.is_floating_point() or input.element_size() == 1:
            _warn(self.sharded, "parameters", "FSDP gathers them as raw bytes; give them one dtype")
        elif not self.sharded.gathers_as_stored:
            _warn(self.sharded, "parameters", "a tensor subclass chooses what FSDP gathers")
        elif input.numel() != self._width:
            _warn(
                self.sharded, "parameters", "this torch lays them out in a new way; upgrade qcomm"
            )
        else:
            return True
        return False


def _weight_formats(policy: Policy, names: Spellings) -> tuple[Format, Format]:
    fmt = policy.weight_format(names)
    return fmt, fmt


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


def _warn(sharded: ShardedGroup, what: str, reason: str) -> None:
    warnings.warn(
        f"qcomm does not compress the {what} of {type(sharded.module).__name__}, since {reason}",
        RuntimeWarning,
        stacklevel=2,
    )

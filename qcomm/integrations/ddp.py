"""Compress DistributedDataParallel's gradients.

`allreduce_hook` hands each bucket to `HookState.reduce_bucket`, which describes it as segments and
starts a job on the group's lane. That job calls `Reducer.all_reduce`.
"""

# DDP rejects a hook whose annotations are strings: no `from __future__ import annotations` here.
import math
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm._torch.compiler import never_compiled
from qcomm.codec import backends
from qcomm.collectives import arguments
from qcomm.collectives.arguments import Group
from qcomm.comm import agreement
from qcomm.comm.lane import Lane, Work, lane_of
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.formats import Format
from qcomm.integrations import one_node
from qcomm.integrations.ddp_guard import Guard
from qcomm.integrations.ddp_parameters import Parameters, find_model
from qcomm.metrics.monitor import Monitor
from qcomm.training import checkpoint, migrations, overflow
from qcomm.training.accumulation import Accumulation, Earlier
from qcomm.training.checkpoint import Record
from qcomm.training.gradients import Reduction
from qcomm.training.placement import Placement
from qcomm.training.policy import Formats, Overrides, Policy
from qcomm.training.residuals import Piece
from qcomm.training.state import HookedState
from qcomm.training.steps import Steps


class HookState(HookedState):
    """The state for `allreduce_hook`. `compress_ddp` describes the arguments.

    It can be made before there is a process group. On first use it finds the model that it was
    registered with, and takes that model's ranks.

    Raises:
        TypeError: an option has the wrong type.
        ValueError: a format hides NaN or Inf, a schedule lacks step 0, `start_step` is negative, or
            this rank is outside `group`.
    """

    _kind = "DDP"

    def __init__(
        self,
        format: Formats | None = None,
        group: Group = None,
        *,
        gather_format: str | Format | None = None,
        overrides: Overrides | None = None,
        start_step: int = 0,
        error_feedback: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        policy = Policy.of(
            format,
            gather_format=gather_format or None,
            overrides=overrides,
            start_step=start_step,
            error_feedback=error_feedback,
            grad_scaler=grad_scaler,
            monitor=monitor,
        )
        super().__init__(policy)
        if group is not None and not arguments.groups(group, most=2):
            raise ValueError("this rank is outside group; pass the group that DDP was given")
        self._copied_from: tuple[int, int] | None = None  # (rank, world_size) of a used original
        self._begin(group)

    def _begin(self, group: Group) -> None:
        _torch.ddp.record_hooked_models()
        self._parameters = Parameters()
        self._steps = Steps(self._reducer, self._parameters.arrived)
        self._accumulation = Accumulation(self._steps.before_gradients)
        self._unbind(group)

    def _unbind(self, group: Group) -> None:
        """Forget the model and its ranks."""
        self._chosen_group = group
        self._model: weakref.ref[DistributedDataParallel] | None = None
        self._guard: Guard | None = None
        self._tensor_parallel: list[dist.ProcessGroup] = []
        self._groups: list[dist.ProcessGroup] = []  # outermost first
        self._device: torch.device | None = None  # of the gradients
        self._models_group: dist.ProcessGroup | None = None  # the model's, when `_groups` was set
        self._unchecked = True  # whether ranks have yet to compare their options
        self._disagreement: Exception | None = None
        self._latest: Work | None = None  # the latest bucket of this pass
        self._peaks: list[Tensor] = []  # the largest magnitude in each bucket of this pass

    def __getstate__(self) -> dict[str, Any]:
        """Let a DDP model be copied or pickled. As with any hook, the copy runs none."""
        used_as = self._rank_in_job() if self._groups else self._copied_from
        return {**super().__getstate__(), "used_as": used_as}

    def _unpickled(self, placements: dict[str, Placement], fields: Mapping[str, Any]) -> None:
        self._copied_from = fields["used_as"]
        self._begin(None)
        self._parameters.accept(placements)

    @never_compiled
    def set_format(
        self,
        format: Formats,
        *,
        gather_format: str | Format | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Send the next steps as `format`. Every rank calls it, between the same two steps.

        Options that are left out stay as they were, and residuals go into the next step. "fp32"
        with no option turns all compression off, overrides too, until the next call. A schedule
        counts from the run's step 0. The change is saved with the state.

        Raises:
            TypeError: an option has the wrong type.
            ValueError: a format hides NaN or Inf, a pattern matches no parameter, or the ranks
                disagree. Nothing is changed.
            RuntimeError: it is called during backward.
        """
        self._set_format(format, gather_format=gather_format, overrides=overrides)

    def _check_policy(self, policy: Policy) -> None:
        if self._groups and self._device:  # or else the first bucket makes both checks
            lane_of(self._groups, self._device).run(lambda lane: self._agree(lane, policy))
            self._parameters.check_matches(policy)

    def _loaded(self) -> None:
        super()._loaded()
        if self._policy.last_change:  # ranks that loaded different steps could mix formats
            self._unchecked = True

    def attach(self, model: DistributedDataParallel) -> None:
        """For `compress_ddp` alone: take the model's ranks, and check that they agree."""
        self._bind(model)
        lane = self._lane(next(p for p in model.parameters() if p.requires_grad))
        lane.run(lambda lane: self._route(lane).connect())
        self._parameters.check_matches(self._policy)
        self._unchecked = True  # some ranks may yet load a state, and all must then compare again
        self._watch(model)

    @never_compiled
    def check_parameters(self, model: DistributedDataParallel, inputs: object) -> None:
        """For DDP alone, as a hook before each forward pass."""
        if self._guard and torch.is_grad_enabled():
            self._accumulation.syncs = model.require_backward_grad_sync
            self._guard.check(model, self._parameters.arrived())

    def reduce_bucket(self, bucket: Any) -> Future[Tensor]:
        """For `allreduce_hook` alone."""
        # Under optimize_ddp="python_reducer", a bucket is one gradient and its parameter.
        alone = isinstance(bucket, tuple)
        gradient, *parameters = bucket if alone else (bucket.buffer(), *bucket.parameters())
        model = self._bound_model(parameters[0])
        last = not alone and bucket.is_last()
        place = "alone" if alone else f"number {bucket.index()}{', the last' if last else ''}"
        flat = gradient
        if (alone or gradient.requires_grad) and not gradient.is_sparse:  # a bucket is flat
            flat = gradient.detach().contiguous().view(-1)
        work = self._start(model, flat, parameters, place, alone)
        if alone:  # that reducer ignores the future, and expects the gradient to change in place
            work.wait()
            if not gradient.is_sparse:
                gradient.detach().copy_(flat.view(gradient.shape))

        if last:
            self._parameters.check_all_arrived()
        if not _torch.autograd.in_backward():  # Join calls hooks outside backward
            if last:
                self._end_pass()
                self._steps.go_to(self._reducer.step + 1)  # as the other ranks' optimizers do
        elif last or alone or model is None or model.skip_all_reduce_unused_params:
            _torch.autograd.after_backward(self._end_pass)
        return _torch.c10d.future_for_cpp(work)

    def _bound_model(self, parameter: Tensor) -> DistributedDataParallel | None:
        """Return the model, if it can be found, and follow any change of its process group."""
        if self._copied_from:
            raise RuntimeError("a copied HookState has no process group; use state_dict() instead")
        if self._model and self._model() is None:  # a trainer may wrap its model anew for each run
            self._unbind(self._chosen_group)
        if not self._groups and not self._look_for_model(parameter):
            if self._chosen_group is None:
                raise RuntimeError(
                    "qcomm cannot tell which DistributedDataParallel this HookState serves, and so "
                    "which ranks to average over; pass it group=, or use compress_ddp"
                )
            self._groups = arguments.groups(self._chosen_group, most=2)
        model = self._model() if self._model else None
        if model is not None and model.process_group is not self._models_group:
            self._take_ranks(model)
        return model

    def _look_for_model(self, parameter: Tensor | None) -> bool:
        model = find_model(self, parameter)
        if model is not None:
            self._bind(model)
            self._watch(model)
        return model is not None

    def _bind(self, model: DistributedDataParallel) -> None:
        self._take_ranks(model)
        self._parameters.learn(model)
        self._model = weakref.ref(model)
        self._tensor_parallel = overflow.levels_of(_torch.ddp.tensor_parallel_meshes(model))

    def _watch(self, model: DistributedDataParallel) -> None:
        self._guard = Guard(model)
        weakref.finalize(model, _call_if_alive, weakref.WeakMethod(self._accumulation.close))
        model.register_forward_pre_hook(self.check_parameters)

    def _take_ranks(self, model: DistributedDataParallel) -> None:
        chosen = self._chosen_group
        groups = arguments.groups(model.process_group if chosen is None else chosen, most=2)
        levels = [dist.get_process_group_ranks(level) for level in groups]
        ranks = set(dist.get_process_group_ranks(model.process_group))
        if math.prod(map(len, levels)) != len(ranks) or not all(map(ranks.issuperset, levels)):
            raise ValueError(
                f"group={chosen} does not hold the model's ranks {sorted(ranks)}; leave it out, or "
                "pass a mesh of those ranks"
            )
        self._groups, self._models_group, self._unchecked = groups, model.process_group, True

    def _lane(self, tensor: Tensor) -> Lane:
        backends.resolve(tensor)  # an unusable backend raises here, on the caller's thread
        self._device = self._device or tensor.device
        return lane_of(self._groups, tensor.device)

    def _route(self, lane: Lane) -> Route:
        if self._unchecked:
            self._agree(lane, self._policy)
            self._unchecked = False
            one_node.say_once(lane.route.size, lane.is_on_one_node)
        return lane.route

    def _agree(self, lane: Lane, policy: Policy) -> None:
        settings = {"operation": "the DDP hook", **policy.settings(self.step)}
        agreement.check(lane.links, settings)

    def _start(
        self,
        model: DistributedDataParallel | None,
        gradient: Tensor,
        parameters: Sequence[Tensor],
        place: str,
        alone: bool,
    ) -> Work:
        """Average a flat or sparse gradient over the ranks, in place."""
        reducer, lane, has_data = self._reducer, self._lane(gradient), _torch.autograd.in_backward()
        if self._unchecked:
            self._parameters.check_matches(self._policy)
        if not reducer.in_pass:
            self._steps.before_gradients()
            if model is not None and _torch.ddp.has_met_join(model):
                self._follow_ranks_with_data(lane, has_data)
            reducer.begin_pass(gradient.device)
        counts_ranks = model is not None and _torch.ddp.divides_by_ranks_with_data(model)
        policy, earlier = self._policy.at(reducer.step), None
        if not gradient.is_sparse:
            segments, names = self._parameters.segments(parameters, policy, is_row_major=alone)
            if names and reducer.residuals:
                reducer.residuals.rename(names)
            earlier = self._accumulation.take(parameters, gradient, alone) if has_data else None
        settings = {"DDP's bucket (see bucket_cap_mb and skip_all_reduce_unused_params)": place}

        def reduce(lane: Lane) -> None:
            route = self._route(lane)
            ranks = _over_ranks(sum, has_data, lane) if counts_ranks else route.size
            if gradient.is_sparse:  # sparse gradients are small already, and are sent exactly
                gradient.div_(ranks)
                for link in lane.links:
                    dist.all_reduce(gradient, dist.ReduceOp.SUM, link.group)
            else:
                held = Earlier(earlier, abstains=counts_ranks and not has_data)
                reduction = Reduction(
                    segments,
                    float(ranks),
                    settings,
                    policy=policy,
                    earlier=held,
                    run_alone=lane.run_alone,
                )
                reducer.all_reduce(route, gradient, reduction)
            if reducer.residuals:
                self._peaks.append(overflow.peak(gradient))

        def job(lane: Lane) -> None:
            if self._disagreement:  # the other ranks may have no more buckets to meet this one
                raise self._disagreement
            try:
                reduce(lane)
            except agreement.Disagreement as error:
                self._disagreement = error
                raise

        label = JobLabel("all_reduce", gradient, "the DDP hook")
        inputs = [] if earlier is None else [earlier]
        self._latest = lane.start(job, [gradient], *inputs, bare=True, overlaps=True, label=label)
        return self._latest

    def _follow_ranks_with_data(self, lane: Lane, has_data: bool) -> None:
        """Under `Join`, a rank that has run out of data runs no optimizer to count the steps by."""

        def highest(_: Lane) -> int:
            self._route(lane)
            return _over_ranks(max, self._reducer.step if has_data else -1, lane)

        step = lane.run(highest)
        if step != self._reducer.step:
            self._steps.go_to(step)

    def _end_pass(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        latest.wait()  # a disagreement is raised here, since DDP would make it a RuntimeError
        peaks, self._peaks = self._peaks, []
        overflowed = None
        if peaks:  # data-parallel ranks hold the same averages, so they need not compare
            device = peaks[0].device
            for each in {peak.device for peak in peaks if peak.is_cuda}:
                lane_of(self._groups, each).join()  # the latest bucket may have overtaken another
            highest = torch.stack([peak.to(device) for peak in peaks]).amax()
            overflowed = overflow.on_any_rank(~(highest < math.inf), self._tensor_parallel)
        self._reducer.end_pass(overflowed)
        self._accumulation.syncs = False
        # DDP writes the gradients in a callback that is queued by now, and so runs before ours.
        if _torch.autograd.in_backward():
            _torch.autograd.after_backward(self._steps.after_pass)

    def _rank_in_job(self) -> tuple[int, int]:
        return self._copied_from or super()._rank_in_job()

    def _placements(self) -> Mapping[str, Placement]:
        return {**self._parameters.awaited, **self._parameters.placements}

    def _prepare_to_load(self) -> None:
        if not self._groups and not self._copied_from:
            self._look_for_model(None)

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        groups = self._groups or arguments.groups(self._chosen_group, most=2)
        shape, rank = [level.size() for level in groups], 0
        for level in groups:
            rank = rank * level.size() + level.rank()
        return migrations.read_version_1(state_dict, shape, rank, {}, lambda _: math.prod(shape))

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        saved: dict[str, Placement] = {}
        for record in records:
            checkpoint.check_pieces(record)
            saved |= record.placements
        names = self._parameters.accept(saved)
        pieces: dict[str, list[Piece]] = {}
        for record in records:
            for name, some in record.pieces.items():
                pieces.setdefault(names.get(name, name), []).extend(some)
        return pieces

    def _first_rank(self, name: str) -> int:
        groups = [self._models_group] if self._models_group else self._groups
        return min(dist.get_process_group_ranks(groups[0])) if groups else 0


def _over_ranks(combine: Callable[[list[int]], int], ours: int, lane: Lane) -> int:
    """Combine a number from every rank. A GPU's host waits, as it does in DDP's own `Join`."""
    for link in lane.links:
        ours = combine(link.gather_ints(ours))
    return int(ours)


def _call_if_alive(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if alive := method():
        alive()


@never_compiled
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    """A DDP communication hook that averages gradients, quantizing each parameter by itself.

    Pass it to `register_comm_hook` with a `HookState`, or let `compress_ddp` do both.

    Returns:
        A future of the averaged bucket. Errors in sending it come out of `backward()`.

    Raises:
        TypeError: `state` is not a `HookState`.
    """
    if not isinstance(state, HookState):
        raise TypeError(f"state must be a qcomm.HookState, not {state!r}; pass HookState()")
    return state.reduce_bucket(bucket)


def compress_ddp(
    model: torch.nn.Module,
    format: Formats | None = None,
    *,
    gather_format: str | Format | None = None,
    overrides: Overrides | None = None,
    start_step: int = 0,
    group: Group = None,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> HookState:
    """Send a DDP model's gradients as `format`. Call it on every rank, before the first step.

    Args:
        model: a `DistributedDataParallel`, or TorchRec's `DistributedModelParallel` for its dense
            part. Either may be compiled.
        format: a format, or a schedule of them by first optimizer step, such as
            `{0: "rot8", 100: "rot4"}`. By default, "rot5" after a warm-up in "rot8".
        gather_format: the format of the averaged gradients on their way back; by default `format`.
        overrides: other formats for some parameters, both ways, such as `{"*.bias": "fp32"}`. Keys
            are shell patterns of names, and the first that matches wins.
        start_step: send this many optimizer steps uncompressed first.
        group: a 2-D `DeviceMesh` of the model's ranks, [nodes, ranks in a node], to say which
            ranks share a node. By default, qcomm finds that out.
        error_feedback: add what quantization lost in each step to the next. The ranks of a node
            keep a little over four bytes for each parameter between them.
        grad_scaler: the scaler, if there is one, so that residuals follow its scale and its skips.
        monitor: a `Monitor`, to record the error of what is sent.

    Returns:
        The hook's state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not wrapped in DDP, or an option has the wrong type.
        ValueError: a format hides NaN or Inf, a schedule lacks step 0, a pattern matches no
            parameter, `group` does not hold the model's ranks, the ranks disagree, or DDP delays
            every parameter.
        RuntimeError: the model already has a communication hook.
    """
    ddp = _wrapper_of(model)
    state = HookState(
        format,
        group,
        gather_format=gather_format,
        overrides=overrides,
        start_step=start_step,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        monitor=monitor,
    )
    _check_takes_hook(ddp)
    state.attach(ddp)
    ddp.register_comm_hook(state, allreduce_hook)
    return state


def _wrapper_of(model: Any) -> DistributedDataParallel:
    model = _torch.modules.uncompiled(model)
    if _torch.ddp.is_torchrecs(model):
        model = _torch.ddp.torchrecs_wrapper(model)
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(
                "model is a DistributedModelParallel whose dense part is not wrapped in DDP; call "
                "model.init_data_parallel() first, or if it has none, use qcomm.compress()"
            )
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"model is a {type(model).__name__}; wrap it in DistributedDataParallel first. If a "
            "trainer wraps it, do not, since it would send the gradients twice; use "
            "qcomm.integrations.transformers.compress_trainer, "
            "qcomm.integrations.accelerate.compress_prepared or "
            "qcomm.integrations.lightning.CompressionCallback. For fully_shard, use compress_fsdp, "
            "and for DeepSpeed, qcomm.integrations.deepspeed.compress_engine"
        )
    return model


def _check_takes_hook(model: DistributedDataParallel) -> None:
    delayed = len(_torch.ddp.delayed_parameters(model))
    if delayed and not hasattr(model, "reducer"):
        raise ValueError(
            "model has all its parameters in delay_all_reduce_named_params, which DDP sends past "
            "any hook; wrap it without that option"
        )
    if hook := _torch.ddp.hook_name(model):
        raise RuntimeError(
            f"model already has a communication hook ({hook}), and DDP takes only one; compress it "
            "once, and use torch.autocast in place of mixed_precision="
        )
    if delayed:
        warnings.warn(
            f"qcomm cannot compress the {delayed} parameters in delay_all_reduce_named_params, "
            "since DDP sends them past any hook",
            RuntimeWarning,
            stacklevel=3,
        )

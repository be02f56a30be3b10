"""`compress_fsdp`: put qcomm's collectives into a sharded model, and keep its state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm import _torch
from qcomm._torch.compiler import never_compiled
from qcomm._torch.fsdp import ShardedGroup
from qcomm.integrations import fsdp_weights
from qcomm.integrations.fsdp_collectives import (
    Context,
    ReduceScatter,
    ReplicaGroup,
    warn_of_replacing,
)
from qcomm.integrations.fsdp_passes import Passes
from qcomm.integrations.fsdp_weights import Place
from qcomm.metrics.monitor import Monitor
from qcomm.training import checkpoint, migrations
from qcomm.training.checkpoint import Record
from qcomm.training.placement import Placement
from qcomm.training.policy import Formats, Overrides, Policy, aliases
from qcomm.training.residuals import Piece
from qcomm.training.state import HookedState
from qcomm.training.steps import Steps


class FSDPState(HookedState):
    """What `compress_fsdp` returns, and the only way to get one.

    Its counters cover the whole step: the weights' all-gathers, and the gradients.
    """

    _kind = "FSDP2"

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[ShardedGroup],
        policy: Policy,
        weight_copy: Place | None,
    ) -> None:
        super().__init__(policy)
        for group in groups:
            group.module.reshard()  # after a forward pass, it may hold its unsharded parameters
        names: dict[Tensor, str] = {p: name for name, p in _torch.modules.named_parameters(model)}
        names_by_group = {group: _names_in(group, names) for group in groups}
        reducer = self._reducer
        self._steps = Steps(reducer, lambda: [p for g in groups for p in g.sharded_parameters])
        settings = {
            "operation": "compress_fsdp",
            "sharded modules": len(groups),
            "length": sum(parameter.numel() for parameter in names),
            "weight_copy": str(weight_copy),
        }
        by_name = {names[parameter]: each for parameter, each in aliases(model).items()}
        context = Context(policy, reducer, self._steps, by_name, groups, settings)
        for kind in {type(group.collectives[0]) for group in groups}:
            warn_of_replacing(kind, stacklevel=3)

        self._context: Context | None = context
        self._known = {name: Placement.whole(parameter.shape) for parameter, name in names.items()}
        self._scatters: dict[str, ReduceScatter] = {}  # by parameter
        passes = Passes(reducer, self._steps, model, groups)
        for group, own in names_by_group.items():
            self._known |= zip(own, _placements(group), strict=True)
            scatter = ReduceScatter(context, group, own)
            self._scatters |= dict.fromkeys(own, scatter)
            group.set_reduce_scatter(scatter)
            group.before_reducing(functools.partial(passes.begin, scatter))
            group.after_last_backward(functools.partial(passes.finish, scatter))
            if group.replicas > 1:
                group.replace_replica_group(functools.partial(ReplicaGroup, scatter=scatter))
        fsdp_weights.install(context, groups, weight_copy)

    def _unpickled(self, placements: dict[str, Placement], fields: Mapping[str, Any]) -> None:
        """A copy serves no model, since FSDP's modules cannot be copied."""
        self._context, self._known, self._scatters = None, placements, {}
        self._steps = Steps(self._reducer, tuple)

    @never_compiled
    def set_format(
        self,
        format: Formats,
        *,
        overrides: Overrides | None = None,
    ) -> None:
        """Send the next steps as `format`. Every rank calls it, between the same two steps.

        Options that are left out stay as they were, and residuals go into the next step. "fp32"
        with no option turns all quantization off until the next call. A schedule counts from the
        run's step 0. The change is saved with the state.

        Raises:
            TypeError: an option has the wrong type.
            ValueError: a format hides NaN or Inf, a pattern matches no parameter, or the ranks
                disagree. Nothing is changed.
            RuntimeError: it is called during backward, or on a state that serves no model.
        """
        self._set_format(format, overrides=overrides)
        self._apply_policy()

    def _check_policy(self, policy: Policy) -> None:
        scatters = set(self._scatters.values())
        if not self._context or any(each.sharded.collectives[0] is not each for each in scatters):
            raise RuntimeError(
                "this FSDPState is a copy, or its collectives were replaced; call set_format on "
                "what the last compress_fsdp returned"
            )
        self._context.check(policy)

    def _loaded(self) -> None:
        super()._loaded()
        self._apply_policy()
        if self._context and self._policy.last_change:
            self._context.check_later()  # ranks that loaded different steps could mix formats

    def _apply_policy(self) -> None:
        if self._context:
            self._context.policy = self._policy

    def _placements(self) -> Mapping[str, Placement]:
        return self._known

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        def divisor(name: str) -> float:
            return self._scatters[name].divisors()[0] if name in self._scatters else 1

        shape = list(next(iter(self._scatters.values())).sharded.mesh.shape)
        return migrations.read_version_1(state_dict, shape, dist.get_rank(), self._known, divisor)

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        return checkpoint.pieces_for(records, self._known)

    def _first_rank(self, name: str) -> int:
        return int(self._scatters[name].sharded.mesh.mesh.min())


def compress_fsdp(
    model: nn.Module,
    format: Formats | None = None,
    *,
    weight_copy: Place | None = "auto",
    overrides: Overrides | None = None,
    start_step: int = 0,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> FSDPState:
    """Send the gradients of `model`'s `fully_shard` modules as `format`, and weights losslessly.

    Call it on every rank, after the last `fully_shard` and before the first step. A later call
    replaces it.

    Args:
        format: a format, or a schedule of them by first optimizer step, such as
            `{0: "rot8", 100: "rot4"}`. By default, "rot5" after a warm-up in "rot8".
        weight_copy: where each node keeps the copy of the weights that lets only their changes
            cross: "device", "host", or None for no copy. "auto" keeps none in a GPU's memory.
        overrides: other formats for some gradients, such as `{"*.bias": "fp32"}`. Keys are shell
            patterns of names, and the first that matches wins.
        start_step: send this many optimizer steps uncompressed first.
        error_feedback: add what quantization lost in each step to the next. The ranks of a node
            keep four bytes for each parameter of the whole model between them; on one node, each
            rank does.
        grad_scaler: the scaler, if there is one, so that residuals follow its scale and its skips.
        monitor: a `Monitor`, to record the error of the gradients sent.

    Returns:
        The state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not a module, or an option has the wrong type.
        ValueError: nothing in `model` is sharded, a format hides NaN or Inf, a schedule lacks step
            0, a pattern matches no parameter, `weight_copy` is unknown, `model` splits modules
            that were sharded together, or the ranks disagree.
    """
    policy = Policy.of(
        format,
        overrides=overrides,
        start_step=start_step,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        monitor=monitor,
    )
    fsdp_weights.check_place(weight_copy)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    groups = _torch.fsdp.sharded_groups(model)
    if not groups:
        raise ValueError(
            f"model ({type(model).__name__}) has no sharded parameters; call fully_shard first, or "
            "for DeepSpeed use qcomm.integrations.deepspeed.compress_engine"
        )
    return FSDPState(model, groups, policy, weight_copy)


def _names_in(group: ShardedGroup, names: Mapping[Tensor, str]) -> list[str]:
    if not all(parameter in names for parameter in group.parameters):
        raise ValueError(
            f"model holds only some of the modules that {type(group.module).__name__} was sharded "
            "with; pass a module that holds them all"
        )
    return [names[parameter] for parameter in group.parameters]


def _placements(group: ShardedGroup) -> list[Placement]:
    data_parallel = set(group.mesh.mesh.flatten().tolist())

    @functools.cache
    def part(mesh: Any) -> list[list[int]]:
        return [
            [level.rank(), level.size()]
            for level in mesh.get_all_groups()
            if not data_parallel.issuperset(dist.get_process_group_ranks(level))
        ]

    return [
        Placement(
            shape=list(parameter.shape),
            local_shape=list(cut.whole),
            part=part(parameter.device_mesh),
            dim=cut.dim,
            shards=group.shards,
            shard=group.shard,
            is_replicated=group.replicas > 1,
        )
        for parameter, cut in zip(group.parameters, group.cuts, strict=True)
    ]

"""`compress_fsdp`: put qcomm's collectives into a sharded model, and keep its state."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm import _torch
from qcomm._torch.fsdp import ShardedGroup
from qcomm.distributed.api import never_compiled
from qcomm.formats import Format
from qcomm.integrations.fsdp_collectives import Gradients, Replicas
from qcomm.integrations.fsdp_meshes import Meshes
from qcomm.integrations.fsdp_passes import Passes
from qcomm.metrics.monitor import Monitor
from qcomm.training import checkpoint, placement
from qcomm.training.checkpoint import Record
from qcomm.training.feedback import Piece
from qcomm.training.gradients import Reducer
from qcomm.training.hook_state import GradientState, new_reducer
from qcomm.training.placement import Placement
from qcomm.training.policy import Formats, Overrides, Policy, spellings
from qcomm.training.steps import Steps


class FSDPState(GradientState):
    """What `compress_fsdp` returns, and the only way to get one.

    From when it has a `param_format`, its counters cover the parameters' all-gathers too.
    """

    _kind = "FSDP2"

    def __init__(
        self,
        reducer: Reducer,
        steps: Steps,
        placements: Mapping[str, Placement],
        gradients: Mapping[str, Gradients],
        meshes: Meshes,
    ) -> None:
        self._reducer, self._known, self._gradients = reducer, placements, gradients
        self._steps, self._built = steps, meshes.policy
        self._meshes: Meshes | None = meshes

    def __getstate__(self) -> dict[str, Any]:
        """FSDP's modules cannot be copied."""
        fields = {k: v for k, v in vars(self).items() if k not in ("_steps", "_built")}
        return {**fields, "_gradients": {}, "_meshes": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _steps=Steps(fields["_reducer"], tuple))

    @never_compiled
    def set_format(
        self,
        format: Formats,
        *,
        param_format: str | Format | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Send the next steps as `format`. Every rank calls it, between the same two steps.

        Options that are left out stay as they were, and residuals go into the next step. "fp32"
        with no option turns all compression off, of parameters too, until the next call. A schedule
        counts from the run's step 0. The change is saved with the state.

        Raises:
            TypeError: an option has the wrong type.
            ValueError: a format hides NaN or Inf, `param_format` is stochastic, a pattern matches
                no parameter, or the ranks disagree. Nothing is changed.
            RuntimeError: it is called during backward, or on a state that serves no model.
        """
        meshes, modules = self._meshes, dict.fromkeys(self._gradients.values())
        if meshes is None or any(each.sharded.collectives[0] is not each for each in modules):
            raise RuntimeError(
                "this FSDPState is a copy, or its collectives were replaced; call set_format on "
                "what the last compress_fsdp returned"
            )
        meshes.adopt(self._asked_for(format, param_format=param_format, overrides=overrides))
        self._formats = meshes.policy.changes_from(self._built)
        self._gather_parameters()

    def _loaded(self) -> None:
        super()._loaded()
        if self._meshes:
            self._meshes.restore(self._in_force())
            self._gather_parameters()

    def _gather_parameters(self) -> None:
        for each in dict.fromkeys(self._gradients.values()):
            each.gather_parameters()

    def _placements(self) -> Mapping[str, Placement]:
        return self._known

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        def divisor(name: str) -> float:
            return self._gradients[name].divisors()[0] if name in self._gradients else 1

        layout = list(next(iter(self._gradients.values())).sharded.mesh.shape)
        return checkpoint.read_version_1(state_dict, layout, dist.get_rank(), self._known, divisor)

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        pieces: dict[str, list[Piece]] = {}
        for record in records:
            placement.check_same_model(record.placements, self._known)
            checkpoint.check_pieces(record)
            for name, some in record.pieces.items():
                moved = placement.moved(some, record.placements[name], self._known[name])
                pieces.setdefault(name, []).extend(moved)
        return pieces

    def _first_rank(self, name: str) -> int:
        return int(self._gradients[name].sharded.mesh.mesh.min())


def compress_fsdp(
    model: nn.Module,
    format: Formats | None = None,
    *,
    param_format: str | Format | None = None,
    overrides: Overrides | None = None,
    start_step: int = 0,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> FSDPState:
    """Send the gradients of every `fully_shard` module in `model` as `format`.

    Call it on every rank, after the last `fully_shard` and before the first step. A later call
    replaces it.

    Args:
        format: a format, or a schedule of them by first optimiser step, such as
            `{0: "rot8", 100: "rot4"}`. By default, "rot5" after a warm-up in "rot8".
        param_format: also send parameters in this format. The model then computes with rounded
            weights, while the optimiser keeps exact ones.
        overrides: other formats for some gradients, such as `{"*.bias": "fp32"}`. Keys are shell
            patterns of names, and the first that matches wins. One that is "bf16", "fp16" or "fp32"
            also replaces a narrower `param_format`.
        start_step: send this many optimiser steps uncompressed first.
        error_feedback: add what rounding lost in each step to the next. The ranks of a node keep
            four bytes for each parameter of the whole model between them; on one node, each does.
        grad_scaler: the scaler, if there is one, so that residuals follow its scale and its skips.
        monitor: a `Monitor`, to record the error of the gradients sent.

    Returns:
        The state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not a module, or an option has the wrong type.
        ValueError: nothing in `model` is sharded, a format hides NaN or Inf, a schedule lacks step
            0, `param_format` is stochastic, a pattern matches no parameter, `model` splits modules
            that were sharded together, or the ranks disagree.
        NotImplementedError: a module shards its parameters over several meshes.
    """
    policy = Policy.of(format, start_step, param_format=param_format, overrides=overrides)
    reducer = new_reducer(error_feedback, grad_scaler, monitor)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    groups = _torch.fsdp.sharded_groups(model)
    if not groups:
        raise ValueError(
            f"model ({type(model).__name__}) has no sharded parameters; call fully_shard first"
        )

    for group in groups:
        group.module.reshard()  # after a forward pass, it may hold its unsharded parameters
    names: dict[Tensor, str] = {p: name for name, p in _torch.modules.named_parameters(model)}
    own_names = {group: _names_in(group, names) for group in groups}
    settings = {
        "operation": "compress_fsdp",
        "error_feedback": error_feedback,
        "sharded modules": len(groups),
        "length": sum(parameter.numel() for parameter in names),
    }
    spelt = {names[parameter]: each for parameter, each in spellings(model).items()}
    steps = Steps(reducer, lambda: [p for group in groups for p in group.sharded_parameters])
    meshes = Meshes(reducer, steps, policy, spelt, groups, settings)
    _warn_of_custom_collectives(groups, with_all_gather=policy.param_fmt is not None)

    placements = {name: Placement.whole(parameter.shape) for parameter, name in names.items()}
    by_name: dict[str, Gradients] = {}
    passes = Passes(reducer, steps, model, groups)
    for group, own in own_names.items():
        placements |= zip(own, _placements(group), strict=True)
        gradients = Gradients(meshes, group, own)
        by_name |= dict.fromkeys(own, gradients)
        group.module.set_custom_reduce_scatter(gradients)
        group.before_reducing(functools.partial(passes.begin, gradients))
        group.after_last_backward(functools.partial(passes.finish, gradients))
        if group.replicas > 1:
            group.replace_replica_group(functools.partial(Replicas, gradients=gradients))
        gradients.gather_parameters()
    return FSDPState(reducer, steps, placements, by_name, meshes)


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


def _warn_of_custom_collectives(groups: Sequence[ShardedGroup], with_all_gather: bool) -> None:
    replaced = {type(each) for group in groups for each in group.collectives[: 1 + with_all_gather]}
    for kind in replaced:
        if not kind.__module__.startswith(("torch.", "qcomm.")):
            warnings.warn(
                f"compress_fsdp replaces the model's custom collective {kind.__name__}, which no "
                "longer runs",
                RuntimeWarning,
                stacklevel=3,
            )

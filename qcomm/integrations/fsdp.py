"""`compress_fsdp`: put qcomm's collectives into a sharded model, and keep its state."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm import _torch, _torch_fsdp
from qcomm._torch_fsdp import ShardedGroup
from qcomm.collectives import arguments
from qcomm.collectives.feedback import Piece
from qcomm.collectives.reducer import Reducer
from qcomm.formats import Format
from qcomm.integrations import checkpoint, placement
from qcomm.integrations.checkpoint import Record
from qcomm.integrations.fsdp_collectives import AllGather, Gradients, Replicas, Routes
from qcomm.integrations.fsdp_steps import Steps
from qcomm.integrations.placement import Placement
from qcomm.integrations.state import State, new_reducer
from qcomm.metrics.monitor import Monitor


class FSDPState(State):
    """What `compress_fsdp` returns, and the only way to get one.

    With `param_format`, its counters cover the parameters' all-gathers too.
    """

    _kind = "FSDP2"

    def __init__(
        self,
        reducer: Reducer,
        placements: Mapping[str, Placement],
        gradients: Mapping[str, Gradients],
    ) -> None:
        self._reducer, self._known, self._gradients = reducer, placements, gradients

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_gradients": {}}  # FSDP's modules cannot be copied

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
    format: str | Format,
    *,
    param_format: str | Format | None = None,
    error_feedback: bool = False,
    grad_scaler: torch.amp.GradScaler | None = None,
    monitor: Monitor | None = None,
) -> FSDPState:
    """Send the gradients of every `fully_shard` module in `model` as `format`.

    Call it on every rank, after the last `fully_shard` and before the first step. A later call
    replaces it.

    Args:
        param_format: also send parameters in this format. The model then computes with rounded
            weights, while the optimiser keeps exact ones.
        error_feedback: add what rounding lost in each step to the next. The ranks of a node keep
            four bytes for each parameter of the whole model between them; on one node, each does.
        grad_scaler: the scaler, if there is one, so that residuals follow its scale and its skips.
        monitor: a `Monitor`, to record the error of the gradients sent.

    Returns:
        The state, which counts bytes and goes into checkpoints.

    Raises:
        TypeError: `model` is not a module, or an option has the wrong type.
        ValueError: nothing in `model` is sharded, a format hides NaN or Inf, `param_format` is
            stochastic, `model` splits modules that were sharded together, or the ranks disagree.
        NotImplementedError: a module shards its parameters over several meshes.
    """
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
    groups = _torch_fsdp.sharded_groups(model)
    if not groups:
        raise ValueError(
            f"model ({type(model).__name__}) has no sharded parameters; call fully_shard first"
        )

    for group in groups:
        group.module.reshard()  # after a forward pass, it may hold its unsharded parameters
    names: dict[Tensor, str] = {p: name for name, p in _torch.named_parameters(model)}
    own_names = {group: _names_in(group, names) for group in groups}
    settings = {
        "operation": "compress_fsdp",
        "format": fmt,
        "param_format": param_fmt,
        "error_feedback": error_feedback,
        "sharded modules": len(groups),
        "length": sum(parameter.numel() for parameter in names),
    }
    devices = {group.mesh: group.device for group in groups}
    routes = {mesh: Routes(mesh, device, settings) for mesh, device in devices.items()}
    _warn_of_custom_collectives(groups, with_all_gather=param_fmt is not None)

    placements = {name: Placement.whole(parameter.shape) for parameter, name in names.items()}
    by_name: dict[str, Gradients] = {}
    steps = Steps(reducer, model, groups)
    for group, own in own_names.items():
        placements |= zip(own, _placements(group), strict=True)
        gradients = Gradients(reducer, routes[group.mesh], group, own, fmt)
        by_name |= dict.fromkeys(own, gradients)
        group.module.set_custom_reduce_scatter(gradients)
        group.before_reducing(functools.partial(steps.begin, gradients))
        group.after_last_backward(functools.partial(steps.finish, gradients))
        if group.replicas > 1:
            group.replace_replica_group(functools.partial(Replicas, gradients=gradients))
        if param_fmt:
            all_gather = AllGather(reducer, routes[group.mesh], group, own, param_fmt)
            group.module.set_custom_all_gather(all_gather)
        elif isinstance(group.collectives[1], AllGather):  # from an earlier call
            group.use_torchs_all_gather()
    return FSDPState(reducer, placements, by_name)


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

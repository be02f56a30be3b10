"""Compress FSDP2's gradient reduce-scatter and, if asked, its parameter all-gather.

FSDP runs both on streams of its own, so they finish on whichever stream is current.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qcomm.collectives import agreement, arguments, moves, reductions
from qcomm.collectives.link import Link, all_gather_single
from qcomm.collectives.operation import Operation, Work, aside
from qcomm.formats import Format
from qcomm.integrations.state import State, named_parameters
from qcomm.metrics.monitor import Monitor


class FSDPState(State):
    """What `compress_fsdp` returns."""

    _kind = "FSDP2"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._scatters: list[_ReduceScatter] = []
        self._reduced: set[_ReduceScatter] = set()  # in this step

    def _end_step(self) -> None:
        self._reduced.clear()
        if self._monitor:
            self._monitor._end_step()


class _Comm:
    def __init__(self, state: FSDPState) -> None:
        self._state = state

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _ReduceScatter(_Comm):
    def __init__(self, state: FSDPState, sharded: Any, names: dict[Tensor, str]) -> None:
        super().__init__(state)
        self._parameters = {names[each.sharded_param]: each for each in sharded.fsdp_params}
        self._widths: dict[str, int] = {}
        if state._residuals or state._monitor:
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
        state, widths = self._state, self._widths
        link = Link(group, state._traffic)
        if op == dist.ReduceOp.PREMUL_SUM:
            divisor = 1 / float(op.__getstate__()[1])
        else:
            divisor = float(link.world if arguments.averages(op) else 1)
        if (state._residuals or state._monitor) and sum(widths.values()) != output_tensor.numel():
            raise RuntimeError(
                f"torch {torch.__version__} lays out FSDP's gradients in a way that qcomm does not "
                "know; upgrade qcomm, or drop error_feedback and monitor"
            )
        if self in state._reduced:  # some module took no part in the step before
            state._end_step()

        feedback = state._feedback(widths, link.world, [], divisor, input_tensor.device)
        with state._counting(widths):
            slices = reductions.reduce_scatter(
                link, output_tensor, input_tensor, state._fmt, divisor, feedback,
                state._observer(widths),
            )  # fmt: skip
            Operation(slices, output_tensor).finish()
        state._reduced.add(self)
        if len(state._reduced) >= len(state._scatters):
            state._end_step()


class _AllGather(_Comm):
    def __init__(self, state: FSDPState, fmt: Format) -> None:
        super().__init__(state)
        self._fmt = fmt

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        link = Link(group, self._state._traffic)
        if not input_tensor.is_floating_point() or input_tensor.element_size() == 1:
            # Parameters of several dtypes come as raw bytes, which must arrive as they are.
            link.traffic.sent += (link.world - 1) * input_tensor.nbytes
            link.traffic.plain += (link.world - 1) * input_tensor.nbytes
            return all_gather_single(output_tensor, input_tensor, group, async_op)
        slices = moves.all_gather(link, output_tensor, input_tensor, self._fmt)
        operation = Operation(slices, output_tensor)
        if not async_op:
            operation.finish()
            return None
        with aside(output_tensor):
            return Work(operation)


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
        error_feedback: add what rounding lost in each step to the next. This keeps four bytes for
            each parameter of the whole model on every rank, unsharded.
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
    for mesh, device in {group.mesh_info.mesh: group.device for group in groups}.items():
        agreement.check_all(mesh.get_all_groups(), device, settings)

    for group, module in groups.items():
        scatter: Any = _ReduceScatter(state, group, names)
        module.set_custom_reduce_scatter(scatter)
        if any(each.sharded_param.requires_grad for each in group.fsdp_params):
            state._scatters.append(scatter)
        if param_fmt:
            gather: Any = _AllGather(state, param_fmt)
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

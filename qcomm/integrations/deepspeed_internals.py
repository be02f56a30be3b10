"""Every use of DeepSpeed's internals: what is refused, and the methods that qcomm replaces.

DeepSpeed goes on filling its buckets, ordering its streams and accumulating. qcomm replaces only
the innermost methods, which average one bucket or gather some weights, and only on this engine's
own objects. A function of one of DeepSpeed's modules is swapped just while this engine calls it.
"""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from qcomm._torch.compiler import never_compiled
from qcomm.integrations.deepspeed_gradients import Gradients
from qcomm.integrations.deepspeed_weights import Weights

_OLDEST = (0, 19, 9)
_ZERO_12, _ZERO_3, _BF16 = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
)
_AVERAGE_3 = f"_{_ZERO_3}__avg_scatter_grads"

# The names that must exist: on the engine, on each kind of optimizer, and in that one's module.
_ON_ENGINE = (
    "_take_model_step _get_optimizer_loss_scale allreduce_and_copy gradient_average "
    "seq_data_parallel_group torch_autocast_z0_gradscaler"
)
_ON_OPTIMIZER = {
    _ZERO_12: "reduce_scatter gradient_reduction_w_predivide allreduce_bucket ipg_buckets "
    "bit16_groups bit16_groups_flat use_grad_accum_attribute",
    _ZERO_3: f"reduce_scatter {_AVERAGE_3}",
    _BF16: "bf16_groups bf16_groups_flat fp32_groups_gradients_flat",
}
_IN_MODULE = {
    _ZERO_12: "all_gather_dp_groups",
    _ZERO_3: "reduce_scatter_coalesced",
    _BF16: "all_gather_dp_groups",
}
_ON_SHARDED = "all_gather all_gather_coalesced ds_tensor ds_status ds_shape ds_persist"
_UNSERVED = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)

_hooks = weakref.WeakKeyDictionary[Any, Sequence[RemovableHandle]]()  # by model


def is_engine(engine: object) -> bool:
    """An engine cannot exist unless DeepSpeed was imported, so this never imports it."""
    return isinstance(engine, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def check(engine: Any) -> None:
    """Raise NotImplementedError unless qcomm can serve `engine`. All ranks decide alike."""
    version, optimizer = sys.modules["deepspeed"].__version__, engine.optimizer
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise NotImplementedError(
            f"qcomm needs DeepSpeed {oldest} or newer, not {version}; upgrade it"
        )
    kind = _kind(engine)
    needed = [(engine, _ON_ENGINE), (optimizer, _ON_OPTIMIZER.get(kind, ""))]
    needed += [(sys.modules[type(optimizer).__module__], _IN_MODULE.get(kind, ""))]
    needed += [(each, _ON_SHARDED) for each in _sharded(engine)[:1]]
    needed += [(_partitioning(), "get_allgather_dtype ZeroParamStatus")]
    if missing := [n for owner, names in needed for n in names.split() if not hasattr(owner, n)]:
        raise NotImplementedError(
            f"qcomm relies on {', '.join(missing)}, which DeepSpeed {version} lacks; upgrade "
            "qcomm, or install DeepSpeed 0.20"
        )
    for setting, remedy in _obstacles(engine):
        raise NotImplementedError(
            f"qcomm cannot compress a DeepSpeed engine with {setting}; {remedy}, or leave this "
            "engine uncompressed"
        )


def _obstacles(engine: Any) -> Iterator[tuple[str, str]]:
    """Yield each setting that qcomm cannot serve, with its remedy."""
    if engine.pipeline_parallelism:
        yield "a PipelineModule", "use ZeRO alone"
    if engine.has_moe_layers:
        yield "DeepSpeed's MoE layers", "use experts that are plain modules"
    groups = {engine.seq_data_parallel_group, *(p.ds_process_group for p in _sharded(engine))}
    if any(group is not None and group.size() < dist.get_world_size() for group in groups):
        yield "tensor parallelism, or shards on only some ranks", "shard over all the ranks"
    for name in _UNSERVED:
        if getattr(engine, name)():
            yield f"{name}=true", "turn ZeRO++ off"
    if engine.zero_hpz_partition_size() > 1:
        yield "zero_hpz_partition_size", "turn ZeRO++ off"
    if any(each.nvme_swapper is not None for each in _sharded(engine)):
        yield 'offload_param.device="nvme"', 'offload to "cpu"'
    if engine.is_deepcompile_enabled():
        yield "compile.deepcompile=true", "turn it off"
    if engine.zenflow:
        yield "zenflow", "turn it off"
    bases = {base.__name__ for base in type(engine.optimizer).__mro__[1:]}
    if bases & _ON_OPTIMIZER.keys():
        yield f"the optimizer {_kind(engine)}", "turn SuperOffload and Reflow off"


def watched_methods() -> tuple[list[tuple[type, str]], list[tuple[type, str]]]:
    """Return the engine's `forward`, and the backend's sums and gathers, if they are imported."""
    engines, backends = (
        sys.modules.get(f"deepspeed.{m}") for m in ("runtime.engine", "comm.torch")
    )
    if not (engines and backends):
        return [], []
    backend, starts = backends.TorchBackend, ("all_reduce", "reduce_scatter", "all_gather")
    collectives = [(backend, name) for name in vars(backend) if name.startswith(starts)]
    return [(engines.DeepSpeedEngine, "forward")], collectives


def shape(parameter: Any) -> list[int]:
    return list(getattr(parameter, "ds_shape", parameter.shape))


def shards(engine: Any) -> int:
    """Return the number of shards in which each gradient ends."""
    return dist.get_world_size() if engine.zero_optimization_stage() == 3 else 1


def copy_bytes(engine: Any, carried: int) -> int:
    """Return the size of a rank's copy of the weights, if it carries so many ranks' shards."""
    flats = getattr(engine.optimizer, "bit16_groups_flat", [])
    flats = engine.optimizer.bf16_groups_flat if _kind(engine) == _BF16 else flats
    own = sum(flat.nbytes for flat in flats) // dist.get_world_size()
    return own + carried * sum(each.ds_tensor.nbytes for each in _sharded(engine))


def scaled(engine: Any, value: Tensor) -> Tensor:
    """Multiply by the loss scale, wherever this engine keeps it."""
    scaler = engine.torch_autocast_z0_gradscaler
    if scaler := scaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None):
        return scaler.scale(value)
    if getattr(engine.optimizer, "custom_loss_scaler", False):
        return value * engine.optimizer.external_loss_scale
    return value * (engine._get_optimizer_loss_scale() or 1)  # noqa: SLF001


def install(engine: Any, gradients: Gradients, weights: Weights) -> None:
    kind = _kind(engine)
    if kind == _ZERO_12:
        _average_zero_12(engine.optimizer, gradients)
    elif kind == _ZERO_3:
        _average_zero_3(engine.optimizer, gradients)
    else:
        _average_replicas(engine, gradients)
    _gather_zero_3(engine, weights)

    def gather_in_place(original: Callable[..., None], **arguments: Any) -> None:
        for index, flat in enumerate(arguments["groups_flat"]):
            if weights.place:
                weights.refresh(index, flat)
            else:
                weights.count_plain(len(flat), flat.dtype)
        if not weights.place:
            original(**arguments)

    @_replacing(engine, "_take_model_step")
    def step(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        gradients.end_pass()
        weights.may_change()
        with contextlib.ExitStack() as stack:
            if kind in (_ZERO_12, _BF16):
                stack.enter_context(_swapped(engine.optimizer, gather_in_place))
            original(*arguments, **keywords)
        if not engine.was_step_applied():
            gradients.drop_residuals()


def follow_checkpoints(
    engine: Any, save: Callable[[Path], None], load: Callable[[Path | None], None]
) -> None:
    """`load` gets None if the engine took the weights of a checkpoint without its optimizer."""

    @_replacing(engine, "save_checkpoint")
    def _(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given = _by_name(original, arguments, keywords)
        tag = f"global_step{engine.global_steps}" if given["tag"] is None else str(given["tag"])
        if given["save_dir"]:  # first, so that `latest` never names a folder without the state
            save(Path(given["save_dir"], tag))
        return original(*arguments, **keywords)

    @_replacing(engine, "load_checkpoint")
    def _(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given, result = _by_name(original, arguments, keywords), original(*arguments, **keywords)
        if result[0] is not None:
            resumes = given["load_optimizer_states"] and not given["load_module_only"]
            load(Path(result[0]).parent if resumes else None)
        return result


def _average_replicas(engine: Any, gradients: Gradients) -> None:
    """Stage 0, and stage 1 with fp32 gradients for bf16 weights. The engine itself averages."""

    @_replacing(engine, "allreduce_and_copy")
    def _(
        original: Callable[..., None], bucket: list[Tensor], group: Any, dp_world_size: Any = None
    ) -> None:
        divisor = (dp_world_size or group.size()) if engine.gradient_average else 1

        def average(parameters: Sequence[Any], parts: Sequence[Tensor]) -> None:
            flat = engine.flatten(parts).to(engine.communication_data_type)
            gradients.all_reduce(parameters, flat, divisor, is_cumulative=True)
            for part, result in zip(parts, engine.unflatten(flat, parts), strict=True):
                part.copy_(result)

        if _kind(engine) == _BF16:  # a padded buffer for each of the optimizer's groups
            flats, groups = (
                engine.optimizer.fp32_groups_gradients_flat,
                engine.optimizer.bf16_groups,
            )
            by_flat = {id(flat): some for flat, some in zip(flats, groups, strict=True)}
            for flat in bucket:
                if (some := by_flat.get(id(flat))) and gradients.knows(some):
                    average(some, [flat[: sum(each.numel() for each in some)]])
                else:
                    original([flat], group, dp_world_size)
            return
        dense = (
            p for p in engine.module.parameters() if p.grad is not None and not p.grad.is_sparse
        )
        owners = {(each.grad.data_ptr(), each.shape): each for each in dense}
        parameters = [owners.get((each.data_ptr(), each.shape)) for each in bucket]
        if gradients.knows(parameters):
            average(parameters, bucket)
        else:
            original(bucket, group, dp_world_size)


def _average_zero_12(optimizer: Any, gradients: Gradients) -> None:
    """By default DeepSpeed all-reduces too, but first sorts the bucket by the ranks that own it."""
    optimizer.reduce_scatter = False

    def parameters_in(dtype: torch.dtype) -> list[Any]:
        places = optimizer.ipg_buckets[dtype].params
        return [optimizer.bit16_groups[group][index] for group, index, _ in places]

    def average(parameters: Sequence[Any], flat: Tensor, dtype: torch.dtype) -> Tensor:
        ranks = dist.get_world_size() / optimizer.sequence_parallel_size
        divisor, sent = ranks if optimizer.gradient_average else 1, flat.to(dtype)
        gradients.all_reduce(parameters, sent, divisor, optimizer.use_grad_accum_attribute)
        return sent

    @_replacing(optimizer, "gradient_reduction_w_predivide")
    def _(original: Callable[..., Tensor], flat: Tensor, dtype: torch.dtype) -> Tensor:
        if not gradients.knows(parameters := parameters_in(dtype)):
            return original(flat, dtype)
        result = average(parameters, flat, dtype)
        flat.copy_(result)
        return result

    @_replacing(optimizer, "allreduce_bucket")  # for contiguous_gradients=false
    def _(
        original: Callable[..., Tensor], bucket: list[Tensor], dtype: torch.dtype, **keywords: Any
    ) -> Tensor:
        held = map(id, optimizer.ipg_buckets[dtype].grads)
        owners = dict(zip(held, parameters_in(dtype), strict=True))
        parameters = [owners.get(id(each)) for each in bucket]
        is_mean = keywords.get("rank") is None and keywords.get("divide", True)
        if not (is_mean and gradients.knows(parameters)):
            return original(bucket, dtype, **keywords)
        return average(parameters, optimizer.flatten(bucket), dtype)


def _average_zero_3(optimizer: Any, gradients: Gradients) -> None:
    optimizer.reduce_scatter = True  # or else DeepSpeed all-reduces, and drops the others' shards

    @_replacing(optimizer, _AVERAGE_3)
    def _(original: Callable[..., Any], parameters: list[Tensor], *arguments: Any) -> Any:
        def reduce_scatter(theirs: Callable[..., Any], tensors: list[Tensor], group: Any) -> Any:
            if gradients.knows(parameters):
                return gradients.reduce_scatter(parameters, tensors)
            return theirs(tensors, group)

        with _swapped(optimizer, reduce_scatter):
            return original(parameters, *arguments)


def _gather_zero_3(engine: Any, weights: Weights) -> None:
    """A parameter's methods gather any list of parameters."""
    partitioning, ours, device = _partitioning(), dict.fromkeys(_sharded(engine)), engine.device
    status = partitioning.ZeroParamStatus

    def shard_of(parameter: Any, is_fetch: bool = True) -> Tensor:
        """Under DeepSpeed's autocast, a module's fetch gathers in fewer bits than a shard has."""
        shard = parameter.ds_tensor
        dtype = partitioning.get_allgather_dtype(parameter, shard) if is_fetch else shard.dtype
        return shard.detach().to(device, dtype).view(-1)

    def start(parameters: Sequence[Any], is_fetch: bool) -> _Handle | None:
        """Return None if DeepSpeed is to gather them, after counting that."""
        if not (parameters and all(each in ours for each in parameters)):
            return None
        if weights.place:
            parts = [shard_of(each, is_fetch) for each in parameters]
            if all([*map(weights.can_gather, parameters, parts)]):
                for parameter in parameters:
                    parameter.ds_status = status.INFLIGHT
                return _Handle(parameters, *weights.gather(parameters, parts))
        for each in parameters:
            shard = each.ds_tensor
            dtype = partitioning.get_allgather_dtype(each, shard) if is_fetch else shard.dtype
            weights.count_plain(shard.numel() * dist.get_world_size(), dtype)
        return None

    def fetch(
        original: Callable[..., Any], params: Any, safe_mode: bool = False, quantize: bool = False
    ) -> Any:
        params = sorted(params, key=lambda each: each.ds_id)
        is_usual = all(each.ds_status == status.NOT_AVAILABLE for each in params)
        handle = is_usual and not (safe_mode or quantize) and start(params, is_fetch=True)
        return handle or original(params, safe_mode, quantize)

    def gather(
        parameter: Any,
        original: Callable[..., Any],
        param_list: Any = None,
        async_op: bool = False,
        hierarchy: int = 0,
    ) -> Any:
        """For `GatheredParameters`, exports, and after each step for the persistent parameters."""
        wanted = dict.fromkeys([parameter] if param_list is None else param_list)
        weights.may_change(wanted)
        absent = [each for each in wanted if each.ds_status == status.NOT_AVAILABLE]
        if not async_op and (handle := start(absent, is_fetch=False)):
            return handle.wait()
        return original(param_list, async_op, hierarchy)

    for parameter in ours:
        _replacing(parameter, "all_gather_coalesced")(fetch)
        _replacing(parameter, "all_gather")(functools.partial(gather, parameter))

    @never_compiled
    def survey(*_: Any) -> None:
        stay = {each for each in ours if each.ds_persist and each.ds_status == status.AVAILABLE}
        weights.begin_forward([each for each in ours if each not in stay], shard_of)

    for handle in _hooks.pop(engine.module, ()):  # those of the model's earlier engine
        handle.remove()
    if ours and weights.surveys:
        end = never_compiled(lambda *_: weights.end_forward())
        _hooks[engine.module] = (
            engine.module.register_forward_pre_hook(survey, prepend=True),
            engine.module.register_forward_hook(end, always_call=True),
        )


class _Handle:
    """What DeepSpeed waits on for a gather."""

    def __init__(self, parameters: Sequence[Any], outputs: list[Tensor], work: dist.Work) -> None:
        self._pending = list(zip(parameters, outputs, strict=True))
        self._work: dist.Work | None = work

    def wait(self, handle_dependency: bool = True) -> None:
        if self._work is not None:
            self._work.wait()
        for parameter, flat in self._pending:
            whole = flat[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.data = whole.to(parameter.ds_tensor.dtype)
            parameter.ds_status = _partitioning().ZeroParamStatus.AVAILABLE
        self._pending, self._work = [], None


def _replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Make the decorated function a method of `owner` alone. It gets the original first."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        original = getattr(original, "replaced_by_qcomm", original)  # a model's earlier engine's
        method = never_compiled(
            functools.wraps(original)(lambda *a, **k: function(original, *a, **k))
        )
        vars(method)["replaced_by_qcomm"] = original
        setattr(owner, name, method)

    return replace


@contextlib.contextmanager
def _swapped(optimizer: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Replace the collective in the optimizer's module. `function` gets the original first."""
    module, name = sys.modules[type(optimizer).__module__], _IN_MODULE[type(optimizer).__name__]
    original = getattr(module, name)
    setattr(module, name, functools.partial(function, original))
    try:
        yield
    finally:
        setattr(module, name, original)


def _by_name(function: Callable[..., Any], arguments: Any, keywords: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__


def _sharded(engine: Any) -> list[Any]:
    return [each for each in engine.module.parameters() if hasattr(each, "ds_id")]


def _partitioning() -> Any:
    return importlib.import_module("deepspeed.runtime.zero.partition_parameters")

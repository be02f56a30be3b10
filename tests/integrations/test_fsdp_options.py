"""A walk through every option of `fully_shard` and its modules, and every change after our call.

Each gives the gradients of an uncompressed twin, or a clear refusal. The weights change in every
step, and the twin's outputs show that they arrive exactly.
"""

import copy
import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard, distribute_module
from torch.utils.checkpoint import checkpoint

import qcomm
from qcomm.comm import agreement
from tests.collectives.truth import relative_error
from tests.integrations.models import (
    INT8_ERROR,
    assert_equal,
    batch,
    fsdp_mesh,
    gradients_of,
    mlp,
    still_owed,
)
from tests.ranks import device

WIDTH = 36  # four ranks can cut either dimension, and no shard is whole groups
BOUND = INT8_ERROR * 2**0.5  # error feedback sends the last step's error beside this step's own


def _sharded(model=None, mesh=(4,), function=fully_shard, grouped=False, **options):
    model = mlp(4, WIDTH) if model is None else model
    mesh = fsdp_mesh(*mesh) if isinstance(mesh, tuple) else mesh
    if ignored := options.pop("ignored_params", None):
        options["ignored_params"] = {model.get_parameter(name) for name in ignored}
    for part in ([model[0], [model[1], model[2]]] if grouped else list(model)[:3]) + [model]:
        function(part, mesh=mesh, **options)
    return model


def _on_named_dimensions():
    mesh = fsdp_mesh(2, 2)
    model = distribute_module(mlp(4, WIDTH), mesh)
    model.register_forward_pre_hook(
        lambda _, inputs: dist.tensor.DTensor.from_local(inputs[0], mesh, [Shard(0)] * 2)
    )
    model.register_forward_hook(lambda _, inputs, output: output.to_local())
    return _sharded(model, mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard=mesh.mesh_dim_names))


def _from_the_meta_device():
    return _sharded(mlp(4, WIDTH).to("meta"))


def _fill(model):
    model.to_empty(device=device())
    model.load_state_dict(_sharded().state_dict())


def _assigned(model):
    """As transformers loads a model: FSDP is not told of the new parameters."""
    for name, weight in _sharded().state_dict().items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(weight.clone()))
    return model


def _tied():
    model = mlp(4, WIDTH)
    model[2][0].weight = model[1][0].weight
    return _sharded(model, grouped=True)


def _checkpointed(reentrant):
    model = _sharded()
    for layer in list(model)[1:3]:
        layer[0].forward = lambda x, run=layer[0].forward: checkpoint(
            run, x, use_reentrant=reentrant
        )
    return model


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
# The start of each name is the option of fully_shard that it tries.
BUILDS = {
    "mesh: hybrid": lambda: _sharded(mesh=(2, 2)),
    "mesh: one shard": lambda: _sharded(mesh=(4, 1)),
    "mesh: one replica": lambda: _sharded(mesh=(1, 4)),
    "mesh: default": lambda: _sharded(mesh=None),
    "mesh: half of the ranks": lambda: _sharded(mesh=fsdp_mesh(2, 2)["replicate"]),
    "module: grouped": lambda: _sharded(grouped=True),
    "module: tied": _tied,
    "module: replicate()": lambda: _sharded(function=replicate),
    "module: assigned": lambda: _assigned(_from_the_meta_device()),
    "module: checkpointed": lambda: _checkpointed(False),
    "module: checkpointed, reentrant": lambda: _checkpointed(True),
    "reshard_after_forward: True": lambda: _sharded(reshard_after_forward=True),
    "reshard_after_forward: False": lambda: _sharded(reshard_after_forward=False),
    "reshard_after_forward: 2": lambda: _sharded(reshard_after_forward=2),
    "shard_placement_fn": lambda: _sharded(shard_placement_fn=lambda p: Shard(p.dim() - 1)),
    "mp_policy": lambda: _sharded(mp_policy=BF16),
    "offload_policy": lambda: _sharded(offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "ignored_params": lambda: _sharded(ignored_params=["1.0.bias", "3.0.weight"]),
    "dp_mesh_dims": _on_named_dimensions,
}


def _each(method, *args):
    def change(model):
        for module in model.modules():
            if isinstance(module, FSDPModule):
                getattr(module, method)(*args)

    return change


def _prefetching(method, step):
    return lambda model: getattr(model[1], method)([model[1 + step]])


def _halve(shard):
    shard.div_(2)


# The start of each name is the method that it calls, if any.
CHANGES = {
    "reshard": _each("reshard"),
    "unshard": _each("unshard", True),
    "reset_iter_state": lambda model: model.reset_iter_state(),
    "set_reshard_after_forward": _each("set_reshard_after_forward", True),
    "set_reshard_after_backward": _each("set_reshard_after_backward", False),
    "set_modules_to_forward_prefetch": _prefetching("set_modules_to_forward_prefetch", 1),
    "set_modules_to_backward_prefetch": _prefetching("set_modules_to_backward_prefetch", -1),
    "set_all_reduce_hook": _each("set_all_reduce_hook", _halve),
    "set_post_optim_event": lambda model: model.set_post_optim_event(
        torch.get_device_module(device()).Event()
    ),
    "set_force_sum_reduction_for_comms": _each("set_force_sum_reduction_for_comms", True),
    "set_gradient_divide_factor": _each("set_gradient_divide_factor", 2.0),
    "set_reduce_scatter_divide_factor": _each("set_reduce_scatter_divide_factor", 2.0),
    "set_reduce_scatter_unused_params": _each("set_reduce_scatter_unused_params", True),
    "set_reduce_scatter_max_input_buffers": _each("set_reduce_scatter_max_input_buffers", 3),
    "set_separate_reduce_scatter_group": _each("set_separate_reduce_scatter_group"),
    "set_unshard_in_backward": lambda model: model[0].set_unshard_in_backward(False),
    "parameters: frozen": lambda model: model[1][0].weight.requires_grad_(False),
    "parameters: assigned": lambda model: model.load_state_dict(
        copy.deepcopy(model.state_dict()), assign=True
    ),
}
TRIED_BELOW = {
    "set_is_last_backward",
    "set_requires_gradient_sync",
    "set_requires_all_reduce",
    "set_custom_all_gather",
    "set_custom_reduce_scatter",
    "set_allocate_memory_from_process_group_for_comm",
    "set_symm_mem_for_comm",
}
OPTIONS = set(inspect.signature(fully_shard).parameters)
METHODS = {name for name in vars(FSDPModule) if not name.startswith("_")}


def _tried(cases, among):
    return [name for name in cases if name.partition(":")[0] in among]


def test_the_walk_has_every_option_and_method():
    assert not OPTIONS - {name.partition(":")[0] for name in BUILDS}
    assert not METHODS - set(CHANGES) - TRIED_BELOW


def _backward(model, rank, step):
    model(batch(rank, step, WIDTH)).square().sum().backward()


def _step(model, rank, step):
    model.zero_grad()
    _backward(model, rank, step)
    _each("reshard")(model)
    return gradients_of(model)


@torch.no_grad()
def _move_weights(model):
    _each("reshard")(model)
    for weight in model.parameters():
        weight.mul_(1.01)


def _recording(model):
    """Return a list that gets the model's outputs, and the gradients of its first layer's."""
    seen = []

    def record_gradient(_, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: seen.append(gradient.clone()))

    model.register_forward_hook(lambda _, inputs, output: seen.append(output.detach().clone()))
    model[0][1].register_forward_hook(record_gradient)
    return seen


def _beside_a_twin(rank, build, change=None, when=1, step=_step):
    """Ranks survey the weights as on a GPU, which has more that an option could upset."""
    twin, model = build(), build()
    theirs, ours = _recording(twin), _recording(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qcomm")
        with mock.patch.object(agreement, "wanted", return_value=False):
            state = qcomm.compress_fsdp(model, "int8", error_feedback=True, weight_copy="host")
        for number in range(3):
            if change and number == when:
                change(twin), change(model)
            before = state.bytes_sent
            expected, actual = step(twin, rank, number), step(model, rank, number)
            assert actual.keys() == expected.keys()
            errors = {name: relative_error(actual[name], expected[name]) for name in expected}
            assert 0 < max(errors.values()) < BOUND, (number, errors)
            assert state.bytes_sent > before
            if number:  # a pipeline's first step also runs on uninitialised inputs
                assert ours
                assert_equal(ours, theirs)
            ours.clear(), theirs.clear()
            _move_weights(twin), _move_weights(model)
    assert state.state_dict()["step"] == 3


def _option(rank, world, name):
    _beside_a_twin(rank, BUILDS[name])


@pytest.mark.parametrize("name", _tried(BUILDS, OPTIONS))
def test_an_option(ranks, name):
    ranks(4).run(_option, name)


def _change(rank, world, name, mesh):
    _beside_a_twin(rank, lambda: _sharded(mesh=mesh), CHANGES[name])


@pytest.mark.parametrize("name", _tried(CHANGES, METHODS | {"parameters"}))
def test_a_change_after_a_step(ranks, name):
    ranks(4).run(_change, name, (2, 2))


def _before_the_first_step(rank, world):
    def frozen():
        model = _sharded()
        model[1].requires_grad_(False)
        return model

    def thaw(model):
        model.requires_grad_(True)

    for build, change in [
        (_from_the_meta_device, _fill),
        (_from_the_meta_device, _assigned),
        (frozen, thaw),
        (lambda: _sharded(mlp(4, WIDTH).double()), nn.Module.float),
    ]:
        _beside_a_twin(rank, build, change, when=0)


def test_parameters_that_change_before_the_first_step(ranks):
    ranks(4).run(_before_the_first_step)


def _accumulating(rank, world, method):
    def step(model, rank, number):
        model.zero_grad()
        for part in range(3):
            getattr(model, method)(part == 2), model.set_is_last_backward(part == 2)
            _backward(model, rank, 3 * number + part)
        return gradients_of(model)

    _beside_a_twin(rank, lambda: _sharded(mesh=(2, 2)), step=step)


@pytest.mark.parametrize("method", ["set_requires_gradient_sync", "set_requires_all_reduce"])
def test_accumulating(ranks, method):
    ranks(4).run(_accumulating, method)


def _pipeline(rank, world):
    mesh, schedules = fsdp_mesh(2, 2), {}

    def step(model, rank, number):
        if model not in schedules:
            stage = PipelineStage(model, rank // 2, 2, device(), group=mesh.get_group(0))
            schedules[model] = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
        model.zero_grad()
        x = batch(rank % 2, number, WIDTH)
        schedules[model].step(x) if rank < 2 else schedules[model].step(target=x)
        return gradients_of(model)

    _beside_a_twin(rank, lambda: _sharded(mesh=mesh["shard"]), step=step)


def test_in_a_pipeline(ranks):
    if ranks.on_gpu and ranks(4).placement.backend == "gloo":
        pytest.skip("gloo cannot send a GPU's tensors from one stage to the next")
    ranks(4).run(_pipeline)


def _called_again(rank, world):
    twin, model = _sharded(mesh=(2, 2)), _sharded(mesh=(2, 2))
    first = qcomm.compress_fsdp(model, "int8", error_feedback=True)
    _step(model, rank, 0)
    before = first.state_dict()
    qcomm.compress_fsdp(model, "fp32")
    torch.testing.assert_close(_step(model, rank, 1), _step(twin, rank, 1))
    assert_equal(model(batch(rank, 1, WIDTH)), twin(batch(rank, 1, WIDTH)))
    assert first.state_dict()["step"] == before["step"]
    assert_equal(still_owed(copy.deepcopy(first).state_dict()), still_owed(before))


def test_a_second_call_leaves_nothing_of_the_first(ranks):
    ranks(4).run(_called_again)


class _Custom(DefaultReduceScatter):
    pass


def _uncompressed(rank, world):
    def warns(message):
        return pytest.warns(RuntimeWarning, match=message)

    expected, model = _step(_sharded(), rank, 0), _sharded()
    model[0].set_custom_reduce_scatter(_Custom())
    with warns("replaces the model's custom collective _Custom"):
        qcomm.compress_fsdp(model, "int8")
    _each("set_custom_reduce_scatter", _Custom())(model)
    _each("set_custom_all_gather", DefaultAllGather())(model)
    with warns("gradients of FSDPSequential, since its reduce-scatter was replaced"):
        assert_equal(_step(model, rank, 0), expected)

    model = mlp(4, WIDTH)
    fully_shard(model[0], mesh=fsdp_mesh(4))
    qcomm.compress_fsdp(model, "int8")
    fully_shard(model, mesh=fsdp_mesh(4))
    with warns("does not compress 1 modules that were sharded after compress_fsdp"):
        _step(model, rank, 0)

    model = _sharded()
    qcomm.compress_fsdp(model, "int8")
    for method in METHODS & {
        "set_allocate_memory_from_process_group_for_comm",
        "set_symm_mem_for_comm",
    }:
        with pytest.raises(AssertionError, match="is custom"):  # torch's own refusal
            getattr(model, method)("NCCL")

    with pytest.raises(ValueError, match="holds only some of the modules"):
        qcomm.compress_fsdp(_sharded(grouped=True)[1], "int8")


def test_what_is_not_compressed_is_said(ranks):
    ranks(4).run(_uncompressed)


def _other_parameters(rank, world):
    model = _sharded()
    qcomm.compress_fsdp(model, "int8")
    model[3][0].get_parameter("bias").requires_grad_(rank != 1)
    with pytest.raises(ValueError, match=r"3\.0\.weight on rank 1"):
        _step(model, rank, 0)


def test_ranks_with_gradients_for_other_parameters_are_told_so(ranks):
    ranks(4).run(_other_parameters)

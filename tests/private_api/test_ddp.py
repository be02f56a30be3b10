"""A test for each name in qcomm/_torch/ddp.py. If one fails, torch has changed DDP there."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from qcomm import _torch
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.ddp) if f"test_{name}" not in globals()]


def _hooked(rank, world, function):
    model = DDP(nn.Linear(2, 2))
    before = function(model)
    model.register_comm_hook("state", fp16_compress_hook)
    layer = nn.Linear(2, 2)
    _apply_optimizer_in_backward(torch.optim.SGD, layer.parameters(), {"lr": 1})
    return before, function(model), function(copy.deepcopy(model)), bool(function(DDP(layer)))


def test_hook_states(ranks):
    assert ranks(1).run(_hooked, _torch.ddp.hook_states) == [([], ["state"], ["state"], False)]


def _recorded(rank, world):
    plain, hooked = DDP(nn.Linear(2, 2)), DDP(nn.Linear(2, 2))
    register = hooked.register_comm_hook  # looked up before the wrapping, as in a one-line call
    _torch.ddp.record_hooked_models()
    register("state", fp16_compress_hook)
    with pytest.raises(TypeError, match="callable"):  # torch's own check still runs
        plain.register_comm_hook("state", None)
    found = [model in _torch.ddp.hooked_models() for model in (plain, hooked)]
    dropped = weakref.ref(hooked)
    del hooked, register
    gc.collect()
    return found, dropped()


def test_record_hooked_models(ranks):
    assert ranks(1).run(_recorded) == [([False, True], None)]


test_hooked_models = test_record_hooked_models


def test_hook_name(ranks):
    assert ranks(1).run(_hooked, _torch.ddp.hook_name) == [("", "fp16_compress_hook", "", True)]


def _parameters(rank, world):
    layers = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    layers[0].bias.requires_grad_(False)
    delayed = [("1.weight", layers[1].weight)]
    model = DDP(
        layers, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=layers[0].weight
    )
    layers[0].bias.requires_grad_(True)
    wrapped, trained = _torch.ddp.wrapped_parameters(model)
    sizes = [
        sorted(map(torch.numel, each)) for each in (_torch.ddp.delayed_parameters(model), wrapped)
    ]
    return *sizes, trained


def test_delayed_parameters(ranks):
    assert ranks(1).run(_parameters)[0][0] == [12]


def test_wrapped_parameters(ranks):
    assert ranks(1).run(_parameters)[0][1:] == ([3, 4, 6], 2)


def _hooks_nodes(rank, world):
    seen = []
    for mode in (True, "python_reducer"):
        with torch._dynamo.config.patch(optimize_ddp=mode):
            seen.append(_torch.ddp.hooks_autograd_nodes(DDP(nn.Linear(2, 2))))
    return seen


def test_hooks_autograd_nodes(ranks):
    assert ranks(1).run(_hooks_nodes) == [[True, False]]


def _meshes(rank, world):
    mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
    layer = parallelize_module(nn.Linear(2, 2), mesh["tp"], ColwiseParallel())
    assert _torch.ddp.tensor_parallel_meshes(DDP(layer, device_mesh=mesh["dp"])) == [mesh["tp"]]
    assert _torch.ddp.tensor_parallel_meshes(DDP(nn.Linear(2, 2))) == []


def test_tensor_parallel_meshes(ranks):
    ranks(1).run(_meshes)


def _joined(rank, world):
    model = DDP(nn.Linear(2, 2))
    seen = [_torch.ddp.divides_by_ranks_with_data(model)]
    for initial, enable in ((True, True), (False, True), (False, False)):
        model.join(divide_by_initial_world_size=initial, enable=enable)
        seen.append(_torch.ddp.divides_by_ranks_with_data(model))
    return seen


def test_divides_by_ranks_with_data(ranks):
    assert ranks(1).run(_joined) == [[False, False, True, False]]


def _met_join(rank, world):
    model = DDP(nn.Linear(1, 1))
    before = _torch.ddp.has_met_join(model)
    with model.join():
        return before, _torch.ddp.has_met_join(model)


def test_has_met_join(ranks):
    assert ranks(1).run(_met_join) == [(False, True)]


def _torchrecs(rank, world):
    from devtools.layouts import Size, recommender

    model, *_ = recommender(Size(32, 2))
    wrapper = _torch.ddp.torchrecs_wrapper(model)
    assert (type(wrapper), wrapper.module) == (DDP, model.module)
    assert not _torch.ddp.hook_name(wrapper)  # though its table's optimizer runs in backward
    return [_torch.ddp.is_torchrecs(each) for each in (model, wrapper)]


def test_is_torchrecs():
    assert not _torch.ddp.is_torchrecs(nn.Linear(1, 1))


def test_torchrecs_wrapper(ranks):
    pytest.importorskip("torchrec")
    assert ranks(2).run(_torchrecs) == [[True, False]] * 2


def _buckets(rank, world):
    layers = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    model, found = DDP(layers, bucket_cap_mb=1e-5), []
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        sizes = [list(map(torch.numel, each)) for each in _torch.ddp.bucket_parameters(model)]
        found.append((_torch.ddp.bucket_version(model), sizes))
    assert found[0][0] != found[1][0] == found[2][0]
    sparse = DDP(nn.Embedding(2, 2, sparse=True))
    return found[1][1], _torch.ddp.bucket_parameters(sparse)


def test_bucket_parameters(ranks):
    assert ranks(1).run(_buckets) == [([[4], [12], [3], [6]], [])]


test_bucket_version = test_bucket_parameters


def _has_buckets(rank, world):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        in_python = DDP(nn.Linear(2, 2))
    models = DDP(nn.Linear(2, 2)), in_python
    return list(map(_torch.ddp.has_buckets, models))


def test_has_buckets(ranks):
    assert ranks(1).run(_has_buckets) == [[True, False]]


def _calls_in_a_join(rank, world, place):
    model = DDP(nn.Linear(2, 2))
    with mock.patch.object(*place, autospec=True, side_effect=getattr(*place)) as method:
        with Join([model]):
            for _ in range(1 + 2 * rank):
                model(torch.ones(2)).sum().backward()
        return method.call_count


def test_BEFORE_FORWARD(ranks):
    assert ranks(2).run(_calls_in_a_join, _torch.ddp.BEFORE_FORWARD) == [1, 3]


def test_WITHOUT_DATA(ranks):
    assert ranks(2).run(_calls_in_a_join, _torch.ddp.WITHOUT_DATA) == [2, 0]

"""A test for each name in qcomm/_torch/modules.py. A failure means that torch has changed."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from qcomm import _torch
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.modules) if f"test_{name}" not in globals()]


def test_BatchNormBase():
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    assert all(issubclass(kind, _torch.modules.BatchNormBase) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, _torch.modules.BatchNormBase)


def test_uncompiled():
    model = nn.Linear(2, 2)
    assert (
        _torch.modules.uncompiled(torch.compile(model)) is _torch.modules.uncompiled(model) is model
    )


def test_named_parameters():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), torch.compile(nn.Linear(2, 2)))
    names = [name for name, _ in _torch.modules.named_parameters(torch.compile(model))]
    assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_without_wrappers():
    model = torch.compile(nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2, bias=False))))
    ((name, _),) = model.named_parameters()
    assert name != _torch.modules.without_wrappers(name) == "0.weight"


def test_every_child():
    shared = nn.Sequential(nn.ReLU())
    assert _torch.modules.every_child(nn.Sequential(shared, None, shared)) == [
        ("0", shared),
        ("2", shared),
    ]


def test_own_members():
    layer = nn.Linear(1, 1, bias=False)
    members = _torch.modules.own_members([nn.Sequential(layer), layer])
    assert list(map(id, members)) == list(map(id, (layer, layer.weight, None)))


def test_cast_own_tensors():
    module = nn.BatchNorm1d(2)
    module.child, weight = nn.Linear(2, 2), module.weight
    _torch.modules.cast_own_tensors(module, torch.float16)
    assert module.weight is weight
    assert weight.dtype is module.running_var.dtype is torch.float16
    assert module.num_batches_tracked.dtype is torch.int64
    assert module.child.weight.dtype is torch.float32


def test_has_pre_hook():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert [_torch.modules.has_pre_hook(module, hook) for hook in (print, repr)] == [True, False]


def test_check_dimensions():
    _torch.modules.check_dimensions(nn.BatchNorm2d(2), torch.ones(1, 2, 3, 4))
    with pytest.raises(ValueError, match="expected 4D input"):
        _torch.modules.check_dimensions(nn.BatchNorm2d(2), torch.ones(1, 2, 3))


def _ddp_takes(rank, world):
    class Excused(nn.SyncBatchNorm):
        pass

    def takes(*kinds):
        try:
            DistributedDataParallel(nn.Sequential(*(kind(2) for kind in kinds)))
        except ValueError:
            return False
        return True

    before = takes(Excused)
    _torch.modules.let_ddp_take_on_cpu(Excused)
    return before, takes(Excused), takes(Excused, nn.SyncBatchNorm)


def test_let_ddp_take_on_cpu(ranks):
    assert ranks(1).run(_ddp_takes) == [(False, True, False)]


def test_is_compiled_checkpoint():
    ops = []

    def backend(graph, inputs):
        ops.extend(node.target for node in graph.graph.nodes)
        return lambda x: (x,)

    torch.compile(lambda x: checkpoint(torch.sin, x.cos(), use_reentrant=False), backend=backend)(
        torch.ones(2)
    )
    assert sum(map(_torch.modules.is_compiled_checkpoint, ops)) == 1

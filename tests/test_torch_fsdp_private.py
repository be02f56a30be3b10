"""A test for each name in qcomm/_torch_fsdp.py. If one fails, torch has changed FSDP2 there."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from qcomm import _torch_fsdp
from tests.integrations.models import fsdp_mesh
from tests.test_torch_private import public_names


def test_every_name_has_a_test():
    names = public_names(_torch_fsdp) | set(vars(_torch_fsdp.ShardedGroup))
    assert not [name for name in names if name[0] != "_" and f"test_{name}" not in globals()]


def _groups(rank, world):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    fully_shard([model[0], model[1]], mesh=fsdp_mesh(2))
    modules = [model[0], model[1], fully_shard(model[2], mesh=fsdp_mesh(2))]
    root = fully_shard(model, mesh=fsdp_mesh(2))  # which is left with no parameter
    return [modules.index(group.module) for group in _torch_fsdp.sharded_groups([*modules, root])]


def test_sharded_groups(ranks):
    assert ranks(2).run(_groups) == [[1, 2]] * 2


def sharded(*shape):
    """A layer of 5 by 3 whose bias is frozen, and its group."""
    model = nn.Linear(3, 5)
    model.bias.requires_grad_(False)
    (group,) = _torch_fsdp.sharded_groups([fully_shard(model, mesh=fsdp_mesh(*shape))])
    return model, group


def _shape(rank, world, shape):
    _, group = sharded(*shape)
    return tuple(group.mesh.shape), group.replicas, group.shards, group.device.type


@pytest.mark.parametrize(("shape", "replicas"), [((2,), 1), ((2, 1), 2)])
def test_ShardedGroup(ranks, shape, replicas):
    assert ranks(2).run(_shape, shape) == [(shape, replicas, 2 // replicas, "cpu")] * 2


def _same_parameters(rank, world):
    model, group = sharded(2)
    return list(map(id, group.parameters)) == list(map(id, model.parameters()))


def test_parameters(ranks):
    assert all(ranks(2).run(_same_parameters))


def _sizes_told(rank, world):
    (model, group), told = sharded(2), []
    group.before_reducing(told.append)
    model(torch.ones(1, 3)).sum().backward()
    return told, model.weight.grad.full_tensor().tolist()


def test_before_reducing(ranks):
    # Five rows are padded to three on each rank.
    assert ranks(2).run(_sizes_told) == [([{0: 3 * 3}], [[1.0] * 3] * 5)] * 2


def _gradient_through_stand_in(rank, world):
    class StandIn:
        def __init__(self, group):
            self.size = group.size

        def allreduce(self, tensors, options):
            tensors[0].fill_(7 * self.size())
            assert options.reduceOp == dist.ReduceOp.AVG

    model, group = sharded(2, 1)
    group.replace_replica_group(StandIn)
    model(torch.ones(1, 3)).sum().backward()
    return model.weight.grad.to_local().unique().tolist()


def test_replace_replica_group(ranks):
    assert ranks(2).run(_gradient_through_stand_in) == [[14]] * 2

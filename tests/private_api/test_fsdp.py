"""A test for each name in qcomm/_torch/fsdp.py. If one fails, torch has changed FSDP2 there."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from qcomm import _torch
from tests.integrations.models import fsdp_mesh
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    names = public_names(_torch.fsdp) | set(vars(_torch.fsdp.ShardedGroup))
    assert not [name for name in names if name[0] != "_" and f"test_{name}" not in globals()]


def _groups(rank, world):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    fully_shard([model[0], model[1]], mesh=fsdp_mesh(2))
    modules = [model[0], model[1], fully_shard(model[2], mesh=fsdp_mesh(2))]
    fully_shard(model, mesh=fsdp_mesh(2))  # which is left with no parameter
    return [modules.index(group.module) for group in _torch.fsdp.sharded_groups(model)]


def test_sharded_groups(ranks):
    assert ranks(2).run(_groups) == [[1, 2]] * 2


def _set(rank, world, method, index):
    _, group = sharded(2)
    getattr(group, method)(collective := object())
    return group.collectives[index] is collective


def test_set_reduce_scatter(ranks):
    assert all(ranks(2).run(_set, "set_reduce_scatter", 0))


def test_set_all_gather(ranks):
    assert all(ranks(2).run(_set, "set_all_gather", 1))


def _roots(rank, world):
    model = nn.Sequential(fully_shard(nn.Linear(2, 2), mesh=fsdp_mesh(2)))
    fully_shard(model, mesh=fsdp_mesh(2))
    seen, (kind, name) = [], _torch.fsdp.root_method()
    method = getattr(kind, name)

    def record(state):
        seen.append((_torch.fsdp.new_root(state), hasattr(model[0].weight, "to_local")))
        method(state)

    with mock.patch.object(kind, name, record):
        for _ in range(2):
            model(torch.ones(1, 2))
    return [(root is model, is_sharded) for root, is_sharded in seen if root is not None], len(seen)


def test_root_method(ranks):
    assert [calls for _, calls in ranks(2).run(_roots)] == [4, 4]


def test_new_root(ranks):
    assert [roots for roots, _ in ranks(2).run(_roots)] == [[(True, True)]] * 2


def _is_default(rank, world):
    model, group = sharded(2)
    before = _torch.fsdp.is_default_reduce_scatter(group.collectives[0])
    model.set_allocate_memory_from_process_group_for_comm(True)
    return before, _torch.fsdp.is_default_reduce_scatter(group.collectives[0])


def test_is_default_reduce_scatter(ranks):
    assert ranks(2).run(_is_default) == [(True, False)] * 2


def sharded(*shape, **options):
    """A layer of 5 by 3 whose bias is frozen, and its group."""
    model = nn.Linear(3, 5)
    model.bias.requires_grad_(False)
    (group,) = _torch.fsdp.sharded_groups(fully_shard(model, mesh=fsdp_mesh(*shape), **options))
    return model, group


def backward(model):
    model(torch.ones(1, 3)).sum().backward()


def _described(rank, world, shape):
    _, group = sharded(*shape)
    assert (tuple(group.mesh.shape), group.device.type) == (shape, "cpu")
    return group.replicas, group.shards, group.replica, group.shard, group.cuts[0]


def test_Shard(ranks):
    # Five rows are padded to three on each rank.
    assert ranks(2).run(_described, (2,)) == [(1, 2, 0, r, ((5, 3), 0, (3, 3))) for r in (0, 1)]


def test_ShardedGroup(ranks):
    assert ranks(2).run(_described, (2, 1)) == [(2, 1, r, 0, ((5, 3), 0, (5, 3))) for r in (0, 1)]


def _same_parameters(rank, world):
    model, group = sharded(2)
    model.weight = nn.Parameter(model.weight.detach().clone())
    return list(map(id, group.parameters)) == list(map(id, model.parameters()))


def test_parameters(ranks):
    assert all(ranks(2).run(_same_parameters))


def _accumulated(rank, world):
    model, group = sharded(2)
    model.set_reshard_after_backward(False)
    backward(model), backward(model)
    return [each.tolist() for each in group.gradients]


def test_gradients(ranks):
    assert ranks(2).run(_accumulated) == [[[[2] * 3] * rows] for rows in (3, 2)]


def _while_unsharded(rank, world):
    model, group = sharded(2)
    before = list(model.parameters())
    model.unshard()
    return [ours is theirs for ours, theirs in zip(group.sharded_parameters, before, strict=True)]


def test_sharded_parameters(ranks):
    assert set(ranks(2).run(_while_unsharded)[0]) == {True}


def _collectives(rank, world):
    model, group = sharded(2)
    model.set_custom_reduce_scatter("ours"), model.set_custom_all_gather("mine")
    return group.collectives


def test_collectives(ranks):
    assert ranks(2).run(_collectives)[0] == ("ours", "mine")


def _gathers_again(rank, world):
    model, group = sharded(4, reshard_after_forward=2)
    before = group.gathers_again
    model(torch.ones(1, 3))
    return before, group.gathers_again


def test_gathers_again(ranks):
    assert ranks(4).run(_gathers_again) == [(False, True)] * 4


def _shard_group(rank, world):
    return dist.get_process_group_ranks(sharded(2, 2)[1].shard_group)


def test_shard_group(ranks):
    assert ranks(4).run(_shard_group) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def _next_shard(rank, world, dtype, bias_dtype):
    model = nn.Linear(3, 5)
    model.bias = nn.Parameter(model.bias.to(bias_dtype), requires_grad=False)
    fully_shard(model, mesh=fsdp_mesh(2), mp_policy=MixedPrecisionPolicy(dtype))
    (group,), given = _torch.fsdp.sharded_groups(model), []
    torchs = group.collectives[1]

    def gather(**arguments):
        given.append(arguments["input_tensor"].clone())
        return torchs(**arguments)

    model.set_custom_all_gather(mock.Mock(allocate=torchs.allocate, side_effect=gather))
    model.unshard(), model.reshard()
    torch.testing.assert_close(group.next_shard(), given[0], rtol=0, atol=0)
    assert group.shard_bytes == given[0].nbytes
    return given[0].dtype


def test_next_shard(ranks):
    assert ranks(2).run(_next_shard, torch.bfloat16, torch.float32) == [torch.bfloat16] * 2
    assert ranks(2).run(_next_shard, None, torch.float16) == [torch.uint8] * 2


test_shard_bytes = test_next_shard


def _needs_gather(rank, world):
    (model, group), seen = sharded(2), []
    group.before_gathering(lambda: seen.append("replaced"))
    group.before_gathering(lambda: seen.append("told"))
    for action in (model.reshard, lambda: model.unshard(True), model.unshard, model.reshard):
        action()
        seen.append(group.needs_gather)
    return seen


def test_needs_gather(ranks):
    assert ranks(2).run(_needs_gather) == [[True, "told", False, False, True]] * 2


test_before_gathering = test_needs_gather


def _passes(rank, world):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), []
    for module in (*model, model):
        fully_shard(module, mesh=fsdp_mesh(2))
    first, second = groups = _torch.fsdp.sharded_groups(model)
    for layer, group in zip(model, groups, strict=True):
        layer.register_forward_pre_hook(lambda *_, group=group: seen.append(group.forward_pass))
    with torch.no_grad():
        model(torch.ones(1, 3)), model(torch.ones(1, 3))
    assert seen[0] is seen[1] is not seen[2] is seen[3] is not None
    assert first.forward_pass is None
    assert first.has_root_of(second)
    assert not first.has_root_of(sharded(2)[1])


def test_forward_pass(ranks):
    ranks(2).run(_passes)


test_has_root_of = test_forward_pass


def _waiting(rank, world):
    model, group = sharded(2)
    backward(model)
    with mock.patch.object(torch.cpu.Stream, "wait_stream") as wait:
        group.wait_for_optimizer()
    return wait.call_count


def test_wait_for_optimizer(ranks):
    """tests/streams shows that it waits for the right stream."""
    assert ranks(2).run(_waiting) == [1, 1]


def _dividing(rank, world):
    model, group = sharded(2, 2)
    assert group.dividing() == (dist.ReduceOp.AVG, dist.ReduceOp.AVG, 1)
    model.set_force_sum_reduction_for_comms(True), model.set_gradient_divide_factor(7)
    assert group.dividing() == (dist.ReduceOp.SUM, dist.ReduceOp.SUM, 7)
    _, group = sharded(2, 2, mp_policy=MixedPrecisionPolicy(torch.float16))
    assert group.dividing()[2] == 2  # the other half comes before the sums


def test_dividing(ranks):
    ranks(4).run(_dividing)


def _told(rank, world, method):
    (model, group), told = sharded(2), []
    for name in ("replaced", "latest"):
        getattr(group, method)(lambda *args, name=name: told.append((name, *args)))
    for last in (False, True):
        model.set_requires_gradient_sync(last), model.set_is_last_backward(last)
        backward(model)
    assert model.weight.grad.full_tensor().tolist() == [[2] * 3] * 5
    return told


def test_before_reducing(ranks):
    assert ranks(2).run(_told, "before_reducing") == [[("latest", [0])]] * 2


def test_after_last_backward(ranks):
    assert ranks(2).run(_told, "after_last_backward") == [[("latest",)]] * 2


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


def _reducing(rank, world):
    def note(record, *args):
        seen.append(_torch.fsdp.about_to_reduce(record))
        method(record, *args)
        seen.append(model.weight.grad is not None)

    (model, _), place, seen = sharded(2), _torch.fsdp.reducing_method(), []
    method = getattr(*place)
    with mock.patch.object(*place, note):
        model.set_requires_gradient_sync(False)
        backward(model)
        model.set_requires_gradient_sync(True)
        backward(model)
    return seen


def test_about_to_reduce(ranks):
    assert ranks(2).run(_reducing) == [[[], False, [0], True]] * 2


test_reducing_method = test_about_to_reduce


def _gathering(rank, world):
    (model, _), place = sharded(2), _torch.fsdp.gathering_method()
    with mock.patch.object(*place):
        model.unshard()
    before = hasattr(model.weight, "to_local")
    model.unshard()
    return before, hasattr(model.weight, "to_local")


def test_gathering_method(ranks):
    assert ranks(2).run(_gathering) == [(True, False)] * 2


def _starts(rank, world):
    warnings.simplefilter("ignore", FutureWarning)
    model = FullyShardedDataParallel(nn.Linear(3, 5), device_id=torch.device("cpu"))
    (flat,), starts = model.parameters(), _torch.fsdp.flat_parameter_starts
    return starts(flat, 20), starts(flat, 10), starts(torch.ones(20), 20)


def test_flat_parameter_starts(ranks):
    assert ranks(2).run(_starts) == [([15, 20], [0], []), ([15, 20], [0, 5], [])]

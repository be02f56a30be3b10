import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import qcomm
from tests.collectives.truth import (
    all_reduced,
    assert_identical,
    balanced,
    data,
    relative_error,
    total,
)
from tests.integrations.models import (
    INT8_ERROR,
    Given,
    batch,
    flat_gradients,
    fsdp_mesh,
    mlp,
    normal,
)


def _sharded(shape, **options):
    model = mlp(4)
    mesh = fsdp_mesh(*shape)
    fully_shard(model[0], mesh=mesh, **options)
    fully_shard([model[1], model[2]], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def _backward(model, rank, step=0):
    model(batch(rank, step)).float().square().sum().backward()


def _padded_size(shards):
    """FSDP pads a layer's 33 rows to a multiple of the shards, and qcomm each shard to groups."""
    rows = -(-33 // shards)
    return 4 * shards * sum(size + -size % 32 for size in (33 * rows, rows))


def _against_one_process(
    rank, world, shape, dtype, reduce_dtype, factor, force_sum, feedback, share
):
    truth = mlp(4)
    for other in range(world):
        _backward(truth, other, 0), _backward(truth, other, 1)
    model = _sharded(shape, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype))
    for module in (model, model[0], model[1]):
        module.set_force_sum_reduction_for_comms(force_sum)
        if factor:
            module.set_gradient_divide_factor(factor)
    state = qcomm.compress_fsdp(model, "int8", error_feedback=feedback, weight_copy=None)
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        gathered = state.bytes_sent  # in the end, the weights' bytes in one pass
        _backward(model, rank, step)

    # 16-bit arithmetic adds about one rounding error for each of four layers.
    bound = INT8_ERROR + 4 * torch.finfo(dtype or torch.float32).eps
    gradients = flat_gradients(model)
    assert 1e-4 < relative_error(gradients, flat_gradients(truth) / (factor or world)) < bound
    # Every module is compressed, not the root alone: 10 bits a value, and exponents.
    assert 1 < (state.bytes_sent - 2 * gathered) / (share * _padded_size(shape[-1]) * 10 / 8) < 1.15
    return gradients


CASES = {
    "plain": ((3,), None, None, None, False, False),
    "feedback": ((3,), None, None, None, False, True),
    "bf16": ((2,), torch.bfloat16, None, None, False, True),
    "bf16-reduced-in-fp32": ((2,), torch.bfloat16, torch.float32, None, False, True),
    "fp16": ((2,), torch.float16, None, None, False, False),
    "forced-sum": ((2,), None, None, 5.0, True, False),
    "hsdp": ((2, 2), None, None, None, False, True),
    "bf16-on-4": ((4,), torch.bfloat16, None, None, False, True),
    "bf16-hsdp": ((2, 2), torch.bfloat16, None, None, False, False),
    "factor-on-4": ((4,), None, None, 7.0, False, False),
    "factor-on-2x2": ((2, 2), None, None, 7.0, False, False),
    "factor-is-the-shard-count": ((2, 2), None, None, 2.0, False, False),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gradients_match_one_process(ranks, case):
    shape = case[0]
    # A reduce-scatter, and an all-reduce of the shard between replicas.
    share = 1 - 1 / shape[-1] + (len(shape) == 2) * 2 * (1 - 1 / shape[0]) / shape[-1]
    assert_identical(ranks(torch.Size(shape).numel()).run(_against_one_process, *case, share))


@pytest.mark.parametrize("name", ["factor-on-4", "hsdp", "factor-on-2x2", "bf16-on-4", "bf16-hsdp"])
@pytest.mark.parametrize("layout", ["aabb", "abab"])
def test_on_two_nodes_only_what_crosses_is_compressed(ranks, name, layout):
    # Under HSDP, "aabb" has shards inside a node and replicas across, and "abab" the reverse.
    share = 1 / 2 if len(CASES[name][0]) == 2 else 1 / 4
    assert_identical(ranks(layout).run(_against_one_process, *CASES[name], share))


def _hsdp_exactly(rank, world, shape):
    mesh = fsdp_mesh(*shape)
    model, parts = fully_shard(Given(4, 1024), mesh=mesh), balanced(data(world, 4, 1024))
    parts = [parts[other // shape[1]] for other in range(world)]  # so a node's mean is balanced too
    seen = []
    state = qcomm.compress_fsdp(model, "mx4")
    model.set_all_reduce_hook(lambda shard: seen.append(shard.clone()))
    model.weight.to_local().detach().copy_(normal((4 // shape[1], 1024), rank % shape[1]))
    exact = model.weight.full_tensor()
    model.unshard()
    assert torch.equal(model.weight, exact)  # the gather stays inside a node
    model.set_requires_all_reduce(False)
    model(parts[rank]).backward()
    assert state.bytes_sent == 0
    model.set_requires_all_reduce(True)
    model(parts[rank]).backward()
    means = [2 * sum(node) / shape[1] for node in torch.stack(parts).view(*shape, 4, 1024)]
    assert torch.equal(model.weight.grad.full_tensor(), all_reduced(means, "mx4", True))
    assert torch.equal(seen[-1], model.weight.grad.to_local().view(-1))
    return state.bytes_sent, state.bytes_saved


@pytest.mark.parametrize(("layout", "shape"), [("aabb", (2, 2)), ("ab", (2, 1))])
def test_hsdp_is_exact_in_a_node_and_compressed_between_replicas(ranks, layout, shape):
    shard = 4096 // shape[1]  # two replicas each send half of it twice
    sent = shard * 17 // 32 + 1024 + 4 // shape[1]  # and an exponent for each column and row
    assert set(ranks(layout).run(_hsdp_exactly, shape)) == {(sent, 2 * shard - sent)}


def _exactly(rank, world):
    model, parts = fully_shard(Given(2, 50), mesh=fsdp_mesh(2)), balanced(data(2, 2, 50))
    state = qcomm.compress_fsdp(model, "mx4", weight_copy=None)
    model(parts[rank]).backward()
    expected = total([part[rank] for part in parts], "mx4", average=True)
    assert torch.equal(model.weight.grad.to_local()[0], expected)
    sent = 34 + 52 + 200  # the gradients, their exponents, and the weights in fp32
    assert (state.bytes_sent, state.bytes_saved) == (sent, 2 * 100 - sent)


def test_a_shard_gets_the_compressed_mean(ranks):
    ranks(2).run(_exactly)


def _misuse(rank, world):
    with pytest.raises(ValueError, match="call fully_shard first"):
        qcomm.compress_fsdp(mlp(), "int8")
    model = _sharded((2, 2))
    with pytest.raises(ValueError, match=r"weight_copy='gpu'; use .*device"):
        qcomm.compress_fsdp(model, weight_copy="gpu")
    with pytest.raises(TypeError, match="weight_copy=True; use"):
        qcomm.compress_fsdp(model, weight_copy=True)
    with pytest.raises(ValueError, match="weight_copy: auto on rank 1; None on rank 3"):
        qcomm.compress_fsdp(model, weight_copy=None if rank == 3 else "auto")
    with pytest.raises(ValueError, match="format: int8 on rank 1; mx4 on rank 3"):
        qcomm.compress_fsdp(model, "mx4" if rank == 3 else "int8")
    state = qcomm.compress_fsdp(model, "int8")
    _backward(model, rank)
    assert state.bytes_sent


def test_mistakes_are_refused_at_set_up(ranks):
    ranks(4).run(_misuse)


def _two_meshes(rank, world):
    """The weights are sharded over all ranks, and the biases inside a node, as experts may be."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common as common

    other = common.HSDPMeshInfo(fsdp_mesh(2, 2), shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(parameter):
        return common.ShardPlacementResult(Shard(0), other) if parameter.dim() == 1 else None

    ours, twin = mlp(2), mlp(2)
    for module in (*ours, ours, *twin, twin):
        fully_shard(module, mesh=fsdp_mesh(world), shard_placement_fn=place)
    state = qcomm.compress_fsdp(ours, "int8", error_feedback=True)
    for step in range(2):
        assert torch.equal(ours(batch(rank, step)), twin(batch(rank, step)))
        ours.zero_grad(), twin.zero_grad()
        _backward(ours, rank, step), _backward(twin, rank, step)
        for found, wanted in zip(ours.parameters(), twin.parameters(), strict=True):
            assert (
                0 < relative_error(found.grad.full_tensor(), wanted.grad.full_tensor()) < INT8_ERROR
            )
    state.load_state_dict(state.state_dict())
    return state.step


@pytest.mark.skipif(torch.__version__ < "2.12", reason="a module has one mesh there")
def test_a_module_with_a_mesh_for_each_parameter(ranks):
    assert ranks("aabb").run(_two_meshes) == [2] * 4

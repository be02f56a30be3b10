"""A region finds the sums of gradients, and gives them the hooks' guarantees as far as it can."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.collectives import slicing
from qcomm.comm.link import reduce_scatter_single
from tests.collectives.truth import assert_identical, data, relative_error
from tests.integrations import models
from tests.integrations.models import Given, Table, flat_gradients, normal
from tests.interception.jobs import N, compressing_nothing, in_backward
from tests.ranks import device

# Two roundings to rot6 add up to 3.8%: each has 31.4 dB for heavy tails in a group that keeps its
# zeros. The rest allows for the sample of a small parameter.
ROT6 = 0.045
SHAPES = {
    "a": (130, 67),
    "gain": (67,),
    "scalar": (1,),
    "table": (301, 45),
    "bias": (3,),
    "b": (99,),
}
SIZES = {"a": 1e-6, "gain": 1.0, "scalar": 1e-9, "table": 1e3, "bias": 1e-6, "b": 1e-3}


def uneven(rank):
    """Gradients of very different sizes. Two thirds of the table's rows are idle."""
    drawn = {name: each * SIZES[name] for name, each in models.drawn(SHAPES, rank).items()}
    drawn["table"][torch.arange(301) % 3 != 0] = 0
    drawn["a"] = drawn["a"].triu()
    return {name: each.abs() if each.numel() < 9 else each for name, each in drawn.items()}


def assert_close_to_the_mean(found, world):
    parts = [uneven(rank) for rank in range(world)]
    for name, gradient in found.items():
        mean = sum(each[name].double() for each in parts) / world
        assert not gradient[mean == 0].any(), name
        error = relative_error(gradient, mean)
        assert error < ROT6, (name, error)
        assert error > 1e-4 or name != "table", "it was not rounded"


def _wrapped(rank, world, kind, options):
    model, hooked = (models.wrap(Table(SHAPES), kind, **options) for _ in range(2))
    models.compress(hooked, "rot6")
    given = dict(reversed(uneven(rank).items()))
    given["a"][:, :2] *= 1000
    for _ in range(3):  # DDP lays its buckets out anew for the second step
        with qcomm.compress("rot6", min_numel=0):
            found = models.arriving(model, given)
        assert_identical([found, models.arriving(hooked, given)])
    return found


@pytest.mark.parametrize(
    ("layout", "backend", "kind", "options"),
    [
        ("ab", None, "ddp", {}),
        ("ab", None, "ddp", {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.03}),
        ("ab", None, "ddp", {"static_graph": True}),
        ("abab", "native", "ddp", {"find_unused_parameters": True}),
        ("ab", None, "fsdp", {}),
        ("abab", "native", "fsdp", {}),
        ("abab", None, "hsdp", {}),
    ],
)
def test_ddp_and_fsdp2_get_the_bits_that_their_hooks_give(ranks, layout, backend, kind, options):
    assert_identical(ranks(layout, backend).run(_wrapped, kind, options))


def _accumulated(rank, world, region_each_pass, skips):
    model, gradients = DistributedDataParallel(Given(128, 128)), data(32 * world, 128, 128)
    nothing = contextlib.nullcontext()
    with warnings.catch_warnings(), nothing if region_each_pass else qcomm.compress("rot6"):
        warnings.filterwarnings("error", ".*compressed nothing")
        for index, each in enumerate(gradients[rank::world]):
            is_skipped = skips and index % 2 == 0
            region = qcomm.compress("rot6") if region_each_pass else nothing
            with model.no_sync() if is_skipped else nothing, region:
                model(each).backward()
    return relative_error(model.module.weight.grad, sum(gradients) / world)


@pytest.mark.parametrize(
    ("region_each_pass", "skips"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_ddps_error_does_not_grow_with_accumulation(ranks, region_each_pass, skips):
    assert 0 < ranks("ab").run(_accumulated, region_each_pass, skips)[0] < ROT6


def _fsdp1(rank, world, strategy):
    warnings.simplefilter("ignore", FutureWarning)
    mesh = models.fsdp_mesh(2, 2) if strategy == "HYBRID_SHARD" else None
    model = FullyShardedDataParallel(
        Table(SHAPES),
        sharding_strategy=ShardingStrategy[strategy],
        device_id=device(),
        device_mesh=mesh,
        use_orig_params=True,
    )
    with qcomm.compress("rot6", min_numel=4000):
        model(uneven(rank)).backward()
    with model.summon_full_params(model, with_grads=True):
        found = {name: each.grad.view(SHAPES[name]) for name, each in model.named_parameters()}
        assert_close_to_the_mean(found, world)


@pytest.mark.parametrize(
    ("layout", "strategy"), [("ab", "FULL_SHARD"), ("ab", "NO_SHARD"), ("abab", "HYBRID_SHARD")]
)
def test_fsdp1_keeps_zeros_and_small_parameters(ranks, layout, strategy):
    ranks(layout).run(_fsdp1, strategy)


def _one_buffer(rank, world, attribute, scatters):
    """As Megatron has it, and with a loss and a count packed behind the gradients."""
    model, start = Table(SHAPES), 0
    buffer = torch.zeros(22800, device=device())
    views = {}
    for name, parameter in model.named_parameters():
        views[name] = buffer[start : start + parameter.numel()].view(parameter.shape)
        setattr(parameter, attribute, views[name])
        start += parameter.numel()
    with qcomm.compress("rot6"):
        model(uneven(rank)).backward()
        for name, parameter in model.named_parameters():
            views[name].copy_(parameter.grad)
        buffer[start : start + 2] = torch.tensor([0.1 + rank, 1234567.0])
        if scatters:
            reduce_scatter_single(own := buffer.chunk(world)[rank], buffer, dist.ReduceOp.AVG)
            dist.all_gather(list(buffer.chunk(world)), own.clone())
        else:
            dist.all_reduce(buffer, dist.ReduceOp.AVG)
    assert_close_to_the_mean(views, world)
    assert_identical([buffer[start : start + 2].cpu(), torch.tensor([0.6, 1234567.0])])


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("attribute", ["grad", "main_grad"])
def test_a_buffer_that_holds_gradients_is_found_after_backward(ranks, attribute, scatters):
    ranks("ab").run(_one_buffer, attribute, scatters)


def _between_other_neighbours(rank, world, format, scatters):
    """Tensor parallelism replicates some parameters, between shards that differ by rank."""
    sizes, results = [9000, 1000, 130, 4000, 9870], []
    for neighbours in (torch.ones_like, lambda x: x * (x > 0), lambda x: x * 2.0**40):
        parts = [normal((size,), 10 * rank + index) for index, size in enumerate(sizes)]
        buffer = torch.cat([p if index % 2 else neighbours(p) for index, p in enumerate(parts)])
        model = nn.ModuleList(Given(size) for size in sizes)
        for module, view in zip(model, buffer.split(sizes), strict=True):
            module.weight.grad = view
        with qcomm.compress(format):
            for module in model:
                module(0)
            if scatters:
                reduce_scatter_single(own := buffer.chunk(world)[rank], buffer)
                dist.all_gather(list(buffer.chunk(world)), own.clone())
            else:
                dist.all_reduce(buffer)
        results.append(torch.cat(buffer.split(sizes)[1::2]))
    truth = sum(torch.cat([normal((sizes[i],), 10 * r + i) for i in (1, 3)]) for r in range(world))
    assert not torch.equal(results[0], truth)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("format", ["rot8", "rot4", "int8", "mx4"])
def test_in_a_flat_buffer_no_result_depends_on_its_neighbours(ranks, format, scatters):
    ranks("ab").run(_between_other_neighbours, format, scatters)


def _by_hand(rank, world):
    model = Table({"a": (130, 130), "unused": (N,)})
    mine = [normal((130, 130), each).triu() * torch.logspace(0, -6, 130) for each in range(world)]
    with qcomm.compress("rot6"):
        model({"a": mine[rank], **({"unused": normal(N, 0)} if rank else {})}).backward()
        if not rank:
            model.unused.grad = torch.zeros_like(model.unused)
        dist.all_reduce(copy := model.a.grad.clone())
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.data)
    assert_identical([copy, sum(mine)])
    assert not model.a.grad.tril(-1).any()
    assert 0 < relative_error(model.a.grad[:, -9:], sum(mine)[:, -9:]) < ROT6
    assert 0 < relative_error(model.unused.grad, normal(N, 0)) < ROT6


@pytest.mark.on_cpu
def test_gradients_that_are_summed_by_hand_are_found_but_not_their_copies(ranks):
    ranks("ab").run(_by_hand)


def _unknown_layout(rank, world, runs, format, dtype, scatters):
    lengths = [length for length, _ in runs]
    lengths[-1] += -sum(lengths) % world
    sizes = torch.tensor([0 if power is None else 1e3**power for _, power in runs])
    scales = sizes.repeat_interleave(torch.tensor(lengths)).to(device())
    parts = [(each * scales).to(dtype) for each in data(world, sum(lengths))]
    ours, out = parts[rank].clone(), parts[rank].new_empty(sum(lengths) // world)
    with qcomm.compress(format, min_numel=0), mock.patch.object(slicing, "WINDOW", 2048):
        if scatters:
            in_backward(lambda: reduce_scatter_single(out, ours))
            assert_identical([ours, parts[rank]])
            dist.all_gather(list(ours.chunk(world)), out)
        else:
            in_backward(lambda: dist.all_reduce(ours))
    truth = sum(each.double() for each in parts)
    for found, expected in zip(ours.split(lengths), truth.split(lengths), strict=True):
        # A short run's error is a small sample, and its sum may be small by chance.
        assert (found - expected).norm() <= 2.5 * ROT6 * expected.norm()
    return ours


@settings(max_examples=25, deadline=None)
@given(
    runs=st.lists(
        st.tuples(st.integers(15, 900), st.none() | st.integers(-4, 2)), min_size=1, max_size=12
    ),
    format=st.sampled_from(["rot6", "int8", "int8:group_size=256"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    scatters=st.booleans(),
    where=st.sampled_from([("ab", None), ("abab", "native"), ("aab", None)]),
)
def test_in_an_unknown_layout_no_run_of_15_values_is_swamped(
    ranks, runs, format, dtype, scatters, where
):
    assert_identical(ranks(*where).run(_unknown_layout, runs, format, dtype, scatters))


def _poisoned(rank, world, shape):
    x = data(world, *shape)[rank]
    x.view(-1)[[0, 5000, 9000]] = (
        torch.tensor([torch.inf, torch.nan, -torch.inf]).to(x) if rank else x.new_ones(3)
    )
    with qcomm.compress("rot6"):
        in_backward(lambda: dist.all_reduce(x))
    assert not x.view(-1)[[0, 5000, 9000]].isfinite().any()


@pytest.mark.parametrize("shape", [(N,), (128, 128)])
def test_nan_and_inf_reach_every_rank(ranks, shape):
    ranks("ab").run(_poisoned, shape)


def _with_torchs_hook(rank, world, name):
    def gradients(region):
        model = DistributedDataParallel(Given(128, 128))
        if name == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        else:  # which starts each all-reduce in the last one's callback
            state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        with region:
            for _ in range(4):
                model.zero_grad()
                model(data(world, 128, 128)[rank]).backward()
        return flat_gradients(model)

    found = gradients(qcomm.compress("rot8", min_numel=1024))
    assert 0 < relative_error(found, gradients(contextlib.nullcontext())) < 0.1
    return found


@pytest.mark.parametrize("name", ["fp16", "powersgd"])
def test_callbacks_are_in_backward_on_every_rank(ranks, name):
    assert_identical(ranks("ab").run(_with_torchs_hook, name))


def _joined(rank, world, batches, has_hook):
    model = models.wrap(Table({"a": (128, 128), "b": (N,)}), "ddp", bucket_cap_mb=0.01)
    if has_hook:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    given = {"a": normal((128, 128), 0), "b": normal(N, 1)}
    with qcomm.compress("rot6"), Join([model]):
        for _ in range(3 if rank else batches):
            found = models.arriving(model, given)
    for name in given if rank else ():
        assert 0 < relative_error(found[name], given[name] / 2) < ROT6


@pytest.mark.parametrize(("batches", "has_hook"), [(0, False), (1, False), (1, True)])
def test_join(ranks, batches, has_hook):
    ranks("ab").run(_joined, batches, has_hook)


def _with_a_sparse_table(rank, world):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 128, sparse=True), nn.Linear(128, 128)).to(device())
    model, results = DistributedDataParallel(module), []
    for region in (qcomm.compress("rot6"), qcomm.compress("rot6"), qcomm.exact()):
        model.zero_grad()
        with region:
            model(torch.arange(4 + rank, device=device())).square().sum().backward()
        results.append(module[1].weight.grad.clone())
    assert all(0 < relative_error(each, results[-1]) < ROT6 for each in results[:-1])


@pytest.mark.on_cpu
def test_ddp_with_a_sparse_table(ranks):
    ranks("ab").run(_with_a_sparse_table)


def _nothing_outlasts(rank, world):
    model, given = DistributedDataParallel(Given(128, 128)), data(world, 128, 128)
    with qcomm.compress("rot6"):
        model(given[rank]).backward()
    model.zero_grad()
    model(given[rank]).backward()
    assert_identical([model.module.weight.grad, sum(given) / world])
    qcomm.compress_ddp(model, "rot6")
    with compressing_nothing(qcomm.compress("rot2")):
        model(given[rank]).backward()


def test_a_model_is_left_as_it_was(ranks):
    ranks("ab").run(_nothing_outlasts)

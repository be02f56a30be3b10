"""The DDP hook beside stock DDP, in every way that DDP is used."""

import contextlib
import copy
import itertools
import os
import random
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import qcomm
from tests.collectives.truth import (
    all_reduced,
    assert_identical,
    balanced,
    data,
    keeping_zeros,
    node_sums,
    relative_error,
    rounded,
    total,
)
from tests.integrations.models import INT8_ERROR, Given, batch, flat_gradients, mlp
from tests.ranks import DEAD, Ranks, device

TINY_BUCKETS = {"bucket_cap_mb": 0.002}  # about a layer each


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


class Net(nn.Module):
    def __init__(self, layers=6, skip=(), between=None, reentrant=None, sparse=False):
        super().__init__()
        self.layers = mlp(layers)
        self.table = nn.Embedding(20, 33, sparse=True).to(device()) if sparse else None
        self.skip, self.between, self.reentrant = skip, between, reentrant

    def forward(self, x):
        if self.table is not None:
            x = x + self.table((x[:, 0].abs() * 9).long() % 20)
        for index, layer in enumerate(self.layers):
            if index in self.skip:
                continue
            if self.reentrant is None or index == 0:
                x = layer(x)
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant)
            if self.between:
                x = InBackward.apply(x, self.between)
        return x.square().mean()


def _dawdle(rank):
    return lambda: time.sleep(random.random() * 0.004 * (rank == 1))


def _blocking_all_reduce():
    x = torch.ones(3, device=device())
    dist.all_reduce(x)
    assert x[0] == dist.get_world_size()


# name: rank -> (options of Net, options of DDP, options of _gradients)
SCENARIOS = {
    "one-bucket": lambda rank: ({}, {"bucket_cap_mb": 25}, {}),
    "many-buckets-and-a-slow-rank": lambda rank: (
        {"layers": 18, "between": _dawdle(rank)},
        {},
        {"steps": 10},
    ),
    "all-reduce-inside-backward": lambda rank: ({"between": _blocking_all_reduce}, {}, {}),
    "no-sync": lambda rank: ({}, {}, {"microbatches": 3}),
    "unused": lambda rank: ({"skip": [2]}, {"find_unused_parameters": True}, {}),
    "unused-by-rank": lambda rank: ({"skip": [rank + 1]}, {"find_unused_parameters": True}, {}),
    "last-bucket-skipped": lambda rank: (
        {"skip": [0, 1]},
        {"find_unused_parameters": True, "skip_all_reduce_unused_params": True},
        {},
    ),
    "static-graph": lambda rank: ({"skip": [3]}, {"static_graph": True}, {}),
    "bucket-views": lambda rank: ({}, {"gradient_as_bucket_view": True}, {"microbatches": 2}),
    "checkpoint": lambda rank: ({"reentrant": False}, {}, {}),
    "reentrant-checkpoint": lambda rank: ({"reentrant": True}, {}, {}),
    "sparse": lambda rank: ({"sparse": True}, {}, {}),
}


def _gradients(model, rank, steps=4, microbatches=1):
    for step in range(steps):
        model.zero_grad()
        for part in range(microbatches):
            with model.no_sync() if part < microbatches - 1 else contextlib.nullcontext():
                model(batch(rank, step * microbatches + part)).backward()
        yield flat_gradients(model)


def _hook(model, format, by_hand, **options):
    if not by_hand:
        return qcomm.compress_ddp(model, format, **options)
    state = qcomm.HookState(format, **options)
    model.register_comm_hook(state, qcomm.allreduce_hook)
    return state


def _scenario(rank, world, name, by_hand):
    net, ddp, run = SCENARIOS[name](rank)
    stock, ours = (DDP(Net(**net), **{**TINY_BUCKETS, **ddp}) for _ in range(2))
    expected = list(_gradients(stock, rank, **run))
    state = _hook(ours, "int8", by_hand, error_feedback=by_hand)
    actual = list(_gradients(ours, rank, **run))
    # Error feedback sends the last step's error beside this step's own.
    bound = INT8_ERROR * (2**0.5 if by_hand else 1)
    assert all(0 < relative_error(a, e) < bound for a, e in zip(actual, expected, strict=True))
    assert min(state.bytes_sent, state.bytes_saved) > 0  # against bf16, even in such tiny buckets
    return torch.stack(actual)


WORLDS = [2, 3, "abab"]


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_gradients_match_stock_ddp_and_replicas_stay_identical(ranks, name, world):
    """Each scenario, and each world, meets both ways to register the hook."""
    by_hand = (list(SCENARIOS).index(name) + WORLDS.index(world)) % 2 == 1
    backend = "gloo" if name == "sparse" else None  # NCCL takes no sparse tensors
    assert_identical(ranks(world, backend).run(_scenario, name, by_hand))


def _exactly(rank, world, format, gather_format, dtype):
    model, parts = DDP(Given(1001).to(dtype)), balanced(data(world, 1001, dtype=dtype))
    state = qcomm.compress_ddp(model, format, gather_format=gather_format)
    sizes = 2.0 ** (torch.arange(1001, device=device()) % 20).to(dtype)
    model(parts[rank] * sizes).backward()
    padded = [nn.functional.pad(part, (0, 23)) for part in parts]  # to whole groups
    formats = [keeping_zeros(each) for each in (format, gather_format or format)]
    expected = all_reduced(padded, formats[0], True, formats[1])[:1001] * sizes
    assert torch.equal(model.module.weight.grad, expected)
    return state.bytes_sent, state.bytes_saved


def test_the_gradient_is_the_compressed_mean(ranks):
    # Each rank sends 1002 exponents, and 512 values each way. bf16 would send 1001 values.
    sent = 1002 + 16 * 17 + 16 * 40
    assert ranks(2).run(_exactly, "mx4", "int8", torch.float32) == [(sent, 2002 - sent)] * 2
    ranks(3).run(_exactly, "int4", None, torch.bfloat16)


def _on_two_nodes(rank, world):
    model, parts = DDP(Given(64, 64)), balanced(data(world, 64, 64))
    state = qcomm.compress_ddp(model, "int8")
    model(parts[rank]).backward()
    format = keeping_zeros("int8")
    expected = rounded(total(node_sums(parts, "abab"), format) / world, format)
    assert torch.equal(model.module.weight.grad, expected)
    return state.bytes_sent, state.bytes_saved


def test_nodes_are_found_with_no_option(ranks):
    # Each rank carries half of its node's sum and 128 exponents, and sends half of that each way.
    # At best, a node would send all the values once in bf16.
    sent, plain = 2 * 1024 * 10 // 8 + 64, 4096 * 2 // 2
    assert ranks("abab").run(_on_two_nodes) == [(sent, plain - sent)] * 4


def _overlap(rank, world):
    """Backward stops at each layer until some more bytes have left."""
    seen = []

    def wait_for_more():
        deadline = time.monotonic() + 0.5
        while seen and state.bytes_sent == seen[-1] and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.append(state.bytes_sent)

    model = DDP(Net(), **TINY_BUCKETS)
    state = qcomm.compress_ddp(model, "int8")
    list(_gradients(model, rank, steps=2))
    model.module.between = wait_for_more
    list(_gradients(model, rank, steps=1))
    return len(set(seen))


def test_buckets_leave_while_backward_still_runs(ranks):
    assert min(ranks(2).run(_overlap)) >= 5


def _blocking_on_another_group(rank, world, by_hand):
    """Rank 0 reaches it before any bucket, and rank 1 after most."""
    other, layers = dist.new_group(), itertools.cycle(range(6))

    def maybe_block():
        if next(layers) == 5 * rank:
            qcomm.all_reduce(torch.ones(3, device=device()), group=other, format="bf16")
            dist.barrier(other)

    expected = list(_gradients(DDP(Net()), rank))
    # With this option, the first step has several buckets too.
    model = DDP(Net(between=maybe_block), find_unused_parameters=True, **TINY_BUCKETS)
    _hook(model, "int8", by_hand, monitor=qcomm.Monitor(every=2))
    actual = list(_gradients(model, rank))
    assert all(0 < relative_error(a, e) < INT8_ERROR for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("by_hand", [False, True])
def test_backward_may_block_on_another_group_anywhere(ranks, by_hand):
    ranks(2, "gloo").run(_blocking_on_another_group, by_hand, timeout=120)  # NCCL needs one order


def _compiled(rank, world, optimize_ddp):
    expected = list(_gradients(DDP(Net()), rank))
    torch._dynamo.reset()
    with torch._dynamo.config.patch(optimize_ddp=optimize_ddp):
        model = torch.compile(DDP(Net()), backend="aot_eager")
        qcomm.compress_ddp(model, "int8")
        actual = list(_gradients(model, rank))
    assert all(0 < relative_error(a, e) < INT8_ERROR for a, e in zip(actual, expected, strict=True))
    return torch.stack(actual)


@pytest.mark.parametrize(("world", "optimize_ddp"), [(2, True), (3, True), (2, "python_reducer")])
def test_torch_compile(ranks, world, optimize_ddp):
    assert_identical(ranks(world).run(_compiled, optimize_ddp))


def _join(rank, world, reentrant):
    def moved(compress):
        model = DDP(Net(reentrant=reentrant), **TINY_BUCKETS)
        start = nn.utils.parameters_to_vector(model.parameters()).detach()
        if compress:
            qcomm.compress_ddp(model, "int8", error_feedback=bool(reentrant))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Join([model]):
            for _ in _gradients(model, rank, steps=[2, 5, 3, 2][rank]):
                optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach() - start

    actual = moved(True)
    assert 0 < relative_error(actual, moved(False)) < INT8_ERROR
    return actual


@pytest.mark.parametrize("world", [2, 3, "abab"])
@pytest.mark.parametrize("reentrant", [None, True])
def test_join_with_uneven_batches(ranks, world, reentrant):
    assert_identical(ranks(world).run(_join, reentrant))


def _overflow(rank, world, format, bad):
    model, scaler = DDP(Given(100)), torch.amp.GradScaler(device().type, init_scale=4.0)
    qcomm.compress_ddp(model, format)
    optimizer, gradient = torch.optim.SGD(model.parameters(), 1.0), torch.ones(100, device=device())
    gradient[50] = bad if rank == 1 else 1
    scaler.scale(model(gradient)).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale(), bool(model.module.weight.any())


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("format", ["fp16", "int8", "mx4"])
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(ranks, world, format, bad):
    assert ranks(world).run(_overflow, format, bad) == [(2.0, False)] * world


def _accumulate(rank, world):
    model = DDP(Given(5))
    qcomm.compress_ddp(model, "int4", error_feedback=True)
    for _ in range(4):
        model(torch.ones(5, device=device())).backward()
    return model.module.weight.grad.tolist()


def test_one_rank_adds_up_microbatches(ranks):
    assert ranks(1).run(_accumulate) == [[4] * 5]


def _on_groups(rank, world):
    mesh = init_device_mesh(device().type, (2, 2))
    expected = list(_gradients(DDP(Net(sparse=True)), rank))
    model = DDP(Net(sparse=True), **TINY_BUCKETS)
    state = qcomm.compress_ddp(model, "int8", group=mesh)
    actual = list(_gradients(model, rank))
    assert all(0 < relative_error(a, e) < INT8_ERROR for a, e in zip(actual, expected, strict=True))
    # Between nodes, each rank sends half of the 6 layers at 10 bits a value, and some padding.
    assert 1 < state.bytes_sent / (4 * 6 * 34 * 33 / 2 * 10 / 8) < 1.2

    model, parts = DDP(Given(64), process_group=mesh.get_group(1)), balanced(data(world, 64))
    with pytest.raises(ValueError, match="does not hold the model's ranks"):
        qcomm.compress_ddp(model, "mx4", group=mesh.get_group(0))
    qcomm.compress_ddp(model, "mx4")
    model(parts[rank]).backward()
    assert torch.equal(model.module.weight.grad, all_reduced(parts[rank & 2 :][:2], "mx4", True))
    return torch.stack(actual)


def test_two_levels_and_subgroups(ranks):
    assert_identical(ranks(4, "gloo").run(_on_groups))  # NCCL takes no sparse tensors


def _misuse(rank, world):
    model = DDP(Given(64))
    with pytest.raises(TypeError, match="model is a Given; wrap it"):
        qcomm.compress_ddp(model.module, "int8")
    with pytest.raises(ValueError, match="hfp8"):
        qcomm.compress_ddp(model, "hfp8")
    for option in ("error_feedback", "grad_scaler", "monitor"):
        with pytest.raises(TypeError, match=f"{option} must be.*'yes'"):
            qcomm.compress_ddp(model, "int8", **{option: "yes"})
    with pytest.raises(ValueError, match="format: int8 on rank 0; mx4 on rank 1"):
        qcomm.compress_ddp(model, ["int8", "mx4"][rank])

    qcomm.compress_ddp(model, "int8")
    model(torch.ones(64, device=device())).backward()
    assert copy.deepcopy(model).module.weight.shape == (64,)

    model = DDP(Given(64))
    _hook(model, ["int8", "mx4"][rank], by_hand=True)
    with pytest.raises(ValueError, match="format: int8 on rank 0; mx4 on rank 1"):
        model(torch.ones(64, device=device())).backward()


def test_mistakes_are_refused_at_set_up(ranks):
    ranks(2).run(_misuse)


def _die_in_backward(rank, world):
    countdown = iter(range(15, -99, -1))  # half way through the third step

    def maybe_die():
        if next(countdown) == 0 and rank == world - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    model = DDP(Net(between=maybe_die), **TINY_BUCKETS)
    qcomm.compress_ddp(model, "int8")
    steps = _gradients(model, rank)
    next(steps), next(steps)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=2))
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|timeout|broken pipe"):
        next(steps)
    return time.monotonic() - start


@pytest.mark.parametrize("world", [2, 3, "aabb"])
def test_a_rank_killed_in_backward_gives_the_others_an_exception(world):
    with contextlib.closing(Ranks(world)) as pool:
        *seconds, last = pool.run(_die_in_backward, may_die=True)
    assert last == DEAD
    assert max(seconds) < 12  # the group's timeout, and room for a busy machine

"""FSDP2 computes with exactly the weights of a plain twin, while only their changes travel."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

import qcomm
from qcomm import _torch
from qcomm.collectives import slicing
from qcomm.comm import agreement
from tests.integrations.models import assert_equal, fsdp_mesh, normal, whole
from tests.interception import wire
from tests.lossless.samples import random_bits
from tests.ranks import device

BF16 = MixedPrecisionPolicy(torch.bfloat16)


class Seeing(nn.Module):
    """Notes the bits of its weights in forward and in backward."""

    def __init__(self, seen, weights):
        super().__init__()
        self.seen = seen
        self.weights = nn.ParameterList(
            nn.Parameter(each.to(device()).clone(), index == 0)
            for index, each in enumerate(weights)
        )

    def look(self, *_):
        self.seen += [each.detach().view(-1).view(torch.uint8).clone() for each in self.weights]

    def forward(self, x):
        self.look()
        x = x.clone()
        if x.requires_grad:
            x.register_hook(self.look)
        return x + self.weights[0].nan_to_num().sum().float()


def _new(weights=None, shape=None, order=(0, 1, 2), **options):
    """Return a sharded model of three layers, and the list of what they see."""
    seen, mesh = [], fsdp_mesh(*shape or [torch.distributed.get_world_size()])
    layers = [
        Seeing(seen, weights or [0.02 * normal(size, seed) for size in [(67, 300), (5,)]])
        for seed in range(3)
    ]
    model = nn.Sequential(*(layers[index] for index in order))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model, seen


def _compress(model, surveys=False, **options):
    """Ranks survey their weights on a GPU, and on the CPU if they are told that it is one."""
    with mock.patch.object(agreement, "wanted", return_value=not surveys):
        return qcomm.compress_fsdp(model, "rot6", **{"weight_copy": "host", **options})


def _forward(model):
    return model(torch.ones((), device=device(), requires_grad=True))


def _shard(model, layer=1):
    return _torch.fsdp.sharded_groups(model)[layer].sharded_parameters[0]._local_tensor.data


def _step(model):
    _forward(model).backward()


def _on_one_rank(model):
    if torch.distributed.get_rank() == 1:
        _shard(model)[-1, -1] += 1
    _step(model)


def _everywhere(model):
    for layer in range(3):
        _shard(model, layer).mul_(1.004)
    _step(model)


def _to_any_bits(model):
    shard, generator = _shard(model), torch.Generator().manual_seed(torch.distributed.get_rank())
    shard.copy_(random_bits(shard.numel(), shard.dtype, generator).view(shard.shape))
    _step(model)


def _before_backward(model):
    loss = _forward(model)
    _shard(model).add_(0.01)
    loss.backward(retain_graph=True)
    _shard(model).add_(0.01)
    loss.backward()


def _between_evaluations(model):
    for mode in (torch.no_grad, torch.inference_mode):
        _shard(model).neg_()
        with mode():
            _forward(model)


def _by_loading(model):
    model.load_state_dict({name: 0 * each for name, each in model.state_dict().items()})
    _step(model)


def _while_prefetched(model):
    for layer in model:
        _shard(model).add_(0.01)
        layer.unshard(async_op=True)
    _shard(model).add_(0.01)
    _step(model)


CHANGES = (
    *(_step, _step, _on_one_rank, _everywhere, _before_backward, _between_evaluations),
    *(_while_prefetched, _to_any_bits, _by_loading, _everywhere),
)


def _beside_a_twin(rank, world, surveys, weight_copy, changes=CHANGES, building=()):
    (twin, expected), (model, seen) = _new(**dict(building)), _new(**dict(building))
    with mock.patch.object(slicing, "WINDOW", 8192):
        _compress(model, surveys, weight_copy=weight_copy)
        for change in changes:
            change(twin), change(model)
            assert expected
            assert_equal(seen, expected)
            seen.clear(), expected.clear()


@pytest.mark.parametrize(
    ("layout", "backend", "surveys", "weight_copy"),
    [
        ("ab", None, False, "auto"),
        ("ab", "native", True, "host"),
        ("aabb", None, True, "device"),
        ("abab", "native", False, "host"),
        ("abaa", None, False, "host"),
        ("aabbb", "native", True, "device"),
        (3, None, True, "host"),
    ],
)
def test_weights_are_exact_however_they_change(ranks, layout, backend, surveys, weight_copy):
    ranks(layout, backend).run(_beside_a_twin, surveys, weight_copy)


BUILDS = {
    "bf16": {"mp_policy": BF16},
    "a layer that runs twice": {"order": (0, 1, 2, 1)},
    "HSDP whose shards span nodes": {"shape": (2, 2), "mp_policy": BF16},
    "resharded to two": {"reshard_after_forward": 2},
}


@pytest.mark.parametrize("name", BUILDS)
def test_other_ways_to_shard(ranks, name):
    changes = _step, _everywhere, _on_one_rank, _between_evaluations, _everywhere
    ranks("abab", "native").run(_beside_a_twin, True, "host", changes, BUILDS[name])


FROZEN = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)


def _any_weights(rank, world, frozen, surveys):
    generator = torch.Generator().manual_seed(0)
    weights = [normal((3, 5), 0).bfloat16()]
    weights += [random_bits(numel, dtype, generator) for dtype, numel in frozen]
    changes = _step, _everywhere, _step
    _beside_a_twin(rank, world, surveys, "host", changes, {"weights": weights})


def test_packed_codes_in_a_frozen_bf16_parameter(ranks):
    """QLoRA stores its 4-bit codes so. They include every pattern of NaN."""
    ranks("ab").run(_any_weights, [(torch.bfloat16, 2**17)], False)


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.sampled_from(FROZEN), st.integers(1, 3000)), max_size=2), st.booleans()
)
@example([(torch.float8_e4m3fn, 6)], True)  # a shard of an odd number of bytes
def test_frozen_parameters_of_any_dtype_and_size(ranks, frozen, surveys):
    ranks("ab").run(_any_weights, frozen, surveys)


def _qlora(rank, world):
    """torchao's NF4 is a tensor subclass that has FSDP2 gather its codes and scales."""
    from torchao.quantization import to_nf4
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(Lora(nn.Linear(512, 512, bias=False)) for _ in range(2)))
        for block in model.to(device(), torch.bfloat16):
            layer = block.layer
            layer.weight = nn.Parameter(to_nf4(layer.weight), requires_grad=False)
            layer.forward = lambda x, layer=layer: linear_nf4(x, layer.weight)
            fully_shard(block, mesh=fsdp_mesh(world))
        return fully_shard(model, mesh=fsdp_mesh(world))

    twin, model, x = build(), build(), normal((2, 512), rank).bfloat16()
    state = _compress(model, surveys=True)
    for _ in range(3):
        before = torch.tensor([state.bytes_sent, state.bytes_saved])
        outputs = [each(x) for each in (twin, model)]
        assert_equal(*outputs)
        for each, output in zip((twin, model), outputs, strict=True):
            output.sum().backward()
            each[1].up.weight.detach().mul_(1.01)
    return (torch.tensor([state.bytes_sent, state.bytes_saved]) - before).tolist()


def test_qlora_through_a_tensor_subclass(ranks):
    pytest.importorskip("torchao")
    for sent, saved in ranks("ab").run(_qlora):
        assert saved > 20 * sent


def _read_after_evaluating(rank, world):
    model = nn.Linear(40, 12).to(device())
    torch.distributed.broadcast(model.weight.data, 0)
    weight = model.weight.detach().clone()
    _compress(fully_shard(model, mesh=fsdp_mesh(world)))
    with torch.inference_mode():
        model(torch.ones(40, device=device()))
    assert_equal(whole(model.weight.detach()), weight)


def test_an_average_of_the_weights_reads_exact_ones(ranks):
    ranks("ab").run(_read_after_evaluating)


def _changing_in_forward(model, when):
    """The first layer changes the last one's shard, in the passes that `when` picks."""
    passes = iter(range(100))

    def change(*_):
        if when(next(passes)):
            _shard(model, 2).add_(0.01)
            if device().type == "cuda":  # FSDP's own streams would race with the change
                torch.cuda.synchronize()

    model[0].register_forward_hook(change)


def _within_a_pass(rank, world, surveys, first):
    (twin, expected), (model, seen) = _new(), _new()
    _compress(model, surveys)
    for each in (twin, model):
        _changing_in_forward(each, lambda number: number >= first and rank == 1)
        for _ in range(4):
            _step(each)
    assert_equal(seen, expected)


@pytest.mark.parametrize(("surveys", "first"), [(False, 2), (True, 0)])
def test_a_change_within_a_pass(ranks, surveys, first):
    ranks("ab").run(_within_a_pass, surveys, first)


def _surprise(rank, world):
    model, _ = _new()
    _compress(model, surveys=True)
    _changing_in_forward(model, lambda number: number == 1)
    _step(model)
    with pytest.raises(RuntimeError, match=r"changed in the middle .* QCOMM_CHECK=1"):
        _step(model)


def _damaged(rank, world):
    model, _ = _new()
    _compress(model)
    _step(model)
    copy = _torch.fsdp.sharded_groups(model)[0].collectives[1]._copy
    copy._windows[0].rows[1 - rank, 7] ^= 1
    with pytest.raises(RuntimeError, match="copy of the weights no longer matches"):
        _everywhere(model)


@pytest.mark.on_cpu  # on a GPU, the assertion ends the process's use of it
@pytest.mark.parametrize("case", [_surprise, _damaged])
def test_wrong_weights_stop_the_run(ranks, case):
    ranks("ab", "native").run(case)


class Lora(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Linear(layer.in_features, 4, bias=False)
        self.up = nn.Linear(4, layer.out_features, bias=False)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def _bytes_of_a_step(rank, world, lora, width=1024):
    """Return the last step's bytes from a node: on the wire, counted, in bf16, and foreseen."""
    torch.manual_seed(0)
    layers = [nn.Linear(width, width, bias=False) for _ in range(2)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.02)
    model = nn.Sequential(*(map(Lora, layers) if lora else layers)).to(device())
    for module in (*model, model):
        fully_shard(module, mesh=fsdp_mesh(world), mp_policy=BF16)
    with qcomm.profile(show=False, gbits=1) as traffic:
        model(normal((1, width), 0)).sum().backward()
    estimate = traffic.estimate("rot6", 1)
    assert estimate.lines == ('qcomm.compress_fsdp(model, "rot6")',)

    state = qcomm.compress_fsdp(model, "rot6")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for step in range(2 if lora else 10):
        before = torch.tensor([state.bytes_sent, state.bytes_saved])
        with wire.counting() as counted:
            x, target = normal((2, 16, width), 100 * step + rank)
            optimizer.zero_grad()
            (model(x) * target).sum().backward()
        optimizer.step()
    counts = torch.tensor([state.bytes_sent, state.bytes_saved]) - before
    torch.distributed.all_reduce(counts)
    sent, saved = (counts / 2).tolist()
    return max(counted.leaving.values()), sent, sent + saved, estimate


@pytest.mark.on_cpu
@wire.needs_counters
@pytest.mark.parametrize("layout", ["ab", "aabb"])
def test_a_whole_step_on_the_wire(ranks, layout):
    on_wire, counted, plain, estimate = ranks(layout).run(_bytes_of_a_step, False)[0]
    assert plain == 3 * 2 * 2**20  # two gathers and a sum, each of half of the model in bf16
    assert plain / on_wire >= 4.5
    assert counted == pytest.approx(on_wire, rel=0.02)
    assert estimate.bytes_in_bf16 == plain
    assert estimate.bytes_after == pytest.approx(on_wire, rel=0.05)


@pytest.mark.on_cpu
@wire.needs_counters
def test_frozen_weights_cross_once(ranks):
    on_wire, counted, plain, estimate = ranks("ab").run(_bytes_of_a_step, True)[0]
    assert plain / on_wire > 100
    assert estimate.bytes_in_bf16 / estimate.bytes_after > 100
    assert counted < on_wire < counted + 4096  # gloo's own headers


class Custom(DefaultAllGather):
    calls = 0

    def __call__(self, **arguments):
        self.calls += 1
        return super().__call__(**arguments)


def _without_a_copy(rank, world):
    def gathered(model, state):
        """The bytes of a second forward pass, which a copy would all but save."""
        with torch.no_grad():
            _forward(model)
            before = state.bytes_sent
            _forward(model)
        return state.bytes_sent - before

    plain = 3 * (34 * 300 + 3) * 4
    model, _ = _new()
    assert gathered(model, _compress(model, weight_copy=None)) == plain

    state = _compress(model, weight_copy="auto")
    assert gathered(model, state) < 100
    state.set_format("fp32")  # which concerns the gradients alone
    assert gathered(model, state) < 100

    model[0].set_custom_all_gather(custom := Custom())
    assert gathered(model, _compress(model, weight_copy="auto")) // 100 == plain // 300
    assert custom.calls == 2
    with pytest.warns(RuntimeWarning, match="replaces the model's custom collective Custom"):
        assert gathered(model, _compress(model, weight_copy="device")) < 100

    # One node's memory is too small for the copies of so many ranks.
    crowded = {"LOCAL_WORLD_SIZE": str(10**9)} if rank else {}
    with mock.patch.dict(os.environ, crowded), pytest.warns(RuntimeWarning, match="a quarter"):
        assert gathered(model, _compress(model, weight_copy="auto")) == plain


def test_when_there_is_no_copy(ranks):
    ranks("ab").run(_without_a_copy)

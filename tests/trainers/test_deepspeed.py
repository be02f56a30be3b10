"""Real DeepSpeed engines, beside uncompressed twins and float64."""

import copy
import importlib.util
import math
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qcomm
from qcomm.comm import agreement
from qcomm.integrations import one_node
from qcomm.integrations.deepspeed import compress_engine as compress
from qcomm.integrations.deepspeed import state_of
from tests.integrations.models import Given, Several, normal, still_owed
from tests.interception import wire
from tests.launcher.shared import lines
from tests.trainers.engines import (
    DTYPES,
    Net,
    deepspeed,
    initialize,
    masters,
    tokens,
    train,
    weights,
)

if not importlib.util.find_spec("deepspeed"):
    pytest.skip("needs deepspeed", allow_module_level=True)

OFFLOADED = {"device": "cpu", "pin_memory": False}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _beside_a_twin(rank, world, stage, dtype, config, reentrant=None, options=None):
    ours, twin = (initialize(Net(reentrant), stage, dtype, **config) for _ in range(2))
    state, first = compress(ours, "rot6", **options or {}), masters(twin)
    train(ours, 2), train(twin, 2)
    found, wanted, computed_with = masters(ours), masters(twin), weights(ours)
    for name, value in wanted.items():
        # rot6 has 30 dB, or 3% of each rank's gradient, which is up to twice the size of their
        # mean. An all-reduce rounds again, for 7% in all.
        error, moved = (found[name] - value).norm(), (value - first[name]).norm()
        assert error <= 0.07 * moved, name
        assert_same(computed_with[name], found[name].to(DTYPES[dtype]))
    assert not torch.equal(found["block.1.weight"], wanted["block.1.weight"])
    assert_same(computed_with["frozen.weight"], Net().frozen.weight.detach().to(DTYPES[dtype]))
    assert state.step == 2
    assert state.bytes_sent > 0
    return computed_with


ACCUMULATING = {"gradient_accumulation_steps": 3}
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
CONFIGURATIONS = {
    "0-fp32": (0, "fp32", {"gradient_clipping": 0.1, "prescale_gradients": True}),
    "0-bf16": (0, "bf16", ACCUMULATING),
    "0-fp16": (0, "fp16", {"gradient_predivide_factor": 4.0}),
    "1-bf16": (1, "bf16", ACCUMULATING),
    "1-fp32-gradients": (1, "bf16", IN_FP32 | ACCUMULATING),
    "1-fp16-offloaded": (1, "fp16", {"zero": {"offload_optimizer": OFFLOADED}}),
    "2-bf16-overlapped": (2, "bf16", {"zero": {"overlap_comm": True}, "gradient_clipping": 0.1}),
    "2-fp32-gradients": (2, "bf16", IN_FP32 | ACCUMULATING, True),
    "2-scattered": (2, "fp16", {"zero": {"contiguous_gradients": False}, **ACCUMULATING}),
    "2-to-owners": (2, "fp32", {"zero": {"use_multi_rank_bucket_allreduce": False}}),
    "3-bf16": (3, "bf16", {"gradient_clipping": 0.1, **ACCUMULATING}, False),
    "3-fp16": (3, "fp16", {"zero": {"reduce_scatter": False}, "communication_data_type": "fp32"}),
    "3-fp32": (
        3,
        "fp32",
        {
            "zero": {"overlap_comm": False, "reduce_scatter": False},
            "gradient_predivide_factor": 4.0,
        },
        True,
    ),
    "3-offloaded": (
        3,
        "bf16",
        {"zero": {"offload_optimizer": OFFLOADED, "offload_param": OFFLOADED}},
    ),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_it_trains_like_plain_deepspeed_with_exact_weights(ranks, name):
    assert_same(*ranks("ab").run(_beside_a_twin, *CONFIGURATIONS[name]))


@settings(max_examples=6)
@given(
    stage=st.integers(1, 3),
    dtype=st.sampled_from(list(DTYPES)),
    zero=st.fixed_dictionaries(
        {
            "reduce_bucket_size": st.sampled_from([100, 7000, 10**6]),
            "contiguous_gradients": st.booleans(),
            "overlap_comm": st.booleans(),
            "reduce_scatter": st.booleans(),
        }
    ),
    accumulated=st.integers(1, 2),
    weight_copy=st.sampled_from(["host", "device", None]),
    error_feedback=st.booleans(),
)
def test_settings_combine(ranks, stage, dtype, zero, accumulated, weight_copy, error_feedback):
    config = {"zero": zero, "gradient_accumulation_steps": accumulated}
    options = {"weight_copy": weight_copy, "error_feedback": error_feedback}
    first, *others = ranks("aabb").run(_beside_a_twin, stage, dtype, config, None, options)
    assert_same(others, [first] * 3)


def _notices(rank, world):
    engine, one_node._has_said = initialize(Net(), 2), False
    with lines() as said:
        compress(engine)
    return sum("ranks are on one node" in line for line in said)


@pytest.mark.parametrize(("layout", "counts"), [("aa", [1, 0]), ("ab", [0, 0])])
def test_a_job_on_one_node_is_told_so(ranks, layout, counts):
    assert ranks(layout).run(_notices) == counts


def _step(engine, gradients):
    """Return the mean gradients that SGD at a rate of 1 applied, from weights of zero."""
    before = masters(engine)
    engine.backward(engine(gradients))
    engine.step()
    return {name: before[name].double() - each for name, each in masters(engine).items()}


def _uneven(shape, seed):
    """Rows and columns differ by up to 2**20 each, and every third row is zero."""
    rows, columns = (2.0 ** (torch.arange(size) * 7 % 21 - 20) for size in shape)
    rows[::3] = 0
    return normal(shape, seed) * rows[:, None] * columns, rows[:, None] * columns


def _balanced(rank, world, stage, shape):
    engine = initialize(Given(*shape), stage, "fp32", lr=1.0)
    compress(engine, "rot6")
    found = _step(engine, _uneven(shape, rank)[0])["weight"]
    truth = torch.stack([_uneven(shape, each)[0] for each in range(world)]).double().mean(0)
    sizes = _uneven(shape, 0)[1]
    assert not found[sizes == 0].any()
    # In units of its own size, a value is N(0, 1) on each rank, and their mean has sigma 1/2. rot6
    # loses 3% of that in each rounding. Powers of two leave rows and columns up to twice too
    # small each, so 20% bounds the error. Unbalanced, small values would be off by 2**20.
    errors = ((found - truth) / sizes)[(sizes > 0).any(1)] / 0.5
    for dim in (0, 1):
        assert 0 < errors.square().mean(dim).sqrt().max() < 0.2


@pytest.mark.parametrize(
    ("stage", "shape"),
    [
        pytest.param(0, (37, 100), id="replicas"),
        pytest.param(2, (37, 300), id="larger-than-a-bucket"),
        pytest.param(3, (40, 100), id="shards-of-whole-rows"),
        pytest.param(3, (37, 101), id="shards-that-end-inside-rows"),
    ],
)
def test_rows_and_columns_are_balanced_and_zeros_stay(ranks, stage, shape):
    ranks("aabb").run(_balanced, stage, shape)


def _fed_back(rank, world, stage, shape):
    engine = initialize(Given(*shape), stage, "fp16", lr=1.0)
    state, owed = compress(engine, "rot4", error_feedback=True), torch.zeros(shape).double()
    scaler = engine.optimizer.loss_scaler
    for step in range(3):
        scaler.cur_scale = 8.0**step
        everyones = [normal(shape, 10 * step + each).half() for each in range(world)]
        applied = _step(engine, everyones[rank])["weight"]
        owed += torch.stack(everyones).double().mean(0) - applied
    kept = still_owed(state.state_dict())["weight"].view(shape).contiguous()
    dist.all_reduce(kept)
    # Nothing is lost but in rounding three results below 4 to fp16, by up to 2**-10 each.
    assert (owed - kept).abs().max() <= 3 * 2**-10 < owed.abs().max() / 10

    gradient = normal(shape, rank).half()
    gradient.view(-1)[0] = math.inf if rank == world - 1 else 0
    assert not _step(engine, gradient)["weight"].any()
    assert (engine.skipped_steps, scaler.cur_scale, state.step) == (1, 32, 4)
    assert not still_owed(state.state_dict())["weight"].any()


@pytest.mark.parametrize(("stage", "shape"), [(2, (37, 101)), (3, (37, 101)), (3, (3, 501))])
def test_residuals_follow_the_loss_scale_and_an_overflow_drops_them(ranks, stage, shape):
    ranks("aabb").run(_fed_back, stage, shape)


def _formats(rank, world, stage):
    engine = initialize(Several(2, 8, 64), stage, "fp32", lr=1.0)
    samples = []
    options = {
        "overrides": {"*.1.weight": "fp32"},
        "monitor": qcomm.Monitor(samples.append, every=1),
    }
    state = compress(engine, {0: "rot8", 2: "rot4"}, start_step=1, **options)
    errors, gradient = [], normal((8, 64), 0)
    for step in range(4):
        if step == 3:
            state.set_format("fp32")
        found = _step(engine, {0: gradient, 1: gradient}).values()
        errors.append([float((each - gradient).norm() / gradient.norm()) for each in found])
    return errors, len(samples)


@pytest.mark.parametrize("stage", [1, 3])
def test_formats_follow_steps_and_names(ranks, stage):
    errors, samples = ranks("ab").run(_formats, stage)[0]
    (start, fine, coarse, off), overridden = zip(*errors, strict=True)
    assert max(start, off, *overridden) < 1e-6  # fp32's rounding of the weights
    assert 1e-3 < fine < 0.02 < 0.05 < coarse < 0.2  # rot8 has 42 dB, and rot4 has 20
    assert samples == 4


def _without_stepping(rank, world, stage, passes):
    engine = initialize(Given(64, 64), stage, "fp32", lr=1.0)
    compress(engine, "rot4")
    for number in range(passes):
        engine.backward(engine(normal((64, 64), 10 * number + rank)))
    engine.step()
    seeds = [10 * number + each for number in range(passes) for each in range(world)]
    truth = sum(normal((64, 64), seed).double() for seed in seeds) / world
    return float((masters(engine)["weight"] + truth).norm() / truth.norm())


@pytest.mark.parametrize("stage", [0, 2])
def test_the_error_does_not_grow_with_the_passes_of_a_step(ranks, stage):
    """Quantizing the running sum in each of 16 passes would give three times the error of one."""
    one, many = (ranks("ab").run(_without_stepping, stage, passes)[0] for passes in (1, 16))
    assert many < 1.2 * one


def _edited(rank, world, as_on_a_gpu):
    ours, twin = (initialize(Net(), 3, lr=0.0) for _ in range(2))
    with mock.patch.object(agreement, "wanted", return_value=not as_on_a_gpu):
        state = compress(ours, "rot6", weight_copy="host")

    def outputs(engine):
        def edit(*_):
            with deepspeed().zero.GatheredParameters(weight, modifier_rank=1):
                weight.data.mul_(1 + rank)

        net, found = engine.module, train(engine, 2)
        weight = net.block[3].weight
        edit()
        found += train(engine, 1)
        deepspeed().utils.safe_set_local_fp32_param(weight, weight.ds_tensor.float() * (1 + rank))
        with torch.inference_mode():  # this goes round the model's own forward
            found.append(net.block(normal((2, 64), 0).bfloat16()).tolist())
        with net.embed.register_forward_pre_hook(edit):  # in the middle of a pass
            found += train(engine, 1)
        engine.eval()
        with torch.no_grad():
            return [*found, engine(tokens(0)).item()]

    assert outputs(ours) == outputs(twin)
    before = state.bytes_sent
    with torch.no_grad():
        ours(tokens(0))
    assert state.bytes_sent - before < 200  # only the lengths of the changes, which are zero


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_weights_that_the_user_changes_arrive(ranks, as_on_a_gpu):
    ranks("ab").run(_edited, as_on_a_gpu)


def _frozen_reference(rank, world):
    ours, twin = (initialize(Net(), 3, optimizer=None) for _ in range(2))
    state, sent = compress(ours), []
    for number in range(2):
        with torch.no_grad():
            assert ours(tokens(number)) == twin(tokens(number))
        sent.append(state.bytes_sent)
    assert 0 < sent[1] - sent[0] < sent[0] / 50


def test_the_weights_of_an_engine_without_an_optimizer_cross_once(ranks):
    ranks("ab").run(_frozen_reference)


def _resumed(rank, world, stage, folder):
    def new(compressed=True):
        engine = initialize(Net(), stage, optimizer=torch.optim.AdamW, lr=0.01, **ACCUMULATING)
        return engine, compressed and compress(engine, {0: "rot4", 3: "rot3"}, error_feedback=True)

    engine, state = new()
    train(engine, 1)
    state.set_format({0: "rot8", 1: "rot5", 3: "rot4"})
    train(engine, 1)
    engine.save_checkpoint(folder)
    if stage:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        exported = get_fp32_state_dict_from_zero_checkpoint(folder)
        assert_same({name: exported[name] for name in masters(engine)}, masters(engine))
    train(engine, 2)

    resumed, _ = new()
    resumed.load_checkpoint(folder)
    train(resumed, 2)
    assert_same(masters(resumed), masters(engine))

    late, _ = new(compressed=False)
    late.load_checkpoint(folder)
    assert compress(late).step == 2

    Path(folder, "global_step2", f"qcomm_{rank}.pt").unlink()
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(folder)
    assert any("goes on from step 2" in str(each.message) for each in caught) == (rank == 0)
    assert not any(each.any() for each in still_owed(state.state_dict()).values())
    train(engine, 1)
    assert state.step == 3


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_checkpoint_resumes_bit_for_bit_and_exports_exactly(ranks, stage, tmp_path):
    ranks("aabb").run(_resumed, stage, str(tmp_path))


def _exported(rank, world, folder):
    engine = initialize(Net(), 3, zero={"stage3_gather_16bit_weights_on_model_save": True})
    compress(engine, "rot4")
    train(engine, 2)
    engine.save_16bit_model(folder)
    wanted = {name: each.bfloat16() for name, each in masters(engine).items()}
    saved = torch.load(Path(folder, "pytorch_model.bin")) if rank == 0 else wanted
    assert_same({name: saved[name] for name in wanted}, wanted)


def test_a_16_bit_export_is_exact(ranks, tmp_path):
    ranks("ab").run(_exported, str(tmp_path))


class _Wide(nn.Module):
    """Weights of sigma 0.02, as in large models."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(768, 768) for _ in range(2))
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.02)

    def forward(self, tokens):
        x, target = normal((2, 32, 768), int(tokens.sum()) * 1000 + int(tokens[0])).bfloat16()
        for layer in self.layers:
            x = x + layer(x).tanh()
        return (x - target).float().square().mean()


def _bits(rank, world, stage, compressed):
    """Return the bits for each parameter in step 11, by the sockets and by qcomm's counter."""
    model = _Wide()
    count = sum(each.numel() for each in model.parameters())
    engine = initialize(model, stage, optimizer=torch.optim.AdamW, lr=3e-4)
    state = compress(engine, "rot6") if compressed else qcomm.HookState()
    train(engine, 10 if compressed else 2)  # plain DeepSpeed sends as much in every step
    sent = torch.tensor(-state.bytes_sent)
    with wire.counting() as counted:
        train(engine, 1)
    dist.all_reduce(sent.add_(state.bytes_sent))
    return 8 * sum(counted.leaving.values()) / count, 8 * int(sent) / count


@wire.needs_counters
@pytest.mark.parametrize("layout", ["ab", "aabb"])
@pytest.mark.parametrize(("stage", "most"), [(1, 16.5), (2, 16.5), (3, 10.5)])
def test_bits_between_nodes(ranks, layout, stage, most):
    (plain, _), (on_sockets, counted) = (
        ranks(layout).run(_bits, stage, compressed)[0] for compressed in (False, True)
    )
    print(f"stage {stage} on {layout}: {plain:.1f} bits, and {on_sockets:.1f} with qcomm")
    assert plain >= 48  # the counters see DeepSpeed's own traffic too
    assert on_sockets <= most
    assert on_sockets == pytest.approx(counted, rel=0.03)  # gloo's headers, and DeepSpeed's norms


def _in_a_region(rank, world, stage):
    inside, outside = (initialize(Net(), stage) for _ in range(2))
    state, _ = compress(inside, "rot6"), compress(outside, "rot6")
    train(outside, 2)
    with qcomm.compress("rot2"), qcomm.profile() as traffic:
        train(inside, 2)
    assert_same(masters(inside), masters(outside))
    assert "the DeepSpeed hook" in str(traffic.to_dict())
    assert state.bytes_saved > 0


@pytest.mark.parametrize("stage", [2, 3])
def test_a_region_leaves_it_alone_and_a_profile_sees_it(ranks, stage):
    ranks("ab").run(_in_a_region, stage)


def _refused(rank, world):
    def refuses(engine, match):
        before = dict(vars(engine)), dict(vars(engine.optimizer))
        with pytest.raises(NotImplementedError, match=match):
            compress(engine)
        assert [set(each) for each in before] == [set(vars(engine)), set(vars(engine.optimizer))]

    refuses(initialize(Net(), 3, zero={"zero_quantized_gradients": True}), "zero_quantized_grad")
    refuses(initialize(Net(), 3, zero={"zero_hpz_partition_size": 2}), "zero_hpz_partition_size")
    experts = deepspeed().moe.layer.MoE(64, nn.Linear(64, 64), num_experts=2, ep_size=2)
    refuses(initialize(experts, 0), "MoE")
    engine = initialize(Net(), 2)
    with mock.patch.object(deepspeed(), "__version__", "0.18.9"):
        refuses(engine, "not 0.18.9")
    del engine.optimizer.ipg_buckets
    refuses(engine, f"ipg_buckets, which DeepSpeed {deepspeed().__version__} lacks")


def test_what_it_cannot_serve_is_refused_with_nothing_changed(ranks):
    ranks("ab").run(_refused)


def _profiled(rank, world, stage):
    engine = initialize(Wide(), stage, zero={"reduce_bucket_size": 10**6})
    train(engine, 1)
    with qcomm.profile(show=False, gbits=1) as traffic:
        train(engine, 2)
    return traffic.estimate("rot6")


class Wide(nn.Linear):
    def __init__(self):
        super().__init__(256, 256, bias=False)

    def forward(self, tokens):
        return super().forward(tokens.repeat(8).bfloat16()).square().mean()


@pytest.mark.parametrize(("stage", "plain", "ours"), [(2, 48, 2 * 6.25 + 3.5), (3, 48, 6.25 + 3.5)])
def test_a_profile_counts_gradients_and_weights_as_the_hooks(ranks, stage, plain, ours):
    """These are bits for each parameter, both ways. A weight's change is taken to be 3.5."""
    estimate, _ = ranks("ab").run(_profiled, stage)
    assert estimate.lines == ('qcomm.integrations.deepspeed.compress_engine(engine, "rot6")',)
    assert estimate.bytes_in_bf16 / estimate.bytes_after == pytest.approx(plain / ours, rel=0.01)


def _misused(rank, world):
    engine = initialize(Several(2, 8, 64), 2, "fp32")
    with pytest.raises(TypeError, match="DeepSpeedEngine, not Several"):
        compress(engine.module)
    with pytest.raises(ValueError, match="rot4 on rank 0; rot6 on rank 1"):
        compress(engine, ["rot4", "rot6"][rank])
    assert state_of(engine) is None
    state = compress(engine, "rot6")
    assert state_of(engine) is state
    with pytest.raises(RuntimeError, match="compressed already"):
        compress(engine, "rot6")
    with pytest.raises(RuntimeError, match="is a copy"):
        copy.deepcopy(state).set_format("rot4")
    # Plain DeepSpeed would add these two parameters' gradients to each other.
    with pytest.raises(ValueError, match="parameters with gradients"):
        engine.backward(engine({rank: torch.ones(8, 64)}))


def test_misuse_raises_on_every_rank(ranks):
    ranks("ab").run(_misused)


def _changed_after_the_survey(rank, world):
    engine = initialize(Net(), 3, optimizer=None)
    with mock.patch.object(agreement, "wanted", return_value=False):
        compress(engine, "rot6")
    shard = engine.module.block[3].weight.ds_tensor

    def double(*_):
        shard.mul_(2)

    engine.module.embed.register_forward_pre_hook(double)
    with pytest.raises(RuntimeError, match="changed in the middle of a forward"):
        engine(tokens(0))


def test_a_shard_that_changes_behind_a_survey_stops_the_run(ranks):
    """This comes last, since it leaves the ranks out of step."""
    ranks("ab").run(_changed_after_the_survey)
    ranks("ab").close()

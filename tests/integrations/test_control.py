"""`overrides`, `start_step` and `set_format`, the same under DDP and FSDP2."""

import copy
import pickle

import pytest
import torch
from torch import nn

import qcomm
from tests.integrations.models import (
    Table,
    arriving,
    assert_equal,
    compress,
    still_owed,
    summable,
    wrap,
)
from tests.ranks import device

SHAPES = {"embed": (12, 50), "a_weight": (6, 128), "a_bias": (7,), "b_weight": (30, 33)}
SHAPES |= {"b_bias": (30,)}
wrappers = pytest.mark.parametrize(
    ("kind", "layout", "transport"),
    [("ddp", 3, None), ("fsdp", 3, None), ("ddp", "abab", "native"), ("hsdp", "aabb", "native")],
)
both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def _new(kind, format, **options):
    model = wrap(Table(SHAPES), kind)
    return model, compress(model, format, **options)


def _step(model, rank, step=0):
    return arriving(model, summable(SHAPES, rank, step))


def _alone(kind, rank, format, step=0, **options):
    return _step(_new(kind, format, **options)[0], rank, step)


def _overridden(rank, world, kind):
    overrides = {"a_*": "mx4", "*_bias": "fp32", "*.embed*": qcomm.get_format("mxfp8")}
    chosen = {"embed": "mxfp8", "a_weight": "mx4", "a_bias": "mx4", "b_bias": "fp32"}
    for feedback in (False, True):
        model, _ = _new(kind, "rot5", overrides=overrides, error_feedback=feedback)
        formats = ("mxfp8", "mx4", "fp32", "rot5")
        twins = {f: _new(kind, f, error_feedback=feedback)[0] for f in formats}
        for step in range(4):  # a tape plays from the third or fourth
            each = {format: _step(twin, rank, step) for format, twin in twins.items()}
            expected = {name: each[chosen.get(name, "rot5")][name] for name in SHAPES}
            assert_equal(_step(model, rank, step), expected)


@wrappers
def test_each_parameter_gets_its_first_matching_format(ranks, kind, layout, transport):
    ranks(layout, transport).run(_overridden, kind)


def _collectives_in_a_step(rank, world, layers):
    model = wrap(nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers))), "ddp")
    qcomm.compress_ddp(model, "rot6", overrides={"*.bias": "fp32"})
    loss = model(torch.ones(16, device=device())).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    return sum(event.name.startswith("c10d::alltoall") for event in profile.events())


@pytest.mark.on_cpu
def test_parameters_of_one_format_travel_together(ranks):
    counts = [ranks(2, "native").run(_collectives_in_a_step, layers)[0] for layers in (1, 9)]
    assert counts[0] == counts[1] > 0


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(32, 32, bias=False), nn.Linear(32, 32)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed(x)).square().sum()


def _tied_gradient(kind, rank, format, **options):
    torch.manual_seed(0)
    model = wrap(Tied(), kind)
    compress(model, format, **options)
    return next(iter(arriving(model, summable({"x": (32,)}, rank)["x"]).values()))


def _spelt(rank, world, kind):
    exact = _tied_gradient(kind, rank, "fp32")
    assert not torch.equal(_tied_gradient(kind, rank, "rot2"), exact)
    for pattern in ["embed.weight", "*.embed*", "head.w[ae]ight"] + ["module.e*"] * (kind == "ddp"):
        assert_equal(_tied_gradient(kind, rank, "rot2", overrides={pattern: "fp32"}), exact)


@both
def test_a_pattern_may_use_any_name_of_a_parameter(ranks, kind):
    ranks(2).run(_spelt, kind)


def _refusals(rank, world, kind):
    model = wrap(Table(SHAPES), kind)
    for options, error, message in [
        ({"overrides": {"*.embd*": "fp32"}}, ValueError, r"'\*.embd\*'.* no parameter.*'embed'"),
        ({"overrides": {"EMBED": "fp32"}}, ValueError, "matches no parameter"),
        ({"overrides": {"embed": "rot9"}}, ValueError, r"overrides\['embed'\]: unknown .*rot9"),
        ({"overrides": {"embed": "hfp8"}}, ValueError, r"overrides\['embed'\].*hide"),
        ({"overrides": {"embed": None}}, TypeError, r"overrides\['embed'\].*None"),
        ({"overrides": ["embed"]}, TypeError, "overrides must map"),
        ({"start_step": -1}, ValueError, "start_step=-1"),
        ({"start_step": 0.1}, TypeError, "start_step must be an integer"),
        ({"start_step": rank}, ValueError, "start_step: 0 on rank 0; 1 on rank 1"),
        ({"overrides": {"embed" * (1 + rank): "fp32"}}, ValueError, "(?s)disagree.*overrides"),
    ]:
        with pytest.raises(error, match=message):
            compress(model, "rot6", **options)
    state = compress(model, "rot6")  # none of those has left a hook behind
    with pytest.raises(ValueError, match="format: rot4 on rank 0; rot5 on rank 1"):
        state.set_format(f"rot{4 + rank}")
    with pytest.raises(ValueError, match="matches no parameter"):
        state.set_format("rot4", overrides={"nothing": "fp32"})
    assert_equal(_step(model, rank), _alone(kind, rank, "rot6"))


@both
def test_bad_options_are_refused_and_change_nothing(ranks, kind):
    ranks(2).run(_refusals, kind)


def _by_hand(rank, world):
    def hooked(**options):
        model, state = wrap(Table(SHAPES), "ddp"), qcomm.HookState("rot2", **options)
        state.set_format("rot3")
        state = pickle.loads(pickle.dumps(state))
        model.register_comm_hook(state, qcomm.allreduce_hook)
        return model, state

    model, state = hooked(overrides={"embed": "bf16"}, start_step=1)
    assert_equal(_step(model, rank), _alone("ddp", rank, "fp32"))
    assert_equal(_step(model, rank), _alone("ddp", rank, "rot3", overrides={"embed": "bf16"}))
    state.set_format("int8", gather_format="mx4", overrides={})
    assert_equal(_step(model, rank), _alone("ddp", rank, "int8", gather_format="mx4"))
    with pytest.raises(ValueError, match="matches no parameter"):
        _step(hooked(overrides={"nothing": "fp32"})[0], rank)


def test_a_hook_state_takes_the_same_options(ranks):
    ranks(2).run(_by_hand)


def _started_late(rank, world, kind):
    options = {"start_step": 3, "overrides": {"embed": "mx4"}}
    model, state = _new(kind, "rot3", **options)
    exact, rounded = (
        _alone(kind, rank, "fp32"),
        _alone(kind, rank, "rot3", overrides={"embed": "mx4"}),
    )
    for _ in range(2):
        assert_equal(_step(model, rank), exact)
    resumed, later = _new(kind, "rot3", **options)
    later.load_state_dict(state.state_dict())
    for each, its in ((model, state), (resumed, later)):
        assert its.step == 2
        assert_equal([_step(each, rank) for _ in range(3)], [exact, rounded, rounded])


@wrappers
def test_the_first_steps_are_exact_and_a_resumed_run_counts_on(ranks, kind, layout, transport):
    ranks(layout, transport).run(_started_late, kind)


def _loaded_on_one_rank(rank, world, kind):
    options = {"start_step": 5}
    model, state = _new(kind, "rot3", **options)
    _step(model, rank)
    resumed, later = _new(kind, "rot3", **options)
    if rank == 0:
        later.load_state_dict(state.state_dict())
    with pytest.raises(ValueError, match="steps until start_step: 4 on rank 0; 5 on rank 1"):
        _step(resumed, rank)


@both
def test_ranks_that_would_start_at_different_steps_are_refused(ranks, kind):
    ranks(2).run(_loaded_on_one_rank, kind)


def _switched(rank, world, kind):
    overrides = {"embed": "mx4"}
    model, state = _new(kind, "rot6", overrides=overrides)
    for format, options, expected in [
        ("rot6", {}, _alone(kind, rank, "rot6", overrides=overrides)),
        ("fp32", {}, _alone(kind, rank, "fp32")),
        ("int4", {}, _alone(kind, rank, "int4", overrides=overrides)),
        ("fp32", {"overrides": overrides}, _alone(kind, rank, "fp32", overrides=overrides)),
        ("rot2", {"overrides": {}}, _alone(kind, rank, "rot2")),
    ]:
        state.set_format(format, **options)
        assert_equal([_step(model, rank) for _ in range(3)], [expected] * 3)


@wrappers
def test_set_format_keeps_other_options_and_fp32_suspends_them(ranks, kind, layout, transport):
    ranks(layout, transport).run(_switched, kind)


def _nothing_lost(rank, world, kind):
    model, state = _new(kind, "rot2", error_feedback=True, overrides={"*bias": "mx4"})
    missing = dict.fromkeys(SHAPES, 0)
    for step, format in enumerate(["rot2", "rot2", "int8", "rot3", "mx4", "fp32"]):
        before = still_owed(state.state_dict())
        state.set_format(format)
        assert_equal(still_owed(state.state_dict()), before)
        for name, got in _step(model, rank, step).items():
            mean = (
                sum(summable(SHAPES, other, step)[name].double() for other in range(world)) / world
            )
            missing[name] += mean - got
        # fp32's own rounding of six steps' values, which are under 8, is all that may be lost.
        largest = max(float(each.abs().max()) for each in missing.values())
        assert largest < 2e-5 if format == "fp32" else largest > 1e-3


@wrappers
def test_residuals_outlast_every_change_of_format(ranks, kind, layout, transport):
    ranks(layout, transport).run(_nothing_lost, kind)


def _during_backward(rank, world, kind):
    model, state = _new(kind, "rot6")
    gradients = summable(SHAPES, rank)
    early = torch.ones((), device=device(), requires_grad=True)
    refusals = []

    def switch(_):
        with pytest.raises(RuntimeError, match="between steps") as refusal:
            state.set_format("rot2")
        refusals.append(refusal)

    early.register_hook(switch)
    model({name: each * early for name, each in gradients.items()}).backward()
    assert refusals
    if kind == "fsdp":
        with pytest.raises(RuntimeError, match="is a copy"):
            copy.deepcopy(state).set_format("rot2")
        qcomm.compress_fsdp(model, "rot4")
        with pytest.raises(RuntimeError, match="last compress_fsdp"):
            state.set_format("rot2")


@both
def test_set_format_is_refused_where_it_could_not_work(ranks, kind):
    ranks(2).run(_during_backward, kind)


def _in_bf16(rank, world, kind):
    model = wrap(Table(SHAPES, torch.bfloat16), kind)
    state = compress(model, "rot6", start_step=1, **{"weight_copy": None} if kind == "fsdp" else {})
    parts = [{n: g.bfloat16() for n, g in summable(SHAPES, r).items()} for r in range(world)]
    mean = {n: (sum(part[n].float() for part in parts) / world).bfloat16() for n in SHAPES}
    assert_equal(arriving(model, parts[rank]), mean)
    assert abs(state.bytes_saved) < 0.05 * state.bytes_sent  # which is padding


@both
def test_exact_steps_send_bf16_gradients_in_bf16(ranks, kind):
    ranks(2).run(_in_bf16, kind)

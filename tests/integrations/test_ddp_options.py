"""A walk through every option of DDP, and every change to it after our call.

Each gives stock DDP's gradients, to within the format, or a clear refusal.
"""

import copy
import functools
import gc
import inspect
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _MixedPrecision
from torch.nn.utils import parametrizations

import qcomm
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import (
    INT8_ERROR,
    Table,
    arriving,
    assert_equal,
    batch,
    drawn,
    gradients_of,
    mlp,
    still_owed,
)
from tests.programs import python
from tests.ranks import device

BOUND = INT8_ERROR * 2**0.5  # error feedback sends the last step's error beside this step's own
SMALL = 0.002  # MiB: about a layer


@functools.cache  # each group costs a GPU memory until the ranks end
def _halves():
    return init_device_mesh(device().type, (2, 2))


# option: rank -> DDP's arguments
OPTIONS = {
    "device_ids": lambda rank: {"device_ids": [] if device().type == "cpu" else [device()]},
    "output_device": lambda rank: {"output_device": device().index or 0},
    "dim": lambda rank: {"dim": 1},
    "broadcast_buffers": lambda rank: {"broadcast_buffers": False},
    "forward_sync_buffers": lambda rank: {"forward_sync_buffers": False},
    "init_sync": lambda rank: {"init_sync": False},
    "process_group": lambda rank: {"process_group": _halves().get_group(0)},
    "device_mesh": lambda rank: {"device_mesh": init_device_mesh(device().type, (4,))},
    "bucket_cap_mb": lambda rank: {"bucket_cap_mb": SMALL * (1 + rank)},  # rank 0's prevails
    "bucket_cap_mb_list": lambda rank: {"bucket_cap_mb_list": [SMALL, 3 * SMALL]},
    "find_unused_parameters": lambda rank: {"find_unused_parameters": True},
    "skip_all_reduce_unused_params": lambda rank: {
        "find_unused_parameters": True,
        "skip_all_reduce_unused_params": True,
    },
    "check_reduction": lambda rank: {"check_reduction": True},
    "gradient_as_bucket_view": lambda rank: {"gradient_as_bucket_view": True},
    "static_graph": lambda rank: {"static_graph": True},
    "batched_grad_copy": lambda rank: {"batched_grad_copy": True},
}
REFUSED_BELOW = {"mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce"}
IN_THIS_TORCH = set(inspect.signature(DDP).parameters) - {"module"}


def test_the_walk_has_every_option():
    assert not IN_THIS_TORCH - set(OPTIONS) - REFUSED_BELOW


def _hook(model, by_hand, **options):
    if not by_hand:
        return qcomm.compress_ddp(model, "int8", error_feedback=True, **options)
    state = qcomm.HookState("int8", error_feedback=True, **options)
    model.register_comm_hook(state, qcomm.allreduce_hook)
    return state


def _step(model, rank, step):
    model.zero_grad()
    output = model(batch(rank, step).to(next(model.parameters()).dtype))
    output.abs().square().mean().backward()
    return gradients_of(model)


def _beside_stock(rank, by_hand, build=lambda: DDP(mlp(3)), change=None, when=2):
    stock, ours = build(), build()
    state = _hook(ours, by_hand)
    for step in range(4):
        if change and step == when:
            change(stock), change(ours)
        before = state.bytes_sent
        expected, actual = _step(stock, rank, step), _step(ours, rank, step)
        assert actual.keys() == expected.keys()
        for name, gradient in actual.items():
            pair = (
                torch.view_as_real(g) if g.is_complex() else g for g in (gradient, expected[name])
            )
            assert relative_error(*pair) < BOUND + torch.finfo(gradient.dtype).eps, (name, step)
        assert state.bytes_sent > before
    return actual


def _option(rank, world, name, by_hand):
    options = {"bucket_cap_mb": SMALL, **OPTIONS[name](rank)}
    return _beside_stock(rank, by_hand, lambda: DDP(mlp(3), **options))


by_hand = pytest.mark.parametrize("by_hand", [False, True], ids=["compress_ddp", "by-hand"])


@by_hand
@pytest.mark.parametrize("name", [name for name in OPTIONS if name in IN_THIS_TORCH])
def test_an_option(ranks, name, by_hand):
    assert_identical(ranks(4).run(_option, name, by_hand)[::2])


def _tied():
    model = mlp(3)
    model[2][0].weight = model[0][0].weight
    return model


def _ignoring():
    model = mlp(3)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.0.weight"])
    return model


def _with_an_empty_parameter():
    model = mlp(3)
    model.nothing = nn.Parameter(torch.empty(0, 5, device=device()), requires_grad=False)
    return model


def _with_two_dtypes():
    model = mlp(3)
    model[2].to(torch.float64).register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return model


MODELS = {
    "tied": _tied,
    "ignoring": _ignoring,
    "empty": _with_an_empty_parameter,
    "two-dtypes": _with_two_dtypes,
    "bf16": lambda: mlp(3).bfloat16(),
    "complex": lambda: mlp(3).to(torch.complex64),
}


def _model(rank, world, name, by_hand):
    _beside_stock(rank, by_hand, lambda: DDP(MODELS[name](), bucket_cap_mb=SMALL))


@by_hand
@pytest.mark.parametrize("name", MODELS)
def test_a_kind_of_model(ranks, name, by_hand):
    ranks(4).run(_model, name, by_hand)


def _replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 2


CHANGES = {
    "the same ranks in a new group": lambda model: model._update_process_group(dist.new_group()),
    "half of the ranks": lambda model: model._update_process_group(_halves().get_group(1)),
    "weights loaded": lambda model: model.module.load_state_dict(mlp(3).state_dict()),
    "data replaced": _replace_data,
    "frozen": lambda model: model.module[1].requires_grad_(False),
}


def _change(rank, world, name, by_hand):
    options = {"find_unused_parameters": name == "frozen", "bucket_cap_mb": SMALL}
    _beside_stock(rank, by_hand, lambda: DDP(mlp(3), **options), CHANGES[name])


@by_hand
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_ddp_follows(ranks, name, by_hand):
    ranks(4).run(_change, name, by_hand)


def _assign(model):
    model.module.load_state_dict(copy.deepcopy(model.module.state_dict()), assign=True)


UNFOLLOWED = {
    "unfrozen": (lambda model: model.module[1].requires_grad_(True), r"1\.0\.weight, 1\.0\.bias"),
    "added": (
        lambda model: model.module.append(nn.Linear(33, 33, False, device())),
        r"\(3\.weight\)",
    ),
    "cast": (lambda model: model.module[2].double().float(), r"\(2\.0\.weight, 2\.0\.bias\)"),
    "parametrised": (lambda model: parametrizations.spectral_norm(model.module[0][0]), "original"),
    "replaced": (_assign, r"0\.0\.weight, 0\.0\.bias, 2\.0\.weight"),
}


def _unfollowed(rank, world, name, by_hand):
    (change, named), module = UNFOLLOWED[name], mlp(3)
    module[1].requires_grad_(False)
    model = DDP(module)
    _hook(model, by_hand)
    _step(model, rank, 0)
    change(model)
    with torch.no_grad():
        model(batch(rank, 0))
    with pytest.raises(RuntimeError, match=f"{named}.*added, replaced, cast or unfrozen.*wrap and"):
        _step(model, rank, 1)
    if name == "added":
        model.parameters_to_ignore.add("3.weight")
        _step(model, rank, 1)
    else:
        _beside_stock(rank, by_hand, lambda: DDP(copy.deepcopy(module)))


@by_hand
@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_parameter_that_ddp_would_not_average_is_refused(ranks, name, by_hand):
    ranks(4).run(_unfollowed, name, by_hand)


def _unreached(rank, world, by_hand):
    def build():
        module = mlp(3)
        module[0][0].adapter = nn.Linear(4, 4, device=device()).requires_grad_(False)
        module[1].requires_grad_(False)
        return DDP(module)

    def unfreeze(model):
        model.module[0][0].adapter.requires_grad_(True)
        model.module[2][0].spare = nn.Linear(4, 4, device=device())

    for when in (0, 2):
        _beside_stock(rank, by_hand, build, unfreeze, when)

    _hook(model := build(), by_hand)
    _step(model, rank, 0)
    unfreeze(model)
    _step(model, rank, 1)
    model.module[1].requires_grad_(True)  # which the loss does reach
    with pytest.raises(RuntimeError, match="added, replaced, cast or unfrozen"):
        _step(model, rank, 2)


@by_hand
def test_such_a_parameter_does_no_harm_while_the_loss_does_not_reach_it(ranks, by_hand):
    ranks(4).run(_unreached, by_hand)


def _refusals(rank, world):
    def refused(error, message, model):
        with pytest.raises(error, match=message):
            qcomm.compress_ddp(model, "int8")

    def delaying(count):
        module = mlp(2)
        module[0][0].bias.requires_grad_(False)
        delayed = [each for each in module.named_parameters() if each[1].requires_grad][-count:]
        hooked = module[0][0].weight
        return DDP(module, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=hooked)

    refused(ValueError, "all its parameters in delay_all_reduce_named_params", delaying(3))
    with pytest.warns(RuntimeWarning, match="cannot compress the 2 parameters in delay_all"):
        qcomm.compress_ddp(model := delaying(2), "int8")
    model(batch(rank, 0)).sum().backward()
    refused(RuntimeError, r"already has a communication hook \(allreduce_hook\)", model)

    # That option makes a stream, which a GPU build of torch cannot do without a driver.
    if torch.accelerator.is_available() or torch.accelerator.current_accelerator() is None:
        mixed = DDP(mlp(1), mixed_precision=_MixedPrecision(*[torch.bfloat16] * 3))
        refused(RuntimeError, "torch.autocast in place of mixed_precision", mixed)
    module = mlp(1)
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 1})
    refused(RuntimeError, "an optimizer that runs in backward", DDP(module))

    model = DDP(mlp(1))
    qcomm.compress_ddp(model, "int8", group=_halves())
    model._update_process_group(_halves().get_group(0))
    with pytest.raises(ValueError, match="does not hold the model's ranks"):
        _step(model, rank, 0)

    model = DDP(mlp(1), process_group=_halves().get_group(0))
    _hook(model, by_hand=True, group=dist.group.WORLD)
    with pytest.raises(ValueError, match="does not hold the model's ranks"):
        _step(model, rank, 0)


def test_what_cannot_be_compressed_is_refused(ranks):
    ranks(4).run(_refusals)


def _tensor_parallel(rank, world):
    """Only one tensor-parallel rank overflows, yet all drop their residuals."""
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    module = nn.Sequential(nn.LayerNorm(33), nn.Linear(33, 8)).to(device())
    parallelize_module(module, mesh["tp"], {"1": ColwiseParallel()})
    model = DDP(module, device_mesh=mesh["dp"])
    state, spoilt = _hook(model, by_hand=False), module[1].weight
    owing = []
    for step in range(3):
        if step == 2:
            spoilt.register_hook(lambda gradient: gradient * [1, math.inf][rank % 2])
        model(batch(rank // 2, step)).square().sum().backward()
        owing.append(any(each.any() for each in still_owed(state.state_dict()).values()))
    assert owing == [True, True, False]
    return module[0].weight.grad


def test_with_tensor_parallelism(ranks):
    assert_identical(ranks(4).run(_tensor_parallel))


def _other_buckets(rank, world, by_hand):
    model = DDP(mlp(), find_unused_parameters=True, bucket_cap_mb=25 if rank == 2 else SMALL)
    _hook(model, by_hand)
    with pytest.raises(ValueError, match=r"bucket_cap_mb.*number 0, the last on rank 2"):
        _step(model, rank, 0)


@by_hand
@pytest.mark.parametrize("transport", ["gloo", "native"])
def test_ranks_whose_buckets_differ_are_told_so(ranks, by_hand, transport):
    ranks(4, transport).run(_other_buckets, by_hand)


def _join(rank, world, by_hand):
    model, shapes = DDP(Table({"a": (64,)})), {"a": (64,)}
    _hook(model, by_hand)
    with model.join(divide_by_initial_world_size=False):
        for step in range(1 + rank):
            others = range(step, world)
            mean = sum(drawn(shapes, other, step)["a"] for other in others) / len(others)
            assert relative_error(arriving(model, drawn(shapes, rank, step))["a"], mean) < BOUND


@by_hand
def test_join_can_divide_by_the_ranks_that_still_have_data(ranks, by_hand):
    ranks(4).run(_join, by_hand)


def _wrapped_hook(rank, world):
    """Torch's wrapper around ours, with a state that was pickled as a spawning trainer does."""
    group = _halves().get_group(1)
    stock, model = (DDP(mlp(2), process_group=group) for _ in range(2))
    state = pickle.loads(pickle.dumps(qcomm.HookState("int8", error_feedback=True)))
    hook = fp16_compress_wrapper(lambda _, bucket: qcomm.allreduce_hook(state, bucket))
    model.register_comm_hook(None, hook)
    for step in range(3):
        expected, actual = _step(stock, rank, step), _step(model, rank, step)
        assert all(relative_error(actual[name], expected[name]) < BOUND for name in expected)
    assert still_owed(state.state_dict()).keys() == expected.keys()


def test_a_hook_inside_another_finds_its_models_ranks(ranks):
    ranks(4).run(_wrapped_hook)


def _shared_state(rank, world):
    state, models = qcomm.HookState("int8", error_feedback=True), [DDP(mlp(n)) for n in (2, 3)]
    for model in models:
        model.register_comm_hook(state, qcomm.allreduce_hook)
    for step in range(3):
        for model, layers in zip(models, (2, 3), strict=True):
            expected, actual = _step(DDP(mlp(layers)), rank, step), _step(model, rank, step)
            assert all(relative_error(actual[name], expected[name]) < BOUND for name in expected)


def test_two_models_can_share_a_state(ranks):
    ranks(4).run(_shared_state)


def _wrapped_anew(rank, world):
    state, module = qcomm.HookState("int8", error_feedback=True), mlp(2)
    narrower = nn.Sequential(nn.Sequential(nn.Linear(33, 5))).to(device())  # with the same names
    for each, group in ((module, None), (module, _halves().get_group(0)), (narrower, None)):
        stock, model = (DDP(m, process_group=group) for m in (copy.deepcopy(each), each))
        model.register_comm_hook(state, qcomm.allreduce_hook)
        expected, actual = _step(stock, rank, 0), _step(model, rank, 0)
        assert all(relative_error(actual[name], expected[name]) < 2 * BOUND for name in expected)
        del model
        gc.collect()


def test_a_state_follows_a_module_that_is_wrapped_anew(ranks):
    ranks(4).run(_wrapped_anew)


def _frozen(rank, world):
    """Trainers call `gc.freeze()`, which hides the model from the garbage collector."""
    model = DDP(Table({"a": (64,)}), process_group=_halves().get_group(1))
    _hook(model, by_hand=True)
    gc.freeze()
    gradient = arriving(model, {"a": torch.full((64,), 2.0 + 4 * rank, device=device())})["a"]
    return float(gradient.mean()), gc.get_freeze_count() > 0


def test_a_frozen_model_is_averaged_over_its_own_ranks(ranks):
    means, still_frozen = zip(*ranks(4).run(_frozen), strict=True)
    assert means == pytest.approx([4, 4, 12, 12], rel=0.01)
    assert all(still_frozen)


def _unfindable(rank, world):
    """Two wrappers with other ranks hold the parameters, and neither is seen to hold the state."""

    def hidden(module, state, **options):
        model = DDP(module, **options)
        model.register_comm_hook(None, lambda _, bucket: qcomm.allreduce_hook(state, bucket))
        return model

    def ambiguous(**options):
        state, module = qcomm.HookState("int8", error_feedback=True, **options), mlp(2)
        return (
            state,
            hidden(module, state),
            hidden(module, state, process_group=_halves().get_group(0)),
        )

    _, model, _other = ambiguous()
    with pytest.raises(RuntimeError, match="which ranks to average over; pass it group="):
        _step(model, rank, 0)

    state, model, _other = ambiguous(group=dist.group.WORLD)
    actual, expected = _step(model, rank, 0), _step(DDP(mlp(2)), rank, 0)
    saved = state.state_dict()
    assert all(relative_error(actual[name], expected[name]) < BOUND for name in expected)
    assert list(still_owed(saved)) == ["#0", "#1", "#2", "#3"]

    resumed = DDP(mlp(2))
    _hook(resumed, by_hand=False).load_state_dict(saved)
    assert_equal(_step(resumed, rank, 1), _step(model, rank, 1))


def test_a_model_that_cannot_be_found_needs_a_group_and_has_numbered_parameters(ranks):
    ranks(4).run(_unfindable)


def _copied(rank, world):
    model = DDP(mlp(2))
    state = _hook(model, by_hand=False)
    _step(model, rank, 0)
    with warnings.catch_warnings(action="error"):
        other = pickle.loads(pickle.dumps(model))
    ((_, old),) = other._comm_hooks
    assert_equal(still_owed(old.state_dict()), still_owed(state.state_dict()))
    _hook(other, by_hand=False).load_state_dict(old.state_dict())
    assert_equal(_step(other, rank, 1), _step(model, rank, 1))


def test_a_pickled_model_can_be_compressed_again_and_carry_on(ranks):
    ranks(4).run(_copied)


def test_a_state_can_be_made_before_the_process_group():
    script = """
import torch, torch.distributed as dist, qcomm
state = qcomm.HookState("int8", error_feedback=True)
saved = state.state_dict()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
state.load_state_dict(saved)
model.register_comm_hook(state, qcomm.allreduce_hook)
model(torch.ones(2)).backward()
print(model.module.weight.grad.tolist(), state.state_dict()["step"])
"""
    assert python("-c", script)[0].strip() == "[[1.0, 1.0]] 1"


def test_setting_an_option_is_refused():
    class Mine(qcomm.HookState):
        pass

    for owner, name in [
        (qcomm.HookState("int8"), "format"),
        (qcomm.HookState("int8"), "bytes_sent"),
        (qcomm.Monitor(), "every"),
    ]:
        with pytest.raises(AttributeError, match=f"{name}='mx4' would do nothing"):
            setattr(owner, name, "mx4")
    mine = Mine("int8")
    mine.label = "kept"
    assert copy.deepcopy(mine).label == "kept"

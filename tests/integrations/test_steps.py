"""A step is an optimizer step. Schedules follow it, and checkpoints hold the formats in force."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import qcomm
from qcomm.training import steps
from tests.integrations.models import Table, arriving, assert_equal, compress, drawn, summable, wrap
from tests.ranks import device

SHAPES = {"a": (256, 256), "b": (512, 128)}
wrappers = pytest.mark.parametrize(("kind", "layout"), [("ddp", 2), ("fsdp", 2), ("hsdp", "aabb")])
both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def _new(kind, format, wrapping=None, **options):
    model = wrap(Table(SHAPES), kind, **wrapping or {})
    return model, compress(model, format, **options)


def _bits(model, state, rank):
    """Run a backward pass, and give the whole bits that it sent for each value."""
    loss = model(drawn(SHAPES, rank))  # which gathers FSDP2's weights
    sent, saved = state.bytes_sent, state.bytes_saved
    loss.backward()
    sent, saved = state.bytes_sent - sent, state.bytes_saved - saved
    return int(16 * sent / (sent + saved))


def _by_hand(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad


def _updates(model):
    """Ways to end a step."""
    whole = torch.optim.SGD(model.parameters(), 1.0)
    halves = [torch.optim.SGD([parameter], 1.0) for parameter in model.parameters()]
    master = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    return {
        "an optimizer": [whole.step, whole.zero_grad],
        "zeroing in place": [whole.step, lambda: whole.zero_grad(set_to_none=False)],
        "never zeroing": [whole.step],
        "two optimizers": [halves[0].step, halves[1].step, model.zero_grad],
        "master weights": [master.step, model.zero_grad],
        "by hand": [lambda: _by_hand(model)],
        "zeroing alone": [lambda: model.zero_grad(set_to_none=False)],
    }


def _scheduled(rank, world, kind):
    for name in _updates(Table(SHAPES)):
        wrapping = {"gradient_as_bucket_view": True} if kind == "ddp" else {}
        model, state = _new(kind, {3: "rot3", 0: "rot8", 2: "rot6"}, wrapping, start_step=1)
        updates, unrelated = _updates(model)[name], torch.optim.SGD([torch.zeros(1)], 1.0)
        for step, bits in enumerate([32, 8, 6, 3]):
            assert state.step == step, name
            for _ in range(3):
                assert _bits(model, state, rank) == bits, (name, step)
                unrelated.step()
            for update in updates:
                update()


@wrappers
def test_a_schedule_follows_the_updates_and_not_the_microbatches(ranks, kind, layout):
    ranks(layout).run(_scheduled, kind)


def _default(rank, world, kind):
    model = wrap(Table(SHAPES), kind)
    state = (qcomm.compress_ddp if kind == "ddp" else qcomm.compress_fsdp)(model)
    optimizer, bits = torch.optim.SGD(model.parameters(), 1.0), []
    for _ in range(18):
        bits.append(_bits(model, state, rank))
        optimizer.step()
    return bits


@both
def test_the_default_is_rot5_after_a_warm_up(ranks, kind):
    assert ranks(2).run(_default, kind)[0] == [8] * 16 + [5] * 2


def _skipped(rank, world):
    monitor = qcomm.Monitor(every=1)
    (model, state), scaler = (
        _new("ddp", "rot6", monitor=monitor),
        torch.amp.GradScaler(device().type),
    )
    optimizer, counted = torch.optim.SGD(model.parameters(), 1.0), []
    for factor in (math.inf, math.inf, 1, math.inf, 1, 1):
        optimizer.zero_grad()
        before = monitor.step
        for _ in range(2):
            scaler.scale(model(drawn(SHAPES, rank)) * factor).backward()
        scaler.step(optimizer), scaler.update()
        counted += [state.step] * (factor == 1)
    assert monitor.step == before + 1
    return counted


def test_a_step_that_the_scaler_skips_does_not_count(ranks):
    assert ranks(2).run(_skipped) == [[1, 2, 3]] * 2


def _unseen(rank, world):
    model, state = _new("ddp", {0: "rot8", 2: "rot4"})
    bits = []
    with mock.patch.object(steps, "_MOST_PASSES", 3):
        for _ in range(6):
            bits.append(_bits(model, state, rank))
            for parameter in model.parameters():
                parameter.data -= parameter.grad.data
                parameter.grad.data.zero_()
    return bits


def test_updates_that_leave_no_sign_do_not_hold_a_schedule_up_for_good(ranks):
    assert ranks(2).run(_unseen)[0] == [8, 8, 8, 8, 4, 4]


def _joining(rank, world):
    model, state = _new("ddp", {0: "rot8", 3: "rot4"})
    optimizer, bits = torch.optim.SGD(model.parameters(), 1.0), []
    for epoch in range(2):
        with model.join():
            for _ in range(4 if rank == epoch else 1):
                bits += [_bits(model, state, rank) for _ in range(2)][-1:]
                optimizer.step(), optimizer.zero_grad()
    return bits, state.step


def test_a_rank_that_has_joined_changes_format_with_the_others(ranks):
    assert ranks(2).run(_joining) == [([8, 8, 8, 4, 4], 8), ([8, 4, 4, 4, 4], 8)]


def _bad_schedules(rank, world, kind):
    model = wrap(Table(SHAPES), kind)
    for format, error, message in [
        ({}, ValueError, "no format for step 0"),
        ({100: "rot4"}, ValueError, r"format=\{100: 'rot4'\} has no format for step 0"),
        ({"0": "rot4"}, TypeError, r"format\['0'\] must be an integer"),
        ({0: "rot8", 0.5: "rot4"}, TypeError, "must be an integer"),
        ({0: "rot8", -1: "rot4"}, ValueError, "negative"),
        ({0: "rot8", 9: "rot9"}, ValueError, r"format\[9\]: unknown format 'rot9'"),
        ({0: "rot8", 9: "hfp8"}, ValueError, r"format\[9\].*hide"),
        ({0: "rot8", 9 + rank: "rot4"}, ValueError, "(?s)disagree.*9: 'rot4'.* on rank 0"),
    ]:
        with pytest.raises(error, match=message):
            compress(model, format)
    model, state = _new(kind, {0: "rot8", 5: "rot4"})
    state.load_state_dict({**state.state_dict(), "step": rank})
    with pytest.raises(ValueError, match="last change of format: 5 on rank 0; 4 on rank 1"):
        _bits(model, state, rank)


@both
def test_bad_schedules_are_refused(ranks, kind):
    ranks(2).run(_bad_schedules, kind)


def _saved_after(rank, world, kind, format, options, folder):
    model, state = _new(kind, "rot4", overrides={"b": "rot2"})
    arriving(model, drawn(SHAPES, rank))
    before = state.state_dict()
    state.set_format(format, **options)
    dcp.save({"qcomm": state}, checkpoint_id=folder)
    if kind == "ddp":
        assert pickle.loads(pickle.dumps(state)).state_dict()["kind"] == state.state_dict()["kind"]
    else:
        assert copy.deepcopy(state).state_dict()["kind"] == state.state_dict()["kind"]
    state.load_state_dict(before)  # which undoes the change
    assert _bits(model, state, rank) == 3


def _loaded(rank, world, kind, format, options, folder):
    (model, state), (twin, other) = (_new(kind, "rot4", overrides={"b": "rot2"}) for _ in range(2))
    dcp.load({"qcomm": state}, checkpoint_id=folder)
    arriving(twin, drawn(SHAPES, rank))
    other.set_format(format, **options)
    for then in (None, None, "rot6"):  # "fp32" has only suspended the overrides
        if then:
            state.set_format(then), other.set_format(then)
        assert_equal(*(arriving(each, summable(SHAPES, rank)) for each in (model, twin)))


@both
@pytest.mark.parametrize(
    ("format", "options"), [("fp32", {}), ({0: "int8", 2: "mx4"}, {"overrides": {"a": "bf16"}})]
)
def test_a_checkpoint_holds_what_set_format_changed(ranks, tmp_path, kind, format, options):
    ranks(2).run(_saved_after, kind, format, options, tmp_path)
    ranks("aabb").run(_loaded, kind, format, options, tmp_path)  # two ranks have no record


def _rebuilt(rank, world, kind):
    saved = _new(kind, "rot4")[1].state_dict()
    model, state = _new(kind, "rot7")
    state.load_state_dict(saved)
    return _bits(model, state, rank)


@both
def test_a_script_may_resume_with_another_format(ranks, kind):
    assert ranks(2).run(_rebuilt, kind) == [7, 7]

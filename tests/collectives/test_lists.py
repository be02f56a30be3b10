"""`all_reduce` of a list of tensors, and with error feedback."""

import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qcomm
from qcomm.collectives import slicing
from tests.collectives.truth import all_reduced, assert_identical, balanced, data, node_sums
from tests.ranks import checking_every_call, device

AVG = dist.ReduceOp.AVG
SHAPES = [(1001,), (), (0, 3), (9, 64), (5, 3, 7)]
layouts = pytest.mark.parametrize(
    ("layout", "transport"), [(3, None), (3, "native"), ("abab", None), ("aabb", "native")]
)


def _lists(world, step=0):
    """A list of tensors for each rank."""
    by_shape = [[p * (-2) ** step + step for p in data(world, *shape)] for shape in SHAPES]
    return [list(each) for each in zip(*by_shape, strict=True)]


def _each_by_itself(rank, world, layout):
    nodes = layout if isinstance(layout, str) else range(world)
    parts = [balanced(each) for each in _lists(world)]
    for each in parts:
        each[0], each[3] = each[0].bfloat16(), each[3].t().contiguous().t()
    expected = [
        all_reduced(node_sums(column, nodes), "rot5:keep_zeros=true", False, "mx4").to(
            column[0].dtype
        )
        for column in zip(*parts, strict=True)
    ]
    for window, async_op in [(slicing.WINDOW, False)] * 3 + [(600, True)]:
        ours = tuple(tensor.clone() for tensor in parts[rank])
        with mock.patch.object(slicing, "WINDOW", window):
            work = qcomm.all_reduce(ours, async_op=async_op, format="rot5", gather_format="mx4")
            if async_op:
                assert [t.data_ptr() for t in work.result()] == [t.data_ptr() for t in ours]
        assert_identical([expected, ours])


@layouts
def test_each_tensor_of_a_list_gets_what_it_would_alone(ranks, layout, transport):
    ranks(layout, transport).run(_each_by_itself, layout)


def _drift(rank, world, feedback, steps=40):
    state, total = qcomm.ErrorFeedback() if feedback else None, 0
    parts = data(world, 40, 50)
    for _ in range(steps):
        ours = parts[rank].clone()
        qcomm.all_reduce(ours, AVG, format="rot3", error_feedback=state)
        total += ours.double()
    mean = sum(part.double() for part in parts) / world
    return float((total - steps * mean).norm() / mean.norm())


@layouts
def test_errors_cancel_with_feedback_and_add_up_without(ranks, layout, transport):
    # All that is missing is the last residuals: two roundings of 15 dB, or a quarter of a step.
    assert max(ranks(layout, transport).run(_drift, True)) < 0.3
    assert min(ranks(layout, transport).run(_drift, False)) > 40 * 0.2


def _averaged(state, rank, world, step, format="rot2"):
    ours = _lists(world, step)[rank]
    qcomm.all_reduce(ours, AVG, format=format, error_feedback=state)
    return ours


def _resumed(rank, world):
    state, resumed = qcomm.ErrorFeedback(), qcomm.ErrorFeedback()
    for step in range(2):
        _averaged(state, rank, world, step)
    torch.save(state.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (resumed.step, resumed.bytes_sent) == (2, state.bytes_sent)
    for step in range(2, 4):
        assert_identical([_averaged(each, rank, world, step) for each in (state, resumed)])


@layouts
def test_a_saved_state_resumes_bit_for_bit(ranks, layout, transport):
    ranks(layout, transport).run(_resumed)


def _saved(rank, world, summed):
    state = qcomm.ErrorFeedback()
    got = _averaged(state, rank, world, 0)
    means = [sum(column) / world for column in zip(*_lists(world), strict=True)]
    return state.gather_state_dict(summed=summed), [a - b for a, b in zip(means, got, strict=True)]


def _paid(rank, world, saved):
    state, zeros = qcomm.ErrorFeedback(), [torch.zeros(s, device=device()) for s in SHAPES]
    state.load_state_dict(saved)
    qcomm.all_reduce(zeros, AVG, format="fp32", error_feedback=state)
    return zeros


@pytest.mark.parametrize(("world", "summed"), [(2, False), (1, True)])
def test_what_is_owed_is_paid_on_another_world_size(ranks, world, summed):
    saved, owed = ranks(3).run(_saved, summed)[0]
    torch.testing.assert_close(ranks(world).run(_paid, saved)[0], owed, rtol=0, atol=1e-5)


def _in_either_mode(rank, world):
    mixed, plain = qcomm.ErrorFeedback(), qcomm.ErrorFeedback()
    for step, format in enumerate(["rot2", "rot2", "rot3", "rot3"]):
        with torch.inference_mode(step % 2 == 0):
            ours = _averaged(mixed, rank, world, step, format)
        assert_identical([ours, _averaged(plain, rank, world, step, format)])
    weights = [torch.ones(600, device=device(), requires_grad=True)]
    qcomm.all_reduce(weights, format="fp32")
    qcomm.all_reduce(weights[0], format="fp32")
    assert (weights[0] == world**2).all()


def test_a_state_serves_calls_in_and_out_of_inference_mode(ranks):
    ranks(3, "native").run(_in_either_mode)


def _overflowing(rank, world):
    state, ours = qcomm.ErrorFeedback(), _lists(world)[rank]
    ours[3][0, 0] = math.inf if rank == 1 else 0
    qcomm.all_reduce(ours, format="rot4", error_feedback=state)
    assert ours[3][0, 0].isnan()
    assert ours[0].isfinite().all()
    assert_identical([_averaged(each, rank, world, 1) for each in (state, qcomm.ErrorFeedback())])


def test_inf_reaches_every_rank_and_leaves_no_residuals(ranks):
    ranks(2).run(_overflowing)


def _refusals(rank, world):
    x, state = torch.ones(600, device=device()), qcomm.ErrorFeedback()
    qcomm.all_reduce([x[:300].clone()], format="rot4", error_feedback=state)
    for tensor, feedback, error, message in [
        ([], None, ValueError, "empty list"),
        ([x, x.long()], None, TypeError, r"tensor\[1\] has dtype torch.int64"),
        ([x[:300], x[299:]], None, ValueError, r"tensor\[1\] overlaps tensor\[0\]"),
        ((each for each in [x]), None, TypeError, "generator; pass a tensor, or a list"),
        (x, True, TypeError, "must be a qcomm.ErrorFeedback, not True"),
        (x, state, ValueError, r"tensor\[0\] of shape \[300\], but here it is of shape \[600\]"),
        ([x[:300], x[300:]], state, ValueError, r"tensor\[1\] missing"),
        (x.split(200 + 100 * rank), None, ValueError, "(?s)disagree.*tensors: 3 of 600"),
        ([x], [None, qcomm.ErrorFeedback()][rank], ValueError, "error_feedback: False on rank 0"),
    ]:
        with checking_every_call(), pytest.raises(error, match=message):
            qcomm.all_reduce(tensor, format="rot4", error_feedback=feedback)
        assert (x == 1).all()
    other = qcomm.ErrorFeedback()
    qcomm.all_reduce(x, format="rot4", error_feedback=other)
    with pytest.raises(ValueError, match=r"'tensor\[0\]' has shape \[300\]"):
        other.load_state_dict(state.state_dict())


def test_bad_lists_and_states_are_refused_with_nothing_changed(ranks):
    ranks(2).run(_refusals)

"""Reduce-scatter, all-gather and all-to-all."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm.collectives import slicing
from tests.collectives.truth import (
    WIRE_FORMATS,
    assert_identical,
    data,
    rounded,
    rounded_rows,
    total,
)
from tests.ranks import device

transports = pytest.mark.parametrize("transport", ["gloo", "native"])


def _finish(work, async_op):
    assert isinstance(work, dist.Work) if async_op else work is None
    if async_op:
        work.get_future().wait()


def _reduce_scatter(rank, world, format, lengths):
    for case, length in enumerate(lengths):
        average, async_op = case % 2 == 1, case % 3 == 1
        parts = data(world, world, length)
        x, out = parts[rank].clone(), torch.empty(length, device=device())
        op = dist.ReduceOp.AVG if average else dist.ReduceOp.SUM
        _finish(qcomm.reduce_scatter_tensor(out, x, op, None, async_op, format=format), async_op)
        assert torch.equal(out, total([part[rank] for part in parts], format, average))
        assert torch.equal(x, parts[rank])


def _all_gather(rank, world, format, lengths):
    for case, length in enumerate(lengths):
        parts, async_op = data(world, length), case % 2 == 1
        x, out = parts[rank].clone(), torch.empty(world, length, device=device())
        _finish(qcomm.all_gather_into_tensor(out, x, None, async_op, format=format), async_op)
        assert torch.equal(out, torch.stack([rounded(part, format) for part in parts]))
        assert torch.equal(x, parts[rank])


def _even_all_to_all(rank, world, format, lengths):
    for case, length in enumerate(lengths):
        parts, async_op = data(world, world, length), case % 2 == 1
        out = torch.empty(world, length, device=device())
        # One rank spells out what the others leave implicit.
        sizes = [[1] * world] * 2 if rank == 0 else [None, []]
        work = qcomm.all_to_all_single(out, parts[rank], *sizes, None, async_op, format=format)
        _finish(work, async_op)
        assert torch.equal(out, rounded_rows(torch.stack([part[rank] for part in parts]), format))


EXCHANGES = [_reduce_scatter, _all_gather, _even_all_to_all]


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("format", [*WIRE_FORMATS, "int8:group_size=30"])
@transports
def test_each_chunk_is_rounded_once(ranks, exchange, format, transport):
    ranks(3, transport).run(exchange, format, [0, 1, 33, 64, 1001])


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_slices_change_nothing(ranks, exchange):
    ranks(2).run(exchange, "int8", [1_000_001, 1_000_000])


def _uneven(rank, world, counts, trailing, format, async_op=False):
    """Rank a sends `counts[a][b]` rows to rank b."""
    parts = [data(world, sum(row), *trailing)[a].split(row) for a, row in enumerate(counts)]
    expected = torch.cat([rounded_rows(part[rank], format) for part in parts])
    out = torch.full_like(expected, float("nan"))
    sizes = [row[rank] for row in counts], counts[rank]
    x = torch.cat(parts[rank])
    _finish(qcomm.all_to_all_single(out, x, *sizes, None, async_op, format=format), async_op)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("counts", "trailing"),
    [
        pytest.param([[5, 33, 1]] * 3, (), id="ragged"),
        pytest.param([[5, 33, 0], [0, 2, 0], [7, 7, 0]], (3, 5), id="rank-2-gets-nothing"),
        pytest.param([[0, 0, 0], [1, 2, 3], [3, 0, 1]], (32,), id="whole-groups"),
        pytest.param([[0] * 3] * 3, (4,), id="all-empty"),
        pytest.param(
            [[1, 3_600_001, 7], [0, 5, 0], [300_000, 32, 32]], (), id="one-pair-is-sliced"
        ),
    ],
)
@pytest.mark.parametrize("format", ["mx4", "int8", "bf16"])
@transports
def test_uneven_splits_reach_their_owners(ranks, counts, trailing, format, transport):
    ranks(3, transport).run(_uneven, counts, trailing, format, format == "int8")


@given(
    counts=st.lists(st.lists(st.integers(0, 70), min_size=3, max_size=3), min_size=3, max_size=3),
    width=st.sampled_from([1, 3, 32, 70]),
    format=st.sampled_from(WIRE_FORMATS),
)
@transports
def test_any_splits(ranks, transport, counts, width, format):
    ranks(3, transport).run(_uneven, counts, (width,), format)


def _sharing_memory_and_strided(rank, world):
    parts = data(world, world, 300_000)
    x = parts[rank].clone()
    qcomm.reduce_scatter_tensor(x[rank], x, format="int8")
    assert torch.equal(x[rank], total([part[rank] for part in parts], "int8"))

    x = parts[rank].clone()
    qcomm.all_gather_into_tensor(x, x[rank], format="int8")
    assert torch.equal(x, torch.stack([rounded(p[r], "int8") for r, p in enumerate(parts)]))

    out = torch.empty(300_000, world, dtype=torch.bfloat16, device=device()).t()
    qcomm.all_to_all_single(out, parts[rank].t().contiguous().t(), format="int8")
    assert torch.equal(out, torch.stack([rounded(p[rank], "int8") for p in parts]).bfloat16())


def test_input_and_output_may_share_memory_or_be_strided(ranks):
    ranks(2).run(_sharing_memory_and_strided)


def _overlapping_across_windows(rank, world):
    parts = data(world, world, 1000)
    with mock.patch.object(slicing, "WINDOW", 512):
        x = parts[rank].clone()
        out = x.view(-1)[300:1300]
        qcomm.reduce_scatter_tensor(out, x, format="int8")
        assert torch.equal(out, total([part[rank] for part in parts], "int8"))

        x = parts[rank].clone()
        qcomm.all_gather_into_tensor(x, x.view(-1)[700:1700], format="int8")
        assert torch.equal(x, torch.stack([rounded(p.view(-1)[700:1700], "int8") for p in parts]))


def test_an_output_that_overlaps_its_input_anywhere(ranks):
    ranks(2).run(_overlapping_across_windows)


def _non_finite(rank, world):
    x = torch.ones(world, 64, device=device())
    x[:, 3] = float("inf") if rank == 1 else 1
    summed, moved, gathered = (
        torch.empty(64, device=device()),
        torch.empty_like(x),
        torch.empty_like(x),
    )
    qcomm.reduce_scatter_tensor(summed, x, format="mx4")
    qcomm.all_to_all_single(moved, x, format="mx4")
    qcomm.all_gather_into_tensor(gathered, x[0], format="mx4")
    for result in (summed, moved[1], gathered[1]):
        assert result.isnan().tolist() == [True] * 32 + [False] * 32


def test_inf_spoils_its_own_group_only(ranks):
    ranks(3).run(_non_finite)


def _autograd(rank, world):
    counts = [[2, 5], [0, 3]]
    received = [[row[r] for row in counts] for r in range(world)]
    inputs = [data(world, sum(counts[r]), 20)[r] for r in range(world)]
    gradients = [data(world, sum(received[r]), 20)[r] + 1 for r in range(world)]
    x = inputs[rank].clone().requires_grad_()
    y = qcomm.all_to_all(x, received[rank], counts[rank], format="mx4", backward_format="fp8_bwd")
    y.backward(gradients[rank])

    forward = [rounded_rows(part.split(counts[r])[rank], "mx4") for r, part in enumerate(inputs)]
    back = [rounded_rows(g.split(received[r])[rank], "fp8_bwd") for r, g in enumerate(gradients)]
    assert torch.equal(y, torch.cat(forward))
    assert torch.equal(x.grad, torch.cat(back))

    x = torch.randn(
        4, 3, requires_grad=True, device=device()
    )  # even splits, and a gradient with strides of 0
    qcomm.all_to_all(x, format="int8").sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 3, device=device()))


def test_gradients_go_back_in_their_own_format(ranks):
    ranks(2).run(_autograd)


def _among_padding(rank, world, width, format):
    """Every other row is padding, in the tokens and in their gradients."""
    results = []
    for filler in (0, float("nan"), 1e30):
        x, gradient = (data(world, 10, width + 1)[rank][:, k:][:, :width].clone() for k in (0, 1))
        x[1::2] = gradient[1::2] = filler
        y = qcomm.all_to_all(
            x.requires_grad_(), [[4, 6], [6, 4]][rank], [[4, 6], [6, 4]][rank], format=format
        )
        y.backward(gradient)
        results.append([y[::2].detach(), x.grad[::2]])
        assert y[1::2].isnan().all() == (filler != filler)
    assert_identical(results)
    assert 0 < results[0][0].norm() < math.inf


@pytest.mark.parametrize(
    ("width", "format"),
    [(2880, "rot8"), (64, "rot4"), (5, "rot8"), (50, "mx4"), (40, "int8:group_size=64")],
)
@transports
def test_one_row_never_spoils_another(ranks, transport, width, format):
    ranks(2, transport).run(_among_padding, width, format)


def _only_output_sizes(rank, world, compiled):
    """Rank 0 has two rows for each rank, and rank 1 has three."""
    x = torch.ones(4 + 2 * rank, 8, device=device(), requires_grad=True)
    exchange = functools.partial(qcomm.all_to_all, output_split_sizes=[2, 3], format="bf16")
    y = (torch.compile(exchange, backend="aot_eager", fullgraph=True) if compiled else exchange)(x)
    (y * (1 + rank)).sum().backward()
    return len(y), x.grad[:, 0].tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_with_uneven_output_sizes_alone(ranks, compiled):
    expected = [(5, [1, 1, 2, 2]), (5, [1, 1, 1, 2, 2, 2])]
    assert ranks(2).run(_only_output_sizes, compiled) == expected


def _alone(rank, world):
    x = torch.randn(5, 7, device=device())
    for exchange in (
        qcomm.reduce_scatter_tensor,
        qcomm.all_gather_into_tensor,
        qcomm.all_to_all_single,
    ):
        out = torch.empty(5, 7, device=device())
        exchange(out, x, async_op=True, format="mx4").wait()
        assert torch.equal(out, x)


def test_one_rank_copies_exactly(ranks):
    ranks(1).run(_alone)

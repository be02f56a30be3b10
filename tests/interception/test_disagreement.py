"""Ranks that disagree on a region get an error or time out, and never another call's bytes."""

import contextlib
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import qcomm
from tests.collectives.truth import assert_identical, data, rounded
from tests.integrations.models import Given
from tests.programs import python

pytestmark = pytest.mark.on_cpu

N = 16384


def impatient():
    """A group that gives up in half a second, once its ranks have met."""
    group = dist.new_group()
    with qcomm.compress("int8", group):
        dist.all_reduce(torch.ones(N), group=group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    return group


def _formats_differ(rank, world):
    x, group = torch.ones(N), dist.new_group()
    model = DistributedDataParallel(Given(N), process_group=group)
    with qcomm.compress(["int8", "mx4"][rank]):
        words = "format: int8 on rank 0; mx4 on rank 1"
        with pytest.raises(ValueError, match=words):
            dist.all_reduce(x, group=group)
        with pytest.raises(ValueError, match=words):
            dist.all_reduce(x, group=group, async_op=True).wait()
        with pytest.raises(ValueError, match=words):
            functional.all_reduce(x, "sum", group).wait()
        with pytest.raises(RuntimeError, match=words):
            model(x).backward()
    with (
        pytest.raises(ValueError, match=words),
        qcomm.compress(["int8", "mx4"][rank], group, also=["send"]),
    ):
        pass
    assert x.eq(1).all()


def test_every_kind_of_caller_gets_the_error(ranks):
    ranks(2).run(_formats_differ)


def _one_is_outside(rank, world):
    """Rank 0's second call is of the size that rank 1's first is."""
    group, first, second = impatient(), torch.ones(N), torch.full((N,), 100.0)
    with qcomm.compress("int8") if rank == 0 else contextlib.nullcontext():
        work = dist.all_reduce(first, group=group, async_op=True)
    dist.all_reduce(second, group=group, async_op=True)
    with pytest.raises(RuntimeError):
        work.wait()
    assert first.eq(1).all()
    dist.barrier()


def test_a_rank_outside_the_region_does_not_meet_the_next_call(ranks):
    ranks(2).run(_one_is_outside)


def _unchecked(rank, world):
    group = dist.new_group(timeout=timedelta(seconds=1))
    region = qcomm.compress(["fp8", "fp8_bwd"][rank])  # of one size, so each would decode the other
    as_on_a_gpu = mock.patch("qcomm.collectives.agreement.wanted", return_value=False)
    with as_on_a_gpu, region, pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(N), group=group)


def test_where_calls_are_not_checked_ranks_that_differ_never_connect(ranks):
    ranks(2, "native").run(_unchecked)


def _messages(rank, world):
    x, peer = data(world, 128, 128), 1 - rank
    inbox = [torch.empty(128, 128).t(), torch.empty(5), torch.empty(N).long(), torch.empty(N)]
    outbox = [[each, each[0, :5], (each * 99).long().view(-1), each.view(-1)] for each in x]
    tags = [0, 0, 0, 7]
    with qcomm.compress("rot6", dist.group.WORLD, also=["send"]):
        sends = [
            dist.P2POp(dist.isend, t, peer, tag=n) for t, n in zip(outbox[rank], tags, strict=True)
        ]
        receives = [
            dist.P2POp(dist.irecv, t, peer, tag=n) for t, n in zip(inbox, tags, strict=True)
        ]
        works = dist.batch_isend_irecv([*sends, receives[3], *receives[:3]])
        with qcomm.exact():
            works.append(dist.isend(x[rank], peer))
            dist.recv(exact := torch.empty(128, 128), peer)
        with pytest.raises(ValueError, match="pass src"):
            dist.recv(torch.empty(5))
    for work in works:
        work.wait()
    theirs = outbox[peer]
    expected = [rounded(theirs[0], "rot6"), *theirs[1:3], rounded(theirs[3], "rot6"), x[peer]]
    assert_identical([[*inbox, exact], expected])
    inbox[0].zero_()
    assert works[5].wait()  # which must not decode again
    assert works[5].is_completed()
    assert not inbox[0].any()


def test_messages_that_agree_arrive(ranks):
    ranks(2).run(_messages)


def _mismatched(rank, world, case):
    group = impatient()
    tensors = [torch.full((N,), float(index + 1 if rank == 0 else 0)) for index in range(2)]
    post = dist.irecv if rank else dist.isend
    region = qcomm.compress("int8", group, also=["send"])
    with region:
        pass
    if case == f"rank {rank} is outside":
        region = contextlib.nullcontext()
    if case == "sizes differ" and rank:
        tensors[0] = torch.zeros(N + 64)
    exact = {"one is exact": [rank, False], "they are exact in turn": [rank, 1 - rank]}

    def exchange():
        works = []
        with region:
            for tensor, is_exact in zip(tensors, exact.get(case, [False] * 2), strict=True):
                with qcomm.exact() if is_exact else contextlib.nullcontext():
                    works.append(post(tensor, 1 - rank, group))
        works[0].wait(timedelta(seconds=0.5))

    with pytest.raises(RuntimeError):
        exchange()
    assert not rank or not tensors[0].any()
    dist.barrier()


@pytest.mark.parametrize(
    "case",
    [
        "rank 0 is outside",
        "rank 1 is outside",
        "one is exact",
        "they are exact in turn",
        "sizes differ",
    ],
)
def test_a_message_never_reaches_a_receive_that_does_not_expect_it(ranks, case):
    ranks(2).run(_mismatched, case)


def _sends_elsewhere(rank, world):
    with pytest.raises(NotImplementedError, match="back end is native"):
        qcomm.compress("rot8", dist.group.WORLD, also=["send"])


def test_sends_are_refused_on_other_back_ends(ranks):
    ranks(2, "native").run(_sends_elsewhere)


def test_an_unknown_back_end_is_refused():
    script = """
import torch, torch.distributed as dist, qcomm
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
with qcomm.compress("rot6"):
    dist.all_reduce(torch.ones(1 << 14))
"""
    assert "cannot compress cpu tensors on the fake back end" in python("-c", script, status=1)[1]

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
from tests.integrations.models import Given
from tests.interception.jobs import N, in_backward
from tests.programs import python

pytestmark = pytest.mark.on_cpu


def impatient():
    """A group that gives up in half a second, once its ranks have met."""
    group = dist.new_group()
    with qcomm.compress("int8", group):
        in_backward(lambda: dist.all_reduce(torch.ones(N), group=group))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    return group


def _formats_differ(rank, world):
    x, group = torch.ones(N), dist.new_group()
    model = DistributedDataParallel(Given(N), process_group=group)
    with qcomm.compress(["int8", "mx4"][rank]):
        words = "format: int8 on rank 0; mx4 on rank 1"
        for call in (
            lambda: dist.all_reduce(x, group=group),
            lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
            lambda: functional.all_reduce(x, "sum", group).wait(),
        ):
            with pytest.raises(ValueError, match=words):
                in_backward(call)
        with pytest.raises(RuntimeError, match=words):
            model(x).backward()
    assert x.eq(1).all()


def test_every_kind_of_caller_gets_the_error(ranks):
    ranks(2).run(_formats_differ)


def _one_is_outside(rank, world):
    """Rank 0's second call is of the size that rank 1's first is."""
    group, first, second = impatient(), torch.ones(N), torch.full((N,), 100.0)
    with qcomm.compress("int8") if rank == 0 else contextlib.nullcontext():
        work = in_backward(lambda: dist.all_reduce(first, group=group, async_op=True))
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
    as_on_a_gpu = mock.patch("qcomm.comm.agreement.wanted", return_value=False)
    with as_on_a_gpu, region, pytest.raises(RuntimeError):
        in_backward(lambda: dist.all_reduce(torch.ones(N), group=group))


def test_where_calls_are_not_checked_ranks_that_differ_never_connect(ranks):
    ranks(2, "native").run(_unchecked)


def test_an_unknown_backend_is_refused():
    script = """
import torch, torch.distributed as dist, qcomm
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
with qcomm.compress("rot6"):
    (layer := torch.nn.Linear(128, 128))(torch.ones(128)).sum().backward()
    dist.all_reduce(layer.weight.grad)
"""
    assert "cannot compress cpu tensors on the fake backend" in python("-c", script, status=1)[1]

"""The notice that compression may not pay on one node."""

import contextlib
import io
import os
import warnings
from unittest import mock

import pytest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.integrations import one_node
from tests.integrations.models import batch, fsdp_mesh, mlp

pytestmark = pytest.mark.on_cpu


def _ddp(world):
    qcomm.compress_ddp(model := DistributedDataParallel(mlp(1, 32)), "int8")
    return model


def _registered(world):
    model = DistributedDataParallel(mlp(1, 32))
    model.register_comm_hook(qcomm.HookState("int8"), qcomm.allreduce_hook)
    return model


def _fsdp(world):
    qcomm.compress_fsdp(model := fully_shard(mlp(1, 32), mesh=fsdp_mesh(world)), "int8")
    return model


def _half_of_the_ranks(world):
    group = fsdp_mesh(2, 2)["shard"].get_group()
    qcomm.compress_ddp(model := DistributedDataParallel(mlp(1, 32), process_group=group), "int8")
    return model


def _notices(rank, world, make, local_ranks="1"):
    """Two models take two steps each, as in a new process under `-W error`."""
    one_node._has_said = False
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=local_ranks),
        contextlib.redirect_stderr(io.StringIO()) as stream,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", module="qcomm")
        for model in (make(world), make(world)):
            for step in range(2):
                model(batch(rank, step, 32)).sum().backward()
    return [line for line in stream.getvalue().splitlines() if line.startswith("qcomm: ")]


@pytest.mark.parametrize("make", [_ddp, _registered, _fsdp])
def test_rank_0_says_it_once(ranks, make):
    (line,), silent = ranks(2).run(_notices, make)
    assert line.startswith("qcomm: all 2 ranks are on one node")
    assert "`qcomm bench`" in line
    assert not silent


@pytest.mark.parametrize("make", [_ddp, _fsdp])
@pytest.mark.parametrize("layout", ["a", "ab"])
def test_other_jobs_get_no_notice(ranks, layout, make):
    assert not any(ranks(layout).run(_notices, make))


@pytest.mark.parametrize(("layout", "local_ranks", "count"), [("aabb", "2", 0), ("aaaa", "4", 1)])
def test_a_model_inside_a_node_gets_it_only_if_the_job_is_too(ranks, layout, local_ranks, count):
    said = ranks(layout).run(_notices, _half_of_the_ranks, local_ranks)
    assert list(map(len, said)) == [count, 0, 0, 0]

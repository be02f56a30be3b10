"""The check that runs on a GPU with no variable set, here on gloo under NCCL's rules.

On the CPU, the assertion that would stop a GPU's stream raises at once.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import qcomm
from qcomm.comm import agreement
from tests.integrations.models import Table, assert_equal, compress, drawn, gradients_of, wrap

pytestmark = pytest.mark.on_cpu  # on a GPU, that assertion ends the process's use of it
as_on_a_gpu = mock.patch.object(agreement, "wanted", return_value=False)
SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def _all_reduce(format="int8", op=SUM, numel=300_000):
    return lambda group: qcomm.all_reduce(torch.ones(numel), op, group, format=format)


def _all_to_all(sizes=None, width=4):
    def call(group):
        x = torch.ones(24 // width, width)
        qcomm.all_to_all_single(x.clone(), x, None, sizes, group, format="int8")

    return call


def _gather(group):
    qcomm.all_gather_into_tensor(torch.ones(3 * 64), torch.ones(64), group, format="int8")


# What rank 1 calls, what the others do, and what the error shows.
CALLS = {
    "fp16 and bf16": (
        _all_reduce("fp16"),
        _all_reduce("bf16"),
        "bf16 on rank 0, 2; fp16 on rank 1",
    ),
    "mx4 and rot4": (_all_reduce("mx4"), _all_reduce("rot4"), "rot4 on rank 0, 2; mx4 on rank 1"),
    "SUM and AVG": (_all_reduce(op=AVG), _all_reduce(), "SUM on rank 0, 2; AVG on rank 1"),
    "lengths": (_all_reduce(numel=7), _all_reduce(), "300000 on rank 0, 2; 7 on rank 1"),
    "collectives": (_gather, _all_reduce(), "all_gather_into_tensor on rank 1"),
    "splits": (_all_to_all([1, 2, 3]), _all_to_all(), "rank 1 sends 4 values to rank 0"),
    "rows": (_all_to_all(width=8), _all_to_all(), "4 on rank 0, 2; 8 on rank 1"),
}


def _disagree(rank, world, name):
    odd, usual, shown = CALLS[name]
    with as_on_a_gpu:
        group = dist.new_group()
        with pytest.raises(ValueError, match=f"(?s)ranks disagree.*{shown}"):
            (odd if rank == 1 else usual)(group)
        for _ in range(2):  # the group is still usable, and then the host no longer waits
            usual(group)
        for _ in range(2):  # the second time, the odd call may be one that this rank has made
            with pytest.raises(RuntimeError, match=r"ranks disagree.*QCOMM_CHECK=1"):
                (odd if rank == 1 else usual)(group)
            if name != "splits":
                odd(group)


@pytest.mark.parametrize("name", CALLS)
def test_every_rank_gets_an_error_in_a_first_call_and_in_a_later_one(ranks, name):
    ranks(3, "native").run(_disagree, name)


def _on_a_mesh(rank, world):
    mesh = init_device_mesh("cpu", (2, 2))
    with as_on_a_gpu:
        _all_reduce()(mesh), _all_reduce(op=AVG)(mesh)
        for odd in ([3], [0, 1], [0, 3]):
            with pytest.raises(RuntimeError, match="ranks disagree"):
                _all_reduce(op=AVG if rank in odd else SUM)(mesh)


def test_on_a_mesh_the_news_reaches_every_rank(ranks):
    ranks(4, "native").run(_on_a_mesh)


def _hooked(rank, world, kind):
    shapes = {"a": (64, 64)}
    expected, model, twin = [], wrap(Table(shapes), kind), wrap(Table(shapes), kind)
    compress(twin, {0: "mx4", 4: "rot4"})
    for step in range(3):
        twin(drawn(shapes, rank, step)).backward()
        expected.append(gradients_of(twin))
    with as_on_a_gpu:
        compress(model, {0: "mx4", 4: "rot4"})
        for step in range(3):  # which accumulate
            model(drawn(shapes, rank, step)).backward()
            assert_equal(gradients_of(model), expected[step])
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with pytest.raises(RuntimeError, match="ranks disagree"):  # noqa: PT012
            optimizer.step()
            for _ in range(4):
                model(drawn(shapes, rank)).backward()
                if rank == 0:  # and so it changes format alone
                    optimizer.step()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_hooks_whose_steps_drift_apart(ranks, kind):
    pool = ranks("aabb", "native")
    pool.run(_hooked, kind)

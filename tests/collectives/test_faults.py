"""Bad arguments, ranks that disagree, and ranks that die."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.utils._python_dispatch
from torch.distributed.device_mesh import init_device_mesh

import qcomm
from qcomm.collectives import agreement
from tests.ranks import DEAD, Ranks


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        qcomm.all_reduce(torch.ones(4), format="int8")
    with pytest.raises(RuntimeError, match="init_process_group"):
        qcomm.HookState("int8")


def _still_works(world):
    x = torch.ones(40)
    qcomm.all_reduce(x, format="int8")
    assert x.tolist() == [world] * 40


def _bad_arguments(rank, world):
    x, half = torch.ones(6, 2), torch.ones(3, 2)
    reduce, to_all = qcomm.all_reduce, qcomm.all_to_all_single
    cases = [
        (ValueError, "unknown format 'int7'.*int8", reduce, [x], {"format": "int7"}),
        (ValueError, "format='hfp8'.*NaN.*'fp8'", reduce, [x], {"format": "hfp8"}),
        (
            ValueError,
            "gather_format.*use 'fp16'",
            reduce,
            [x],
            {"gather_format": "fp16:clamp=true"},
        ),
        (ValueError, "op=.*MAX.*SUM", reduce, [x, dist.ReduceOp.MAX], {}),
        (ValueError, "op=sum", reduce, [x, "sum"], {}),
        (TypeError, "tensor has dtype torch.int64", reduce, [x.long()], {}),
        (TypeError, "complex64.*view_as_real", reduce, [x.cfloat()], {}),
        (TypeError, "sparse", reduce, [x.to_sparse()], {}),
        (TypeError, "tensor must be a tensor, not list", reduce, [[x]], {}),
        (ValueError, "share memory", reduce, [torch.ones(1).expand(4)], {}),
        (TypeError, "group must be.*'gloo'", reduce, [x], {"group": "gloo"}),
        (ValueError, "input has 12 values.*24", qcomm.reduce_scatter_tensor, [x.clone(), x], {}),
        (ValueError, "output_tensor has 6", qcomm.all_gather_into_tensor, [half, x], {}),
        (ValueError, "output is on meta", to_all, [x.to("meta"), x], {}),
        (ValueError, "3 rows.*pass input_split_sizes", to_all, [half, half.clone()], {}),
        (ValueError, r"=\[1, 2\] adds up to 3.*6 rows", to_all, [x, x, [1, 2], None], {}),
        (ValueError, r"input_split_sizes=\[7, -1\]", to_all, [x, x, None, [7, -1]], {}),
        (ValueError, r"\[6\] must have.*2 ranks", to_all, [x, x, None, [6]], {}),
        (TypeError, "must hold integers", to_all, [x, x, None, [3.0, 3.0]], {}),
        (ValueError, "no dimension", to_all, [x[0, 0], x[0, 1]], {}),
        (ValueError, "uneven; pass both", qcomm.all_to_all, [x, None, [1, 5]], {}),
        (ValueError, "backward_format='hfp8'", qcomm.all_to_all, [x], {"backward_format": "hfp8"}),
    ]
    # Only one rank calls. Had it sent anything, the ranks would be out of step afterwards.
    for kind, message, function, args, options in cases if rank == 0 else []:
        with pytest.raises(kind, match=message):
            function(*args, **{"format": "int8", **options})
        assert x.eq(1).all()
    _still_works(world)


def test_bad_arguments_are_refused_before_anything_is_sent(ranks):
    ranks(2).run(_bad_arguments)


def _disagree(rank, world, about):
    odd = rank == 1
    x = torch.ones(96 if odd and about == "length" else 192)
    x = x.double() if odd and about == "dtype" else x
    formats = {"format": "mx4", "group size": "int8:group_size=64"}
    format = formats.get(about, "int8") if odd else "int8"
    op = dist.ReduceOp.AVG if odd and about == "op" else dist.ReduceOp.SUM
    with pytest.raises(ValueError, match="ranks disagree") as raised:  # noqa: PT012
        if about == "splits":
            qcomm.all_to_all_single(
                x, x.clone(), None, [64, 60, 68] if odd else None, format=format
            )
        elif about == "shard":
            qcomm.all_gather_into_tensor(x[: 3 + 3 * odd], x[: 1 + odd], format=format)
        elif about == "operation" and odd:
            qcomm.reduce_scatter_tensor(x[:64], x, format=format)
        else:
            qcomm.all_reduce(x, op, format=format)
    assert x.eq(1).all()
    _still_works(world)
    return str(raised.value)


@pytest.mark.parametrize(
    ("about", "shown"),
    [
        ("format", "format: int8 on rank 0, 2; mx4 on rank 1"),
        ("group size", "format: int8 on rank 0, 2; int8:group_size=64 on rank 1"),
        ("length", "length: 192 on rank 0, 2; 96 on rank 1"),
        ("shard", "length: 1 on rank 0, 2; 2 on rank 1"),
        ("dtype", "dtype: torch.float32 on rank 0, 2; torch.float64 on rank 1"),
        ("op", "op: SUM on rank 0, 2; AVG on rank 1"),
        ("operation", "operation: all_reduce on rank 0, 2; reduce_scatter_tensor on rank 1"),
        ("splits", "rank 1 sends 68 values to rank 2, which expects 64"),
    ],
)
def test_every_rank_learns_who_holds_what(ranks, about, shown):
    messages = ranks(3).run(_disagree, about)
    assert len(set(messages)) == 1
    assert shown in messages[0]


@pytest.mark.parametrize(("setting", "on_gpu"), [("", False), ("0", False), ("1", True)])
def test_a_gpu_checks_only_on_request(monkeypatch, setting, on_gpu):
    monkeypatch.setenv("QCOMM_CHECK", setting)
    assert agreement.wanted(torch.device("cuda")) == on_gpu
    assert agreement.wanted(torch.device("cpu"))


def _disagree_on_a_mesh(rank, world):
    mesh = init_device_mesh("cpu", (2, 2))
    for odd in ([3], [2, 3], [1, 3]):
        with pytest.raises(ValueError, match=r"format: int8 on rank \d; mx4 on rank \d"):
            qcomm.all_reduce(torch.ones(9), group=mesh, format="mx4" if rank in odd else "int8")
    with pytest.raises(ValueError, match="mesh of 2 dimensions"):
        qcomm.all_to_all(torch.ones(4), group=mesh, format="mx4")
    _still_works(world)


def test_a_disagreement_crosses_both_levels_of_a_mesh(ranks):
    ranks(4).run(_disagree_on_a_mesh)


def _die_midway(rank, world, async_op):
    """Rank 2 is killed between the two halves of an all-reduce."""

    class Killer(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if rank == 2 and op is torch.ops.qcomm.recode.default:
                os.kill(os.getpid(), signal.SIGKILL)
            return op(*args, **(kwargs or {}))

    _still_works(world)
    start = time.monotonic()
    with pytest.raises(RuntimeError), Killer():  # noqa: PT012
        work = qcomm.all_reduce(torch.ones(100_000), async_op=async_op, format="int8")
        try:
            work.wait()
        finally:
            assert not work.is_success()
    return time.monotonic() - start


@pytest.mark.parametrize("async_op", [False, True])
def test_a_killed_rank_gives_the_others_an_exception(async_op):
    pool = Ranks(3, timeout=20)
    try:
        *seconds, last = pool.run(_die_midway, async_op, may_die=True)
    finally:
        pool.close()
    assert last == DEAD
    assert max(seconds) < 30  # the group's timeout, and room for a busy machine


def _kept_bytes(rank, world):
    scratch._free.clear()
    kept = []
    for step in range(30):
        x = torch.ones(1_000_000 + 40_000 * min(step, 20))
        work = qcomm.all_reduce(x, async_op=step % 2 == 1, format="mx4", gather_format="int8")
        if work:
            work.wait()
        assert sum(map(len, scratch._free)) <= 3 * qcomm.encoded_size(x.numel(), "int8")
        kept.append({block.data_ptr() for block in scratch._free})
    assert kept[-1] == kept[-5] != set()


def test_scratch_is_reused_and_bounded(ranks):
    ranks(2).run(_kept_bytes)

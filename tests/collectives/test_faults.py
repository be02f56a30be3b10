"""Bad arguments, ranks that disagree, and ranks that die."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import qcomm
from qcomm.collectives import slicing
from qcomm.collectives.encoder import Encoder
from qcomm.comm import agreement
from qcomm.comm.tape import Scratch
from tests.ranks import DEAD, Ranks, checking_every_call, device


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        qcomm.all_reduce(torch.ones(4), format="int8")
    with pytest.raises(RuntimeError, match="init_process_group"):
        qcomm.HookState("int8").gather_state_dict()


def _still_works(world):
    x = torch.ones(40, device=device())
    qcomm.all_reduce(x, format="int8")
    assert x.tolist() == [world] * 40


def _bad_arguments(rank, world):
    x, half = torch.ones(6, 2, device=device()), torch.ones(3, 2, device=device())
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
        (TypeError, r"tensor\[0\] must be a tensor, not list", reduce, [[[x]]], {}),
        (ValueError, "share memory", reduce, [torch.ones(1, device=device()).expand(4)], {}),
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


@checking_every_call()
def _disagree(rank, world, about, async_op):
    odd = rank == 1
    x = torch.ones(96 if odd and about == "length" else 192, device=device())
    x = x.double() if odd and about in ("dtype", "exchanged dtype") else x
    formats = {"format": "mx4", "group size": "int8:group_size=64"}
    format = formats.get(about, "int8") if odd else "int8"
    op = dist.ReduceOp.AVG if odd and about == "op" else dist.ReduceOp.SUM
    options = {"format": format, "async_op": async_op}

    def call():
        if about == "splits":
            return qcomm.all_to_all_single(
                x, x.clone(), None, [64, 60, 68] if odd else None, **options
            )
        if about in ("exchanged dtype", "row width"):
            rows = x.view(-1, 8 if odd and about == "row width" else 4)
            return qcomm.all_to_all_single(rows, rows.clone(), **options)
        if about == "shard":
            return qcomm.all_gather_into_tensor(x[: 3 + 3 * odd], x[: 1 + odd], **options)
        if about == "input dtype":
            return qcomm.reduce_scatter_tensor(x[:64], x.half() if odd else x, **options)
        if about == "operation" and odd:
            return qcomm.reduce_scatter_tensor(x[:64], x, **options)
        return qcomm.all_reduce(x, op, **options)

    finish = call().wait if async_op else call
    with pytest.raises(ValueError, match="ranks disagree") as raised:
        finish()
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
        ("exchanged dtype", "dtype: torch.float32 on rank 0, 2; torch.float64 on rank 1"),
        ("input dtype", "on rank 0, 2; torch.float16 to torch.float32 on rank 1"),
        ("row width", "values in a row of input: 4 on rank 0, 2; 8 on rank 1"),
        ("op", "op: SUM on rank 0, 2; AVG on rank 1"),
        ("operation", "operation: all_reduce on rank 0, 2; reduce_scatter_tensor on rank 1"),
        ("splits", "rank 1 sends 68 values to rank 2, which expects 64"),
    ],
)
@pytest.mark.parametrize(
    ("transport", "async_op"), [("gloo", False), ("gloo", True), ("native", False)]
)
def test_every_rank_learns_who_holds_what(ranks, about, shown, transport, async_op):
    messages = ranks(3, transport).run(_disagree, about, async_op)
    assert len(set(messages)) == 1
    assert shown in messages[0]


@checking_every_call()
def _small_beside_large(rank, world, lengths):
    x = torch.ones(lengths[rank], device=device())
    with pytest.raises(ValueError, match=f"length: {lengths[0]} on rank 0; {lengths[1]} on rank 1"):
        qcomm.all_reduce(x, format="int8")
    assert x.eq(1).all()
    _still_works(world)


@pytest.mark.parametrize("lengths", [(10, 100_000), (100_000, 1_000_000), (0, 5)])
def test_a_payload_that_travels_with_the_check_is_safe(ranks, lengths):
    ranks(2).run(_small_beside_large, lengths)


@checking_every_call()
def _no_rows(rank, world):
    x, out = (
        (torch.ones(3, 4, device=device()), torch.empty(0, device=device()))
        if rank
        else (torch.empty(0, device=device()), torch.empty(3, 4, device=device()))
    )
    qcomm.all_to_all_single(out, x, [0, len(out)], [len(x), 0], format="int8")
    assert out.eq(1).all()


def test_an_empty_tensor_may_have_any_row_width(ranks):
    ranks(2).run(_no_rows)


@pytest.mark.parametrize(("setting", "on_gpu"), [("", False), ("0", False), ("1", True)])
def test_a_gpu_checks_only_on_request(monkeypatch, setting, on_gpu):
    monkeypatch.setenv("QCOMM_CHECK", setting)
    assert agreement.wanted(torch.device("cuda")) == on_gpu
    assert agreement.wanted(torch.device("cpu"))


@checking_every_call()
def _disagree_on_a_mesh(rank, world):
    mesh = init_device_mesh(device().type, (2, 2))
    for odd in ([3], [2, 3], [1, 3]):
        with pytest.raises(ValueError, match=r"format: int8 on rank \d; mx4 on rank \d"):
            qcomm.all_reduce(
                torch.ones(9, device=device()), group=mesh, format="mx4" if rank in odd else "int8"
            )
    with pytest.raises(ValueError, match="mesh of 2 dimensions"):
        qcomm.all_to_all(torch.ones(4, device=device()), group=mesh, format="mx4")
    _still_works(world)


def test_a_disagreement_crosses_both_levels_of_a_mesh(ranks):
    ranks(4).run(_disagree_on_a_mesh)


def _fail_midway(rank, world, async_op, fault):
    """The last rank is killed, or stalls, between the two halves of an all-reduce."""

    def die(*args):
        while fault == "stall" and store.add("given up", 0) < world - 1:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    x, store = torch.ones(1_000_000), dist.group.WORLD.get_group_store()
    qcomm.all_reduce(x, format="int8")
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=2))
    if rank == world - 1:
        Encoder.recode = die
    start = time.monotonic()
    works = [qcomm.all_reduce(x, async_op=True, format="int8") for _ in range(5 * async_op)]
    for work in works:
        with pytest.raises(RuntimeError):
            work.wait()
        assert work.is_completed()
        assert not work.is_success()
    if not async_op:
        with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|timeout|broken pipe"):
            qcomm.all_reduce(x, format="int8")
    with pytest.raises(RuntimeError, match="an earlier collective on this group failed"):
        qcomm.all_reduce(x, format="int8")
    store.add("given up", 1)
    return time.monotonic() - start


@pytest.mark.parametrize(
    ("layout", "async_op", "fault"),
    [(3, False, "die"), (3, True, "die"), (3, True, "stall"), ("aabb", False, "stall")],
)
def test_a_dead_or_stalled_rank_gives_the_others_an_exception(layout, async_op, fault):
    with contextlib.closing(Ranks(layout)) as pool:
        *seconds, last = pool.run(_fail_midway, async_op, fault, may_die=True)
    assert last == DEAD
    assert max(seconds) < 5.5  # one timeout and room for a busy machine


def _never_joins(rank, world):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        work = qcomm.all_reduce(torch.ones(4), group=group, async_op=True, format="int8")
        with pytest.raises(RuntimeError, match="did not finish within timeout"):
            work.wait(timedelta(milliseconds=10))
        with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout"):
            work.wait()
    dist.barrier()


@pytest.mark.on_cpu
def test_a_rank_that_never_makes_its_first_call(ranks):
    ranks(2).run(_never_joins, timeout=60)


def _scratch_blocks(group, sizes):
    """The (address, size) of each block that an all-reduce of each size cuts its scratch from."""
    blocks, take = [], Scratch.take

    def watched(*args, **kwargs):
        storage = (tensor := take(*args, **kwargs)).untyped_storage()
        blocks[-1].add((storage.data_ptr(), storage.nbytes()))
        return tensor

    with mock.patch.object(Scratch, "take", watched):
        for step, numel in enumerate(sizes):
            blocks.append(set())
            options = {"format": "mx4", "gather_format": "int8", "async_op": step % 2 == 1}
            if work := qcomm.all_reduce(torch.ones(numel), group=group, **options):
                work.wait()
    return blocks


def _kept_bytes(rank, world):
    sizes = [1_000_000 + 40_000 * min(step, 20) for step in range(30)]
    blocks = _scratch_blocks(dist.new_group(), sizes)
    for numel, used in zip(sizes, blocks, strict=True):
        assert sum(nbytes for _, nbytes in used) <= 3 * qcomm.encoded_size(numel, "int8")
    assert blocks[-1] == blocks[-2] == blocks[-5]
    assert len(blocks[-1]) == 1

    with mock.patch.object(slicing, "WINDOW", 2**16):
        ((_, nbytes),) = _scratch_blocks(dist.new_group(), [2_000_000] * 2)[-1]
    assert nbytes <= 3 * qcomm.encoded_size(2**16, "int8")


@pytest.mark.on_cpu
def test_scratch_is_reused_and_bounded(ranks):
    ranks(2).run(_kept_bytes)

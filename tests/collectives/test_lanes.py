"""Asynchronous calls never wait for a peer, keep their order, and end with the process."""

import gc
import threading
import time

import pytest
import torch
import torch.distributed as dist

import qcomm
from tests.collectives.truth import all_reduced, data, rounded
from tests.programs import torchrun
from tests.ranks import device


def _opposite_orders(rank, world):
    """The groups are new, so their lanes connect in opposite orders too."""
    groups, parts = [dist.new_group() for _ in range(2)], data(world, 2, 1000)
    outputs = torch.empty(2, world, 1000, device=device())
    works = [
        qcomm.all_gather_into_tensor(outputs[k], parts[rank][k], groups[k], True, format="int8")
        for k in ([0, 1], [1, 0])[rank % 2]
    ]
    for work in works:
        work.wait()
    for k in range(2):
        assert torch.equal(outputs[k], torch.stack([rounded(part[k], "int8") for part in parts]))


@pytest.mark.parametrize("layout", [2, "aabb"])
def test_two_groups_in_opposite_orders(ranks, layout):
    ranks(layout, "gloo").run(_opposite_orders, timeout=120)  # NCCL needs one order


def _send_in_between(rank, world, numel):
    parts, message = data(world, numel), torch.ones(1)
    x = parts[rank].clone()
    if rank == 1:
        dist.recv(message, 0)
    work = qcomm.all_reduce(x, async_op=True, format="int8")
    if rank == 0:
        assert not work.is_completed()
        dist.send(message, 1)
    work.wait()
    assert torch.equal(x, all_reduced(parts, "int8"))


@pytest.mark.parametrize("numel", [10, 1_000_000])
@pytest.mark.on_cpu
def test_a_rank_may_send_before_its_peer_has_called(ranks, numel):
    ranks(2).run(_send_in_between, numel, timeout=60)


def _mixed(rank, world):
    """Each call takes the result of the one before, between calls of torch's on the same group."""
    parts = data(world, 200_000)
    x, count = parts[rank].clone(), torch.ones(1, device=device())
    for step in range(12):
        time.sleep(0.002 * ((rank + step) % 3))
        qcomm.all_reduce(x, dist.ReduceOp.AVG, async_op=step % 4 != 3, format="int8")
        dist.all_reduce(count)
        parts = [all_reduced(parts, "int8", True)] * world
    assert torch.equal(x, parts[0])
    assert count == world**12


def test_calls_run_in_order_beside_torchs(ranks):
    ranks(3).run(_mixed)


def _from_a_callback(rank, world):
    def again(done):
        (x,) = done.value()
        qcomm.all_reduce(x, format="bf16")
        return qcomm.all_reduce(x, async_op=True, format="bf16").get_future().wait()[0]

    if rank == 1:
        time.sleep(0.2)  # so that rank 0's callback runs on its lane's thread
    work = qcomm.all_reduce(torch.ones(5, device=device()), async_op=True, format="bf16")
    return work.get_future().then(again).wait().tolist()


def test_a_callback_may_call_and_wait(ranks):
    assert ranks(2).run(_from_a_callback, timeout=120) == [[8] * 5] * 2


def _destroyed(rank, world):
    before, group, x = threading.active_count(), dist.new_group(), torch.ones(1_000_000)
    time.sleep(0.2 * rank)
    work = qcomm.all_reduce(x, group=group, async_op=True, format="bf16")
    assert threading.active_count() == before + 1
    dist.destroy_process_group(group)
    del group
    gc.collect()
    work.wait()
    assert x.eq(world).all()
    while threading.active_count() > before:
        time.sleep(0.01)


@pytest.mark.on_cpu
def test_a_lane_finishes_its_work_and_goes_with_its_group(ranks):
    ranks(2).run(_destroyed, timeout=60)


_UNWAITED = """
import atexit, sys, time, torch, qcomm
import torch.distributed as dist

x, y = torch.ones(3_000_000), torch.ones(3_000_000)
atexit.register(lambda: print(f"sums {x.min()} {y.min()};", end="", flush=True))
dist.init_process_group("gloo")
rank, other = dist.get_rank(), dist.new_group()
time.sleep(0.5 * rank)
# Under torchrun, both groups connect through one client of one store.
for tensor, group in [(x, None), (y, other)][:: -1 if rank else 1] * 3:
    qcomm.all_reduce(tensor, group=group, async_op=True, format="bf16")
if sys.argv[1] == "destroy":
    del other, group
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("ending", ["exit", "destroy"])
def test_a_process_finishes_its_pending_work_and_exits_cleanly(tmp_path, ending):
    (tmp_path / "unwaited.py").write_text(_UNWAITED)
    output, errors = torchrun(tmp_path / "unwaited.py", ending)
    assert output.count("sums 8.0 8.0;") == 2
    assert "Traceback" not in errors

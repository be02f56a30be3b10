"""A region over torch's real NCCL process group: order, handles, coalescing and graphs."""

import contextlib
import functools
import itertools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import qcomm
from devtools.stub_cuda import models
from qcomm import _torch
from qcomm.comm import scope, topology
from qcomm.comm.lane import Lane
from qcomm.comm.link import Link, all_gather_single, reduce_scatter_single
from qcomm.interception import probes
from tests.interception.jobs import COPIES, everything, in_backward, in_layer
from tests.streams.checks.capture import capture, foreign
from tests.streams.checks.ordering import assert_clean
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    FORMAT,
    RANKS,
    SMALL,
    STOCHASTIC,
    cases,
    reuse_memory,
    training_step,
    values,
)


@contextlib.contextmanager
def region(activations):
    """It rounds these tensors, and what is computed from them."""
    with everything(FORMAT), in_layer(None):
        scope.current().visits[-1].activations.update(t.untyped_storage() for t in activations)
        yield


@cases({"sync": False, "async": True})
def check_torchs_collectives_are_clean(async_op):
    calls = [
        (dist.all_reduce, [RANKS]),
        (reduce_scatter_single, [1, RANKS]),
        (all_gather_single, [RANKS, 1]),
        (dist.all_to_all_single, [RANKS, RANKS]),
        (
            lambda out, x, **options: dist.reduce_scatter(out, [*x.chunk(RANKS)], **options),
            [1, RANKS],
        ),
    ]

    def step():
        for function, parts in calls:
            sizes = [SMALL * count for count in parts]
            output, *inputs = (values(size).fill_(1) for size in sizes)
            with region(activations=[output, *inputs]):
                work = function(output, *inputs, async_op=async_op)
            del inputs
            reuse_memory(sizes)
            assert not async_op or work.wait()
            output.add_(1)

    assert_clean(step)


def check_a_handle_is_complete_only_once_the_gpu_is():
    with region(activations=[x := values(SMALL)]):
        dist.all_reduce(x)
        with watch(torch_too=False):
            work = dist.all_reduce(x, async_op=True)
            assert not work.is_completed()
        torch.cuda.synchronize()
        assert work.is_completed()


def check_functional_collectives_are_clean():
    group = dist.group.WORLD

    def start(large, small):
        results = functional.all_reduce_coalesced([large, small], "sum", group)
        results += functional.reduce_scatter_tensor_coalesced([large, small], "sum", [0, 0], group)
        return [*results, functional.all_reduce(large, "avg", group)]

    @qcomm.compress(FORMAT)
    def step():
        large, small = values(RANKS * 2**16).fill_(1).view(-1, 256), values(RANKS).fill_(1)
        results = in_backward(functools.partial(start, large, small))
        del large, small
        reuse_memory([RANKS * 2**16, RANKS])
        for each in results:
            each.wait().add_(1)

    assert_clean(step)


@cases({"sync": False, "async": True})
def check_calls_keep_their_order_with_no_wait_between(async_op):
    """NCCL runs a group's calls in order, so programs wait for the last alone."""

    def step():
        x = values(SMALL).fill_(1)
        works = [dist.broadcast(x, 1, async_op=True)]
        with region(activations=[x]):
            works.append(dist.all_reduce(x, async_op=True))
        works.append(dist.all_reduce(x, dist.ReduceOp.MAX, async_op=async_op))
        assert not async_op or works[-1].wait()
        x.add_(1)

    assert_clean(step)


def _ddp():
    model = models.ddp(3, models.uneven(4, SMALL))
    model._set_ddp_runtime_logging_sample_rate(10**9)  # DDP's own timers stall the host
    return model


def _fsdp():
    from torch.distributed.fsdp import fully_shard

    model = models.layers(3, models.uneven(4, SMALL))
    for module in (*model, model):
        fully_shard(module)
    return model


@cases({"ddp": _ddp, "fsdp": _fsdp})
def check_backward_on_autograds_thread_is_compressed_and_clean(make_model):
    """There is no kernel of Triton's unless the region reaches that thread."""
    assert_clean(qcomm.compress(FORMAT)(training_step(make_model())), warm_up=11)


def check_a_coalescing_block_stays_exact():
    device = torch.device("cuda", 0)
    with region(activations=[x := values(SMALL)]), watch(expect_triton=False) as trace:
        with dist._coalescing_manager(device=device):
            assert _torch.c10d.is_coalescing()
            dist.all_reduce(x)  # which torch issues as the block ends
        assert not _torch.c10d.is_coalescing()
    assert trace.of(Kind.NCCL)
    assert not trace.of(Kind.TRITON_KERNEL)


def check_flat_gradients_have_no_race_and_one_wait():
    @qcomm.compress(FORMAT)
    def step():
        x, out = values(RANKS * SMALL).fill_(1), values(SMALL)
        in_backward(lambda: dist.all_reduce(x, async_op=True)).wait()
        in_backward(lambda: reduce_scatter_single(out, x, async_op=True)).wait()
        out.add_(1)

    step()
    with watch() as trace:
        step()
    assert not trace.races
    assert not trace.dangling
    assert trace.host_syncs == 2


@cases({"sync": False, "async": True})
def check_a_graph_captures_a_region(async_op):
    x, matrix = values(SMALL), values(2**16).view(256, 256)

    @qcomm.compress(STOCHASTIC)
    def with_noise():
        in_backward(lambda: dist.all_reduce(matrix))

    def call():
        with region(activations=[x]):
            work = dist.all_reduce(x, async_op=async_op)
            assert not async_op or work.wait()

    graph, trace = capture(call)
    assert not trace.refused
    assert all(launch.capture for launch in trace.launches)
    assert not foreign(graph, trace, [x])
    if not async_op:
        with pytest.raises(RuntimeError, match="would repeat its noise"):
            capture(with_noise)


def check_a_graph_captures_flat_gradients_exactly():
    model = torch.nn.Module()
    model.weight, model.forward = torch.nn.Parameter(values(SMALL)), lambda: None
    model.weight.grad = values(SMALL)

    @qcomm.compress(FORMAT)
    def call():
        model()
        dist.all_reduce(model.weight.grad)

    call()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), watch(expect_triton=False) as trace:
        call()
    assert trace.of(Kind.NCCL)
    assert not trace.refused
    assert not trace.of(Kind.TRITON_KERNEL)


@contextlib.contextmanager
def changing_values():
    """Yield a new group on two nodes. Kernels compute nothing here, so the host is told that all
    bases agree, and that every slice has a change of 1,024 int32."""
    tolist, step = torch.Tensor.tolist, itertools.count()

    def made_up(tensor):
        real, caller = tolist(tensor), sys._getframe(1).f_code.co_qualname
        if caller == "Refresh._compare":
            old = next(step)
            return [[each] * len(real[0]) for each in (old, ~old, old + 1)]
        if caller == "Refresh._send":
            return [2 * 1024 + 1] * len(real)
        if caller == "AllToAll._send":  # one slice to and from each peer, and no more rounds
            return [[[1024 * (peer > 0), 0] for peer in range(RANKS)]] * 2
        return [0] * len(real) if caller in ("WeightList.agree", "_Call._transfer") else real

    nodes = [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]
    with (
        mock.patch.object(torch.Tensor, "tolist", made_up),
        mock.patch.object(topology, "ranks_by_node", return_value=nodes),
    ):
        yield dist.new_group(list(range(RANKS)))


LOSSLESS = {  # each call takes a buffer with a row for each rank, and has the host's waits
    "broadcast": (lambda x, **options: dist.broadcast(x, 0, **options), 2),
    "broadcast to this rank": (lambda x, **options: dist.broadcast(x, 5, **options), 2),
    "gather in place": (lambda x, **options: all_gather_single(x, x[0], **options), 2),
    "gather": (lambda x, **options: all_gather_single(x, x[0] + 1, **options), 2),
    "all_to_all": (lambda x, **options: dist.all_to_all_single(x, x + 1, **options), 1),
}


@cases(LOSSLESS)
def check_lossless_copies_have_no_race_and_few_waits(case):
    (call, waits), x = case, values(RANKS, SMALL)

    @qcomm.compress(FORMAT, also=COPIES)
    def step():
        for async_op in (True, False):
            work = call(x.add_(1), group=group, async_op=async_op)
            reuse_memory([SMALL, RANKS * SMALL])
            assert not async_op or work.wait()
        x.add_(1)

    with changing_values() as group:
        held = torch.cuda.memory_allocated()
        step()
        with watch() as trace:
            step()
    assert not trace.races, trace.races[:5]
    assert not trace.dangling, trace.dangling[:5]
    assert trace.host_syncs == 2 * waits
    assert torch.cuda.memory_allocated() <= held  # the sender's copy is on the host


@cases({"source": 0, "receiver": 5})
def check_weight_sync_has_no_race_and_bounded_memory(src):
    """The model is 4 rounds of 64 MiB, in two tensors that are packed and one that is not."""
    tensors = [values(2**12, 2**13).t(), values(SMALL), values(2**25 - SMALL)]
    with changing_values() as group:
        sync, held = qcomm.WeightSync(group), torch.cuda.memory_allocated()
        sync.broadcast(tensors, src)
        torch.cuda.reset_peak_memory_stats()
        with watch(torch_too=False) as trace:
            sync.broadcast(tensors, src)
    assert not trace.races, trace.races[:5]
    assert not trace.dangling, trace.dangling[:5]
    assert trace.host_syncs == 4 + 4  # two to compare the lists, the checksums, and the result
    assert torch.cuda.memory_allocated() <= held
    assert torch.cuda.max_memory_allocated() - held < 2 * 2**26


def check_a_graph_captures_a_plain_broadcast():
    x, region = values(SMALL), qcomm.compress(FORMAT, also=COPIES)
    dist.broadcast(x, 0)
    with (
        pytest.warns(RuntimeWarning, match="cannot capture messages of varying length"),
        region,
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        watch(expect_triton=False) as trace,
    ):
        dist.broadcast(x, 0)
    assert [each.name for each in trace.launches] == ["ncclBcast"]
    assert not trace.refused


def check_a_profile_counts_without_stalling_the_host():
    step, traffic = training_step(_ddp()), qcomm.profile(show=False)
    for _ in range(11):
        step()
    traffic.__enter__()  # and it never ends, since the peers are not there to add up with
    with watch(expect_triton=False, torch_too=False) as trace:
        step()
    ((key, entry),) = traffic._ledger.entries.items()
    traffic.__exit__(KeyError)
    assert not trace.host_syncs
    assert (key.status, key.detail, entry.calls) == ("could", "DDP", 3)
    assert entry.rings.total() == pytest.approx(3 * 2 * 4 * SMALL * (RANKS - 1) / RANKS, abs=3)


def check_a_profile_measures_links_host_and_kernels_without_a_race():
    """The stubs move no values, so every rank is taken to report what this one does."""
    nodes = [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]
    device = torch.device("cuda", 0)
    lane = Lane([dist.new_group(list(range(RANKS)))], device, "")
    with (
        mock.patch.object(topology, "ranks_by_node", return_value=nodes),
        mock.patch.object(Link, "gather_ints", lambda link, value: [value] * link.size),
        mock.patch.object(probes, "_world_lane", return_value=lane),
        watch() as trace,
    ):
        figures = [*probes.measure(device), probes.round_trip(qcomm.get_format(FORMAT), device)]
    assert all(each > 0 for each in figures)
    assert not trace.races, trace.races[:5]
    assert not trace.dangling, trace.dangling[:5]
    called = [each.name for each in trace.of(Kind.NCCL)]
    for name in ("ncclReduceScatter", "ncclAllGather", "ncclAllReduce"):
        assert called.count(name) == 3 * 8  # three rounds of eight in a row

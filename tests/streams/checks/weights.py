"""FSDP2's copy of the weights, on two nodes: few waits, no race, and prefetching that overlaps."""

import contextlib
import ctypes
import gc
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import qcomm
from devtools.stub_cuda import models
from qcomm.comm import topology
from qcomm.comm.route import Route
from qcomm.training.weights import WeightCopy
from tests.streams.checks.ordering import assert_aligned
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import FORMAT, RANKS, SETTLING, cases, training_step, values

LAYERS, NUMEL = 4, 2**22 + 8 * 24
CHANGE = 20_001  # int32 in each message


@contextlib.contextmanager
def changing_weights():
    """Kernels compute nothing here, so the host is told that every shard has changed."""
    largest, gather = Route.largest_ints, WeightCopy.gather

    def zeros(route, numbers):
        largest(route, numbers)
        ctypes.memset(numbers.data_ptr(), 0, numbers.nbytes)

    def changed(copy, output, shard, lengths):
        gather(copy, output, shard, [CHANGE] * len(lengths))

    nodes = [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]
    with (
        mock.patch.object(Route, "largest_ints", zeros),
        mock.patch.object(WeightCopy, "gather", changed),
        mock.patch.object(topology, "ranks_by_node", return_value=nodes),
    ):
        yield


def settled(weight_copy, async_unshard=False):
    from torch.distributed.fsdp import fully_shard

    model = models.layers(LAYERS, models.uneven(4, NUMEL))
    mesh = DeviceMesh.from_group(dist.new_group(list(range(RANKS))), "cuda")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model._set_unshard_async_op(async_unshard)
    qcomm.compress_fsdp(model, FORMAT, weight_copy=weight_copy)
    step = training_step(model)
    for _ in range(SETTLING):
        step()
    return model, step


@cases({"host": ("auto", False), "device": ("device", False), "async": ("auto", True)})
@changing_weights()
def check_the_host_waits_once_in_a_pass_and_nothing_races(options):
    model, step = settled(*options)
    with watch() as forward:
        loss = model(values())
    with watch() as backward:
        loss.backward()
    assert (forward.host_syncs, backward.host_syncs) == (1, 1)
    with watch() as trace:
        step(), step()
    assert not trace.races, trace.races[:5]
    assert not trace.dangling, trace.dangling[:5]
    assert_aligned(trace)


@changing_weights()
def check_an_optimizer_on_its_own_stream_comes_first():
    (model, _), stream = settled("auto"), torch.cuda.Stream()
    with watch() as trace, torch.no_grad():
        with torch.cuda.stream(stream):
            for parameter in model.parameters():
                parameter.mul_(2)
        model.set_post_optim_event(stream.record_event())
        model(values())
    assert not trace.races, trace.races[:5]


@changing_weights()
def check_a_gather_does_not_wait_for_the_layer_before():
    model, _ = settled("auto")
    with watch() as trace:
        model(values())
    main = torch.cuda.current_stream().cuda_stream
    gathers = [each for each in trace.of(Kind.NCCL) if each.name == "ncclAllGather"]
    sums = [each for each in trace.of(Kind.TORCH_KERNEL) if each.name == "aten::sum"]
    sums = [each for each in sums if each.stream == main][-4 * LAYERS :]
    assert len(gathers) == 2 * LAYERS  # between the nodes, and then inside this one
    for layer in range(1, LAYERS):
        gather, earlier, own = gathers[2 * layer + 1], sums[4 * layer - 4], sums[4 * layer]
        assert not gather.waits_for(earlier)
        assert own.waits_for(gather)


@changing_weights()
def check_the_default_keeps_no_copy_on_the_gpu():
    def held(weight_copy):
        gc.collect()
        before, kept = torch.cuda.memory_allocated(), settled(weight_copy)
        assert kept
        return torch.cuda.memory_allocated() - before

    plain, share = held(None), LAYERS * NUMEL * 4 // (RANKS // 2)
    assert held("auto") - plain < share / 100
    assert held("device") - plain >= share

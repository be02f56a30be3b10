"""A monitor is shown each parameter's own values, however the buffer is cut, by the bucket."""

import collections
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from tests.integrations.models import Given, Several, fsdp_mesh
from tests.ranks import device

SIZES = {"a": 101, "b": 7, "c": 900_002}  # uneven shards, and several slices
TRACED = tuple(
    f"qcomm.{name}"
    for name in ("integrations", "training", "collectives", "comm", "metrics", "codec.backends")
)


class Three(nn.Module):
    """The gradient of each parameter is its size."""

    def __init__(self):
        super().__init__()
        for name, size in SIZES.items():
            self.add_module(name, Given(size))

    def forward(self, one):
        return sum(self.get_submodule(name)(one * size) for name, size in SIZES.items())


def _observed(rank, world, kind):
    monitor = qcomm.Monitor(every=1)
    exact = {"overrides": {"*": "fp32"}, "monitor": monitor}  # NCCL would take a step in "fp32"
    if kind != "two-levels":
        model = fully_shard(Three(), mesh=fsdp_mesh(world) if kind == "fsdp" else fsdp_mesh(2, 2))
        qcomm.compress_fsdp(model, **exact)
    else:
        model = DDP(Three())
        qcomm.compress_ddp(model, group=init_device_mesh(device().type, (2, 2)), **exact)
    model(torch.ones((), device=device())).backward()
    reports = monitor.latest.parameters.items()
    return {name[0]: (r.numel, r.min_value, r.max_value) for name, r in reports if r.numel}


def test_fsdp_with_padded_shards(ranks):
    expected = {name: (size + -size % 4, 0, size) for name, size in SIZES.items()}
    assert ranks(4).run(_observed, "fsdp") == [expected] * 4


def test_hsdp_shows_the_first_rounding(ranks):
    padded = {name: size + size % 2 for name, size in SIZES.items()}
    # On one node that is the reduce-scatter's. On two, it is that of a shard between replicas.
    for layout, shards in ((4, 1), ("aabb", 2)):
        for seen in ranks(layout).run(_observed, "hsdp"):
            assert {name: (numel * shards, most) for name, (numel, _, most) in seen.items()} == {
                name: (padded[name], size) for name, size in SIZES.items()
            }


def test_the_ranks_of_a_node_see_its_sum_between_them(ranks):
    node = ranks(4).run(_observed, "two-levels")[:2]
    for name, size in SIZES.items():
        seen = [share[name] for share in node if name in share]
        assert sum(numel for numel, *_ in seen) == size
        assert {value for _, *values in seen for value in values} == {2 * size}


class Work(TorchDispatchMode):
    """Counts this thread's ops by name, and its lines of Python, which choose every kernel."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.counts[op.name()] += not op.is_view
        return op(*args, **kwargs or {})

    def trace(self, frame, event, argument):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if not module.startswith(TRACED):
            return None
        self.counts["lines"] += event == "line" and function != "<lambda>"  # a binary search's key
        return self.trace


class Postponing(qcomm.Monitor):
    def end_step(self):
        """Leave it to the test, which counts that work apart."""


def _work(call):
    with Work() as work:
        earlier = sys.gettrace()
        sys.settrace(work.trace)
        try:
            call()
        finally:
            sys.settrace(earlier)
    return work.counts


def _added_by_sampling(rank, world, kind, count, size):
    """To the one buffer of a step, and to the step's end."""
    monitor, model = Postponing(every=2), Several(count, 2, size // 2)
    if kind == "fsdp":
        model = fully_shard(model, mesh=fsdp_mesh(world))
        qcomm.compress_fsdp(model, "int8", monitor=monitor)
    else:
        model = DDP(model, bucket_cap_mb=100)
        qcomm.compress_ddp(model, "int8", monitor=monitor)

    def backward():
        model.zero_grad()
        return _work(model(dict.fromkeys(range(count), torch.ones(size // 2))).backward)

    for _ in range(4):  # which compile, and let DDP rebuild its bucket and the scratch grow
        backward()
        qcomm.Monitor.end_step(monitor)
    sampled, end = backward(), _work(lambda: qcomm.Monitor.end_step(monitor))
    assert [each.numel for each in monitor.latest.parameters.values()] == [size] * count
    del end["lines"]  # a report is made for each parameter
    return sampled - backward(), end


@pytest.mark.on_cpu  # where backward runs on the thread that is traced
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_buffer_takes_the_same_work_whatever_its_size_and_parameters(ranks, kind):
    pool = ranks(2, "native")  # as on NCCL: one slice for each window, on the caller's thread
    shapes = (1, 50), (60, 50), (1, 400_000), (9, 300_000)
    (buffer, end), *others = (pool.run(_added_by_sampling, kind, *each)[0] for each in shapes)
    assert others == [(buffer, end)] * 3
    assert buffer["qcomm::tally"] == (2 if kind == "ddp" else 1)  # one for each rounding
    assert end["aten::cat"] == 1
    assert buffer["lines"] > 0
    assert not buffer["aten::_local_scalar_dense"]  # which would wait for a GPU

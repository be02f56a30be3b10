"""A monitor is shown each parameter's own values, however the buffer is cut."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import qcomm
from tests.integrations.models import Given, fsdp_mesh
from tests.ranks import device

SIZES = {"a": 101, "b": 7, "c": 900_002}  # uneven shards, and several slices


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
    if kind != "two-levels":
        model = fully_shard(Three(), mesh=fsdp_mesh(world) if kind == "fsdp" else fsdp_mesh(2, 2))
        qcomm.compress_fsdp(model, "fp32", monitor=monitor)
    else:
        model = DDP(Three())
        qcomm.compress_ddp(
            model, "fp32", group=init_device_mesh(device().type, (2, 2)), monitor=monitor
        )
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

"""Models that train over the stubs, which have no matrix product."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qcomm.comm import topology
from qcomm.comm.lane import lane_of

Shapes = Sequence[Sequence[int]]


class Sum(nn.Module):
    """Adds all its weights to its input, so that each has a gradient."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(s, dtype=dtype, device="cuda") for s in shapes)

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + weight.sum()
        return x


def group_on_nodes(nodes: int) -> Any:
    """A new group of all ranks, which qcomm has found to lie on so many equal nodes."""
    group, ranks = dist.new_group(), dist.get_world_size()
    grid = torch.arange(ranks).view(nodes, -1).tolist()
    with mock.patch.object(topology, "ranks_by_node", return_value=grid):  # the peers only echo
        lane_of([group], torch.device("cuda", 0)).run(lambda lane: lane.route)
    return group


def layers(count: int, shapes: Shapes, dtype: torch.dtype = torch.float32) -> nn.Sequential:
    """`count` layers, each with parameters of these shapes."""
    return nn.Sequential(*(Sum(shapes, dtype) for _ in range(count)))


def uneven(parameters: int, numel: int) -> list[tuple[int, ...]]:
    """Shapes with `numel` values in all. Most are no whole number of any format's groups."""
    shapes: list[tuple[int, ...]] = []
    for index in range(parameters - 1):
        rows = numel // parameters * (1 + index % 5) // (3 * 131)
        shapes.append((rows, 131) if index % 2 else (rows + index,))
    return [*shapes, (numel - sum(torch.Size(shape).numel() for shape in shapes),)]


def ddp(
    buckets: int, shapes: Shapes, dtype: torch.dtype = torch.float32, **options: Any
) -> DistributedDataParallel:
    """A model whose layers each fill a bucket, from the second step on."""
    cap = sum(torch.Size(shape).numel() for shape in shapes) * dtype.itemsize / 2**20
    return DistributedDataParallel(
        layers(buckets, shapes, dtype), init_sync=False, bucket_cap_mb=cap, **options
    )

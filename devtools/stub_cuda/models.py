"""Models that train over the stubs, which have no matrix product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Sum(nn.Module):
    """Adds all its weights to its input, so that each has a gradient."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(shape, device="cuda") for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + weight.sum()
        return x


def layers(count: int, shapes: Sequence[Sequence[int]]) -> nn.Sequential:
    """`count` layers, each with parameters of these shapes."""
    return nn.Sequential(*(Sum(shapes) for _ in range(count)))


def uneven(parameters: int, numel: int) -> list[tuple[int, ...]]:
    """Shapes with `numel` values in all. Most are no whole number of any format's groups."""
    shapes: list[tuple[int, ...]] = []
    for index in range(parameters - 1):
        rows = numel // parameters * (1 + index % 5) // (3 * 131)
        shapes.append((rows, 131) if index % 2 else (rows + index,))
    return [*shapes, (numel - sum(torch.Size(shape).numel() for shape in shapes),)]


def ddp(buckets: int, shapes: Sequence[Sequence[int]], **options: Any) -> DistributedDataParallel:
    """A model whose layers each fill a bucket, from the second step on."""
    cap = sum(torch.Size(shape).numel() for shape in shapes) * 4 / 2**20
    return DistributedDataParallel(
        layers(buckets, shapes), init_sync=False, bucket_cap_mb=cap, **options
    )

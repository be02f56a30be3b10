"""Check several steps of the DDP and FSDP2 hooks against the reference codec, with residuals."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.cli.check import ways
from qcomm.cli.check.case import Case, same
from qcomm.cli.check.ranks import (
    FORMAT,
    Nodes,
    Ranks,
    every_ranks_values,
    group_on,
    in_order,
    node_sums,
    rounded,
)

LENGTHS = (1001, 64, 20_000)  # each parameter's row length; it has one row for each rank
_STEPS = 5  # DDP rebuilds its buckets after the first step, and the last steps replay a recording

Step = Callable[[list[Tensor]], list[Tensor]]  # this rank's gradients -> the reduced gradients


class _Layer(nn.Module):
    """A layer whose weight gradient is exactly its input."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dist.get_world_size(), length))

    def forward(self, x: Tensor) -> Tensor:
        return (self.weight * x).sum()


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(_Layer, LENGTHS))

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([layer(x) for layer, x in zip(self.layers, inputs, strict=True)]).sum()


def hooks(ranks: Ranks) -> Iterator[Case]:
    for layout, nodes in ranks.layouts().items():
        for kind in ("DDP", "FSDP2"):
            for feedback in (False, True):
                name = f"{kind} hook{' with error feedback' * feedback}, {layout}"
                yield Case(name, partial(_compare, kind, feedback, False, nodes))
    name = f"DDP hook under torch.compile ({ways.compiler(ranks.device)})"
    yield Case(name, partial(_compare, "DDP", False, True, ranks.nodes))


def training_step(
    kind: str, feedback: bool, compile: bool, group: dist.ProcessGroup, device: torch.device
) -> Step:
    module = _Model().to(device)
    model: Any = ways.compiled(module, device) if compile else module
    if kind == "DDP":
        cap = None if compile else 0.005  # MiB, for several buckets; the compiler needs 1 or more
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=cap)
        qcomm.compress_ddp(model, FORMAT, error_feedback=feedback)
    else:
        from torch.distributed.fsdp import fully_shard  # deferred: the import takes a second

        # On a machine with a GPU, `init_device_mesh` would make an NCCL group even for gloo ranks.
        mesh = DeviceMesh.from_group(group, device.type)
        for each in (*module.layers, module):
            fully_shard(each, mesh=mesh)
        qcomm.compress_fsdp(module, FORMAT, error_feedback=feedback)

    def step(inputs: list[Tensor]) -> list[Tensor]:
        module.zero_grad()
        model(*inputs).backward()
        gradients: list[Any] = [parameter.grad for parameter in module.parameters()]
        return [(each if kind == "DDP" else each.to_local()).clone() for each in gradients]

    return step


def _balanced(length: int, step: int) -> list[Tensor]:
    """Every rank's values: zeros and magnitudes from 1 to 1.375, which balancing leaves alone."""
    values = every_ranks_values(length, step)
    return [(x.sign() * (1 + x.abs() % 0.375)) * (torch.arange(length) % 50 > 0) for x in values]


def _units(length: int) -> Tensor:
    """Powers of two that scale the rows and columns, and that the hooks' balancing must find."""
    return 2.0 ** (torch.arange(length) % 7 * 3 - torch.arange(dist.get_world_size())[:, None] % 2)


class _Rounder:
    """Models one quantization of a gradient. Its residual is kept at the scale of the mean."""

    def __init__(self, feedback: bool, scale: int) -> None:
        self._feedback, self._scale = feedback, torch.tensor(float(scale))
        self._residual = torch.zeros(())

    def __call__(self, x: Tensor) -> Tensor:
        lent = self._residual.where(x != 0, 0)
        x = x + lent * self._scale
        sent = rounded(x)
        if self._feedback:
            self._residual = self._residual - lent + (x - sent) / self._scale
        return sent


def _expected(kind: str, feedback: bool, nodes: Nodes, length: int) -> Iterator[Tensor]:
    """Yield one parameter's expected gradient after each step."""
    world, rank = dist.get_world_size(), dist.get_rank()
    senders, owner = [_Rounder(feedback, world) for _ in range(world)], _Rounder(feedback, 1)
    for step in range(_STEPS):
        sums = node_sums(_balanced(length, step), nodes)
        parts = sums if kind == "DDP" else [total[rank, None] for total in sums]
        total = in_order([send(part) for send, part in zip(senders, parts, strict=False)])
        mean = total / torch.tensor(float(world))
        yield owner(mean) * _units(length) if kind == "DDP" else mean * _units(length)[rank]


def _compare(kind: str, feedback: bool, compile: bool, nodes: Nodes, device: torch.device) -> None:
    rank = dist.get_rank()
    with group_on(nodes) as group:
        run = training_step(kind, feedback, compile, group, device)
        actual = [
            run([(_balanced(n, step)[rank] * _units(n)).to(device) for n in LENGTHS])
            for step in range(_STEPS)
        ]
    for index, length in enumerate(LENGTHS):
        for step, expected in enumerate(_expected(kind, feedback, nodes, length)):
            same(f"gradients of step {step}", actual[step][index], expected)

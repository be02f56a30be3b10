"""Check several steps of the DDP and FSDP2 hooks against the reference codec, with residuals."""

import functools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.cli.check import ways
from qcomm.cli.check.case import Case, random, require, same
from qcomm.cli.check.ranks import (
    FORMAT,
    Nodes,
    Ranks,
    group_on,
    has_two_levels,
    in_order,
    largest_term,
    node_sums,
    rounded,
)
from qcomm.formats import keeping_zeros
from qcomm.metrics.advice import DEFAULT_SCHEDULE, HOOK_FORMAT

LARGE = 2**26  # values in a parameter that a GPU reduces in several windows

# A large parameter repeats a tile of whole groups, so that the reference need encode only the tile.
# The tile has a prime number of groups, so that a misplaced window does not find its own values.
_TILE = 61 * 256
_LAST_STEPS = 5  # in the last format. DDP rebuilds its buckets, and then steps replay a recording
_CYCLE = 3  # steps after which the inputs repeat

Step = Callable[[list[Tensor]], list[Tensor]]  # this rank's gradients -> the reduced gradients


class Training(NamedTuple):
    """A model and its hook. The hook gets only the options that are set here."""

    kind: str  # "DDP" or "FSDP2"
    dtype: torch.dtype = torch.float32  # of the gradients
    format: str | None = None
    start_step: int = 0
    error_feedback: bool = False
    compile: bool = False
    lengths: tuple[int, ...] = (1001, 64, 9000)  # of each parameter's rows, one for each rank
    tiles: int = 1  # how many times a row repeats its `length` values

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(dist.get_world_size(), length * self.tiles) for length in self.lengths]

    @property
    def options(self) -> dict[str, Any]:
        names = "format", "start_step", "error_feedback"
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def formats(self) -> list[str | None]:
        """The format of each step, or None for an exact one."""
        schedule = {0: self.format} if self.format else DEFAULT_SCHEDULE
        return [
            None if step < self.start_step else schedule[max(s for s in schedule if s <= step)]
            for step in range(max(*schedule, self.start_step) + _LAST_STEPS)
        ]


class Layer(nn.Module):
    """A layer whose weight gradient is exactly its input, and the other way round."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return (self.weight * x).sum()


class Model(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, weights))

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([layer(x) for layer, x in zip(self.layers, inputs, strict=True)]).sum()


def hooks(ranks: Ranks) -> Iterator[Case]:
    for layout, nodes in ranks.layouts().items():
        for kind in ("DDP", "FSDP2"):
            trainings = {
                "with its defaults in bf16": Training(kind, torch.bfloat16),
                "with its defaults in fp32": Training(kind),
                "with error feedback after exact steps": Training(
                    kind, format=FORMAT, start_step=2, error_feedback=True
                ),
            }
            if has_two_levels(nodes):
                trainings.update([large(kind, ranks.device, nodes)])
            for name, training in trainings.items():
                yield Case(f"{kind} hook {name}, {layout}", partial(_compare, training, nodes))
        if len(nodes) == 1:  # compiling is slow, and does not depend on the nodes
            name = f"DDP hook under torch.compile ({ways.compiler(ranks.device)})"
            yield Case(name, partial(_compare, Training("DDP", format=FORMAT, compile=True), nodes))


def large(kind: str, device: torch.device, nodes: Nodes) -> tuple[str, Training]:
    """Return a name and a model of over `LARGE` values. On a CPU the model has two tiles."""
    values = sum(map(len, nodes)) * _TILE
    tiles = LARGE // values + 1 if device.type == "cuda" else 2
    training = Training(kind, torch.bfloat16, HOOK_FORMAT, lengths=(_TILE,), tiles=tiles)
    return f"on {values * tiles:,} values", training


def shard(model: Model, dtype: torch.dtype, group: dist.ProcessGroup, device: torch.device) -> None:
    """Apply FSDP2 to each layer, which then gathers its weight and reduces in `dtype`."""
    # Deferred: the import takes a second.
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # On a machine with a GPU, `init_device_mesh` would make an NCCL group even for gloo ranks.
    mesh = DeviceMesh.from_group(group, device.type)
    for each in (*model.layers, model):
        fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))


def training_step(training: Training, group: dist.ProcessGroup, device: torch.device) -> Step:
    module = Model([torch.ones(shape, device=device) for shape in training.shapes])
    model: Any = ways.compiled(module, device) if training.compile else module
    if training.kind == "DDP":
        module.to(training.dtype)
        cap = None if training.compile else 0.002  # MiB, for several buckets; compiling needs 1
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=cap)
        qcomm.compress_ddp(model, **training.options)
    else:
        shard(module, training.dtype, group, device)
        qcomm.compress_fsdp(module, **training.options)
    optimizer = torch.optim.SGD(module.parameters())  # a schedule follows its steps

    def step(inputs: list[Tensor]) -> list[Tensor]:
        optimizer.zero_grad()
        model(*inputs).backward()
        optimizer.step()
        gradients: list[Any] = [parameter.grad for parameter in module.parameters()]
        return [(each if training.kind == "DDP" else each.to_local()).clone() for each in gradients]

    return step


def _balanced(length: int, turn: int, dtype: torch.dtype, nodes: Nodes) -> list[Tensor]:
    """Every rank's values: zeros, and magnitudes from 1 to 1.375, which balancing leaves alone.

    They are multiples of 1 / `parts`, which is coarse enough for exact node sums in `dtype`.
    """
    world = dist.get_world_size()
    parts = 2 ** min(10, max(0, math.floor(math.log2(largest_term(dtype, nodes) / 1.375))))
    normal = (random(seed, world, length) for seed in range(turn * world, (turn + 1) * world))
    values = (x.sign() * (1 + (x.abs() % 0.375 * parts).floor() / parts) for x in normal)
    return [x.where(torch.arange(length) % 50 > 0, 0) for x in values]


def _units(length: int) -> Tensor:
    """Powers of two that scale the rows and columns, and that the hooks' balancing must find."""
    return 2.0 ** (torch.arange(length) % 7 * 3 - torch.arange(dist.get_world_size())[:, None] % 2)


class _Rounder:
    """Models one quantization of a gradient. Its residual is kept at the scale of the mean."""

    def __init__(self, feedback: bool, scale: int) -> None:
        self._feedback, self._scale = feedback, torch.tensor(float(scale))
        self._residual = torch.zeros(())

    def __call__(self, x: Tensor, format: str) -> Tensor:
        lent = self._residual.where(x != 0, 0)
        x = x + lent * self._scale
        sent = rounded(x, keeping_zeros(qcomm.get_format(format)))
        if self._feedback:
            self._residual = self._residual - lent + (x - sent) / self._scale
        return sent


def _expected(training: Training, nodes: Nodes, turns: list[list[Tensor]]) -> Iterator[Tensor]:
    """Yield one parameter's gradient after each step, less its units. `turns` has the inputs."""
    world, feedback = dist.get_world_size(), training.error_feedback
    senders, owner = [_Rounder(feedback, world) for _ in range(world)], _Rounder(feedback, 1)

    def mean(turn: int, format: str | None) -> Tensor:
        parts = [_ours(training, each) for each in node_sums(turns[turn], nodes)]
        if format is None:
            return in_order(parts).double() / world
        total = in_order([send(part, format) for send, part in zip(senders, parts, strict=False)])
        total = total / torch.tensor(float(world))
        return (owner(total, format) if training.kind == "DDP" else total).to(training.dtype)

    of_step = mean if feedback else functools.cache(mean)  # only residuals outlast a step
    for step, format in enumerate(training.formats):
        yield of_step(step % _CYCLE, format)


def _ours(training: Training, whole: Tensor) -> Tensor:
    return whole if training.kind == "DDP" else whole[dist.get_rank(), None]


def _compare(training: Training, nodes: Nodes, device: torch.device) -> None:
    world, rank, dtype = dist.get_world_size(), dist.get_rank(), training.dtype
    values = {n: [_balanced(n, t, dtype, nodes) for t in range(_CYCLE)] for n in training.lengths}
    inputs = [
        [(turns[turn][rank] * _units(n)).to(device, dtype) for n, turns in values.items()]
        for turn in range(_CYCLE)
    ]
    inputs = [[x.repeat(1, training.tiles) for x in some] for some in inputs]
    with group_on(nodes) as group:
        run = training_step(training, group, device)
        results = [run(inputs[step % _CYCLE]) for step in range(len(training.formats))]

    for index, (length, turns) in enumerate(values.items()):
        units = _ours(training, _units(length))
        for step, mean in enumerate(_expected(training, nodes, turns)):
            actual, format = results[step][index], training.formats[step]
            what = f"gradients of step {step}, in {format or 'no format'},"
            expected = mean * units.to(mean.dtype)
            if format:  # on the device, since a host would take long over a large parameter
                same(what, actual, expected.to(device).repeat(1, training.tiles))
                continue
            # torch may divide before it sums, and in any order. Each of the ranks' divisions and
            # additions rounds by half an ulp, on values whose mean magnitude is under 1.375 units.
            bound = (world + 1) * torch.finfo(dtype).eps / 2 * 1.375 * units
            require(what, (actual.cpu() - expected).abs() <= bound, actual, expected)

"""What `qcomm check` compares. The expected results come from the reference, on the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm import ops
from qcomm.formats import FLOAT32_MAX, format_names

_CPU = torch.device("cpu")
_VARIANTS = ("int8:group_size=100", "mx4:rounding=stochastic:stochastic_casting=true")


class Case(NamedTuple):
    name: str
    run: Callable[[], None]  # raises if the case fails


class Mismatch(Exception):
    """A result that differs from the reference."""


def formats(device: torch.device) -> Iterator[Case]:
    for name in (*format_names(), *_VARIANTS):
        yield Case(f"format {name}", functools.partial(_format, name, device))


def norms(device: torch.device) -> Iterator[Case]:
    norm = qcomm.norm

    def batch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return norm.batch_norm(x, None, None, weight, bias, training=True)

    def group(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return norm.group_norm(x, 4, weight, bias)

    cases: dict[str, tuple[Callable[..., Tensor], bool]] = {
        "layer_norm": (lambda x, weight, bias: norm.layer_norm(x, (24,), weight, bias), False),
        "rms_norm": (lambda x, weight, _: norm.rms_norm(x, (24,), weight, 1e-5), False),
        "batch_norm": (batch, False),
        "batch_norm, channels last": (batch, True),
        "group_norm": (group, False),
        "group_norm, channels last": (group, True),
    }
    for name, case in cases.items():
        yield Case(f"norm {name}", functools.partial(_norm, *case, device))


def collectives(device: torch.device, nodes: list[list[int]]) -> Iterator[Case]:
    world, rank, length = dist.get_world_size(), dist.get_rank(), 1001
    # With so few digits, a node's sum is the same in whichever order it is taken.
    parts = [(_random(seed, world, length) * 1024).int() / 1024 for seed in range(world)]
    if len(nodes) == 1 or len(set(map(len, nodes))) > 1:
        nodes = [[each] for each in range(world)]
    sums = [torch.stack([parts[each] for each in node]).sum(0) for node in nodes]

    def rounded(x: Tensor) -> Tensor:
        with qcomm.use_backend("ref"):
            y = qcomm.decode(qcomm.encode(x, "mx4"), "mx4", x.numel())
        return y.view(x.shape) if world > 1 else x

    def compare(collective: Callable[..., Any], x: Tensor, expected: Tensor) -> None:
        outputs = [torch.empty_like(expected, device=device) for _ in range(2)]
        collective(outputs[0], x.to(device), format="mx4")
        collective(outputs[1], x.to(device), format="mx4", async_op=True).wait()
        _same("values", outputs[0], expected)
        _same("values with async_op", outputs[1], expected)

    def all_reduce(out: Tensor, x: Tensor, **options: Any) -> Any:
        return qcomm.all_reduce(out.copy_(x), dist.ReduceOp.AVG, **options)

    def hook() -> None:
        layer = torch.nn.Linear(world * length, 1, bias=False, device=device)
        model = DistributedDataParallel(layer)
        qcomm.compress_ddp(model, "mx4")
        model(parts[rank].view(-1).to(device)).backward()
        _same("gradients", torch.as_tensor(layer.weight.grad).view(mean.shape), mean)

    mean = rounded(functools.reduce(torch.add, map(rounded, sums)) / torch.tensor(float(world)))
    scattered = functools.reduce(torch.add, [rounded(total[rank]) for total in sums])
    for collective, x, expected in (
        (all_reduce, parts[rank], mean),
        (qcomm.reduce_scatter_tensor, parts[rank], scattered),
        (qcomm.all_gather_into_tensor, parts[rank][0], torch.stack([rounded(p[0]) for p in parts])),
        (qcomm.all_to_all_single, parts[rank], torch.stack([rounded(p[rank]) for p in parts])),
    ):
        yield Case(
            f"collective {collective.__name__}",
            functools.partial(compare, collective, x, expected),
        )
    yield Case("DDP hook", hook)


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _format(name: str, device: torch.device) -> None:
    """All three kernels, on ties, every scale, subnormals, overflow, NaN and a ragged end."""
    fmt, normal = qcomm.get_format(name), _random(0, 277, 32)
    scaled = (normal.double() * 2.0 ** torch.arange(-150, 127.0).double()[:, None]).float()
    special = normal[:5].clone()
    special[:, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, FLOAT32_MAX, -0.0])
    x = torch.cat([scaled, special, normal * 0, (normal * 16).round() / 8, normal]).view(-1)[:-3]

    def results(device: torch.device) -> dict[str, Tensor]:
        numel, seed = len(x), torch.tensor(12345, device=device)
        pair = torch.empty(2, fmt.nbytes(numel), dtype=torch.uint8, device=device)
        again, total = torch.empty_like(pair[0]), torch.empty(numel, device=device)
        residual = _random(1, numel).to(device)
        ops.encode(x.to(device), pair[0], name, numel, seed=seed)
        ops.encode(x.flip(0).to(device, torch.bfloat16), pair[1], name, numel, seed=seed)
        ops.decode(pair, total, name, numel, 3.0)
        ops.recode(pair, again, name, name, numel, 3.0, residual, None, seed)
        return {
            "encoded values": pair.view(fmt.dtype),
            "decoded values": total,
            "recoded values": again.view(fmt.dtype),
            "residuals": residual,
        }

    actual = results(device)
    with qcomm.use_backend("ref"):
        expected = results(_CPU)
    for what in expected:
        _same(what, actual[what], expected[what])


def _norm(function: Callable[..., Tensor], channels_last: bool, device: torch.device) -> None:
    """Forward and backward of bf16 values with fp32 parameters, beside the same in float64."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, gradient = ((_random(seed, 5, 24, 7, 24) + 3).bfloat16() for seed in range(2))

    def results(device: torch.device, data: torch.dtype, parameters: torch.dtype) -> list[Any]:
        leaves = [x.to(device, data, copy=True, memory_format=layout)]
        leaves += [_random(seed, 24).to(device, parameters) for seed in (2, 3)]
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        output.backward(gradient.to(output))
        return [output.detach(), *(leaf.grad for leaf in leaves)]

    actual = results(device, torch.bfloat16, torch.float32)
    with qcomm.use_backend("ref"):
        expected = results(_CPU, torch.float64, torch.float64)
    names = ("outputs", "input gradients", "weight gradients", "bias gradients")
    for what, ours, truth in zip(names, actual, expected, strict=True):
        if truth is not None:
            # One rounding to the result's dtype, after fp32 sums of 840 terms.
            bound = truth.abs() * torch.finfo(ours.dtype).eps + truth.abs().max() * 840 * 2**-24
            _require(what, (ours.cpu() - truth).abs() <= bound, ours, truth)


def _same(what: str, actual: Tensor, expected: Tensor) -> None:
    """Equal to the bit, but for the bits of a NaN."""
    actual = actual.cpu()
    equal = (actual == expected) & (actual.signbit() == expected.signbit())
    _require(what, equal | (actual.isnan() & expected.isnan()), actual, expected)


def _require(what: str, right: Tensor, actual: Tensor, expected: Tensor) -> None:
    wrong = (~right).flatten().nonzero()
    if len(wrong):
        at = int(wrong[0])
        raise Mismatch(
            f"{len(wrong)} of {right.numel()} {what} are wrong, the first at {at}: "
            f"{actual.flatten()[at].item()} for {expected.flatten()[at].item()}"
        )

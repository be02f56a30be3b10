"""Direct calls of the codecs and norms, on tensors so small that the call is the cost."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn

import qcomm
from benchmarks.host.clock import Row, Timer, timer

MOST_FOR_A_CODEC = 4
MOST_FOR_A_NORM = 2
VALUES = 1024

NORMS = {  # the arguments of the module, and the shape of its input
    "LayerNorm": ((128,), (8, 128)),
    "RMSNorm": ((128,), (8, 128)),
    "GroupNorm": ((4, 16), (4, 16, 4, 4)),
    "BatchNorm2d": ((16,), (4, 16, 4, 4)),
}


def rows(device: str) -> Iterator[Row]:
    for format in ("int8", "mx4"):
        yield from codec_rows(format, device)
    for name in NORMS:
        timers = functools.partial(norm_timers, name, device)
        yield Row(f"`{name}`, forward and backward", f"`nn.{name}`", MOST_FOR_A_NORM, timers)


def codec_rows(format: str, device: str) -> Iterator[Row]:
    x, y = torch.randn(VALUES, device=device), torch.zeros(VALUES, device=device)
    payload, narrow = qcomm.encode(x, format), x.bfloat16()
    add = ("`add_`", MOST_FOR_A_CODEC, lambda: y.add_(x))

    def row(name: str, ours: Callable, rival: str, most: int | None, theirs: Callable) -> Row:
        return Row(f"{name}, `{format}`", rival, most, lambda: (timer(ours, 50), timer(theirs, 50)))

    def encode() -> None:
        qcomm.encode(x, format)

    def decode() -> None:
        qcomm.decode(payload, format)

    yield row("`encode` with `out`", lambda: qcomm.encode(x, format, out=payload), *add)
    yield row("`encode`", encode, *add)
    yield row("`encode`", encode, "`bfloat16()`", None, lambda: x.bfloat16())
    yield row("`decode` with `out`", lambda: qcomm.decode(payload, format, out=y), *add)
    yield row("`decode`", decode, *add)
    yield row("`decode`", decode, "`float()`", None, lambda: narrow.float())


def norm_timers(name: str, device: str) -> tuple[Timer, Timer]:
    arguments, shape = NORMS[name]
    x = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    gradient = torch.randn_like(x)

    def of(module: nn.Module) -> Timer:
        inputs = [x, *module.to(device, torch.bfloat16).parameters()]
        return timer(lambda: torch.autograd.grad(module(x), inputs, gradient), 10)

    return of(getattr(qcomm.norm, name)(*arguments)), of(getattr(nn, name)(*arguments))

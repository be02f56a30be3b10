"""The cases for one device. The expected results come from the reference, on the CPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import qcomm
from qcomm.cli.check import ways
from qcomm.cli.check.case import Case, needs_gpu, random, require, same
from qcomm.codec import backends, ops
from qcomm.formats import FLOAT32_MAX, format_names

_VARIANTS = ("int8:group_size=100", "mx4:rounding=stochastic:stochastic_casting=true")
_CHANNELS_LAST = ", channels last"

_NORMS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "layer_norm": lambda x, weight, bias: qcomm.norm.layer_norm(x, (24,), weight, bias),
    "rms_norm": lambda x, weight, _: qcomm.norm.rms_norm(x, (24,), weight, 1e-5),
    "batch_norm": lambda x, weight, bias: qcomm.norm.batch_norm(x, None, None, weight, bias, True),
    "group_norm": lambda x, weight, bias: qcomm.norm.group_norm(x, 4, weight, bias),
}
_NORM_CASES = (*_NORMS, f"batch_norm{_CHANNELS_LAST}", f"group_norm{_CHANNELS_LAST}")


def formats(device: torch.device) -> Iterator[Case]:
    skip = compares_ref_with_itself(device)
    for name in (*format_names(), *_VARIANTS):
        yield Case(f"format {name}", partial(_format, name), skip)
    yield Case("every format, repeating a launch", _repeated_formats, skip)


def norms(device: torch.device) -> Iterator[Case]:
    for name in _NORM_CASES:
        yield Case(f"norm {name}", partial(_norm, name), _handed_to_torch(name))


def compiled(device: torch.device) -> Iterator[Case]:
    title = f"torch.compile ({ways.compiler(device)}) of"
    yield Case(f"{title} every format", _compiled_formats)
    for name in _NORM_CASES:
        yield Case(f"{title} {name}", partial(_norm, name, compile=True), _handed_to_torch(name))


def graphs(device: torch.device) -> Iterator[Case]:
    skip = needs_gpu(device)
    yield Case("CUDA graph of every format", _replayed_formats, skip)
    for name in _NORM_CASES:
        run = partial(_norm, name, way=ways.replayed)
        yield Case(f"CUDA graph of {name}", run, skip or _handed_to_torch(name))


def compares_ref_with_itself(device: torch.device) -> str:
    trivial = device.type == "cpu" and backends.resolve(torch.empty(0)) == "ref"
    return "ref would be compared with itself" * trivial


def _handed_to_torch(name: str) -> str:
    if backends.requested() == "torch":
        return "the torch backend runs torch's own norms"
    if name == f"batch_norm{_CHANNELS_LAST}" and os.environ.get("QCOMM_NHWC_BATCHNORM") == "0":
        return "QCOMM_NHWC_BATCHNORM=0 hands it to torch"
    return ""


def _awkward() -> Tensor:
    """Return hard inputs: ties, every scale, subnormals, overflow, NaN and a short last group."""
    normal = random(0, 277, 32)
    scaled = (normal.double() * 2.0 ** torch.arange(-150, 127.0).double()[:, None]).float()
    special = normal[:5].clone()
    special[:, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, FLOAT32_MAX, -0.0])
    return torch.cat([scaled, special, normal * 0, (normal * 16).round() / 8, normal]).view(-1)[:-3]


def _format(name: str, device: torch.device, way: ways.Way = ways.called) -> None:
    fmt, x = qcomm.get_format(name), _awkward()
    narrow, numel = x.flip(0).bfloat16(), len(x)
    # The CPU's cast may give a NaN a sign, which hfp8 would store and a GPU need not keep.
    inputs = x, narrow.masked_fill(narrow.isnan(), torch.nan), random(1, numel), torch.tensor(12345)

    def all_kernels(x: Tensor, narrow: Tensor, residual: Tensor, seed: Tensor) -> list[Tensor]:
        pair = x.new_empty(2, fmt.nbytes(numel), dtype=torch.uint8)
        again, total, residual = torch.empty_like(pair[0]), torch.empty_like(x), residual.clone()
        ops.encode(x, pair[0], name, numel, seed=seed)
        ops.encode(narrow, pair[1], name, numel, seed=seed)
        ops.decode(pair, total, name, numel, 3.0)
        ops.recode(pair, again, name, name, numel, 3.0, residual, None, seed)
        return [pair.view(fmt.dtype), total, again.view(fmt.dtype), residual]

    actual = way(all_kernels, *(each.to(device) for each in inputs))
    with qcomm.use_backend("ref"):
        expected = all_kernels(*inputs)
    names = ("encoded values", "decoded values", "recoded values", "residuals")
    for what, ours, truth in zip(names, actual, expected, strict=True):
        same(what, ours, truth)


def _round_trips(x: Tensor) -> list[Tensor]:
    """Round-trip each format through the public API, whose eager calls skip the dispatcher."""
    return [qcomm.decode(qcomm.encode(x, name), name, x.numel()) for name in format_names()]


def _compare_round_trips(actual: Sequence[Tensor]) -> None:
    with qcomm.use_backend("ref"):
        expected = _round_trips(_awkward())
    for name, ours, truth in zip(format_names(), actual, expected, strict=True):
        same(f"{name} values", ours, truth)


def _repeated_formats(device: torch.device) -> None:
    _compare_round_trips(ways.repeated(_round_trips, _awkward().to(device)))


def _compiled_formats(device: torch.device) -> None:
    _compare_round_trips(ways.compiled(_round_trips, device)(_awkward().to(device)))


def _replayed_formats(device: torch.device) -> None:
    _compare_round_trips(ways.replayed(_round_trips, _awkward().to(device)))
    _format(_VARIANTS[-1], device, ways.replayed)  # recode, a residual, and a seed that changes


def _norm(
    name: str, device: torch.device, compile: bool = False, way: ways.Way = ways.repeated
) -> None:
    """Check forward and backward on bf16 values with fp32 parameters against float64."""
    function = _NORMS[name.removesuffix(_CHANNELS_LAST)]
    layout = torch.channels_last if name.endswith(_CHANNELS_LAST) else torch.contiguous_format
    gradient, x = (
        (random(seed, 5, 24, 7, 24) + 3).to(torch.bfloat16, memory_format=layout) for seed in (1, 0)
    )
    inputs = gradient, x, random(2, 24), random(3, 24)

    def step(function: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = function(*leaves)
        gradients = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
        return [output.detach(), *gradients]

    ours = ways.compiled(function, device) if compile else function
    actual = way(partial(step, ours), *(each.to(device) for each in inputs))
    with qcomm.use_backend("ref"):
        expected = step(function, *(each.double() for each in inputs))
    names = ("outputs", "input gradients", "weight gradients", "bias gradients")
    for what, result, truth in zip(names, actual, expected, strict=True):
        # The bound allows one rounding to the result's dtype, after fp32 sums of 840 terms.
        bound = truth.abs() * torch.finfo(result.dtype).eps + truth.abs().max() * 840 * 2**-24
        require(what, (result.cpu() - truth).abs() <= bound, result, truth)

"""Run a norm beside torch's own in float64, and compare within bounds that the dtypes give."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from qcomm import norm

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KINDS = ["batch", "inference", "group", "layer", "rms"]

# Arithmetic is fp32: a few roundings for each value, and sums of up to 64 terms before a wider or
# pairwise sum takes over. Each rounding is at most 2**-24 of the largest term.
FP32_ERROR = 64 * 2**-24


class Results(NamedTuple):
    out: torch.Tensor
    grad_input: torch.Tensor
    grad_weight: torch.Tensor | None
    grad_bias: torch.Tensor | None
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None


def name(value):
    """A short test id."""
    return str(value).removeprefix("torch.").replace(" ", "")


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def apply(library, kind, x, weight=None, bias=None, mean=None, var=None, groups=2, eps=1e-5):
    """One of `KINDS`, from `torch.nn.functional` or from `qcomm.norm`."""
    if kind in ("batch", "inference"):
        return library.batch_norm(x, mean, var, weight, bias, kind == "batch", 0.1, eps)
    if kind == "group":
        return library.group_norm(x, groups, weight, bias, eps)
    if kind == "layer":
        return library.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return library.rms_norm(x, x.shape[-1:], weight, eps)


def parameters(kind, x, dtype=torch.float32):
    """A random weight, bias, running mean and running variance, or None where `kind` has none."""
    size = x.shape[-1] if kind in ("layer", "rms") else x.shape[1]
    count = {"rms": 1, "layer": 2, "group": 2}.get(kind, 4)
    values = [torch.randn(size), torch.randn(size), torch.randn(size), torch.rand(size) + 0.5]
    return [value.to(x.device, dtype) for value in values[:count]] + [None] * (4 - count)


def run(function, x, grad, tensors):
    x = x.detach().requires_grad_()
    weight, bias, mean, var = (None if t is None else t.detach().clone() for t in tensors)
    for leaf in (weight, bias):
        if leaf is not None:
            leaf.requires_grad_()
    out = function(x, weight, bias, mean, var)
    out.backward(grad)
    grads = (None if leaf is None else leaf.grad for leaf in (x, weight, bias))
    return Results(out.detach(), *grads, mean, var)


def exact(kind, x, grad, tensors, **options):
    x, grad, *tensors = (
        None if t is None else t.detach().cpu().double().contiguous() for t in (x, grad, *tensors)
    )

    def function(x, weight, *rest):
        if kind == "group" and weight is None:  # torch's backward fails on a bias with no weight
            weight = x.new_ones(x.shape[1])
        if kind == "inference" and options.get("eps") == 0:  # torch 2.11's F.batch_norm refuses it
            return torch.batch_norm(x, weight, *rest, False, 0.0, 0.0, False)
        return apply(F, kind, x, weight, *rest, **options)

    return run(function, x, grad, tensors)


def assert_near(actual, expected, scale=None, what="value"):
    """Allow one rounding to `actual`'s dtype, and fp32's error on terms as large as `scale`."""
    info = torch.finfo(actual.dtype)
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    if expected.numel():
        scale = max(expected.abs().max().item(), scale or 0)
        bound = (expected.abs() + info.tiny) * info.eps / 2 + FP32_ERROR * scale
        excess = ((actual - expected).abs() / bound).max()
        assert excess <= 1, f"{what} is off by {excess:.3g} times its bound"


def assert_match(ours, truth, x, grad, gain=1.0):
    """`gain` bounds weight / deviation, the size of the terms that cancel in `grad_input`."""
    largest = grad.abs().max().item() if grad.numel() else 0
    for what, actual, expected in zip(Results._fields, ours, truth, strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            # A parameter's gradient sums terms of random sign, which grows as the root of a count.
            summed = largest * (x.numel() / max(actual.numel(), 1)) ** 0.5
            scales = {"grad_input": largest * gain, "grad_weight": summed, "grad_bias": summed}
            assert_near(actual, expected, scales.get(what), what)


def check(kind, x, tensors=None, grad=None, gain=1.0, **options):
    """Compare everything that a forward and a backward pass give with float64, and return it."""
    tensors = parameters(kind, x) if tensors is None else tensors
    grad = torch.randn_like(x) if grad is None else grad
    before = [x.clone(), grad.clone()]
    ours = run(functools.partial(apply, norm, kind, **options), x, grad, tensors)
    assert_match(ours, exact(kind, x, grad, tensors, **options), x, grad, gain)
    dtypes = [None if t is None else t.dtype for t in (x, x, *tensors)]
    assert [None if t is None else t.dtype for t in ours] == dtypes
    assert torch.equal(x, before[0])
    assert torch.equal(grad, before[1])
    return ours

"""Once warm, the Triton norms compile nothing, and can be captured in a CUDA graph."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import qcomm
from devtools import gpu_compiler
from qcomm import norm
from qcomm.norm import plans, views
from tests.norm.truth import KINDS, assert_near, channels_last, parameters


def launch(kind, shape, last):
    """A forward and a backward call on meta tensors, as `plans.py` plans them for Triton."""
    from qcomm.triton import norm as kernels

    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    x = channels_last(x) if last else x
    weight, bias, mean, var = parameters(kind, x)
    if kind in ("layer", "rms"):
        view = views.of_rows(x, weight, bias, shape[-1:], kind == "layer")
    else:
        view = views.of_channels(x, 4 if kind == "group" else None)
    tensors = (weight, bias, mean, var, 1 / shape[0] if kind == "batch" else None)
    likes = [None if t is None else (t.shape, t.dtype) for t in (weight, bias)]
    with mock.patch.object(qcomm.codec.backends, "kernels", return_value=kernels):
        forward = plans.plan_forward(view, x, weight, bias, 1e-5, *tensors[2:])
        _, statistics = forward(x, *tensors)
        backward = plans.plan_backward(view, x, x, weight, statistics, 1e-5, True, *likes)
    backward(x, x, weight, statistics, statistics[:2] if kind == "inference" else None)


def compiled_keys(kind, shapes, last):
    """Disassembling each of so many launches would take minutes."""
    with mock.patch.object(gpu_compiler, "_describe", lambda compiled, *_, **__: compiled.hash):
        return [set(gpu_compiler.compile_launches("sm_90", launch, kind, s, last)) for s in shapes]


@pytest.fixture(scope="module")
def compiler():
    with gpu_compiler.Compiler() as process:
        yield process


@pytest.mark.parametrize(
    ("kind", "last", "variants"),
    [
        ("layer", False, 1),
        ("batch", False, 2),  # a run of positions is a multiple of 16 bytes, or is not
        ("inference", True, 1),
        ("group", True, 1),
    ],
)
def test_batch_size_length_and_momentum_compile_nothing_new(compiler, kind, last, variants):
    sizes = [(batch, length) for batch in (1, 2, 7, 16, 300) for length in (16, 3, 100, 512, 4097)]
    shapes = [(b, length, 1024) if kind == "layer" else (b, 64, length) for b, length in sizes]
    keys = compiler.call(compiled_keys, kind, shapes, last)
    assert len(keys[0]) >= 3
    assert set().union(*keys) == set().union(*keys[:variants])


def module(kind):
    if kind in ("batch", "inference"):
        return nn.BatchNorm1d(16).train(kind == "batch")
    return {"group": nn.GroupNorm(4, 16), "layer": nn.LayerNorm(16), "rms": nn.RMSNorm(16, 1e-5)}[
        kind
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_step_replays_on_new_values(kind):
    ours = norm.convert(module(kind)).cuda()
    x, grad = (torch.randn(8, 16, 16, device="cuda") for _ in range(2))

    def step(layer, x, grad):
        x = x.detach().requires_grad_()
        out = layer(x)
        return out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], grad)

    step(copy.deepcopy(ours), x, grad)
    graph, exact = torch.cuda.CUDAGraph(), module(kind).double()
    with torch.cuda.graph(graph):
        results = step(ours, x, grad)
    for _ in range(2):
        x.normal_(), grad.normal_()
        graph.replay()
        expected = step(exact, x.cpu().double(), grad.cpu().double())
        for actual, wanted in zip(results, expected, strict=True):
            assert_near(actual, wanted)
        torch.testing.assert_close(
            ours.state_dict(), copy.deepcopy(exact).float().state_dict(), check_device=False
        )

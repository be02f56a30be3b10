"""The norms under autograd, torch.compile, checkpointing and torch.func."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from qcomm import norm
from tests.norm.truth import KINDS, apply, assert_near, channels_last, check, parameters

ops = torch.ops.qcomm


def model():
    layers = [nn.BatchNorm2d(4, momentum=None), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.RMSNorm(5)]
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())])


def step(forward, module, x):
    """All that one training step computes or changes."""
    x = x.detach().requires_grad_()
    out = forward(x)
    return out, *torch.autograd.grad(out.sin().sum(), [x, *module.parameters()]), *module.buffers()


def leaves(kind, dtype):
    x = torch.randn(2, 4, 3, dtype=dtype)
    weight, bias, mean, var = parameters(kind, x, dtype)

    def function(x, weight, bias=None):
        running = (mean, var) if kind == "inference" else ()
        return apply(norm, kind, x, weight, bias, *running)

    return function, [t.requires_grad_() for t in (x, weight, bias) if t is not None]


@pytest.mark.parametrize("kind", KINDS)
def test_first_and_second_derivatives_in_float64(kind):
    function, inputs = leaves(kind, torch.float64)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_penalty_is_right(backend, kind):
    x = torch.randn(2, 2, 20, device=backend.device)
    tensors, grad = parameters(kind, x), torch.randn_like(x)

    def penalty_gradient(library, x, grad, *tensors):
        x = x.clone().requires_grad_()
        out = apply(library, kind, x, *tensors)
        (slope,) = torch.autograd.grad(out, x, grad, create_graph=True)  # grad needs no gradient
        return torch.autograd.grad(slope.square().sum() + out.sin().sum(), x)[0]

    wide = [None if t is None else t.double() for t in (x, grad, *tensors)]
    assert_near(penalty_gradient(norm, x, grad, *tensors), penalty_gradient(F, *wide))


def test_a_backward_op_refuses_to_be_differentiated():
    x = torch.randn(2, 20, requires_grad=True)
    _, statistics = ops.layer_norm(x, None, None, 1e-5, [20], True)
    grad = ops.layer_norm_backward(x, x, None, statistics, [True, False], 1e-5, [20], True)[0]
    with pytest.raises(RuntimeError, match="no derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_function_transforms_see_through(kind):
    x, tangent = torch.randn(2, 2, 4, 3, dtype=torch.float64)
    tensors = parameters(kind, x, torch.float64)[: 4 if kind == "inference" else 2]

    def derivatives(function):
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
        gradient = torch.func.grad(lambda x: function(x).sin().sum())
        return forward, torch.func.vmap(gradient)(torch.stack((x, tangent)))

    ours, exact = (derivatives(lambda x, f=f: apply(f, kind, x, *tensors)) for f in (norm, F))
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("last", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("kind", ["layer", "rms", "group", "batch", "inference"])
def test_opcheck(kind, last):
    x = torch.randn(2, 4, 20).bfloat16()
    x = channels_last(x) if last else x
    weight, bias, mean, var = parameters(kind, x)
    family, forward_options, backward_options = {
        "layer": ("layer_norm", ([20], True), ([20], True)),
        "rms": ("layer_norm", ([20], False), ([20], False)),
        "group": ("group_norm", (2,), (2,)),
        "batch": ("batch_norm", (None, None), (None,)),
        "inference": ("batch_norm", (mean, var), (torch.zeros(2, 4),)),
    }[kind]
    tracked = [None if t is None else t.clone().requires_grad_() for t in (x, weight, bias)]
    torch.library.opcheck(getattr(ops, family), (*tracked, 1e-5, *forward_options))
    _, statistics = getattr(ops, family)(x, weight, bias, 1e-5, *forward_options)
    arguments = (x.contiguous(), x, weight, statistics, [True, last], 1e-5, *backward_options)
    torch.library.opcheck(getattr(ops, f"{family}_backward"), arguments)


def test_opcheck_of_the_synced_norms_ops():
    x = torch.randn(2, 4, 20)
    torch.library.opcheck(ops.batch_norm_moments, (x,))
    torch.library.opcheck(ops.batch_norm_merge, (torch.rand(3, 4, 4, dtype=torch.float64), x))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile_makes_one_graph_for_all_batch_sizes(compiler):
    torch.compiler.reset()
    eager = norm.convert(model())
    if compiler == "inductor":  # leave it little C++ to build
        eager = eager[2::2]
    module = copy.deepcopy(eager)
    compiled = torch.compile(module, backend=compiler, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples in (6, 7):
            x = channels_last(torch.randn(samples, 4, 3, 5))
            torch.testing.assert_close(step(compiled, module, x), step(eager, eager, x))


def test_export_and_meta_tensors():
    module, x = norm.convert(model()).eval(), torch.randn(2, 4, 3, 5)
    assert torch.equal(torch.export.export(module, (x,)).module()(x), module(x))
    assert module.train().to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    module, x = norm.convert(model()), torch.randn(2, 4, 3, 5, requires_grad=True)
    results = []
    for forward in (module, functools.partial(checkpoint, module, use_reentrant=reentrant)):
        x.grad = None
        module.zero_grad()
        forward(x).sin().sum().backward()
        results.append([leaf.grad for leaf in (x, *module.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_keeps_no_copy_of_the_activations(kind):
    x = torch.randn(2, 4, 500).bfloat16()
    x = (x if kind in ("layer", "rms") else channels_last(x)).requires_grad_()
    tensors, saved = parameters(kind, x), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        apply(norm, kind, x, *tensors)
    input, weight, statistics = saved
    assert (input.data_ptr(), weight.data_ptr()) == (x.data_ptr(), tensors[0].data_ptr())
    assert statistics.numel() == 3 * (8 if kind in ("layer", "rms") else 4)


def test_nhwc_runs_without_a_transposed_copy():
    x = channels_last(torch.randn(2, 16, 50)).requires_grad_()
    grad = torch.randn_like(x)
    with torch.profiler.profile() as profile:
        for kind in ("batch", "group"):
            torch.autograd.grad(apply(norm, kind, x), x, grad)
    names = {event.name for event in profile.events()}
    assert "QcommNormBackward" in names
    assert not names & {"aten::copy_", "aten::clone"}


def test_lazily_negated_tensors_are_read_as_their_values():
    x, grad = (torch._neg_view(torch.randn(3, 20)) for _ in range(2))
    check("layer", x, grad=grad)


def test_the_output_can_be_modified_in_place():
    module, x = model()[::2], torch.randn(2, 4, 3, 5)
    ours, exact = norm.convert(copy.deepcopy(module)), module.double()

    def forward(layers, x):
        return functools.reduce(lambda x, layer: layer(x).relu_(), layers, x)

    actual = step(functools.partial(forward, ours), ours, x)
    expected = step(functools.partial(forward, exact), exact, x.double())
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)

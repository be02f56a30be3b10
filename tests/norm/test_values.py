"""Every kernel's results against torch's in float64."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm import norm
from tests.norm.truth import (
    DTYPES,
    KINDS,
    apply,
    assert_near,
    channels_last,
    check,
    name,
    parameters,
    run,
)

LAYOUTS = [torch.Tensor.contiguous, channels_last]
# Each kind in each layout that it has kernels for.
KERNELS = [(kind, layout) for kind in KINDS[:3] for layout in LAYOUTS]
KERNELS += [(kind, torch.Tensor.contiguous) for kind in KINDS[3:]]
each_kernel = pytest.mark.parametrize(
    ("kind", "layout"), KERNELS, ids=[f"{kind}-{layout.__name__}" for kind, layout in KERNELS]
)


@pytest.fixture(params=["ref", "cpu"])
def quick_backend(request):
    """Leave out Triton's slow interpreter, for tests of the code above the kernels."""
    with qcomm.use_backend(request.param):
        yield


def alternating(shape, low, high):
    """A checkerboard, so that the two values alternate along every dimension."""
    parity = sum(torch.meshgrid(*map(torch.arange, shape), indexing="ij")) % 2
    return torch.where(parity == 0, low, high)


BATCH_NORMS = {
    "NC": ("BatchNorm1d", (5, 2), torch.contiguous_format),
    "NCL": ("BatchNorm1d", (3, 2, 20), torch.contiguous_format),
    "NCHW": ("BatchNorm2d", (3, 2, 4, 5), torch.contiguous_format),
    "NCDHW": ("BatchNorm3d", (3, 2, 2, 3, 4), torch.contiguous_format),
    "NHWC": ("BatchNorm2d", (3, 2, 4, 5), torch.channels_last),
    "NDHWC": ("BatchNorm3d", (3, 2, 2, 3, 4), torch.channels_last_3d),
}


def all_pairs():
    """Yield cases in which any two of layout, dtype, `mixed` and `training` meet in every way."""
    for row, (label, case) in enumerate(BATCH_NORMS.items()):
        for column, dtype in enumerate(DTYPES):
            mixed, training = (row + column) % 2 == 0, (row // 2 + column // 2) % 2 == 0
            words = [label, name(dtype), "mixed" * mixed, "training" if training else "inference"]
            yield pytest.param(*case, dtype, mixed, training, id="-".join(filter(None, words)))


@pytest.mark.parametrize(
    ("module", "shape", "layout", "dtype", "mixed", "training"), list(all_pairs())
)
def test_batch_norm_matrix(backend, module, shape, layout, dtype, mixed, training):
    x = torch.randn(shape).to(backend.device, dtype, memory_format=layout)
    tensors = parameters("batch", x, torch.float32 if mixed else dtype)
    results = check("batch" if training else "inference", x, tensors)
    assert results.out.stride() == x.stride()

    layer = getattr(norm, module)(2, device=x.device, dtype=tensors[0].dtype).train(training)
    names = ("weight", "bias", "running_mean", "running_var")
    layer.load_state_dict(dict(zip(names, tensors, strict=True)), strict=False)
    with qcomm.use_backend("ref"):  # the kernels have just run; this is about the module
        assert torch.equal(layer(x), apply(norm, "batch" if training else "inference", x, *tensors))


@pytest.mark.parametrize("parameter_dtype", DTYPES, ids=name)
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize("kind", KINDS)
def test_every_pairing_of_dtypes(backend, kind, dtype, parameter_dtype):
    x = torch.randn(2, 2, 20).to(backend.device, dtype)
    check(kind, x, parameters(kind, x, parameter_dtype))


@pytest.mark.parametrize("width", [3, 7, 101])  # one for each width of the CPU's vectors
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32, None], ids=str)
def test_a_narrow_weight_beside_any_bias(quick_backend, bias_dtype, width):
    x = torch.randn(2, 3, width).bfloat16()
    weight, bias, *rest = parameters("layer", x)
    check("layer", x, [weight.bfloat16(), bias_dtype and bias.to(bias_dtype), *rest])


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
def test_ragged_sizes_keep_their_layout(backend, kind, layout, dtype):
    shape = (2, 4, 37) if backend.name == "triton" else (3, 38, 37)
    x = torch.randn(shape)
    x[:, shape[1] // 2 :] += 30  # the CPU kernels treat a mean far from zero differently
    x = layout(x.to(backend.device, dtype))
    assert check(kind, x).out.stride() == x.stride()


@given(
    kind=st.sampled_from(KINDS),
    layout=st.sampled_from(LAYOUTS),
    sizes=st.tuples(st.integers(2, 5), st.integers(1, 4), st.integers(1, 20), st.integers(8, 90)),
    mean=st.sampled_from([0.0, 3.0, -500.0]),
    absent=st.sets(st.integers(0, 1)),
)
def test_any_shape(quick_backend, kind, layout, sizes, mean, absent):
    samples, groups, width, inner = sizes
    torch.manual_seed(inner)
    x = layout(torch.randn(samples, groups * width, inner) + mean)
    tensors = [None if i in absent else t for i, t in enumerate(parameters(kind, x))]
    check(kind, x, tensors, groups=groups)


@pytest.mark.parametrize("kind", KINDS)
def test_without_parameters(backend, kind):
    x = torch.randn(2, 2, 20, device=backend.device)
    check(kind, x, [None, None, *parameters(kind, x)[2:]])


@each_kernel
@pytest.mark.parametrize("wanted", [0, 1], ids=["input", "weight"])
def test_one_gradient_alone(backend, kind, layout, wanted):
    x = layout(torch.randn(2, 2, 20, device=backend.device))
    tensors, grad = parameters(kind, x), torch.randn_like(x)
    with qcomm.use_backend("ref"):
        expected = check(kind, x, tensors, grad)[1 + wanted]
    leaf = (x, *tensors)[wanted].requires_grad_()
    apply(norm, kind, x, *tensors).backward(grad)
    assert_near(leaf.grad, expected)


@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
def test_several_normalized_dimensions(backend, function):
    x = channels_last(torch.randn(2, 3, 4, 5, device=backend.device))
    weight, grad = torch.randn(4, 5, device=backend.device), torch.randn_like(x)

    def results(library, *tensors):
        call = getattr(library, function)
        return run(lambda x, w, *_: call(x, (4, 5), w), *tensors[:2], [tensors[2], *[None] * 3])

    ours = results(norm, x, grad, weight)
    exact = results(torch.nn.functional, x.double(), grad.double(), weight.double())
    for actual, expected in zip(ours[:3], exact, strict=False):
        assert_near(actual, expected)


@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda f: f.__name__)
def test_large_mean_gives_plus_and_minus_one(backend, kind, layout):
    x = layout(alternating((2, 2, 6, 20), 9999.0, 10001.0).to(backend.device))
    out = apply(norm, kind, x)
    assert (out - (x - 10000)).abs().max() < 1e-5  # eps alone accounts for 5e-6


@each_kernel
@pytest.mark.parametrize("case", ["large-mean", "outlier-first", "step"])
def test_awkward_statistics(backend, kind, layout, case):
    x = torch.randn(2, 2, 1500) if backend.name == "triton" else torch.randn(3, 18, 9000)
    if case == "large-mean":
        x += 1e4
    elif case == "outlier-first":  # as a pivot, the first value would cancel away the variance
        x[..., 0] = 3e4
    else:
        x[..., :40] += 1e3
    check(kind, layout(x.to(backend.device)))


@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
def test_constant_input_gives_the_bias(backend, kind, dtype):
    x = torch.full((2, 2, 37), 1234.567, dtype=dtype, device=backend.device)
    assert apply(norm, kind, x).abs().max() < 1e-6


@pytest.mark.parametrize("kind", ["batch", "inference", "group"])
@pytest.mark.parametrize("shape", [(2, 6, 3, 5), (4, 6, 1, 1)], ids=name)
def test_mixed_layouts_give_the_same_gradients(quick_backend, kind, shape):
    x, grad = torch.randn(2, *shape)
    tensors = parameters(kind, x)
    for x_format in (torch.contiguous_format, torch.channels_last):
        for grad_format in (torch.contiguous_format, torch.channels_last):
            pair = (x.clone(memory_format=x_format), grad.clone(memory_format=grad_format))
            check(kind, pair[0], tensors, pair[1], gain=10)


@pytest.mark.parametrize("kind", KINDS)
def test_strided_tensors_and_a_stride_0_gradient(backend, kind):
    x = channels_last(torch.randn(2, 4, 3, 40, device=backend.device))[:, 1:3, :, ::2]
    tensors = [None if t is None else t.repeat_interleave(2)[::2] for t in parameters(kind, x)]
    grad = torch.ones((), device=backend.device).expand_as(x)  # what sum() sends back
    results = check(kind, x, tensors, grad)
    assert torch.equal(apply(norm, kind, x, *tensors), results.out)
    if kind not in ("layer", "rms"):
        assert results.out.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", KINDS)
def test_a_residual_connection_keeps_its_gradient(quick_backend, kind):
    x, grad = torch.randn(2, 2, 2, 20)
    tensors, kept = parameters(kind, x), grad.clone()

    def block(library, x, *tensors):
        return x + apply(library, kind, x.sin(), *tensors)

    ours = run(functools.partial(block, norm), x, grad, tensors)
    wide = [None if t is None else t.double() for t in tensors]
    exact = run(functools.partial(block, torch.nn.functional), x.double(), kept.double(), wide)
    assert torch.equal(grad, kept)
    assert_near(ours.grad_input, exact.grad_input)
    assert_near(ours.grad_weight, exact.grad_weight)


@pytest.mark.parametrize("enabled", [True, False], ids=["autocast", "plain"])
@pytest.mark.parametrize("dtypes", [DTYPES[::2], DTYPES[::-2]], ids=["fp32-input", "bf16-input"])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_casts_nothing(quick_backend, kind, dtypes, enabled):
    x = torch.randn(2, 2, 20).to(dtypes[0])
    with torch.autocast("cpu", torch.float16, enabled):
        check(kind, x, parameters(kind, x, dtypes[1]))


@pytest.mark.parametrize(
    ("value", "variance", "eps", "expected"),
    [
        pytest.param(1000.0, 1e6, 1e-5, 1.0, id="variance-beyond-fp16"),
        pytest.param(2**-14, 1e-9, 3e-9, 2**-14 / math.sqrt(4e-9), id="eps-below-fp16"),
    ],
)
def test_statistics_keep_full_precision_beside_fp16(backend, value, variance, eps, expected):
    x = torch.full((1, 2, 20), value, dtype=torch.float16, device=backend.device)
    mean = torch.zeros(2, device=backend.device)
    with torch.autocast(backend.device, torch.float16):
        out = norm.batch_norm(x, mean, mean + variance, eps=eps)
    assert torch.equal(out, torch.full_like(x, expected))


def test_parameter_gradients_accumulate_in_fp32(backend):
    signs = torch.tensor([1.0, -1.0], device=backend.device).repeat(8)
    layer = norm.LayerNorm(16, eps=0.0, device=backend.device, dtype=torch.bfloat16)
    layer(signs.bfloat16().repeat(4096, 1)).sum().backward()
    assert torch.equal(layer.weight.grad.float(), 4096 * signs)
    assert torch.equal(layer.bias.grad.float(), 4096 * signs.abs())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name)
def test_output_is_rounded_once_to_nearest_even(backend, dtype):
    """With a zero input the output is the bias: ties, their neighbours, overflow and NaN."""
    step = 1 << 16 if dtype is torch.bfloat16 else 1 << 13
    ties = 0x3F800000 + step * torch.arange(4) + step // 2
    patterns = torch.cat([ties - 1, ties, ties + 1, torch.tensor([0x7F7FFFFF, 0x7FFFFFFF, 0x8000])])
    bias = patterns.int().view(torch.float32).to(backend.device)
    bias = torch.cat([bias, -bias, bias[:1], bias])
    out = norm.layer_norm(bias.new_zeros(bias.shape, dtype=dtype), bias.shape, None, bias)
    torch.testing.assert_close(out, bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@each_kernel
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30], ids=["nan", "inf", "overflow"])
def test_a_non_finite_variance_spoils_its_set_and_no_other(backend, kind, layout, poison):
    x = layout(torch.randn(2, 2, 37).to(backend.device, torch.bfloat16))
    tensors = parameters(kind, x)
    if kind == "inference":
        tensors[3][1] = torch.tensor(poison) ** 2
    else:
        x[1, 1, 36] = poison
    results = run(functools.partial(apply, norm, kind), x, torch.randn_like(x), tensors)
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[slice(None) if kind in ("batch", "inference") else 1, 1] = True
    assert torch.equal(results.out.isnan(), spoiled)
    assert torch.equal(results.grad_input.isnan(), spoiled)


@pytest.mark.parametrize("shape", [(0, 2, 4), (2, 2, 0), (2, 0, 4)], ids=name)
@pytest.mark.parametrize("kind", KINDS)
def test_empty_tensors(backend, kind, shape):
    x = torch.empty(shape, device=backend.device)
    results = run(functools.partial(apply, norm, kind), x, x, parameters(kind, x))
    assert results.out.shape == results.grad_input.shape == shape
    assert not results.grad_weight.any()


@pytest.mark.parametrize(("kind", "eps"), [("inference", 0), ("layer", -0.01), ("group", 100)])
def test_unusual_eps(backend, kind, eps):
    check(kind, torch.randn(2, 2, 20, device=backend.device), eps=eps)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=name)
def test_rms_norm_has_torchs_default_eps(backend, dtype):
    x = torch.full((1, 20), 1e-4, dtype=dtype, device=backend.device)
    torch.testing.assert_close(norm.rms_norm(x, (20,)), torch.nn.functional.rms_norm(x, (20,)))


@pytest.mark.parametrize("momentum", [0, 1, -0.5, 3.0])
def test_unusual_momentum(momentum):
    x = torch.randn(4, 3, 20)
    ours, exact = torch.rand(2, 3).unbind(), torch.empty(2, 3, dtype=torch.float64)
    exact.copy_(torch.stack(ours))
    norm.batch_norm(x, *ours, training=True, momentum=momentum)
    torch.nn.functional.batch_norm(x.double(), *exact, training=True, momentum=momentum)
    assert_near(torch.stack(ours), exact)

"""The FP16 and BF16 casts: torch's operations and the kernels, in values and in gradients."""

import pytest
import torch

from qcomm import get_format
from qcomm.fbgemm import casts
from qcomm.quantize_comm import QuantizedCommCodec
from qcomm.split_embedding_configs import SparseType
from tests.codecs.samples import INF, assert_same_values, awkward

FORMATS = ["fp16", "bf16", "fp16:clamp=true", "bf16:clamp=true"]


@pytest.fixture(params=["torch", "kernels"])
def route(request, monkeypatch):
    monkeypatch.setattr(casts, "KERNELS_FROM", 0 if request.param == "kernels" else 1 << 62)


@pytest.mark.parametrize("scale", [None, 3.0, 0.1])
@pytest.mark.parametrize("format", FORMATS)
def test_values_are_scaled_clamped_then_rounded_once(route, format, scale):
    fmt, x = get_format(format), awkward(32)
    factor = torch.tensor(scale or 1.0)
    limit = torch.finfo(fmt.dtype).max if fmt.clamp else INF
    expected = (x * factor).clamp(-limit, limit).to(fmt.dtype)
    codec, before = QuantizedCommCodec(fmt, scale), x.clone()
    assert_same_values(codec.encode(x), expected)
    assert_same_values(codec.decode(expected), expected.float() / factor)
    assert_same_values(x, before)


@pytest.mark.parametrize(
    "cut",
    [
        pytest.param(lambda x: x[0, 0], id="no-dimensions"),
        pytest.param(lambda x: x[:1, 1], id="lone-strided-value"),
        pytest.param(lambda x: x[:, :0], id="empty"),
        pytest.param(lambda x: x[1:], id="offset"),
        pytest.param(lambda x: x.t(), id="transposed"),
    ],
)
def test_any_shape_or_stride_keeps_its_shape(route, cut):
    codec, x = QuantizedCommCodec(SparseType.FP16, 2.0), torch.arange(12.0).view(3, 4)
    assert_same_values(codec.encode(cut(x)), cut(x * 2).half())
    assert codec.encode(cut(x)).is_contiguous()  # as collectives need
    assert_same_values(codec.decode(cut(x.half())), cut(x / 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("format", FORMATS)
def test_gradients_follow_the_scale_and_stop_at_the_clamp(route, format, dtype):
    fmt = get_format(format)
    codec = QuantizedCommCodec(fmt, 4.0)
    x = torch.tensor([1, -2, 3e38, -INF], dtype=dtype, requires_grad=True)
    grad = torch.tensor([1.0, 2, 3, 5])
    codec.encode(x).backward(grad.to(fmt.dtype))
    assert x.grad.tolist() == ([4, 8, 0, 0] if fmt.clamp else [4, 8, 12, 20])
    payload = torch.ones(4, dtype=fmt.dtype, requires_grad=True)
    codec.decode(payload).div_(2).backward(grad)  # TorchRec divides what it decodes in place
    assert_same_values(payload.grad, (grad / 8).to(fmt.dtype))


@pytest.mark.parametrize(("format", "overflow"), [("fp16", 65520.0), ("bf16", 255.5 * 2.0**120)])
def test_the_gradient_stops_just_where_rounding_would_overflow(route, format, overflow):
    edge = torch.tensor(overflow)
    x = torch.stack([edge.nextafter(-edge), edge]).requires_grad_()
    QuantizedCommCodec(get_format(format, clamp=True)).encode(x).sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_a_compiled_round_trip_is_differentiable():
    codec = QuantizedCommCodec(SparseType.FP16, 4.0)
    x = torch.tensor([0.1, 1e5], requires_grad=True)
    round_trip = torch.compile(
        lambda x: codec.decode(codec.encode(x)), fullgraph=True, backend="aot_eager"
    )
    round_trip(x).backward(torch.tensor([3.0, 3.0]))
    assert x.grad.tolist() == [3, 0]


def test_the_ops_are_registered_soundly():
    x = torch.randn(3, 5)
    torch.library.opcheck(torch.ops.qcomm.narrow_cast, (x.t().requires_grad_(), FORMATS[2], 2.0))
    torch.library.opcheck(torch.ops.qcomm.widen_cast, (x.half().requires_grad_(), "fp16", 2.0))

"""The registered ops, with torch's own checks and its compiler."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from qcomm.codec import ops
from tests.codecs.samples import on_ref


def test_schemas():
    assert str(torch.ops.qcomm.quantize_mx.default._schema) == (
        "qcomm::quantize_mx(Tensor input, int scale_bits, int elem_ebits, int elem_mbits, "
        "float elem_max_norm, int mx_group_size, int? rounding_mode=None) -> Tensor"
    )
    assert str(torch.ops.qcomm.dequantize_mx.default._schema) == (
        "qcomm::dequantize_mx(Tensor input, int mx_group_size) -> Tensor"
    )


@pytest.mark.parametrize("mode", [None, *qcomm.RoundingMode])
def test_quantize_mx_pads_each_row(backend, mode):
    x = torch.randn(3, 5, 40, device=backend.device)
    padded = torch.nn.functional.pad(x, (0, 24))
    torch.manual_seed(1)
    expected = on_ref(qcomm.encode, padded, qcomm.get_format("mx4", rounding=mode))
    torch.manual_seed(1)
    payload = qcomm.quantize_mx(x, rounding_mode=mode)
    assert torch.equal(payload, expected.view(3, 5, 34))
    assert torch.equal(qcomm.dequantize_mx(payload), qcomm.decode(expected, "mx4").view(3, 5, 64))


@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0)])
def test_an_empty_tensor_keeps_its_shape(shape):
    assert qcomm.dequantize_mx(qcomm.quantize_mx(torch.empty(shape))).shape == shape


def test_opcheck():
    x, residual = torch.randn(3, 40), torch.randn(120)
    payload, wide = qcomm.encode(x, "mx4"), qcomm.encode(x, "int8")
    feedback = (residual, torch.tensor(2.0), torch.tensor(5))
    for op, args in [
        (torch.ops.qcomm.quantize_mx.default, (x, 8, 2, 3, 6.0, 32)),
        (torch.ops.qcomm.quantize_mx.default, (x.t().bfloat16(), 8, 2, 3, 6.0, 4, 4)),
        (torch.ops.qcomm.dequantize_mx.default, (qcomm.quantize_mx(x), 32)),
        (ops.encode, (x, payload, "mx4", 120)),
        (ops.encode, (x, payload, "mx4:stochastic_casting=true", 120, 2.0, *feedback)),
        (ops.encode_on_ref, (x, payload, "mx4", 120)),
        (ops.decode_on_ref, (payload, torch.empty(120), "mx4", 120)),
        (ops.decode, (payload, torch.empty(120), "mx4", 120)),
        (ops.recode, (payload.repeat(2, 1), wide, "mx4", "int8", 120, 2.0, *feedback)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiles_as_one_graph(compiler, dynamic):
    wide = qcomm.get_format("int8", group_size=128)

    def work(x, out):
        results = [qcomm.dequantize_mx(qcomm.quantize_mx(x, mx_group_size=16), 16)]
        for format in ("MX4", wide, qcomm.get_format("mx4", rounding="ceil"), "fp16:clamp=true"):
            results.append(qcomm.decode(qcomm.encode(x, format), format, x.numel()))
        return [*results, qcomm.decode(qcomm.encode(x, "int8"), "int8", out=out)]

    torch._dynamo.reset()
    compiled = torch.compile(work, backend=compiler, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5) if dynamic else (3,):
        x, out = torch.randn(rows, 40), torch.empty(rows * 40)
        expected = work(x, torch.empty_like(out))
        torch.testing.assert_close(
            [*compiled(x, out), out], [*expected, expected[-1]], rtol=0, atol=0
        )


def test_autograd_notices_that_out_was_written(backend):
    weight = torch.ones(32, device=backend.device, requires_grad=True)
    saved = torch.ones(32, device=backend.device)
    product = (weight * saved).sum()
    qcomm.decode(qcomm.encode(saved * 2, "mx4"), "mx4", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_whatever_watches_the_dispatcher_sees_the_ops():
    seen, x = [], torch.ones(32)

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Function(TorchFunctionMode):
        __torch_function__ = Dispatch.__torch_dispatch__

    for mode in (Dispatch(), Function()):
        with mode:
            qcomm.decode(qcomm.encode(x, "mx4"), "mx4")
    assert [op for op in seen if "qcomm" in str(op)] == [ops.encode, ops.decode] * 2


def test_a_lazily_negated_tensor_is_read_by_its_values():
    x = torch.randn(64)
    assert torch.equal(qcomm.encode(torch._neg_view(x), "int8"), qcomm.encode(-x, "int8"))


@pytest.mark.parametrize("op", [ops.encode_on_ref, ops.decode_on_ref], ids=str)
def test_the_reference_ops_check_sizes_too(op):
    values, short = torch.ones(64), torch.ones(17, dtype=torch.uint8)
    with pytest.raises(ValueError, match="has 17 bytes, but 64 values in mx4 take 34"):
        op(*((values, short) if op is ops.encode_on_ref else (short, values)), "mx4", 64)


def test_inference_mode(backend):
    with torch.inference_mode():
        x = torch.ones(32, device=backend.device)
        assert qcomm.decode(qcomm.encode(x * 2, "mx4"), "mx4", out=x).eq(2).all()

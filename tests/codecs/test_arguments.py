"""Bad input is refused, by name, before anything is written."""

import copy
import pickle

import numpy as np
import pytest
import torch

import qcomm
from qcomm.codec import ops
from tests.codecs.samples import NAMES, VARIANTS


def u8(*shape, **options):
    return torch.full(shape, 7, dtype=torch.uint8, **options)


@pytest.mark.parametrize("format", NAMES + VARIANTS)
def test_a_format_survives_its_string_and_pickling(format):
    fmt = qcomm.get_format(format.upper())
    assert str(fmt) == format
    assert pickle.loads(pickle.dumps(fmt)) == copy.deepcopy(fmt) == qcomm.get_format(fmt) == fmt
    assert len({fmt, qcomm.get_format(format)}) == 1


def test_options_have_one_canonical_spelling():
    fmt = qcomm.get_format("mx4:rounding=4", group_size=np.int64(64))
    assert repr(fmt) == "get_format('mx4:group_size=64:rounding=ceil')"
    assert qcomm.get_format(fmt, group_size=32, rounding="EVEN") == qcomm.get_format("mx4")
    assert qcomm.get_format("int4", group_size=32) == qcomm.get_format("int4")


@pytest.mark.parametrize(
    ("format", "numel", "size"),
    [
        ("bf16", 3, 6),
        ("int8", 33, 80),
        ("int8:group_size=30", 30, 40),
        ("mx4", 33, 34),
        ("int4", 0, 0),
    ],
)
def test_encoded_size(format, numel, size):
    assert qcomm.encoded_size(numel, format) == size


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int3", {}, ValueError, "unknown format 'int3'; use one of fp32, .*int8.*mx4"),
        (None, {}, TypeError, "format must be a name or a Format, not None"),
        ("mx4", {"group_size": 33}, ValueError, "group_size=33 is odd.*34"),
        ("int8", {"group_size": 0}, ValueError, "group_size=0 is out of range"),
        ("int8", {"group_size": 32.0}, TypeError, "group_size must be an integer, not 32.0"),
        ("int4", {"group_size": 64}, ValueError, "int4 has no option group_size"),
        ("int8", {"rounding": "floor"}, ValueError, "int8 has no option rounding"),
        ("fp32", {"clamp": True}, ValueError, "fp32 has no option clamp"),
        ("fp16:clamp=maybe", {}, TypeError, "clamp must be True or False, not 'maybe'"),
        ("mx4:codec=cast", {}, ValueError, "mx4 has no option codec"),
        ("mx4", {"rounding": 99}, ValueError, r"rounding=99 is not.*even \(2\)"),
        ("mx4", {"mbits": 2}, NotImplementedError, "ebits=2, mbits=2"),
        ("hfp8", {"ebits": 8}, ValueError, "ebits=8"),
        ("hfp8", {"bias": 500}, ValueError, "bias=500"),
    ],
)
def test_bad_formats(format, options, error, message):
    with pytest.raises(error, match=message):
        qcomm.get_format(format, **options)


X = torch.ones(64)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (X.int(), u8(34), TypeError, r"x has dtype torch.int32.*x.float\(\)"),
        (X.bool(), u8(34), TypeError, "x has dtype torch.bool"),
        (X.cfloat(), u8(34), TypeError, "x has dtype torch.complex64.*view_as_real"),
        (X.to_sparse(), u8(34), TypeError, "sparse"),
        (X.numpy(), u8(34), TypeError, "x must be a tensor, not ndarray"),
        (X, u8(33), ValueError, "out has 33 bytes, but 64 values in mx4 take 34"),
        (X, u8(35), ValueError, "out has 35 bytes"),
        (X, u8(34).char(), TypeError, "out has dtype torch.int8"),
        (X, u8(68)[::2], ValueError, "contiguous"),
        (X.to("meta"), u8(34), ValueError, "out is on cpu, but .* is on meta"),
    ],
)
def test_bad_encode(x, out, error, message):
    with pytest.raises(error, match=message):
        qcomm.encode(x, "mx4", out=out)
    assert out.eq(7).all()


@pytest.mark.parametrize(
    ("payload", "options", "error", "message"),
    [
        (u8(33), {}, ValueError, "payload has 33 bytes.*groups of 17"),
        (u8(34), {"numel": 65}, ValueError, "payload has 34 bytes, but 65 values in mx4 take 51"),
        (u8(34), {"numel": 32}, ValueError, "32 values in mx4 take 17"),
        (u8(34), {"numel": -1}, ValueError, "numel=-1"),
        (u8(34), {"numel": 64.0}, TypeError, "numel must be an integer"),
        (u8(34).float(), {}, TypeError, "payload has dtype torch.float32"),
        (u8(34), {"dtype": torch.int32}, TypeError, "dtype=torch.int32"),
        (u8(34), {"out": torch.ones(65)}, ValueError, "65 values in mx4 take 51"),
        (u8(34), {"out": X, "numel": 63}, ValueError, "out has 64 values, but numel=63"),
        (u8(34), {"out": X, "dtype": torch.half}, TypeError, "out has dtype torch.float32"),
        (u8(34), {"out": X.long()}, TypeError, "out has dtype torch.int64"),
        (u8(34), {"out": X[:1].expand(64)}, ValueError, "share memory"),
        (u8(34), {"out": X.clone().requires_grad_()}, ValueError, "requires grad"),
        (u8(34, device="meta"), {"out": X}, ValueError, "out is on cpu"),
    ],
)
def test_bad_decode(payload, options, error, message):
    with pytest.raises(error, match=message):
        qcomm.decode(payload, "mx4", **options)
    assert options.get("out", X).eq(1).all()


def test_out_may_touch_its_source_but_not_overlap_it():
    memory = torch.ones(200)
    raw, x = memory.view(torch.uint8), memory[50:114]
    for start in (200 - 33, 300, 455):
        with pytest.raises(ValueError, match="out overlaps input"):
            qcomm.encode(x, "mx4", out=raw[start : start + 34])
        with pytest.raises(ValueError, match="out overlaps payload"):
            qcomm.decode(raw[start : start + 34], "mx4", out=x)
    with pytest.raises(ValueError, match="out overlaps input"):
        qcomm.encode(memory[:128:2], "mx4", out=raw[400:434])
    assert memory.eq(1).all()
    for start in (200 - 34, 456):
        assert qcomm.decode(qcomm.encode(x, "mx4", out=raw[start : start + 34]), "mx4").eq(1).all()


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ops.encode, (X, u8(34), "mx4", 0), "row_length=0"),
        (ops.encode, (X, u8(34), "mx4", 48), "row_length=48"),
        (ops.encode, (X, u8(34), "mx4", 16), "4 rows of 16 values in mx4 take 68"),
        (ops.encode, (X, u8(34), "mx4:rounding=stochastic", 64), "seed is None"),
        (ops.encode, (X, u8(34), "mx4", 64, 1.0, torch.ones(63)), r"residual is .* shape \(63,\)"),
        (ops.encode, (X, u8(34), "mx4", 64, 1.0, X.half()), "residual is torch.float16"),
        (ops.encode, (X, u8(34), "mx4", 64, 1.0, X), "residual overlaps input"),
        (ops.encode, (X, u8(34), "mx4", 64, 1.0, X + 0, torch.ones(0)), "residual_scale has 0"),
        (ops.decode, (u8(0, 34), X, "mx4", 64), r"shape \(0, 34\)"),
        (ops.decode, (u8(1).expand(34), X, "mx4", 64), r"strides \(0,\)"),
        (ops.recode, (u8(2, 34), u8(79), "mx4", "int8", 64), "out has 79 bytes"),
        (ops.recode, (u8(2, 33), u8(80), "mx4", "int8", 64), "payload has 33 bytes"),
        (ops.recode, (u8(0), u8(0), "mx4", "int8", -1), "numel=-1"),
    ],
)
def test_ops_check_their_own_bounds(op, args, message):
    with pytest.raises(ValueError, match=message):
        op(*args)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"scale_bits": 4}, ValueError, "scale_bits=4 is not supported.*scale_bits=8"),
        (X, {"elem_ebits": 3}, ValueError, "elem_ebits=3"),
        (X, {"elem_mbits": 1}, ValueError, "elem_mbits=1"),
        (X, {"elem_max_norm": 4.0}, ValueError, "elem_max_norm=4.0"),
        (X, {"mx_group_size": 31}, ValueError, "group_size=31 is odd"),
        (X, {"rounding_mode": 99}, ValueError, "rounding_mode=99"),
        (X[0], {}, ValueError, "input has no dimensions"),
        (X.long(), {}, TypeError, "input has dtype torch.int64"),
    ],
)
def test_bad_quantize_mx(x, options, error, message):
    with pytest.raises(error, match=message):
        qcomm.quantize_mx(x, **options)


def test_bad_dequantize_mx():
    with pytest.raises(ValueError, match="a row of input has 18 bytes"):
        qcomm.dequantize_mx(u8(17, 18))
    with pytest.raises(TypeError, match=r"input has dtype torch\.float32"):
        qcomm.dequantize_mx(torch.ones(17))

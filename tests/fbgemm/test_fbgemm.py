"""Beside the real FBGEMM: equal bytes, shapes and sizes, and each side decodes the other's."""

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcomm import quantize, quantize_comm, quantize_utils
from qcomm.split_embedding_configs import SparseType
from tests.codecs.samples import assert_same_values

comm = pytest.importorskip("fbgemm_gpu.quantize_comm")
utils = pytest.importorskip("fbgemm_gpu.quantize_utils")
their_quantize = pytest.importorskip("fbgemm_gpu.quantize")

MODES = [mode for mode in utils.RoundingMode if mode.name != "stochastic"]
CODECS = [
    ("FP32", {}),
    ("FP16", {}),
    ("FP16", {"loss_scale": 1024.0}),
    ("BF16", {}),
    ("BF16", {"loss_scale": 0.25}),
    ("FP8", {}),
    ("FP8", {"is_fwd": False}),
    ("INT8", {}),
    ("INT8", {"row_dim": -1}),
    ("MX4", {"row_dim": 16, "output_dtype": comm.SparseType.BF16}),
    *(("MX4", {"rounding_mode": mode}) for mode in MODES),
]


def both(precision, **options):
    """Our codec and FBGEMM's, each given FBGEMM's enums."""
    member = comm.SparseType[precision]
    return [module.QuantizedCommCodec(member, **options) for module in (quantize_comm, comm)]


def values(*shape):
    """Magnitudes from 0.25 up, clear of the places where qcomm differs on purpose."""
    x = torch.randn(shape)
    return x + x.sign() / 4


@pytest.mark.parametrize("shape", [(6, 64), (1024, 96)], ids=["small", "large"])
@pytest.mark.parametrize(("precision", "options"), CODECS, ids=str)
def test_codecs_exchange_the_same_payloads(precision, options, shape):
    ours, theirs = both(precision, **options)
    our_ctx, their_ctx, x = ours.create_context(), theirs.create_context(), values(*shape)
    payload, expected = ours.encode(x, our_ctx), theirs.encode(x, their_ctx)
    assert_same_values(payload, expected)
    assert_same_values(ours.decode(expected, our_ctx), theirs.decode(payload, their_ctx))
    assert_same_values(ours.decode(expected, their_ctx), theirs.decode(payload, our_ctx))
    assert dataclasses.asdict(our_ctx) == dataclasses.asdict(their_ctx)
    assert ours.quantized_dtype is theirs.quantized_dtype
    for numel in (0, 96, x.numel()):
        size = theirs.calc_quantized_size(numel, their_ctx)
        assert ours.calc_quantized_size(numel, our_ctx) == size


@pytest.mark.parametrize("shape", [(64,), (2, 3, 32), (0,), (4, 0), (0, 32)], ids=str)
@pytest.mark.parametrize("precision", ["FP32", "FP16", "BF16", "INT8", "MX4"])
def test_codecs_agree_on_shapes(precision, shape):
    x, results = values(*shape), []
    for codec in both(precision):
        ctx = codec.create_context()
        payload = codec.encode(x, ctx)
        results.append((payload, codec.decode(payload, ctx)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("INT8", {"row_dim": 8}),
        ("INT8", {"row_dim": -1}),
        ("FP8", {"row_dim": 0}),
        ("MX4", {"mx_group_size": 8, "rounding_mode": utils.RoundingMode.floor}),
        ("MX4", {"rounding_mode": None}),
    ],
    ids=str,
)
def test_the_context_decides(precision, settings):
    x, results = values(5, 24), []
    for codec, module in zip(both(precision), (quantize_comm, comm), strict=True):
        ctx = module.QuantizationContext(**settings)
        payload = codec.encode(x, ctx)
        results.append((payload, codec.decode(payload, ctx), ctx.row_dim_quant))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(
    case=st.sampled_from([("FP16", None), ("INT8", None), ("FP8", None), ("FP8", 12), ("MX4", 8)]),
    widths=st.lists(st.integers(0, 70), min_size=2, max_size=4),
    setting=st.sampled_from(["0", "1"]),
)
def test_padding_agrees(monkeypatch, case, widths, setting):
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", setting)
    for x in (torch.empty(3, widths[1]), torch.empty(7)):
        results = []
        for codec in both(case[0], row_dim=case[1]):
            ctx = codec.create_context()
            results.append((codec.padded_size(x, widths, 1, ctx), ctx.padded_dim_sum_per_rank))
        assert results[0] == results[1]


@pytest.mark.parametrize("is_fwd", [True, False])
@pytest.mark.parametrize("row_dim", [4, 30, 256])
def test_rowwise_fp8_has_fbgemms_sizes_and_codes(row_dim, is_fwd):
    """FBGEMM cannot run it on the CPU, but can size it, and can encode its scaled values."""
    ours, theirs = both("FP8", row_dim=row_dim, is_fwd=is_fwd)
    x = values(3, row_dim)
    rows = ours.encode(x).view(3, -1)
    assert rows.numel() == theirs.calc_quantized_size(x.numel(), theirs.create_context())
    scales = rows[:, -8:-4].clone().view(torch.float32)
    ebits, mbits, bias = (4, 3, 15) if is_fwd else (5, 2, 31)
    codes = utils.fp32_to_hfp8_with_clamp(x * scales, ebits, mbits, bias)
    assert torch.equal(rows[:, :row_dim], codes)
    expected = utils.hfp8_to_fp32(codes, ebits, bias) / scales
    assert_same_values(ours.decode(rows.flatten()), expected.flatten())


@given(
    shape=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    group_size=st.sampled_from([2, 6, 32, 64]),
    variant=st.sampled_from([(2, 1), (3, 0)]),
    mode=st.sampled_from(MODES),
    exponent=st.integers(-100, 100),
)
def test_mx4_functions_agree(shape, group_size, variant, mode, exponent):
    torch.manual_seed(0)
    x = torch.randn(shape).bfloat16().float() * 2.0**exponent  # 8 bits, so never just under a step
    x[x.frexp().mantissa.abs() == (0.875 if variant == (2, 1) else 0.75)] = 0  # nor on one
    expected = utils.fp32_to_mx4(x, group_size, *variant, mode)
    decoded = utils.mx4_to_fp32(expected, group_size, True, *variant)
    for encode in ("fp32_to_mx4", "quantize_mx4", "py_quantize_mx4"):
        assert_same_values(getattr(quantize_utils, encode)(x, group_size, *variant, mode), expected)
    for decode in ("mx4_to_fp32", "mx4_to_float", "dequantize_mx4", "py_dequantize_mx4"):
        options = dict(zip(("ebits", "mbits"), variant, strict=True))
        assert_same_values(
            getattr(quantize_utils, decode)(expected, group_size, **options), decoded
        )


def test_quantize_mx_agrees_as_a_function_and_as_an_op():
    x = values(3, 5, 40)
    expected = their_quantize.quantize_mx(x)
    assert_same_values(quantize.quantize_mx(x), expected)
    assert_same_values(quantize.dequantize_mx(expected), their_quantize.dequantize_mx(expected))
    ours, theirs = (
        ops.quantize_mx(x, 8, 2, 3, 6.0, 8, 1) for ops in (torch.ops.qcomm, torch.ops.fbgemm)
    )
    assert_same_values(ours, theirs)


@pytest.mark.parametrize(("ebits", "mbits", "bias"), [(4, 3, 15), (5, 2, 31), (4, 2, 7), (2, 5, 1)])
def test_hfp8_functions_agree(ebits, mbits, bias):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    levels = utils.hfp8_to_fp32(codes, ebits, bias)
    assert_same_values(quantize_utils.hfp8_to_fp32(codes, ebits, bias), levels)
    ties = (levels + levels.flatten().roll(1).view(16, 16)) / 2
    x = torch.cat([levels, ties, torch.randn(64, 16), torch.full((1, 16), torch.inf)])
    expected = utils.fp32_to_hfp8_with_clamp(x, ebits, mbits, bias)
    assert_same_values(quantize_utils.fp32_to_hfp8_with_clamp(x, ebits, mbits, bias), expected)


@pytest.mark.parametrize("numel", [4096, 1 << 17])
@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_clamping_casts_agree_on_any_bits(name, numel):
    x = torch.randint(-(2**31), 2**31, (numel,)).int().view(torch.float32)
    x[:5] = torch.tensor([torch.inf, -torch.inf, 65519.9, 65520, 3.4e38])
    ours, theirs = (getattr(m, f"fp32_to_{name}_with_clamp")(x) for m in (quantize_utils, utils))
    assert_same_values(ours, theirs)
    assert_same_values(*(getattr(m, f"{name}_to_fp32")(ours) for m in (quantize_utils, utils)))


def test_payloads_may_come_in_another_dtype_of_their_width():
    x = values(2, 32)
    for decode, payload in [
        ("bf16_to_fp32", x.bfloat16().view(torch.int16)),
        ("bf16_to_fp32", x.bfloat16().view(torch.float16)),
        ("hfp8_to_fp32", utils.fp32_to_hfp8_with_clamp(x).view(torch.int8)),
        ("mx4_to_fp32", utils.fp32_to_mx4(x).view(torch.int8)),
    ]:
        assert_same_values(*(getattr(m, decode)(payload) for m in (quantize_utils, utils)))


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


def test_signatures_are_fbgemms():
    kernels = importlib.import_module("fbgemm_gpu.triton")
    for name in set(quantize_utils.__all__) - {"RoundingMode"}:
        theirs = getattr(utils, name, None) or getattr(kernels, name)
        assert parameters(getattr(quantize_utils, name)) == parameters(theirs), name
    for name in quantize.__all__:
        assert parameters(getattr(quantize, name)) == parameters(getattr(their_quantize, name))
    assert parameters(quantize_comm.QuantizationContext) == parameters(comm.QuantizationContext)
    ours, theirs = quantize_comm.QuantizedCommCodec, comm.QuantizedCommCodec
    for name in ("encode", "decode", "calc_quantized_size", "create_context", "padded_size"):
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))
    assert [p for p in parameters(ours) if p[0] != "fp8_output_dtype"] == parameters(theirs)


def test_enums_are_interchangeable():
    for member in SparseType:
        twin = comm.SparseType[member.name]
        assert (member, twin, {twin: 1}[member]) == (twin, member, 1)
        assert [member == other for other in comm.SparseType].count(True) == 1
        for view in ("__str__", "as_int", "as_dtype", "bit_rate", "align_size", "is_float"):
            assert getattr(member, view)() == getattr(twin, view)()
    assert quantize_utils.RoundingMode.__members__ == utils.RoundingMode.__members__
    with pytest.raises(ValueError, match=r"comm_precision=<SparseType.INT4.*use one of FP32"):
        quantize_comm.QuantizedCommCodec(comm.SparseType.INT4)  # not our int4's bytes


@pytest.mark.parametrize("module", ["quantize_comm", "quantize_utils", "quantize.quantize_ops"])
def test_modules_have_fbgemms_names(module):
    ours, theirs = (importlib.import_module(f"{top}.{module}") for top in ("qcomm", "fbgemm_gpu"))
    not_its_own = {"TypeVar", "dataclass", "record_function", "open_source"}
    for name, value in vars(theirs).items():
        if name[0] != "_" and name not in not_its_own and not inspect.ismodule(value):
            found = getattr(ours, name)
            if isinstance(value, int | float | logging.Logger):
                assert isinstance(found, logging.Logger) if name == "logger" else found == value
            elif inspect.isfunction(value):
                assert parameters(found) == parameters(value), name


def test_triton_names_are_the_same_functions():
    assert quantize_utils.triton_quantize_mx4 is quantize_utils.quantize_mx4
    assert quantize_utils.triton_dequantize_mx4 is quantize_utils.dequantize_mx4


def test_none_throws_passes_all_else():
    assert quantize_comm.none_throws(0) == 0
    with pytest.raises(AssertionError, match="no context"):
        quantize_comm.none_throws(None, "no context")


def outcome(function, *args):
    """A member's name, or None where there is no such precision for communication."""
    with contextlib.suppress(ValueError):
        name = function(*args).name
        return name if name in SparseType.__members__ else None


def test_sparse_types_are_found_as_fbgemms_are():
    for number in set(range(-1, 11)) - {7}:  # FBGEMM cannot read the 7 that it writes
        assert outcome(SparseType.from_int, number) == outcome(comm.SparseType.from_int, number)
    assert [SparseType.from_int(member.as_int()) for member in SparseType] == list(SparseType)
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for args in itertools.product(dtypes, (False, True)):
        assert outcome(SparseType.from_dtype, *args) == outcome(comm.SparseType.from_dtype, *args)


@pytest.mark.parametrize(
    ("call", "released"),
    [
        pytest.param(lambda c, ctx: c.calc_quantized_size(33, ctx), ValueError, id="ragged-size"),
        pytest.param(lambda c, ctx: c.encode(torch.ones(33), ctx), ValueError, id="ragged"),
        pytest.param(
            lambda c, ctx: c.decode(c.encode(torch.ones(64), ctx)[1:], ctx), ValueError, id="cut"
        ),
        pytest.param(
            lambda c, ctx: c.decode(c.encode(torch.ones(64), ctx).float(), ctx),
            TypeError,
            id="cast",
        ),
    ],
)
def test_fbgemms_handlers_catch_our_errors(call, released):
    for codec in reversed(both("INT8")):
        with pytest.raises(RuntimeError) as caught:
            call(codec, codec.create_context())
    assert isinstance(caught.value, released)

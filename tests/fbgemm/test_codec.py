"""`QuantizedCommCodec` by itself: formats, contexts, errors, profiling and compiling."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm import quantize_utils as utils
from qcomm.quantize_comm import QuantizationContext, QuantizedCommCodec
from qcomm.split_embedding_configs import SparseType
from tests.codecs.samples import INF, NAMES, NAN, SCALED, assert_same_values

FP32, FP16, BF16, FP8, INT8, MX4 = SparseType


@pytest.mark.parametrize(
    ("precision", "options", "x", "golden"),
    [
        (FP32, {}, [1, -2], "00 00 80 3F 00 00 00 C0"),
        (FP16, {}, [1, -1e5, INF, 2049], "00 3C FF FB FF 7B 00 68"),
        (BF16, {}, [1, 1.00390625, 1.01171875, -INF], "80 3F 80 3F 82 3F 7F FF"),
        (FP8, {}, [0.5, -0.3, 5, 2**-17, 2**-18, -0.0, NAN], "70 EA 77 01 00 80 77"),
        (FP8, {"row_dim": 4}, [1, -2, 0.3, 0], "6F F7 61 00 00 00 F0 3E 00 00 00 00"),
        (INT8, {"row_dim": 4}, [-1, 0, 0.5, 2], "00 55 80 FF C1 C0 40 3C 00 00 80 BF"),
        (MX4, {"row_dim": 4}, [7, -2.5, 0.25, -0.1], "D7 81 7F"),
        ("mxfp8", {}, [448, -17, 2**-9, 0.3] + [0] * 28, "7E D8 01 2A" + " 00" * 28 + " 7F"),
        ("int4", {}, [1] + [0] * 31, "88 " * 16 + "80 39"),
    ],
)
def test_golden_payloads(precision, options, x, golden):
    payload = QuantizedCommCodec(precision, **options).encode(torch.tensor(x, dtype=torch.float32))
    assert bytes(payload.view(torch.uint8).tolist()) == bytes.fromhex(golden)


@pytest.mark.parametrize(
    "format",
    [
        *NAMES,
        "MX4:group_size=16:rounding=ceil:ebits=3:mbits=0",
        qcomm.get_format("fp8_bwd", group_size=8),
        qcomm.get_format("hfp8", ebits=5, mbits=2),
        qcomm.get_format("fp16", clamp=True),
    ],
    ids=str,
)
def test_a_name_or_a_format_means_what_it_does_in_encode(format):
    codec, x = QuantizedCommCodec(format), torch.randn(12, 64)
    x[0, 0] = INF
    payload, expected = codec.encode(x), qcomm.encode(x, format)
    assert torch.equal(payload.flatten().view(torch.uint8), expected)
    assert (payload.dtype, payload.numel()) == (
        codec.quantized_dtype,
        codec.calc_quantized_size(768),
    )
    decoded = codec.decode(payload)
    assert decoded.shape == (x.shape if qcomm.get_format(format).group_size == 1 else (768,))
    assert_same_values(decoded.flatten(), qcomm.decode(expected, format))


@pytest.mark.parametrize(
    ("precision", "options", "format"),
    [
        ("fp8", {"is_fwd": False}, "fp8_bwd"),
        ("fp8:group_size=8", {"is_fwd": False}, "fp8_bwd:group_size=8"),
        ("int8", {"row_dim": 16}, "int8:group_size=16"),
        ("mx4:ebits=3:mbits=0", {"row_dim": 8}, "mx4:ebits=3:mbits=0:group_size=8"),
        ("mx4:rounding=ceil", {"rounding_mode": 0}, "mx4:rounding=nearest"),
    ],
)
def test_arguments_refine_a_named_format(precision, options, format):
    x = torch.randn(256)
    assert torch.equal(QuantizedCommCodec(precision, **options).encode(x), qcomm.encode(x, format))


@given(format=st.sampled_from(NAMES), groups=st.lists(st.integers(0, 4), min_size=1, max_size=4))
def test_payloads_can_be_cut_and_joined_at_their_sizes(format, groups):
    codec, splits = QuantizedCommCodec(format), [256 * count for count in groups]
    x = torch.randn(sum(splits))
    pieces = codec.encode(x).split([codec.calc_quantized_size(split) for split in splits])
    apart = [codec.decode(codec.encode(part)) for part in x.split(splits)]
    assert torch.equal(codec.decode(torch.cat(pieces[::-1])), torch.cat(apart[::-1]))


@pytest.mark.parametrize("format", NAMES)
def test_named_scaled_formats_pad_every_ranks_width(format):
    codec = QuantizedCommCodec(format)
    ctx = codec.create_context()
    result = codec.padded_size(torch.empty(2, 40), [40, 64, 1], 0, ctx), ctx.padded_dim_sum_per_rank
    padded = ((256, 216), [256] * 3) if format == "rot7" else ((64, 24), [64, 64, 32])
    assert result == (padded if format in SCALED else ((40, 0), None))
    assert codec.create_context().padded_dim_sum_per_rank is None


@pytest.mark.parametrize(
    ("precision", "row_dim", "keyword", "asked", "expected"),
    [
        (FP8, 32, "output_dtype", FP16, torch.float16),
        (FP8, 32, "fp8_output_dtype", BF16, torch.bfloat16),
        (MX4, None, "output_dtype", torch.bfloat16, torch.bfloat16),
        (MX4, None, "fp8_output_dtype", FP16, torch.float32),
        (FP8, None, "output_dtype", BF16, torch.float32),
        (INT8, None, "output_dtype", BF16, torch.float32),
        (FP16, None, "output_dtype", BF16, torch.float32),
    ],
)
def test_output_dtype_narrows_the_formats_that_take_it(
    precision, row_dim, keyword, asked, expected
):
    plain = QuantizedCommCodec(precision, row_dim=row_dim)
    payload = plain.encode(torch.randn(64))
    codec = QuantizedCommCodec(precision, row_dim=row_dim, **{keyword: asked})
    assert_same_values(codec.decode(payload), plain.decode(payload).to(expected))


@pytest.mark.parametrize("precision", [FP32, FP8, INT8, MX4, "int4"])
def test_a_loss_scale_is_dropped_with_a_warning_elsewhere(precision):
    with pytest.warns(UserWarning, match="loss_scale=8 is ignored .* only fp16 and bf16"):
        codec = QuantizedCommCodec(precision, loss_scale=8)
    x = torch.randn(32)
    assert torch.equal(codec.encode(x), QuantizedCommCodec(precision).encode(x))


def test_fp32_returns_its_input_and_widens_any_other():
    codec, x = QuantizedCommCodec(FP32), torch.randn(3)
    assert codec.encode(x) is codec.decode(x) is x
    assert_same_values(codec.encode(x.half()), x.half().float())


@pytest.mark.parametrize("precision", [FP8, INT8, MX4])
def test_bytes_can_be_made_from_a_tensor_that_requires_grad(precision):
    codec, x = QuantizedCommCodec(precision), torch.randn(32, requires_grad=True)
    assert torch.equal(codec.encode(x), codec.encode(x.detach()))


def test_a_codec_can_be_copied_and_pickled():
    codec, x = QuantizedCommCodec(MX4, row_dim=8, rounding_mode=4), torch.randn(64)
    for twin in (copy.deepcopy(codec), pickle.loads(pickle.dumps(codec))):
        assert torch.equal(twin.encode(x), codec.encode(x))
        assert repr(twin) == "<QuantizedCommCodec mx4:group_size=8:rounding=ceil>"


def ones(*shape):
    return torch.ones(shape)


def payload(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


int8, mx4, int4, fp16 = map(QuantizedCommCodec, (INT8, MX4, "int4", FP16))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: int8.encode(ones(5, 20)), ValueError, r"numel\(\)=100 .* of 32.*such as 4"),
        (lambda: int4.encode(ones(40)), ValueError, r"=40 .* a multiple of 32 values$"),
        (lambda: mx4.calc_quantized_size(48), ValueError, r"input_len=48 .*such as 16"),
        (lambda: mx4.calc_quantized_size(33), ValueError, r"input_len=33 .* of 32 values$"),
        (lambda: fp16.calc_quantized_size(-1), ValueError, "input_len=-1 is negative"),
        (lambda: fp16.calc_quantized_size(3.0), TypeError, "input_len must be an integer"),
        (lambda: int8.decode(payload(79)), ValueError, "input_tensor has 79 bytes.*pass all of"),
        (lambda: mx4.decode(payload(2, 16)), ValueError, "row of input_tensor has 16 bytes"),
        (lambda: utils.mx4_to_fp32(payload(33)), ValueError, "tensor has 33 bytes.*of 17 bytes"),
        (lambda: utils.py_dequantize_mx4(payload(3)), ValueError, "a has 3 bytes"),
        (lambda: int8.decode(ones(40)), TypeError, "input_tensor has dtype torch.float32"),
        (lambda: fp16.decode(ones(4).bfloat16()), TypeError, "bfloat16, but fp16 travels as"),
        (lambda: utils.bf16_to_fp32(ones(4)), TypeError, "float32, but bf16 travels as"),
        (lambda: fp16.encode(ones(4).long()), TypeError, r"int64.*input_tensor.float\(\)"),
        (lambda: mx4.encode([1.0]), TypeError, "input_tensor must be a tensor, not list"),
        (lambda: int8.encode(ones(32), 32), TypeError, "ctx must be .* not 32"),
        (lambda: int8.encode(ones(2, 6), QuantizationContext(-1)), ValueError, r"\(2, 6\).* of 4"),
        (lambda: int8.encode(ones(8), QuantizationContext(-1)), ValueError, r"\(8,\).*two dim"),
        (lambda: int8.decode(payload(40), QuantizationContext(-1)), ValueError, "set row_dim"),
        (lambda: mx4.padded_size(ones(2, 8), [8, 9], 1, None), ValueError, r"rank\[1\] is 9"),
        (lambda: mx4.padded_size(ones(2, 8), [8], 1, None), ValueError, "my_rank=1 is not in"),
        (lambda: mx4.padded_size(ones(), [8], 0, None), ValueError, "has no dimensions"),
        (lambda: QuantizedCommCodec("int3"), ValueError, "'int3'; use one of fp32"),
        (lambda: QuantizedCommCodec(torch.half), TypeError, "comm_precision .* not torch.float16"),
        (lambda: QuantizedCommCodec(MX4, row_dim=7), ValueError, "row_dim=7 .*such as 8"),
        (lambda: QuantizedCommCodec("int4", row_dim=64), ValueError, "row_dim=64 .*leave it out"),
        (lambda: QuantizedCommCodec(INT8, row_dim=32.0), TypeError, "row_dim .* not 32.0"),
        (lambda: QuantizedCommCodec(FP16, 0), ValueError, "loss_scale=0 .*such as 1024"),
        (lambda: QuantizedCommCodec(FP16, NAN), ValueError, "loss_scale=nan"),
        (lambda: QuantizedCommCodec(BF16, 1e39), ValueError, r"loss_scale=1e\+39"),
        (lambda: QuantizedCommCodec(FP16, "8"), TypeError, "loss_scale must be a number"),
        (lambda: QuantizedCommCodec(MX4, output_dtype=FP16), ValueError, "=fp16 .*SparseType.BF16"),
        (lambda: utils.mx4_to_float(payload(17), output_dtype=FP16), ValueError, "dtype=fp16"),
        (lambda: utils.fp32_to_hfp8_with_clamp(ones(2), 5, 3), ValueError, "ebits=5, mbits=3"),
    ],
)
def test_bad_input_is_named_with_its_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bad_padding_switch_is_named(monkeypatch):
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", "yes")
    with pytest.raises(ValueError, match="PADDING='yes' is no integer; set it to 0 or 1"):
        QuantizedCommCodec(FP8, row_dim=32).padded_size(ones(2, 8), [8], 0, None)


def test_py_functions_run_the_reference_and_leave_the_choice_alone(monkeypatch, caplog):
    monkeypatch.setenv("QCOMM_LOG", "1")
    chosen, x = [], torch.randn(2, 40)
    caplog.handler.addFilter(lambda record: not chosen.append(qcomm.codec.backends.requested()))
    monkeypatch.setattr(qcomm.codec.backends._logger, "propagate", True)
    with qcomm.use_backend("cpu"):
        decoded = utils.py_dequantize_mx4(utils.py_quantize_mx4(x))
        assert torch.equal(decoded, utils.dequantize_mx4(utils.quantize_mx4(x)))
    assert [record.args[1] for record in caplog.records] == ["ref", "ref", "cpu", "cpu"]
    assert chosen == ["cpu"] * 4  # what another thread would have seen during each call


def test_the_profiler_sees_named_ranges_and_none_is_opened_without_it(monkeypatch):
    codec, x = QuantizedCommCodec(FP16, 8.0), ones(32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        codec.decode(codec.encode(x))
        mx4.encode(x)
    ranges = [event for event in profile.events() if event.name.startswith("##")]
    names = ["## encoder fp16 8.0 ##", "## decoder fp16 8.0 ##", "## encoder mx4 None ##"]
    assert [event.name for event in ranges] == names
    assert "qcomm::encode" in [child.name for child in ranges[-1].cpu_children]
    monkeypatch.setattr(qcomm.fbgemm.codec, "record_function", None)
    assert torch.equal(codec.decode(codec.encode(x)), x)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_gives_the_same_bits_in_one_graph(compiler):
    codecs = [
        *map(QuantizedCommCodec, (BF16, FP8, "int4")),
        QuantizedCommCodec(FP16, loss_scale=3.0),
        QuantizedCommCodec(FP8, row_dim=16, is_fwd=False),
        QuantizedCommCodec(INT8, row_dim=64),
        QuantizedCommCodec(MX4, row_dim=16, rounding_mode=4),
    ]

    def exchange(x):
        results = [utils.mx4_to_fp32(utils.fp32_to_mx4(x, 8, 3, 0), 8, True, 3, 0)]
        for codec in codecs:
            ctx = codec.create_context()
            codec.padded_size(x, [64, 3], 0, ctx)
            sent = codec.encode(x, ctx)
            results += [sent, codec.decode(sent, ctx), codec.calc_quantized_size(x.numel(), ctx)]
        return results

    torch.compiler.reset()
    x = torch.randn(6, 64)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(exchange, fullgraph=True, backend=compiler)
    torch.testing.assert_close(compiled(x), exchange(x), rtol=0, atol=0)


def test_a_compiled_size_may_depend_on_data():
    size = torch.compile(
        lambda length: torch.zeros(int8.calc_quantized_size(length.item())),
        fullgraph=True,
        backend="eager",
    )
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert size(torch.tensor(64)).shape == (80,)
        with pytest.raises(RuntimeError):
            size(torch.tensor(65))


def test_nothing_needs_or_loads_the_peers():
    script = """if True:
        import sys
        sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None  # as if not installed
        import torch
        from qcomm.integrations.torchrec import codec_registry
        from qcomm.quantize.quantize_ops import quantize_mx
        from qcomm.quantize_comm import QuantizedCommCodec, SparseType
        print([name for name in ("numba", "triton", "torch._dynamo") if name in sys.modules])
        print(QuantizedCommCodec(SparseType.MX4).encode(torch.ones(32)).numel())
        try:
            codec_registry("int8", "int8")
        except ImportError as error:
            print(error)
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[:2] == ["[]", "17"]
    assert lines[2].endswith("pip install torchrec")

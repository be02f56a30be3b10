"""Our value for each row of the differences in docs/migration.md, on every backend."""

import math
import struct

import pytest
import torch

import qcomm
from qcomm import quantize_utils as utils
from qcomm.quantize_comm import QuantizedCommCodec
from qcomm.quantize_utils import RoundingMode
from qcomm.split_embedding_configs import SparseType
from tests.codecs.samples import FLT_MAX, INF, NAN, assert_same_values


@pytest.fixture
def tensor(backend):
    return lambda data, dtype=torch.float32: torch.as_tensor(data, dtype=dtype).to(backend.device)


def codec(precision, **options):
    return QuantizedCommCodec(SparseType[precision], **options)


def round_trip(precision, x, **options):
    coder = codec(precision, **options)
    return coder.decode(coder.encode(x))


def hex_of(payload):
    return bytes(payload.flatten().view(torch.uint8).tolist()).hex(" ").upper()


def ulps_from(value, steps):
    return (torch.tensor(value).view(torch.int32) + steps).view(torch.float32)


def test_int8_keeps_its_precision_in_a_narrow_row(tensor):
    x = tensor(torch.randn(8, 32) * 1e-8)
    half_step = (x.amax(1, keepdim=True) - x.amin(1, keepdim=True)) / 510
    error = round_trip("INT8", x).view(8, 32) - x
    assert (error.abs() <= half_step * (1 + 2**-12)).all()  # 255 codes times a few fp32 roundings


@pytest.mark.parametrize("precision", ["INT8", "FP8"])
def test_a_row_of_30_takes_40_bytes_and_gives_30_values(tensor, precision):
    coder = codec(precision, row_dim=30)
    payload = coder.encode(tensor(torch.randn(60)))
    assert payload.numel() == coder.calc_quantized_size(60) == 80
    assert not payload.view(2, 40)[:, 30:32].any()
    assert coder.decode(payload).shape == (60,)


@pytest.mark.parametrize("row", [[-0.0, 0.0, 1, 2], [0.0, -0.0, 1, 2]])
def test_int8_stores_a_zero_minimum_as_positive(tensor, row):
    assert hex_of(codec("INT8", row_dim=4).encode(tensor(row))[-4:]) == "00 00 00 00"


def test_int8_survives_a_range_that_overflows(tensor):
    coder, x = codec("INT8", row_dim=4), tensor([2e38, -2e38, 0, 1e38])
    payload = coder.encode(x)
    assert hex_of(payload) == "FF 00 80 BF A7 0D 97 7B 99 76 16 FF"
    assert coder.decode(payload).tolist() == pytest.approx(x.tolist(), abs=4e38 / 255)


@pytest.mark.parametrize(
    ("is_fwd", "expected", "third"),
    [
        (True, "6F F7 61 00 00 00 F0 3E 00 00 00 00", 0.3),
        (False, "77 FB 70 00 00 00 E0 3E 00 00 00 00", 2 / 7),
    ],
)
def test_rowwise_fp8_runs_on_the_cpu(tensor, is_fwd, expected, third):
    coder = codec("FP8", row_dim=4, is_fwd=is_fwd)
    payload = coder.encode(tensor([1, -2, 0.3, 0]))
    assert hex_of(payload) == expected
    assert_same_values(coder.decode(payload), torch.tensor([1, -2, third, 0]))


@pytest.mark.parametrize("shape", [(), (6,), (1, 2, 3)], ids=str)
def test_unscaled_fp8_takes_any_shape(tensor, shape):
    x = tensor(torch.full(shape, -0.3))
    assert_same_values(codec("FP8").encode(x), torch.full(shape, 0xEA, dtype=torch.uint8))
    assert_same_values(round_trip("FP8", x), torch.full(shape, -0.3125))


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_a_tiny_fp8_row_has_one_scale_whatever_the_row_count(tensor, value, rows):
    payload = codec("FP8", row_dim=3).encode(tensor(torch.full((rows, 3), value)))
    assert {hex_of(row) for row in payload.view(rows, 12)} == {
        "00 00 00 00 5D A1 22 60 00 00 00 00"
    }


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("precision", ["INT8", "FP8", "MX4"])
def test_nan_or_inf_spoils_its_whole_group_and_no_other(tensor, precision, bad):
    decoded = round_trip(precision, tensor([1, bad, 2, 3, 4, 4, 4, 4]), row_dim=4)
    assert_same_values(decoded, torch.tensor([NAN] * 4 + [4.0] * 4))


def test_hfp8_saturates_a_signalling_nan(tensor):
    x = tensor([0x7F800001, 0xFFA00000 - 2**32], torch.int32).view(torch.float32)
    assert hex_of(utils.fp32_to_hfp8_with_clamp(x)) == "77 F7"


def test_mx4_scale_byte_255_is_nan(tensor):
    assert utils.mx4_to_fp32(tensor([0x21, 0x00, 255], torch.uint8), 4).isnan().all()


def test_mx4_even_keeps_7_in_the_lower_binade(tensor):
    assert round_trip("MX4", tensor([7.0]))[0] == 6


@pytest.mark.parametrize(
    ("mode", "last_below"),
    [
        (RoundingMode.even, 7.0),
        (RoundingMode.floor, 8 - 2.0**-21),
        (RoundingMode.nearest, 4 * math.sqrt(2)),  # fp32 rounds this down
        (RoundingMode.ceil, 4.0),
    ],
)
def test_mx4_scales_step_at_exactly_one_value(tensor, mode, last_below):
    amax = ulps_from(last_below, torch.arange(-50, 51, dtype=torch.int32))
    payload = utils.fp32_to_mx4(tensor(amax[:, None]), 2, rounding_mode=mode)
    assert payload[:, -1].tolist() == [127] * 51 + [128] * 50


def test_mx4_keeps_a_huge_group_finite(tensor):
    x = tensor([3e38, 0])
    assert utils.mx4_to_fp32(utils.fp32_to_mx4(x, 2), 2).tolist() == [6 * 2.0**125, 0]
    payload = utils.fp32_to_mx4(x, 2, 3, 0, RoundingMode.floor)
    assert utils.mx4_to_fp32(payload, 2, ebits=3, mbits=0).tolist() == [FLT_MAX, 0]


@pytest.mark.parametrize("use_triton", [True, False])
def test_use_triton_changes_no_byte(tensor, use_triton):
    payload = utils.fp32_to_mx4(tensor([12, -3, 0.2, 0.25]), 4, 3, 0, use_triton=use_triton)
    assert hex_of(payload) == "D7 10 7F"
    assert utils.mx4_to_fp32(payload, 4, use_triton, 3, 0).tolist() == [16, -4, 0, 0.25]
    x = tensor([7, -2.5, 0.25, -0.1])
    assert hex_of(utils.fp32_to_mx4(x, 4, rounding_mode=4, use_triton=use_triton)) == "B6 80 80"


def test_the_stochastic_mode_draws_for_every_group_of_every_row(tensor):
    payload = utils.fp32_to_mx4(tensor(torch.full((4, 2048), 7.0)), 2, rounding_mode=3)
    raised = (payload.view(4, 1024, 2)[..., 1] == 128).float().mean(1)
    # Half of the noise carries 7 over. 1,024 fair coins have a deviation of 1/64; allow five.
    assert raised.tolist() == pytest.approx([0.5] * 4, abs=5 / 64)


def test_stochastic_casting_is_unbiased(tensor):
    x = tensor([6.0] + [1.1] * 31).expand(512, 32)
    decoded = utils.mx4_to_fp32(utils.fp32_to_mx4(x, stochastic_casting=True))[:, 1:]
    # 1 or 1.5, with odds of four to one, has a deviation of 0.2; allow five of the mean's.
    assert decoded.mean().item() == pytest.approx(1.1, abs=5 * 0.2 / decoded.numel() ** 0.5)


def test_an_unknown_rounding_mode_is_refused():
    x, ctx = torch.ones(32), codec("MX4").create_context()
    ctx.rounding_mode = 99
    for call in (
        lambda: utils.fp32_to_mx4(x, rounding_mode=99),
        lambda: utils.py_quantize_mx4(x, rounding_mode=99),
        lambda: qcomm.quantize_mx(x, rounding_mode=99),
        lambda: codec("MX4", rounding_mode=99),
        lambda: codec("MX4").encode(x, ctx),
    ):
        with pytest.raises(ValueError, match=r"rounding_mode=99 .* use one of nearest \(0\)"):
            call()


@pytest.mark.parametrize("name", ["scale_bits", "elem_ebits", "elem_mbits", "elem_max_norm"])
def test_quantize_mx_refuses_other_formats(name):
    with pytest.raises(ValueError, match=rf"{name}=5.* is not supported.*pass {name}="):
        qcomm.quantize_mx(torch.ones(32), **{name: 5})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("args", [(8,), (8, qcomm.RoundingMode.even)], ids=["size", "and-mode"])
def test_scale_bits_is_not_taken_for_the_group_size(args, compiled):
    def quantize(x):
        return qcomm.quantize_mx(x, *args)

    torch.compiler.reset()
    x = torch.ones(160)  # its 85 bytes are whole groups of 32, and of 8
    with pytest.warns(UserWarning, match="sets scale_bits.*pass mx_group_size="):
        payload = quantize(x)
    if compiled:
        payload = torch.compile(quantize, backend="eager", fullgraph=True)(x)
    assert torch.equal(qcomm.dequantize_mx(payload), x)
    with pytest.raises(ValueError, match="mx_group_size=8, but input has groups of 32"):
        qcomm.dequantize_mx(payload, 8)
    with pytest.raises(ValueError, match=r"scale_bits=16.*pass mx_group_size="):
        qcomm.quantize_mx(x, 16)


@pytest.mark.filterwarnings("error")
def test_calls_that_are_clear_about_the_group_size_do_not_warn():
    x = torch.ones(160)
    for payload in (
        qcomm.quantize_mx(x, 8, 2, 3, 6.0, 8),
        qcomm.quantize_mx(x, 8, mx_group_size=8),
    ):
        assert torch.equal(qcomm.dequantize_mx(payload, 8), x)
    assert torch.equal(qcomm.quantize_mx(x, scale_bits=8), qcomm.quantize_mx(x))


def test_mx4_refuses_what_it_could_not_decode():
    for ebits, mbits in [(2, 2), (1, 2)]:
        with pytest.raises(NotImplementedError, match=rf"ebits={ebits}, mbits=2; use \(2, 1\)"):
            utils.fp32_to_mx4(torch.ones(32), ebits=ebits, mbits=mbits)
    with pytest.raises(ValueError, match=r"group_size=7 is odd.*such as 8"):
        utils.fp32_to_mx4(torch.ones(14), 7)
    with pytest.raises(ValueError, match=r"no dimensions.*tensor.reshape\(1\)"):
        utils.fp32_to_mx4(torch.tensor(1.0))


@pytest.mark.parametrize("precision", ["INT8", "FP8", "MX4"])
def test_any_float_dtype_or_stride_is_made_fp32_first(tensor, precision):
    coder, x = codec(precision), tensor(torch.randn(32, 32))
    for given in (x.half(), x.bfloat16(), x.double() / 3, x.t()):
        assert_same_values(coder.encode(given), coder.encode(given.float().contiguous()))


@pytest.mark.parametrize("numel", [1, 1 << 16])
def test_one_half_type_converts_to_the_other(tensor, numel):
    x = torch.ones(numel)
    assert codec("FP16").encode(tensor(x * 1e5, torch.bfloat16)).eq(65504).all()
    assert codec("BF16").encode(tensor(x * 2049, torch.float16)).eq(2048).all()


@pytest.mark.parametrize("numel", [1, 1 << 16])
def test_the_loss_scale_is_undone_after_widening(tensor, numel):
    coder = codec("FP16", loss_scale=1024)
    payload = coder.encode(tensor(torch.full((numel,), 1e-8)))
    assert hex_of(payload[-1:]) == "AC 00"
    assert coder.decode(payload).eq(0xAC * 2.0**-24 / 1024).all()


def test_bf16_decodes_within_the_graph():
    x = torch.ones(2, requires_grad=True)
    round_trip("BF16", x).backward(torch.tensor([2.0, 3.0]))
    assert x.grad.tolist() == [2, 3]


def test_an_int8_codec_honours_its_row_dim():
    coder = codec("INT8", row_dim=64)
    assert coder.create_context().row_dim == 64
    assert coder.encode(torch.ones(128)).numel() == coder.calc_quantized_size(128) == 144


@pytest.mark.parametrize("precision", ["INT8", "FP8"])
def test_rows_decode_with_a_fresh_context(precision):
    coder, x = codec(precision, row_dim=4), torch.tensor([3.0, 3, 3, 3, 0, 0, 0, 0])
    payload = coder.encode(x, coder.create_context())
    assert torch.equal(coder.decode(payload, coder.create_context()), x)


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("INT8", "FF 00 4A 40 " + struct.pack("<2f", 9.5 / 255, -2.5).hex(" ").upper()),
        ("FP8", "77 EB 51 C6 " + struct.pack("<2f", 0.9375 / 7, 0).hex(" ").upper()),
        ("MX4", "B6 80 80"),
    ],
)
def test_no_context_means_the_codecs_own_settings(precision, expected):
    coder = codec(precision, row_dim=4, rounding_mode=RoundingMode.ceil)
    payload = coder.encode(torch.tensor([7, -2.5, 0.25, -0.1]))
    assert hex_of(payload) == expected
    assert coder.calc_quantized_size(4) == payload.numel()
    assert coder.decode(payload).shape == (4,)

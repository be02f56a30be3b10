"""The inputs at which the compiled backends' shortcuts would fail, if they were wrong."""

import pytest
import torch

import qcomm
from qcomm.formats.tables import MX4_THRESHOLDS
from tests.codecs.samples import assert_same_values, on_ref


@pytest.fixture
def device(compiled_backend):
    return compiled_backend.device


def check_encode(x, format, device):
    actual = qcomm.encode(x.to(device), format)
    assert_same_values(actual, on_ref(qcomm.encode, x, format))


def with_neighbours(x):
    return torch.cat([x.nextafter(x * 0), x, x.nextafter(x * torch.inf)], dim=-1)


@pytest.mark.parametrize(("ebits", "mbits"), MX4_THRESHOLDS)
def test_mx4_thresholds_at_every_scale(device, ebits, mbits):
    scales = (2.0 ** torch.arange(-127, 125, dtype=torch.float64)).float()[:, None]
    x = torch.zeros(len(scales), 32)
    x[:, :21] = with_neighbours(torch.tensor(MX4_THRESHOLDS[ebits, mbits]) * scales)
    check_encode(x, f"mx4:rounding=floor:{ebits=}:{mbits=}", device)


@pytest.mark.parametrize("ebits", range(1, 8))
@pytest.mark.parametrize("end", ["lowest", "highest"])
def test_hfp8_codes_and_midpoints_at_the_ends_of_the_bias(device, ebits, end):
    bias = 2**ebits - 104 if end == "lowest" else 120
    fmt = qcomm.get_format("hfp8", ebits=ebits, mbits=7 - ebits, bias=bias)
    codes = torch.arange(256, dtype=torch.uint8)
    values = on_ref(qcomm.decode, codes, fmt)
    assert_same_values(qcomm.decode(codes.to(device), fmt), values)
    check_encode(torch.cat([values, with_neighbours((values[1:] + values[:-1]) / 2)]), fmt, device)


@pytest.mark.parametrize("sign", [1, -1])
def test_int4_at_every_whole_and_half_multiple_of_the_scale(device, sign):
    # Two values rotate into their sum and their difference: a peak of 128 steps, and any other.
    steps = torch.tensor([1.0, 1.0078125, 1.5546875, 1.9921875])[:, None]
    peak, other = sign * 128.25 * steps, torch.arange(-256.5, 257, 0.5) / 2 * steps
    x = torch.zeros(*other.shape, 32)
    x[..., 0], x[..., 1] = (peak + other) * 16, (peak - other) * 16
    check_encode(x, "int4", device)


@pytest.mark.parametrize("format", ["int8", "fp8", "mx4", "mx4:ebits=3:mbits=0", "mxfp8", "int4"])
def test_the_largest_codes_overflow_alike_at_every_scale(device, format):
    fmt = qcomm.get_format(format)
    groups = qcomm.encode(torch.arange(32.0).clamp(max=1).repeat(256), fmt).view(256, -1)
    exponents, width = torch.arange(256, dtype=torch.int32)[:, None], len(fmt.poison)
    patterns = (exponents << 23 | 0x10000).view(torch.uint8)
    if format == "int4":
        groups[:, :16] = 0x88  # the top level in every place, which sums to 32 times as much
    scales = {1: exponents, 2: patterns[:, 2:], 8: torch.cat([patterns, patterns * 0], 1)}
    groups[:, -width:] = scales[width]
    expected = on_ref(qcomm.decode, groups.flatten(), fmt)
    assert (expected.abs() == torch.finfo(torch.float32).max).any()
    assert_same_values(qcomm.decode(groups.flatten().to(device), fmt), expected)


def test_int8_breaks_a_tie_with_a_tiny_addend(device):
    # The product is 1 + 2**-24, a tie. An addend too small even for float64 must break it.
    group = torch.full((2, 40), 97, dtype=torch.uint8)
    scales = torch.tensor([[172961 * 2.0**-24, 2.0**-80], [172961 * 2.0**-24, -(2.0**-80)]])
    group[:, 32:] = scales.view(torch.uint8)
    decoded = qcomm.decode(group.to(device), "int8")
    assert decoded[::32].tolist() == [1 + 2.0**-23, 1.0]


@pytest.mark.parametrize(
    "divisor", [2.0**-127, 2.0**-126, 0.25, -4.0, 2.0**126, 2.0**128, 1e-40, -0.0]
)
def test_divisors_at_the_ends_of_fp32(device, divisor):
    x = torch.randint(-(2**31), 2**31, (500,)).int().view(torch.float32)
    out = torch.empty_like(x, device=device)
    torch.ops.qcomm.decode(x.view(torch.uint8).to(device), out, "fp32", len(x), divisor)
    assert_same_values(out, x / torch.tensor(divisor))

"""What comes back from a round trip: error bounds, non-finite values, shapes and noise."""

import contextlib
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm.codec import ops
from tests.codecs.samples import FLT_MAX, INF, NAMES, NAN, SCALED, assert_same_values


def round_trip(x, format, device="cpu"):
    payload = qcomm.encode(x.to(device), format)
    assert payload.shape == (qcomm.encoded_size(x.numel(), format),)
    return qcomm.decode(payload, format, x.numel()).view(x.shape).cpu()


def amax(x):
    return x.abs().amax(dim=1, keepdim=True)


# The bounds of docs/formats.md, for groups [n, 32]. Terms in 2**-22 allow for fp32 arithmetic.
BOUNDS = {
    "fp32": lambda x: 0 * x,
    "fp16": lambda x: (x.abs() * 2**-11).clamp(min=2**-25),
    "bf16": lambda x: x.abs() * 2**-8,
    "int8": lambda x: (x.amax(1, True) - x.amin(1, True)) / 510 + amax(x) * 2**-21,
    "fp8": lambda x: (x.abs() / 16).maximum(amax(x) * 2**-17) + x.abs() * 2**-22,
    "fp8_bwd": lambda x: (x.abs() / 8).maximum(amax(x) * 2**-32) + x.abs() * 2**-22,
    "mxfp8": lambda x: (x.abs() / 16).maximum(amax(x) * 2**-17),
    # Half the widest step is 1 beside an amax of at least 5. Floor saturates values under 8 at 6.
    "mx4": lambda x: amax(x) / 5,
    "mx4:rounding=nearest": lambda x: amax(x) / 5,
    "mx4:rounding=ceil": lambda x: amax(x) / 5,
    "mx4:rounding=floor": lambda x: amax(x) / 4,
    "mx4:rounding=stochastic": lambda x: amax(x) / 4,
}


def groups_of_many_kinds(seed, exponent):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
    return torch.cat([x, x**3 / 16, x.relu(), x / 100 + 3]) * 2.0**exponent


@pytest.mark.parametrize("format", BOUNDS)
@given(seed=st.integers(0, 999), exponent=st.integers(-30, 10))
def test_error_is_within_the_documented_bound(format, seed, exponent):
    x = groups_of_many_kinds(seed, exponent)
    error = (round_trip(x, format).double() - x.double()).abs()
    assert (error <= BOUNDS[format](x.double())).all()


@given(seed=st.integers(0, 999), exponent=st.integers(-90, 120))
def test_int4_error_is_within_the_documented_bound(seed, exponent):
    # Each rotated value is off by at most 15 of the peak's 128 steps, and rotation keeps lengths.
    x = groups_of_many_kinds(seed, exponent).double()
    error = (round_trip(x.float(), "int4") - x).norm(dim=1)
    assert (error <= 32**0.5 * 15 / 128 * x.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("format", "snr_db"),
    [("mx4", 19.0), ("int4", 21.7), ("mxfp8", 31.5), ("fp8", 32.5), ("int8", 46.7)],
)
def test_snr_of_gaussian_values(format, snr_db):
    x = torch.randn(2**20)
    measured = 20 * math.log10(x.norm() / (round_trip(x, format) - x).norm())
    assert measured == pytest.approx(snr_db, abs=0.1)


@pytest.mark.parametrize("format", [name for name in NAMES if name != "hfp8"])
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_non_finite_value_stays_so_and_spares_other_groups(backend, format, bad):
    x, size = torch.ones(512), max(qcomm.get_format(format).group_size, 32)
    clean = round_trip(x, format, backend.device)
    x[3] = bad
    y = round_trip(x, format, backend.device)
    assert not y[3].isfinite()
    assert y[:size].isnan().all() or format not in SCALED
    assert torch.equal(y[size:], clean[size:])


@pytest.mark.parametrize("format", [*SCALED, "mx4:rounding=floor:ebits=3:mbits=0"])
def test_finite_stays_finite(backend, format):
    x = torch.tensor([FLT_MAX, -FLT_MAX, 3e38, 1.0] * 8 + [FLT_MAX] * 32)
    assert round_trip(x, format, backend.device).isfinite().all()


@pytest.mark.parametrize("format", NAMES)
def test_zeros_come_back_exactly(backend, format):
    y = round_trip(torch.cat([torch.zeros(256), torch.ones(256)]), format, backend.device)
    assert_same_values(y[:256], torch.zeros(256))
    assert (y[256:] - 1).norm() / 16 < 0.1  # even 4 bits give about 20 dB


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 33)])
def test_any_shape_and_no_trace_of_earlier_memory(backend, format, shape):
    x = torch.rand(shape, device=backend.device) / 2
    size, copy = qcomm.encoded_size(x.numel(), format), x.clone()
    zeros, ones = (torch.full((size,), v, dtype=torch.uint8, device=x.device) for v in (0, 255))
    assert qcomm.encode(x, format, out=zeros) is zeros
    assert torch.equal(qcomm.encode(x, format, out=ones), zeros)
    assert torch.equal(x, copy)
    out = torch.full_like(x, NAN)
    assert qcomm.decode(zeros, format, out=out) is out
    torch.testing.assert_close(out, x, rtol=0, atol=0.1)  # a fifth of the largest value


def test_decode_defaults(backend):
    payload = qcomm.encode(torch.ones(33, device=backend.device), "mx4")
    assert qcomm.decode(payload, "mx4").tolist() == [1] * 33 + [0] * 31
    assert qcomm.decode(payload, "mx4", 33, torch.bfloat16).dtype == torch.bfloat16
    assert qcomm.decode(payload.repeat_interleave(2)[::2], "MX4", 33).tolist() == [1] * 33


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda x: x[:1].expand(5, -1), id="expanded"),
        pytest.param(lambda x: x.requires_grad_() * 1, id="requires-grad"),
        pytest.param(lambda x: torch.complex(x, x).conj().imag, id="lazily-negated"),
        pytest.param(lambda x: x.to(torch.float8_e5m2), id="float8"),
    ],
)
def test_unusual_tensors_encode_as_their_values(backend, make):
    x = make(torch.randn(4, 64, device=backend.device))
    plain = torch.tensor(x.tolist(), device=backend.device)
    assert torch.equal(qcomm.encode(x, "int8"), qcomm.encode(plain, "int8"))


@pytest.mark.parametrize("variant", ["", ":ebits=3:mbits=0"])
def test_stochastic_casting_is_unbiased(backend, variant):
    group = torch.tensor([6.0, 1.1, -0.1, 4.7, 0.3, 2.0, -3.9, 0.0])
    format = f"mx4:group_size=8:stochastic_casting=true{variant}"
    y = round_trip(group.repeat(10_000, 1), format, backend.device)
    # No step exceeds 4, so the deviation of each mean is at most 2 / sqrt(10000).
    torch.testing.assert_close(y.mean(dim=0), group, rtol=0, atol=4 * 0.02)
    assert y[:, 1].mean() == pytest.approx(1.1, abs=4 * 0.003)


def test_stochastic_rounding_raises_the_scale_as_often_as_it_should(backend):
    x = torch.full((10_000, 2), 6.5, device=backend.device)  # 1.625 + U[0, 0.5) reaches 2 in 1 of 4
    scales = qcomm.encode(x, "mx4:group_size=2:rounding=stochastic")[1::2]
    assert set(scales.tolist()) == {127, 128}
    assert (scales == 128).float().mean().item() == pytest.approx(0.25, abs=4 * 0.0044)


def test_noise_follows_torchs_seed(backend):
    x = torch.randn(1000, device=backend.device)

    def encoded(seed):
        torch.manual_seed(seed)
        return [qcomm.encode(x, "mx4:stochastic_casting=true").tolist() for _ in range(2)]

    assert encoded(1) == encoded(1) != encoded(2)
    assert encoded(1)[0] != encoded(1)[1]


def untouched_memory(numel, dtype, device):
    """On the CPU, pages that cost nothing until they are written."""
    if device != "cpu":
        return torch.zeros(numel, dtype=dtype, device=device)
    pages = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # far fewer page faults
    return torch.frombuffer(pages, dtype=dtype)


@pytest.mark.parametrize("row_length", [70, 210])
def test_rows_that_are_2_to_the_30_apart(backend, row_length):
    rows = untouched_memory(2**31 + 70, torch.bfloat16, backend.device).as_strided(
        (3, 70), (2**30, 1)
    )
    dense = torch.randn(3, 70, dtype=torch.bfloat16, device=backend.device)
    rows.copy_(dense)
    size = 210 // row_length * qcomm.encoded_size(row_length, "mx4")
    ours, expected = torch.empty(2, size, dtype=torch.uint8, device=backend.device)
    ops.encode(rows, ours, "mx4", row_length)
    ops.encode(dense, expected, "mx4", row_length)
    assert torch.equal(ours, expected)
    ops.decode(ours, rows, "mx4", row_length)
    ops.decode(ours, dense, "mx4", row_length)
    assert torch.equal(rows, dense)


def test_more_than_2_to_the_31_values(compiled_backend):
    if compiled_backend == ("triton", "cpu"):
        pytest.skip("the interpreter would take an hour")
    x = untouched_memory(2**31 + 64, torch.bfloat16, compiled_backend.device)
    x[-64:] = tail = torch.randn(64).to(x)
    payload = qcomm.encode(x, "mx4")
    assert torch.equal(payload[-34:], qcomm.encode(tail, "mx4"))
    qcomm.decode(payload, "mx4", out=x)
    assert torch.equal(x[-64:], qcomm.decode(payload[-34:], "mx4", dtype=x.dtype))

"""The rot formats against docs/formats.md, in float64 with a matrix and Python's integers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from tests.codecs.samples import INF, NAN, assert_same_values

WIDTHS = range(2, 9)
KNEES = dict(zip(WIDTHS, (1, 2, 5, 10, 20, 40, 80), strict=True))
PEAKS = dict(zip(WIDTHS, (2.375, 4.625, 9, 18, 36, 72, 144), strict=True))
SIGNS = torch.tensor([-1.0 if 0x5310D2A2 >> j & 1 else 1.0 for j in range(32)]).double()
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
ROTATION = HADAMARD.double() * SIGNS  # levels @ ROTATION gives values


def round_trip(x, bits, device="cpu"):
    payload = qcomm.encode(x.to(device), f"rot{bits}")
    return qcomm.decode(payload, f"rot{bits}", x.numel()).view(x.shape).cpu()


def levels(bits):
    middles = torch.arange(2**bits).double() - 2 ** (bits - 1) + 0.5
    return (3 * middles - middles.clamp(-KNEES[bits], KNEES[bits])) / 2


def read(group, bits):
    """One group's codes, [8, 32], and its steps, [8, 1]."""
    data = bytes(group.tolist())
    scale, codes, steps = int.from_bytes(data[-8:], "little"), [], []
    for block in range(8):
        words = b"".join(data[32 * word + 4 * block :][:4] for word in range(bits))
        number, low, own = int.from_bytes(words, "little"), 0, [0] * 32
        for width in (w for w in (8, 4, 2, 1) if bits & w):
            for j in range(32):
                number, part = divmod(number, 2**width)
                own[j] += part << low
            low += width
        codes.append(own)
        field = scale >> 7 * block & 127
        exponent, eighth = divmod(8 * (scale >> 56) + 7 - max(127 - field, 316 - 4 * field), 8)
        steps.append([(1 + eighth / 8) * 2.0 ** (exponent - 127) if field else 0.0])
    return torch.tensor(codes), torch.tensor(steps, dtype=torch.float64)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_bytes_are_the_documented_ones(backend, bits):
    x = torch.randn(8, 32) * 2.0 ** torch.tensor([0, -1, 3, -4, -9, -20, -33, 2])[:, None]
    payload = qcomm.encode(x.to(backend.device), f"rot{bits}")
    assert len(payload) == 32 * bits + 8
    codes, steps = read(payload, bits)

    y = x.double() @ ROTATION.T / 32
    ratios = steps[:, 0] / (y.abs().amax(dim=1) / PEAKS[bits])
    assert ((ratios > 16 / 17) & (ratios < 1.5))[4:7].all()  # over 2**8 below the largest
    assert ((ratios > 16 / 17) & (ratios < 17 / 16))[[0, 1, 2, 3, 7]].all()
    edges = torch.arange(1 - 2 ** (bits - 1), 2 ** (bits - 1)).double()
    edges = (3 * edges - edges.clamp(-KNEES[bits], KNEES[bits])) / 2
    assert torch.equal(codes, torch.bucketize(y / steps, edges))
    expected = (levels(bits)[codes] * steps @ ROTATION).float() + 0.0
    assert_same_values(qcomm.decode(payload, f"rot{bits}").view(8, 32), expected)


def test_a_worked_example(backend):
    # Every rotated value is 9, so the step is 1 and each code is the highest, for 8.75.
    x = torch.tensor([288.0], device=backend.device)
    words = "FF FF FF FF" + " 00" * 28 + " "
    payload = qcomm.encode(x, "rot4")
    assert bytes(payload.tolist()) == bytes.fromhex(4 * words + "78 00 00 00 00 00 00 7F")
    assert qcomm.decode(payload, "rot4").tolist() == [280] + [0] * 255


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_poisoned_group_is_zeros_and_the_highest_exponent(backend, bad):
    x = torch.randn(256, device=backend.device)
    x[200] = bad
    assert qcomm.encode(x, "rot5").tolist() == [0] * 167 + [255]


@pytest.mark.parametrize("bits", [2, 7])
def test_a_block_of_zeros_stays_so_and_a_negligible_one_joins_it(backend, bits):
    x = torch.randn(8, 32)
    x[1], x[2], x[3] = 0, x[2] * 2.0**-42, x[3] * 2.0**-36
    y = round_trip(x, bits, backend.device)
    assert_same_values(y[1:3], torch.zeros(2, 32))
    assert (y[3] - x[3]).norm() < 2 / 2**bits * x[3].norm() * 1.5  # coarser steps down here


@pytest.mark.parametrize("bits", WIDTHS)
@given(seed=st.integers(0, 999), exponent=st.integers(-80, 110))
def test_error_is_within_the_documented_bound(bits, seed, exponent):
    # A rotated value is off by at most 3 / 2**bits of the peak, and rotation keeps lengths.
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(32, 32, generator=generator)
    x = torch.cat([x, x**3 / 16, x.relu(), x / 100 + 3, torch.eye(32) * x, x[:, :1] * ROTATION])
    x = (x * 2.0 ** (exponent - torch.randint(12, (len(x), 1), generator=generator))).float()
    error = (round_trip(x, bits).double() - x).norm(dim=1)
    assert (error <= 17 / 2**bits * x.double().norm(dim=1)).all()


@pytest.mark.parametrize(
    ("bits", "snr_db"), list(zip(WIDTHS, (8.9, 15.2, 21.5, 27.4, 33.4, 39.5, 45.5), strict=True))
)
def test_gaussian_values_get_the_documented_snr_and_keep_their_size(bits, snr_db):
    x = torch.randn(2**20)
    y = round_trip(x, bits)
    assert 20 * math.log10(x.norm() / (y - x).norm()) == pytest.approx(snr_db, abs=0.1)
    assert float(x.double() @ y.double() / x.double().square().sum()) == pytest.approx(1, abs=0.01)
    assert qcomm.get_format(f"rot{bits}").bits_per_value == bits + 0.25

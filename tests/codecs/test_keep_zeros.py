"""The option `keep_zeros`, against docs/formats.md."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from tests.codecs.samples import KEEPING_ZEROS

# The SNR of Gaussian values with a zero in every block.
SNR_DB = dict(
    zip(KEEPING_ZEROS, (46.5, 21.8, 6.3, 14.1, 20.9, 27.2, 33.4, 39.5, 45.5), strict=True)
)


def round_trip(x, format):
    return qcomm.decode(qcomm.encode(x, format), format, x.numel()).view(x.shape)


@pytest.mark.parametrize("format", [*KEEPING_ZEROS, "int8:group_size=20:keep_zeros=true"])
@given(seed=st.integers(0, 999), exponent=st.integers(-149, 110), share=st.floats(0.001, 0.99))
def test_a_zero_decodes_to_zero_beside_any_finite_values(format, seed, exponent, share):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4, 1000, generator=generator).double()
    x = torch.cat([x, x**5, x.abs(), -x.abs(), x / 100 + 3]) * 2.0**exponent
    x = x.float() * (torch.rand(x.shape, generator=generator) > share)
    assert not round_trip(x, format)[x == 0].any()


@pytest.mark.parametrize("format", KEEPING_ZEROS)
def test_it_costs_no_bytes_and_gives_the_documented_snr(format):
    x, name = torch.randn(2**18), format.partition(":")[0]
    assert qcomm.encoded_size(1001, format) == qcomm.encoded_size(1001, name)
    assert qcomm.measure_error(x, format).snr_db == pytest.approx(
        qcomm.measure_error(x, name).snr_db, abs=0.05
    )
    x[::32] = 0
    error = round_trip(x, format) - x
    assert 20 * math.log10(x.norm() / error.norm()) == pytest.approx(SNR_DB[format], abs=0.15)


@pytest.mark.parametrize(
    ("name", "values", "payload", "decoded"),
    [
        # The step is 1, and `lo` is 101 steps under zero.
        (
            "int8",
            [-100.25, 0, 153.75],
            "01 65 FF" + " FF" * 29 + " 00 00 80 3F 00 00 CA C2",
            [-100, 0, 154],
        ),
        # The step is 1 with its last bit set, which is 129 / 128.
        (
            "int4",
            [128, 0, -28],
            "08 0E" + " 00" * 14 + " 81 3F",
            [126 * 129 / 128, 0, -28 * 129 / 128],
        ),
        # The step is 1, and the exponent goes up from 127 to an even 128.
        (
            "rot4",
            [8.5, 0, -3],
            "8F 85 88 88" + " 00" * 28 + (" 88" * 4 + " 00" * 28) * 3 + " 70 00 00 00 00 00 00 80",
            [8, 0, -3],
        ),
    ],
)
def test_a_worked_example(backend, name, values, payload, decoded):
    format = qcomm.get_format(name, keep_zeros=True)
    encoded = qcomm.encode(torch.tensor(values, dtype=torch.float32, device=backend.device), format)
    assert bytes(encoded.tolist()) == bytes.fromhex(payload)
    assert qcomm.decode(encoded, format, 3).tolist() == decoded

"""Payloads move in wide, coalesced accesses.

Each load or store of a warp touches some 32-byte sectors, and costs as much as moving them whole.
"""

import pytest

from qcomm.formats import get_format
from qcomm.triton import codec
from tests.codecs.samples import EVERY_NAME
from tests.ptx.codec_calls import FP32, SEED, garbage, payloads, values
from tests.ptx.launch import executing

NUMEL = 2**14


def touched(kernel, format, offset):
    """The bytes in the sectors touched for each byte of payload, by loads and by stores."""
    fmt = get_format(format)
    x, source = values(FP32, NUMEL), payloads(fmt, 2, NUMEL, offset=offset)
    (out,) = garbage(1, fmt.nbytes(NUMEL), offset)
    with executing() as launches:
        if kernel == "encode":
            codec.encode(x, out, fmt, NUMEL, 1.0, None, None, SEED)
        elif kernel == "decode":
            codec.decode(source, x, fmt, NUMEL, 1.0)
        else:
            codec.recode(source, out, fmt, fmt, NUMEL, 4.0, None, None, SEED)
    (launch,) = launches
    ratios = {}
    if kernel != "encode":
        ratios["loads"] = launch.memory_of(source).loads.touched / source.numel()
    if kernel != "decode":
        ratios["stores"] = launch.memory_of(out).stores.touched / out.numel()
    return ratios


@pytest.mark.parametrize("kernel", ["encode", "decode", "recode"])
@pytest.mark.parametrize("format", EVERY_NAME)
def test_an_aligned_payload_costs_at_most_twice_its_bytes(compiling, format, kernel):
    for offset in (0, 16):  # at the start of a sector, and in the middle of one
        for way, ratio in compiling(touched, kernel, format, offset).items():
            assert 1 <= ratio <= 2, f"{way} at offset {offset}"

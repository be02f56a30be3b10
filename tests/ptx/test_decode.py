"""The compiled decode kernel gives `ref`'s values. Each test compiles about one kernel."""

import pytest
import torch

from tests.codecs.samples import EVERY_NAME, NAMES
from tests.ptx.codec_calls import BF16, FP16, VARIANTS, decode, like_ref, unit, whole


@pytest.mark.parametrize("format", EVERY_NAME + VARIANTS)
def test_arbitrary_bytes_and_sums_of_payloads(compiling, format):
    for k in (0, 1, 2):
        compiling(like_ref, decode, format, whole(format), k)
    compiling(like_ref, decode, format, 19 * unit(format), 5)
    compiling(like_ref, decode, format, unit(format), 1)


@pytest.mark.parametrize("format", NAMES)
def test_a_short_last_group_from_an_odd_address_divided_into_bf16(compiling, format):
    for length in (whole(format) - 3, 4096 + 7, 1):
        compiling(like_ref, decode, format, length, 3, dtype=BF16, offset=1, divisor=3.0)


@pytest.mark.parametrize("format", NAMES)
def test_padded_rows_into_a_transposed_fp16_tensor(compiling, format):
    compiling(like_ref, decode, format, 77, 2, 331, FP16, "transposed", divisor=2.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])
def test_a_tensor_at_no_multiple_of_16_bytes(compiling, dtype):
    compiling(like_ref, decode, "mx4", whole("mx4"), 2, dtype=dtype, layout="offset")

"""The compiled encode kernel gives `ref`'s bytes. Each test compiles about one kernel."""

import pytest
import torch

from tests.codecs.samples import EVERY_NAME, NAMES
from tests.ptx.codec_calls import (
    BF16,
    FP16,
    STOCHASTIC,
    VARIANTS,
    encode,
    like_ref,
    unit,
    whole,
)


@pytest.mark.parametrize("format", EVERY_NAME + VARIANTS)
def test_whole_groups(compiling, format):
    for length in (whole(format), unit(format), 19 * unit(format)):
        compiling(like_ref, encode, format, length)


@pytest.mark.parametrize("format", NAMES + VARIANTS)
def test_a_short_last_group_with_a_residual(compiling, format):
    for length in (whole(format) - 3, 4096 + 7, 1):
        compiling(like_ref, encode, format, length, residual="plain")


@pytest.mark.parametrize("format", NAMES)
def test_every_bf16_scaled_into_an_odd_address(compiling, format):
    for length in (whole(format, BF16) - 3, 5):
        compiling(like_ref, encode, format, length, dtype=BF16, offset=1, scale=0.3)


@pytest.mark.parametrize("format", NAMES)
def test_every_fp16_in_padded_rows_of_a_transposed_tensor(compiling, format):
    rows = whole(format, FP16) // 77 + 1
    compiling(like_ref, encode, format, 77, rows, FP16, "transposed", offset=4)


@pytest.mark.parametrize("format", NAMES)
def test_rows_with_gaps_and_a_scaled_residual(compiling, format):
    compiling(like_ref, encode, format, 80, 331, layout="sliced", residual="scaled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])
def test_a_tensor_at_no_multiple_of_16_bytes(compiling, dtype):
    compiling(like_ref, encode, "mx4", whole("mx4"), dtype=dtype, layout="offset")


@pytest.mark.parametrize("size", [32, 6])
def test_a_seed_for_each_group(compiling, size):
    format = f"{STOCHASTIC}:group_size={size}"
    compiling(like_ref, encode, format, 1001, 7, residual="plain", numbered=True)

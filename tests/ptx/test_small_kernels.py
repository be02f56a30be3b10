"""The executor against torch, on kernels so small that Triton's code for them is beyond doubt."""

import pytest
import torch
import triton
import triton.language as tl

from tests.codecs.samples import assert_same_values
from tests.norm.truth import name
from tests.ptx.codec_calls import BF16, FP16, FP32, values, whole
from tests.ptx.launch import executing


@triton.jit
def _map(out, a, b, count, OP: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    mask = at < count
    tl.store(out + at, OP(tl.load(a + at, mask), tl.load(b + at, mask)), mask)


@triton.jit
def _first(a, b):
    return a


@triton.jit
def _root_of_ratio(a, b):
    return tl.sqrt_rn(tl.abs(tl.div_rn(a, b)))


@triton.jit
def _mixed(a, b):
    return (a // b) ^ (a % b) ^ (a >> (b & 31)) ^ (a.to(tl.int64) * b >> 32) ^ (a << 8 >> 20)


@triton.jit
def _exchange(out, x, SIZE: tl.constexpr):
    """The transpose, then the sums of the rows, the maxima of the columns, and a running sum."""
    index = tl.arange(0, SIZE)
    tile = tl.load(x + index[:, None] * SIZE + index[None, :])
    tl.store(out + index[None, :] * SIZE + index[:, None], tile)
    after = out + SIZE * SIZE + index
    tl.store(after, tl.sum(tile, 1))
    tl.store(after + SIZE, tl.max(tile, 0))
    tl.store(after + 2 * SIZE, tl.cumsum(tl.sum(tile, 1), 0))


def maps_to(expected, op, a, b):
    out = torch.zeros_like(expected)
    with executing():
        _map[(triton.cdiv(len(out), 256),)](out, a, b, len(out), op)
    assert_same_values(out, expected)


def cast(source, target):
    x = values(source, whole("fp32", source) - 3)
    maps_to(x.to(target), _first, x, x)


def divide():
    x = values(FP32, whole("fp32"))
    y = x.roll(5)
    maps_to((x / y).abs().double().sqrt().float(), _root_of_ratio, x, y)


def mix_integers():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-(2**31), 2**31, (2, 1000), generator=generator).int()
    b = b >> 12 | 1
    expected = a.div(b, rounding_mode="trunc") ^ a.fmod(b) ^ (a >> (b & 31))
    maps_to(expected ^ (a.long() * b >> 32) ^ (a << 8 >> 20), _mixed, a, b)


def exchange(dtype):
    x = torch.randint(-9, 10, (64, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = torch.cat([x.t().flatten(), x.sum(1), x.amax(0), x.sum(1).cumsum(0)]).to(dtype)
    out = torch.zeros_like(expected)
    with executing():
        _exchange[(1,)](out, x, 64)
    assert_same_values(out, expected)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=name)
def test_casts(compiling, dtype):
    compiling(cast, FP32, dtype)
    compiling(cast, dtype, FP32)


def test_division_and_roots(compiling):
    compiling(divide)


def test_integers(compiling):
    compiling(mix_integers)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16], ids=name)
def test_transposes_and_reductions(compiling, dtype):
    compiling(exchange, dtype)

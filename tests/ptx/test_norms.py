"""The compiled norm kernels, forward and backward, against torch's norms in float64."""

from unittest import mock

import pytest
import torch

import qcomm
from tests.norm.truth import KINDS, apply, assert_match, channels_last, exact, name, parameters, run
from tests.ptx.launch import executing

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

CASES = [
    ("layer", (37, 768), BF16, False),
    ("layer", (301, 45), FP32, False),
    ("layer", (3, 8200), FP16, False),  # too wide for one program
    ("layer", (1030, 520), BF16, False),  # so many tiles that a program takes several
    ("rms", (9, 4096), BF16, False),
    ("rms", (70, 100), FP16, False),
    ("rms", (2, 8195), FP32, False),
    ("batch", (5, 24, 28, 24), BF16, False),
    ("batch", (3, 70, 7, 9), FP32, True),
    ("inference", (5, 24, 28, 24), BF16, False),
    ("inference", (3, 70, 7, 9), FP32, True),
    ("group", (3, 20, 33, 21), FP32, False),
    ("group", (2, 72, 13, 11), FP16, True),
]


def like_float64(kind, shape, dtype, last, affine=True):
    """With fp32 parameters, and a mean that dwarfs the deviation."""
    torch.manual_seed(0)
    x = (torch.randn(shape) + (100 if dtype is FP32 else 3)).to(dtype)
    x = channels_last(x) if last else x
    grad, tensors = torch.randn_like(x), parameters(kind, x)
    tensors = tensors if affine else [None, None, *tensors[2:]]
    options = {"groups": 4} if kind == "group" else {}
    before = x.clone(), grad.clone()

    def forward(*arguments):
        out = apply(qcomm.norm, kind, *arguments, **options)
        assert launches, "the forward pass launched no kernel"
        launches.clear()  # so `executing` requires one of the backward pass
        return out

    with (
        executing() as launches,
        mock.patch("qcomm.triton.device_types", return_value=("cpu",)),
        qcomm.use_backend("triton"),
    ):
        ours = run(forward, x, grad, tensors)
    assert_match(ours, exact(kind, x, grad, tensors, **options), x, grad)
    assert all(map(torch.equal, (x, grad), before)), "an input was modified"


@pytest.mark.parametrize(("kind", "shape", "dtype", "last"), CASES, ids=name)
def test_forward_and_backward(compiling, kind, shape, dtype, last):
    compiling(like_float64, kind, shape, dtype, last)


@pytest.mark.parametrize(("kind", "shape"), [("layer", (37, 768)), ("batch", (2, 24, 4, 6))])
def test_without_weight_and_bias(compiling, kind, shape):
    compiling(like_float64, kind, shape, BF16, False, affine=False)


def test_every_kind_of_norm_has_a_case():
    assert {kind for kind, *_ in CASES} == set(KINDS)

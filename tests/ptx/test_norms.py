"""The compiled norm kernels, forward and backward, against torch's norms in float64."""

import pytest
import torch

from tests.norm.truth import KINDS, name
from tests.ptx.norm_calls import like_float64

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


@pytest.mark.parametrize(("kind", "shape", "dtype", "last"), CASES, ids=name)
def test_forward_and_backward(compiling, kind, shape, dtype, last):
    compiling(like_float64, kind, shape, dtype, last)


@pytest.mark.parametrize(("kind", "shape"), [("layer", (37, 768)), ("batch", (2, 24, 4, 6))])
def test_without_weight_and_bias(compiling, kind, shape):
    compiling(like_float64, kind, shape, BF16, affine=False)


def test_every_kind_of_norm_has_a_case():
    assert {kind for kind, *_ in CASES} == set(KINDS)

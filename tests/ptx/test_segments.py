"""The compiled kernels that pad and balance the hooks' parameters, against `ref`."""

import pytest
import torch

from qcomm.ref import balance as ref_balance
from qcomm.ref import segments as ref_segments
from qcomm.triton import balance, segments
from tests.codecs.samples import assert_same_values
from tests.codecs.segment_calls import JOBS, Parameter, measured, worked_on
from tests.norm.truth import name
from tests.ptx.launch import executing

# Some share a tile, and some span several.
PARAMETERS = [
    Parameter(3, 1, 5, 17, False, "shared columns"),
    Parameter(1, 1, 1, 31, True, "as it is"),
    Parameter(7, 1, 1, 4, True, "own columns"),
    Parameter(300, 1, 4, 16, False, "shared columns"),
    Parameter(50, 1, 2, 0, False, "as it is"),
    Parameter(40, 3, 3, 12, True, "own columns"),
    Parameter(2, 1, 70, 9, False, "shared columns"),
]
HEIGHT = 2
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def like_ref(job, dtype):
    with executing():
        actual = worked_on(segments.run, job, PARAMETERS, HEIGHT, dtype)
    expected = worked_on(ref_segments.run, job, PARAMETERS, HEIGHT, dtype)
    for pair in zip(actual, expected, strict=True):
        assert_same_values(*pair)


@pytest.mark.parametrize(
    ("job", "dtype"),
    [
        (job, dtype)
        for job in JOBS
        for dtype in (DTYPES if job in ("pad", "unpad", "lend") else DTYPES[1:2])
    ],
    ids=lambda value: value if isinstance(value, str) else name(value),
)
def test_every_job(compiling, job, dtype):
    compiling(like_ref, job, dtype)


def measures_like_ref(dtype):
    with executing():
        actual = measured(balance.measure, PARAMETERS, HEIGHT, dtype)
    assert_same_values(actual, measured(ref_balance.measure, PARAMETERS, HEIGHT, dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name)
def test_measuring_rows_and_columns(compiling, dtype):
    compiling(measures_like_ref, dtype)

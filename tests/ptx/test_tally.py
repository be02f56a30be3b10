"""The compiled kernels that tally a bucket's errors, against each field's definition in float64."""

import pytest
import torch

from qcomm.triton import tally
from tests.metrics.truth import assert_tallies, hard_pair, table_of
from tests.norm.truth import name
from tests.ptx.launch import executing

FIRST, LIMIT = 50, 65504.0


def like_float64(dtype):
    """One parameter lies before the columns, one is shared among programs, and others share one."""
    table = table_of([40, 301, 1, 1500, 9], 8)
    x, y = hard_pair(3, 1810, dtype)
    with executing():
        rows = tally.run(x, y, table, FIRST, LIMIT, None)
        if dtype is torch.float64:
            rows = tally.run(x, y, table, FIRST, LIMIT, rows)
    assert_tallies(rows, x, y, table, FIRST, LIMIT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=name)
def test_every_field(compiling, dtype):
    compiling(like_float64, dtype)

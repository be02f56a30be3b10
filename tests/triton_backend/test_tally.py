"""The tally's kernels as a GPU would get them. tests/metrics/test_tally.py checks their values."""

import re

import pytest
import torch

from devtools.gpu_compiler import TARGETS
from devtools.gpu_launches import empty
from qcomm.ref.segment_table import FIELDS, FOLDS
from qcomm.triton import tally


def launch(dtype, height=8, width=2**22, count=5, first=0):
    values, decoded = empty(height, first + width, dtype=dtype)[:, first:], empty(height, width)
    table = empty(first + count + 1, FIELDS, dtype=torch.int64)[first:]
    units = empty(count, len(FOLDS), dtype=dtype) if dtype is torch.float64 else None
    tally.run(values, decoded, table, first, 65504.0, units)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_it_compiles_with_no_spill_atomic_or_flush_to_zero(compiler, dtype, target):
    for kernel in compiler.compile(target, launch, dtype):
        assert kernel.spill_bytes == 0
        assert not re.findall(r"\.ftz|\batom\.|\bred\.|_atomic_", kernel.assembly)


def test_any_buffer_takes_the_same_two_kernels(compiler):
    shapes = [(1, 1, 1, 0), (1, 2**25, 1000, 16), (1024, 33, 16, 1), (2, 2**33 + 1, 2, 3)]
    calls = [compiler.compile("sm_90", launch, torch.bfloat16, *shape) for shape in shapes]
    (keys,) = {tuple(kernel.key for kernel in kernels) for kernels in calls}
    assert len(keys) == 2
    assert max(kernels[0].grid[0] for kernels in calls) == 2048  # which bounds their memory

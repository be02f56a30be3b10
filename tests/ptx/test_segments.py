"""The compiled kernel that pads the hooks' parameters and finds idle rows, against `ref`."""

import pytest
import torch

from qcomm.ref import segments as ref
from qcomm.segment_table import FILL_IDLE, MARK, NO_FLAGS, PAD, UNPAD, Entry
from qcomm.triton import segments
from tests.codecs.samples import assert_same_values
from tests.norm.truth import name
from tests.ptx.launch import executing

JOBS = {"pad": PAD, "unpad": UNPAD, "mark": MARK, "zero idle": FILL_IDLE, "copy idle": FILL_IDLE}

# The width of a row, the rows, how often they come round, the padding, whether it repeats the last
# value, and whether there are flags. Some share a tile, and some span several.
PARAMETERS = [
    (3, 5, 1, 17, False, True),
    (1, 1, 1, 31, True, False),
    (1, 7, 4, 4, True, True),
    (700, 4, 1, 16, False, True),
    (50, 2, 1, 0, False, False),
    (1500, 3, 1, 12, True, True),
    (1, 1100, 2, 9, False, True),
]
HEIGHT = 3


def make_table():
    """The table, and the widths of the padded buffer, the packed one and the flags."""
    entries, start, packed, flags = [], 0, 0, 0
    for width, rows, rounds, padding, last, flagged in PARAMETERS:
        length, first_flag = width * rows * rounds, flags if flagged else NO_FLAGS
        entries.append(Entry(start, length, packed, last, first_flag, width, rows))
        start, packed, flags = start + length + padding, packed + length, flags + rows * flagged
    return torch.tensor([*entries, Entry(start)]), start, packed, flags


def call(kernels, job, dtype):
    """Every tensor is a slice, whose neighbours the kernel must not touch."""
    table, width, packed, count = make_table()
    generator = torch.Generator().manual_seed(0)

    def noise(columns, dtype=dtype):
        return torch.randn(HEIGHT, columns + 2, generator=generator).to(dtype)[:, 1:-1]

    padded, other, flags, first = noise(width), None, noise(count, torch.int8).view(torch.uint8), 0
    if job in ("pad", "unpad"):
        other, flags = noise(packed), None
    elif job == "mark":
        padded *= noise(width) > 2.5  # which leaves zeros of both signs
        padded[:, :15] = 0
        padded[0, 1], padded[1, 4] = torch.nan, torch.finfo(dtype).tiny / 4
        flags.zero_()
    else:
        padded, first = padded[:, 5:-20], 5
        other = noise(padded.shape[1]) if job == "copy idle" else None
        flags.clamp_(max=1)
    kernels.run(JOBS[job], padded, other, flags, table, first)
    return [tensor for tensor in (padded, other, flags) if tensor is not None]


def like_ref(job, dtype):
    with executing():
        actual = call(segments, job, dtype)
    for ours, expected in zip(actual, call(ref, job, dtype), strict=True):
        assert_same_values(ours, expected)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=name
)
@pytest.mark.parametrize("job", JOBS)
def test_every_job(compiling, job, dtype):
    compiling(like_ref, job, dtype)

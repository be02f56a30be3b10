"""The kernel that pads a buffer's parameters and finds idle rows; noise for numbered groups."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcomm
from qcomm import backends, ops
from qcomm.ref import segments as ref
from qcomm.segment_table import FILL_IDLE, MARK, NO_FLAGS, PAD, UNPAD, Entry

NAN = math.nan


def run(job, padded, other, flags, table, first=0):
    backends.kernels("segments", "test", padded).run(job, padded, other, flags, table, first)


def test_a_worked_example(backend):
    def tensor(values, dtype=torch.float32):
        return torch.tensor([values], dtype=dtype, device=backend.device)

    def same(actual, values):
        torch.testing.assert_close(actual, tensor(values), rtol=0, atol=0, equal_nan=True)

    entries = [
        Entry(0, 6, 0, pads_with_last=0, first_flag=0, row_width=2, rows=3),
        Entry(8, 3, 6, pads_with_last=1),
        Entry(12, 4, 9, first_flag=3, row_width=1, rows=2),  # transposed
        Entry(16),
    ]
    table = torch.tensor(entries, device=backend.device)
    values = [0, NAN, -0.0, 0, 1e-45, 0, 0, 0, 5, 0, 7, 0, 0]
    packed, padded, flags = tensor(values), tensor([9] * 16), tensor([0] * 5, torch.uint8)

    run(PAD, padded, packed, None, table)
    same(padded, [0, NAN, 0, 0, 1e-45, 0, 0, 0, 0, 0, 5, 5, 0, 7, 0, 0])
    run(MARK, padded, None, flags, table)
    assert flags.tolist() == [[1, 0, 1, 0, 1]]
    run(UNPAD, padded, packed.fill_(9), None, table)
    same(packed, values)
    run(FILL_IDLE, padded.fill_(9), None, flags, table)
    same(padded, [9, 9, 0, 0, 9, 9, 0, 0, 9, 9, 9, 0, 0, 9, 0, 9])
    run(FILL_IDLE, padded[:, 3:13], tensor([3] * 10), flags, table, 3)
    same(padded, [9, 9, 0, 3, 9, 9, 3, 3, 9, 9, 9, 3, 3, 9, 0, 9])


_parameter = st.tuples(
    st.sampled_from([1, 3, 50, 700, 9000]),  # the width of a row
    st.integers(1, 5),  # rows
    st.sampled_from([1, 1, 4]),  # times that they come round
    st.integers(0, 40),  # padding
    st.booleans(),
    st.booleans(),
)


@settings(max_examples=15)
@given(
    parameters=st.lists(_parameter, min_size=1, max_size=5),
    height=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    cut=st.tuples(st.floats(0, 0.5), st.floats(0.5, 1)),
)
def test_compiled_kernels_match_ref(compiled_backend, parameters, height, dtype, cut):
    entries, start, packed, flag = [], 0, 0, 0
    for width, rows, rounds, padding, last, flagged in parameters:
        length = width * rows * rounds
        entries.append(
            Entry(start, length, packed, last, flag if flagged else NO_FLAGS, width, rows)
        )
        start, packed, flag = start + length + padding, packed + length, flag + rows * flagged
    table = torch.tensor([*entries, Entry(start)])
    first, stop = int(cut[0] * start), math.ceil(cut[1] * start)
    generator = torch.Generator().manual_seed(start)

    def noise(width):
        return torch.randn(height, width + 2, generator=generator).to(dtype)

    sparse = noise(start) * (noise(start) > 3)  # with zeros of both signs
    some = (noise(flag) > 0).byte()
    for job, padded, other, flags, begin, end in [
        (PAD, noise(start), noise(packed), None, 0, start),
        (UNPAD, noise(start), noise(packed), None, 0, start),
        (MARK, sparse, None, some * 0, 0, start),
        (FILL_IDLE, noise(start), None, some, first, stop),
        (FILL_IDLE, noise(start), noise(stop - first), some, first, stop),
    ]:
        results = []
        for kernel, device in ((ref.run, "cpu"), (run, compiled_backend.device)):
            whole = [t if t is None else t.to(device, copy=True) for t in (padded, other, flags)]
            inner = [t if t is None else t[:, 1:-1] for t in whole]  # the edges must stay
            kernel(job, inner[0][:, begin:end], *inner[1:], table.to(device), begin)
            results.append([t if t is None else t.cpu() for t in whole])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("size", [32, 6, 4096])
def test_a_numbered_group_has_the_same_noise_anywhere(backend, size):
    fmt = qcomm.get_format("mx4:rounding=stochastic:stochastic_casting=true", group_size=size)
    x = torch.randn(40, size, device=backend.device)
    expected, actual = torch.empty(2, 40, fmt.group_bytes, dtype=torch.uint8, device=x.device)
    with qcomm.use_backend("ref"):
        ops.encode(x, expected, fmt.spec, x.numel(), seed=x.new_zeros((), dtype=torch.int64))

    order = torch.tensor([*range(30, 40), 7, 3, *range(8, 30), 0, 1, 2, 6, 5, 4], device=x.device)
    ops.encode(x[order], actual, fmt.spec, 20 * size, seed=order.view(2, 20))
    assert torch.equal(actual, expected[order])
    payload = x[order].view(-1).view(torch.uint8)
    ops.recode(payload, actual.zero_(), "fp32", fmt.spec, x.numel(), seed=order[None])
    assert torch.equal(actual, expected[order])
    with pytest.raises(ValueError, match=r"a contiguous \(2, 20\) of them"):
        ops.encode(x, actual, fmt.spec, 20 * size, seed=order.view(4, 10))

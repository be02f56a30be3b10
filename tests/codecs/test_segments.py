"""The kernels that pad and balance a buffer's parameters; noise for numbered groups."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcomm
from qcomm.codec import backends, ops
from qcomm.ref import balance, segments
from qcomm.ref.segment_table import LEND, PAD, REPAY, UNPAD, Entry
from tests.codecs.samples import assert_same_values
from tests.codecs.segment_calls import JOBS, Parameter, measured, worked_on

NAN = math.nan


def run(job, padded, *others):
    backends.kernels("segments", "test", padded).run(job, padded, *others)


def measure(packed, *others):
    backends.kernels("balance", "test", packed).measure(packed, *others)


def test_a_worked_example(backend):
    def tensor(values, dtype=torch.float32):
        return torch.tensor([values], dtype=dtype, device=backend.device)

    def same(actual, values):
        torch.testing.assert_close(actual, tensor(values), rtol=0, atol=0, equal_nan=True)

    entries = [
        Entry(0, 6, 3, rows=2, row_width=3, first_row=0, first_column=2),
        Entry(8, 3, 0, pads_with_last=1, first_row=2, first_column=5),
        Entry(12, first_row=2, first_column=5),
    ]
    table = torch.tensor(entries, device=backend.device)
    # The second row is a 64th of the first, and the columns' sizes are 1, 1024 and 1/4.
    values = [7, 0, 5, 1.25, -1024, NAN, 1 / 64, 0, 1.25 / 256]
    packed, padded, exponents = tensor(values), tensor([9] * 12), tensor([0] * 5, torch.uint8)[0]

    measure(packed, exponents, table, 2, 5)
    # The last column's only finite value makes the second row look larger than it is.
    assert (exponents.int() - 127).tolist() == [0, -1, 0, 10, -7]
    exponents[1], exponents[4] = 127 - 6, 127 - 2
    run(PAD, padded, packed, table, 0, exponents)
    same(padded, [1.25, -1, NAN, 1, 0, 1.25, 0, 0, 7, 0, 5, 5])
    run(UNPAD, padded, packed.fill_(9), table, 0, exponents)
    same(packed, values)

    residual, lent, scale = tensor([1, 1, 1, 1, 9, 9, 99, 99]), tensor([9] * 8), tensor(2)[0]
    run(LEND, lent, residual[:, :8], table, 2, exponents, None, padded[:, 2:10], scale)
    same(lent, [4, 8, 0, 8, 0, 0, 99, 0])
    same(residual, [0, 1 - 8 / 64, 1, 1 - 8 / 256, 9, 9, 0, 99])
    run(REPAY, lent, residual, table, 2, exponents)
    same(residual, [1, 1, 1, 1, 9, 9, 99, 99])


@pytest.mark.parametrize("large", [(), (3,), (3, 40)], ids=["none", "one", "two"])
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_a_few_huge_rows_or_columns_do_not_mislead_the_others(backend, large, transposed):
    sizes = 10.0 ** torch.linspace(-3, 3, 96)[torch.randperm(96)].expand(200, 96).clone()
    sizes[list(large)] *= 1e6
    sizes = sizes.t().contiguous() if transposed else sizes
    x, (rows, width) = (torch.randn(sizes.shape) * sizes).to(backend.device), sizes.shape
    last = Entry(x.numel(), first_row=rows, first_column=rows + width)
    first = Entry(0, x.numel(), rows=rows, row_width=width, first_column=rows)
    table, exponents = x.new_tensor([first, last], dtype=torch.int64), x.new_empty(296).byte()
    measure(x.view(1, -1), exponents, table, rows, 296)
    run(PAD, x.view(1, -1), x.view(1, -1), table, 0, exponents)
    # Two roundings to a power of two leave a factor of 2 each way, and the estimates as much again.
    for dim in (0, 1):
        assert x.square().mean(dim).sqrt().log2().abs().max() < 2.5


_parameter = st.builds(
    Parameter,
    columns=st.sampled_from([1, 3, 50, 700]),
    taps=st.sampled_from([1, 1, 9]),
    rows=st.sampled_from([1, 2, 5, 70]),
    padding=st.integers(0, 40),
    pads_with_last=st.booleans(),
    kind=st.sampled_from(["as it is", "shared columns", "own columns"]),
)


@settings(max_examples=12)
@given(
    parameters=st.lists(_parameter, min_size=1, max_size=4).filter(
        lambda some: sum(p.columns * p.taps * p.rows for p in some) < 60_000
    ),
    height=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
)
def test_compiled_kernels_match_ref(compiled_backend, parameters, height, dtype):
    device = compiled_backend.device
    if any(each.kind != "as it is" for each in parameters):
        expected = measured(balance.measure, parameters, height, dtype)
        assert_same_values(measured(measure, parameters, height, dtype, device), expected)
    for job in JOBS:
        actual = worked_on(run, job, parameters, height, dtype, device)
        expected = worked_on(segments.run, job, parameters, height, dtype)
        for pair in zip(actual, expected, strict=True):
            assert_same_values(*pair)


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

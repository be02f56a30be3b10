"""The tally kernels, against each field's definition in float64."""

import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcomm
from qcomm.metrics.reports import ErrorStatistics, from_tally
from qcomm.metrics.tally import fetch, tally_segments
from tests.metrics.truth import assert_describes, assert_tallies, hard_pair, table_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def check(device, x, y, lengths, first=0, limit=65504.0, unit=8):
    """`x` and `y` are the columns from `first` on."""
    table = table_of(lengths, unit)
    before = x.clone(), y.clone()
    x, y = x.to(device), y.to(device)
    assert_tallies(
        tally_segments(x, y, table.to(device), first, limit).rows, x, y, table, first, limit
    )
    torch.testing.assert_close((x.cpu(), y.cpu()), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_field_for_values_of_every_kind(backend, dtype):
    x, y = hard_pair(3, 600, dtype)
    x = torch.cat([x, x], 1)[:, :600]  # give x another row stride than y
    # The first and the last lie outside these columns, which start and end inside two others.
    check(backend.device, x, y, [40, 301, 1, 400, 9], first=50)


def test_parameters_that_are_shared_among_programs_or_share_one(backend):
    lengths = [3, 20_001, 5, 70, 9_000]  # a program takes 8,192 columns in the interpreter
    check(backend.device, *hard_pair(2, 29_096, torch.float32), lengths)


def test_many_short_rows(backend):
    check(backend.device, *hard_pair(1024, 48, torch.bfloat16), [1, 3, 27])


def test_columns_that_are_all_padding_give_empty_tallies(backend):
    check(backend.device, *hard_pair(2, 5, torch.float32), [3, 4], first=3)


@pytest.mark.parametrize("name", ["ref", "cpu"])  # the interpreter is too slow for many examples
@settings(max_examples=20)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.integers(1, 3), st.data())
def test_any_columns_of_any_buffer(name, lengths, height, data):
    width = int(table_of(lengths, 8)[-1, 0])
    first = data.draw(st.integers(0, width - 1))
    count, dtype = data.draw(st.integers(1, width - first)), data.draw(st.sampled_from(DTYPES))
    with qcomm.use_backend(name):
        check("cpu", *hard_pair(height, count, dtype), lengths, first)


def test_each_parameter_of_float64_has_units_of_its_own(backend):
    sizes = [5e-324, 1e-200, 1.0, sys.float_info.max]
    x = torch.tensor(sizes, dtype=torch.double).repeat_interleave(8)[None].to(backend.device)
    table = table_of([8] * 4).to(backend.device)
    tallies = fetch([tally_segments(x, torch.zeros_like(x, dtype=torch.float32), table, 0)])
    for size, tally in zip(sizes, tallies, strict=True):
        report = from_tally(ErrorStatistics, tally)
        assert (report.snr_db, report.mean_abs_error, report.bias) == (0, size, -size)


def test_more_parts_than_are_folded_at_once(monkeypatch, compiled_backend):
    monkeypatch.setattr("qcomm.triton.tally._PARTS_AT_ONCE", 2)
    monkeypatch.setattr("qcomm.cpu.tally._BLOCK", 5000)
    check(compiled_backend.device, *hard_pair(600, 168, torch.float32), [9, 150])


def test_the_threads_change_no_bit():
    x = torch.randn(2, 800_000)
    y, table = x.bfloat16().float(), table_of([300_001, 499_999])
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(tally_segments(x, y, table, 0))
    assert all(torch.equal(each.rows, results[0].rows) for each in results)
    _, second = fetch(results[:1])
    assert_describes(from_tally(ErrorStatistics, second), x[:, 300_001:], y[:, 300_001:])


@pytest.mark.parametrize("has_units", [False, True])
def test_ref_never_reads_a_value_off_its_device(has_units):
    from qcomm.ref import tally

    x, table = torch.empty(2, 300, device="meta"), table_of([100, 200]).to("meta")  # or it raises
    units = tally.run(x, x, table, 0, math.inf, None) if has_units else None
    assert len(tally.run(x, x, table, 0, math.inf, units)) == 2


def test_it_is_a_well_formed_op():
    x = torch.randn(2, 30)
    torch.library.opcheck(torch.ops.qcomm.tally, (x, x + 1, table_of([10, 20]), 0, 9.0))


ROWS, TABLE = torch.ones(2, 8), table_of([8])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ROWS.int(), ROWS, TABLE), "values has dtype torch.int32"),
        ((ROWS[0], ROWS[0], TABLE), r"values has shape \(8,\)"),
        ((ROWS[:0], ROWS[:0], TABLE), "rows that have values"),
        ((ROWS, ROWS[:, :1].expand(2, 8), TABLE), r"decoded has .* strides \(8, 0\)"),
        ((ROWS, ROWS[:1], TABLE), r"pass float32 of shape \(2, 8\)"),
        ((ROWS, ROWS.half(), TABLE), "decoded is torch.float16"),
        ((ROWS, ROWS, TABLE.int()), "table is torch.int32"),
        ((ROWS, ROWS, TABLE[:1]), "two or more"),
        ((ROWS, ROWS, TABLE.t().contiguous().t()), "contiguous rows"),
        ((ROWS, ROWS.to("meta"), TABLE), "decoded is on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_kernel_would_misread_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tally_segments(*arguments, 0)

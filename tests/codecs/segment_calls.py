"""Calls of the kernels that walk a segment table, on awkward values.

Every tensor is a slice of a wider one, whose edges the kernels must not touch.
"""

from typing import NamedTuple

import torch

from qcomm.ref.segment_table import LEND, PAD, REPAY, UNPAD, Entry

JOBS = {"pad": PAD, "unpad": UNPAD, "lend": LEND, "repay": REPAY}
JOBS |= {"pad alone": PAD, "lend alone": LEND}  # with no exponents


class Parameter(NamedTuple):
    columns: int
    taps: int
    rows: int
    padding: int
    pads_with_last: bool
    kind: str  # "as it is", or balanced with "shared columns" or "own columns" in each shard


def make_table(parameters, height):
    """The table, and the width of the packed buffer."""
    balanced = [each for each in parameters if each.kind != "as it is"]
    entries, start, packed, row, column = [], 0, 0, 0, height * sum(p.rows for p in balanced)
    for each in parameters:
        width, is_balanced = each.columns * each.taps, each.kind != "as it is"
        entry = Entry(start, width * each.rows, packed, each.pads_with_last, 0, 1, 1, row, column)
        if is_balanced:
            step = each.columns * (each.kind == "own columns")
            entry = entry._replace(
                rows=each.rows, row_width=width, taps=each.taps, column_step=step
            )
            row, column = row + height * each.rows, column + each.columns + (height - 1) * step
        entries.append(entry)
        start, packed = start + entry.length + each.padding, packed + entry.length
    return torch.tensor([*entries, Entry(start, first_row=row, first_column=column)]), packed


def _values(generator, height, width, dtype, device, spoilt=True):
    """Of many sizes, with zeros of both signs, and one more column at each side."""
    normal, other = torch.randn(2, height, width + 2, generator=generator)
    x = normal * 4.0**other * (other.abs() > 0.1)
    if spoilt:
        x[0, 1::1777], x[-1, 2::2500], x[0, 3::900] = (
            torch.nan,
            -torch.inf,
            torch.finfo(dtype).tiny / 4,
        )
    return x.to(device, dtype)


def measured(measure, parameters, height, dtype, device="cpu"):
    """The exponents, with their edges."""
    table, width = make_table(parameters, height)
    last, generator = Entry(*table[-1].tolist()), torch.Generator().manual_seed(width)
    packed = _values(generator, height, width, dtype, device, spoilt=height > 1)[:, 1:-1]
    exponents = torch.full((last.first_column + 2,), 255, dtype=torch.uint8, device=device)
    measure(packed, exponents[1:-1], table.to(device), last.first_row, last.first_column)
    return exponents


def worked_on(run, job, parameters, height, dtype, device="cpu"):
    """The two tensors that the job may write, with their edges."""
    table, packed = make_table(parameters, height + 1)
    last, generator = Entry(*table[-1].tolist()), torch.Generator().manual_seed(packed)
    exponents = torch.randint(120, 134, (last.first_column + 1,), generator=generator).byte()
    exponents[::17], exponents[5::23] = 0, 254
    units = [None, None] if "alone" in job else [exponents, torch.arange(height, 0, -1)]
    units, first, others = [each if each is None else each.to(device) for each in units], 0, []
    if JOBS[job] in (PAD, UNPAD):
        both = [_values(generator, height, width, dtype, device) for width in (last.start, packed)]
    else:
        first, width = last.start // 5, last.start - last.start // 3
        both = [_values(generator, height, width, torch.float32, device, False) for _ in range(2)]
    if JOBS[job] == LEND:
        values = _values(generator, height, width, dtype, device)[:, 1:-1]
        others = [values, torch.tensor(3.0, device=device)]
    run(JOBS[job], *(each[:, 1:-1] for each in both), table.to(device), first, *units, *others)
    return both

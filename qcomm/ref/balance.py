"""The kernel that measures rows and columns, as `segment_table.py` describes it."""

import torch
from torch import Tensor

from qcomm.segment_table import Entry


def measure(packed: Tensor, exponents: Tensor, table: Tensor, rows: int, count: int) -> None:
    for entry in (Entry(*fields) for fields in table.tolist()):
        if not entry.rows:
            continue
        x = packed[:, entry.packed_start :][:, : entry.length].float().abs().nan_to_num(0, 0, 0)
        matrices = len(packed) if entry.column_step else 1
        x = x.reshape(matrices, -1, entry.row_width // entry.taps, entry.taps)
        peaks = _exponent(x.amax((1, 3), keepdim=True)).clamp(1, 253)
        squares = (x * _power(-peaks + 127)).square()
        of_rows = _root_mean(squares, x, (2, 3))
        of_columns = _root_mean(squares * _power(-2 * of_rows), x, (1, 3))
        exponents[entry.first_row :][: of_rows.numel()] = of_rows.flatten() + 127
        exponents[entry.first_column :][: peaks.numel()] = (
            (peaks + of_columns).clamp(0, 254).flatten()
        )


def _exponent(x: Tensor) -> Tensor:
    """The biased exponent field of an fp32 number that is not negative."""
    return x.view(torch.int32) >> 23


def _power(exponent: Tensor) -> Tensor:
    return (exponent + 127 << 23).view(torch.float32)


def _root_mean(squares: Tensor, x: Tensor, dims: tuple[int, int]) -> Tensor:
    """The e for which the mean is from 2**(2e - 1) up to 2**(2e + 1)."""
    mean = squares.sum(dims, keepdim=True) / (x != 0).sum(dims, keepdim=True).clamp(min=1)
    return _exponent(mean) - 126 >> 1

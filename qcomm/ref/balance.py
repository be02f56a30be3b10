"""Compute the row and column exponents that balance a parameter. See `segment_table.py`."""

import torch
from torch import Tensor

from qcomm.ref.segment_table import Entry


def measure(packed: Tensor, exponents: Tensor, table: Tensor, rows: int, count: int) -> None:
    for entry in (Entry(*fields) for fields in table.tolist()):
        if not entry.rows:
            continue
        x = packed[:, entry.packed_start :][:, : entry.length].float().abs().nan_to_num(0, 0, 0)
        matrices = len(packed) if entry.column_step else 1
        x = x.reshape(matrices, -1, entry.row_width // entry.taps, entry.taps)
        peaks = _exponent(x.amax((1, 3), keepdim=True)).clamp(1, 253)
        scaled = x * _inverse_power(peaks)
        of_rows = _exponent(_mean(scaled, x, (2, 3))).clamp(min=1)
        squares = (scaled * _inverse_power(of_rows)).square()
        of_columns = _exponent(_mean(squares, x, (1, 3))) - 126 >> 1  # log2(RMS), rounded
        exponents[entry.first_row :][: of_rows.numel()] = of_rows.flatten()
        exponents[entry.first_column :][: peaks.numel()] = (
            (peaks + of_columns).clamp(0, 254).flatten()
        )


def _exponent(x: Tensor) -> Tensor:
    """The biased exponent field of an fp32 number that is not negative."""
    return x.view(torch.int32) >> 23


def _inverse_power(biased: Tensor) -> Tensor:
    return (254 - biased << 23).view(torch.float32)


def _mean(terms: Tensor, x: Tensor, dims: tuple[int, int]) -> Tensor:
    return terms.sum(dims, keepdim=True) / (x != 0).sum(dims, keepdim=True).clamp(min=1)

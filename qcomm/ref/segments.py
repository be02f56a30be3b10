"""Pad and balance parameters, and move their residuals. See `segment_table.py`."""

from typing import Any

import torch
from torch import Tensor

from qcomm.ref.segment_table import COLUMNS, LEND, MOST_LENT, PAD, UNPAD, Entry


def run(
    job: int,
    padded: Tensor,
    other: Tensor,
    table: Tensor,
    first: int,
    exponents: Tensor | None = None,
    shards: Tensor | None = None,
    values: Any = None,
    scale: Any = None,
) -> None:
    columns = torch.arange(first, first + padded.shape[1], device=table.device)
    starts = table[:, COLUMNS.start].contiguous()
    fields: Any = table[torch.bucketize(columns, starts, right=True) - 1].unbind(1)
    entry: Any = Entry(*fields)
    real = columns - entry.start < entry.length
    index = (columns - entry.start).minimum(entry.length - 1)

    balanced = (entry.rows > 0) & (exponents is not None)
    biased = torch.full(padded.shape, 127, device=table.device)
    if exponents is not None and len(exponents):
        shard = (torch.arange(len(padded), device=table.device) if shards is None else shards)[
            :, None
        ]
        row = entry.first_row + shard * entry.rows + index // entry.row_width
        column = (
            entry.first_column + shard * entry.column_step + index % entry.row_width // entry.taps
        )
        both = exponents[row * balanced].long() + exponents[column * balanced]
        biased = (both - 127).clamp(1, 253).where(balanced, biased)
    unit = (biased.int() << 23).view(torch.float32)

    packed = entry.packed_start + index
    if job == PAD:
        padded.copy_((other[:, packed] / unit).where(real | (entry.pads_with_last != 0), 0))
    elif job == UNPAD:
        other[:, packed[real]] = (padded * unit)[:, real].to(other.dtype)
    elif job == LEND:
        limit = (torch.full_like(scale, MOST_LENT) / scale).where(balanced, torch.inf)
        lent = (other / unit).clamp(-limit, limit).where(real & (values != 0), 0)
        padded.copy_(lent)
        other.copy_((other - lent * unit).where(real, other))
    else:
        other.copy_((other + padded * unit).where(real, other))

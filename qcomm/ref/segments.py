"""The kernel that `segment_table.py` describes."""

from typing import Any

import torch
from torch import Tensor

from qcomm.segment_table import COLUMNS, MARK, NO_FLAGS, PAD, UNPAD


def run(job: int, padded: Tensor, other: Any, flags: Any, table: Tensor, first: int) -> None:
    columns = torch.arange(first, first + padded.shape[1], device=table.device)
    starts = table[:, COLUMNS.start].contiguous()
    entries = table[torch.bucketize(columns, starts, right=True) - 1]
    start, length, packed_start, pads_with_last, first_flag, row_width, rows = entries.unbind(1)
    index = columns - start
    real = index < length
    packed = packed_start + index.minimum(length - 1)
    flagged = real & (first_flag != NO_FLAGS)
    flag = (first_flag + index // row_width % rows)[flagged]

    if job == PAD:
        padded.copy_(other[:, packed].where(real | (pads_with_last != 0), 0))
    elif job == UNPAD:
        other[:, packed[real]] = padded[:, real]
    elif job == MARK:
        row, value = padded[:, flagged].nonzero(as_tuple=True)
        flags[row, flag[value]] = 1
    else:
        idle = ~real.repeat(len(padded), 1)
        idle[:, flagged] = flags[:, flag] == 0
        padded.copy_(padded.where(~idle, 0 if other is None else other))

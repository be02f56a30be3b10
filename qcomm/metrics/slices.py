"""Walk a tensor of any size and stride through a small buffer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qcomm.formats import round_up

_LENGTH = 1 << 17  # shorter slices spend their time on calls, and longer ones leave a CPU's cache


def slices(x: Tensor, unit: int = 1) -> Iterator[Tensor]:
    """Flat pieces of `x` in row-major order, cut at multiples of `unit`, to read and then drop.

    They are float32, unless `x` is float64.
    """
    length = round_up(_LENGTH, unit)
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    x, numel = x.detach(), x.numel()
    if x.is_contiguous():
        x = x.view(-1)
        if x.dtype is dtype and not x.is_neg():
            yield from (x[start : start + length] for start in range(0, numel, length))
            return
    buffer = torch.empty(min(length, numel), dtype=dtype, device=x.device)
    for start in range(0, numel, length):
        piece = buffer[: numel - start]
        _fill(piece, x, start)
        yield piece


def _fill(out: Tensor, x: Tensor, start: int) -> None:
    """Copy `x.flatten()[start:]` until `out` is full, without flattening `x`."""
    row = x.numel() // len(x)
    while room := out.numel():
        index, offset = divmod(start, row)
        if offset or room < row:
            done = min(row - offset, room)
            _fill(out[:done], x[index], offset)
        else:
            rows = x[index : index + room // row]
            done = rows.numel()
            out[:done].view(rows.shape).copy_(rows)
        out, start = out[done:], start + done

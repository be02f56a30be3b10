"""Calls of the codec launchers on meta tensors, for `tests.triton_compile` to compile."""

import torch

from qcomm.formats import get_format
from qcomm.triton import codec

NUMEL = 2**22


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def values(dtype, numel, rows, layout):
    length = numel // rows
    if layout == "columns":  # as the collectives slice a tensor
        return empty(rows, length + 1024, dtype=dtype)[:, :length]
    if layout == "gapped":  # a jump of 1, which Triton turns into a constant
        return empty(rows, length + 1, dtype=dtype)[:, :length]
    if layout == "permuted":
        return empty(length // 15, 5, rows, 3, dtype=dtype).permute(2, 1, 3, 0)
    return empty(rows, length, dtype=dtype)


def payloads(fmt, k, numel, rows=1, offset=0):
    return empty(k, rows * fmt.nbytes(numel // rows) + offset, dtype=torch.uint8)[:, offset:]


def encode(
    format,
    dtype=torch.float32,
    numel=NUMEL,
    rows=1,
    layout="contiguous",
    offset=0,
    scale=1.0,
    feedback=False,
    loss_scale=False,
):
    fmt = get_format(format)
    codec.encode(
        values(dtype, numel, rows, layout),
        payloads(fmt, 1, numel, rows, offset)[0],
        fmt,
        numel // rows,
        scale,
        values(torch.float32, numel, rows, layout) if feedback else None,
        empty() if loss_scale else None,
        empty(dtype=torch.int64),
    )


def decode(
    format, dtype=torch.float32, numel=NUMEL, rows=1, layout="contiguous", offset=0, k=1, divisor=1
):
    fmt = get_format(format)
    out = values(dtype, numel, rows, layout)
    codec.decode(payloads(fmt, k, numel, rows, offset), out, fmt, numel // rows, divisor)


def recode(format, out_format=None, numel=NUMEL, offset=0, k=8, divisor=8, feedback=False):
    fmt, out_fmt = get_format(format), get_format(out_format or format)
    codec.recode(
        payloads(fmt, k, numel, offset=offset),
        payloads(out_fmt, 1, numel, offset=offset)[0],
        fmt,
        out_fmt,
        numel,
        divisor,
        empty(numel) if feedback else None,
        None,
        empty(dtype=torch.int64),
    )

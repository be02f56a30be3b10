"""Calls of the codec and segment launchers on meta tensors, for `gpu_compiler.py` to compile."""

import torch
from torch import Tensor

from qcomm.formats import Format, get_format
from qcomm.formats.lossless import words_of
from qcomm.ref.segment_table import FIELDS, LEND
from qcomm.triton import balance, codec, lossless, segments

NUMEL = 2**22


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def values(dtype: torch.dtype, numel: int, rows: int, layout: str) -> Tensor:
    length = numel // rows
    if layout == "columns":  # as the collectives slice a tensor
        return empty(rows, length + 1024, dtype=dtype)[:, :length]
    if layout == "gapped":  # a jump of 1, which Triton turns into a constant
        return empty(rows, length + 1, dtype=dtype)[:, :length]
    if layout == "permuted":
        return empty(length // 15, 5, rows, 3, dtype=dtype).permute(2, 1, 3, 0)
    return empty(rows, length, dtype=dtype)


def payloads(fmt: Format, k: int, numel: int, rows: int = 1, offset: int = 0) -> Tensor:
    return empty(k, rows * fmt.nbytes(numel // rows) + offset, dtype=torch.uint8)[:, offset:]


def encode(
    format: str,
    dtype: torch.dtype = torch.float32,
    numel: int = NUMEL,
    rows: int = 1,
    layout: str = "contiguous",
    offset: int = 0,
    scale: float = 1.0,
    feedback: bool = False,
    loss_scale: bool = False,
    numbered: bool = False,
) -> None:
    fmt = get_format(format)
    codec.encode(
        values(dtype, numel, rows, layout),
        payloads(fmt, 1, numel, rows, offset)[0],
        fmt,
        numel // rows,
        scale,
        values(torch.float32, numel, rows, layout) if feedback else None,
        empty() if loss_scale else None,
        empty(*[rows, fmt.groups(numel // rows)] * numbered, dtype=torch.int64),
    )


def decode(
    format: str,
    dtype: torch.dtype = torch.float32,
    numel: int = NUMEL,
    rows: int = 1,
    layout: str = "contiguous",
    offset: int = 0,
    k: int = 1,
    divisor: float = 1,
) -> None:
    fmt = get_format(format)
    out = values(dtype, numel, rows, layout)
    codec.decode(payloads(fmt, k, numel, rows, offset), out, fmt, numel // rows, divisor)


def recode(
    format: str,
    out_format: str | None = None,
    numel: int = NUMEL,
    offset: int = 0,
    k: int = 8,
    divisor: float = 8,
    feedback: bool = False,
) -> None:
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


def segment_job(job: int, dtype: torch.dtype, balanced: bool = True) -> None:
    padded, table = empty(8, NUMEL, dtype=dtype), empty(5, FIELDS, dtype=torch.int64)
    exponents = empty(1000, dtype=torch.uint8) if balanced else None
    shards = empty(8, dtype=torch.int64) if balanced else None
    values, scale = (padded, empty()) if job == LEND else (None, None)
    padded = padded.float() if job == LEND else padded
    segments.run(job, padded, torch.empty_like(padded), table, 0, exponents, shards, values, scale)


def measure(dtype: torch.dtype) -> None:
    table, exponents = empty(5, FIELDS, dtype=torch.int64), empty(1000, dtype=torch.uint8)
    balance.measure(empty(8, NUMEL, dtype=dtype), exponents, table, 400, 1000)


def lossless_kernel(
    kernel: str,
    dtype: torch.dtype = torch.bfloat16,
    numel: int = NUMEL,
    rows: int = 1,
    offset: int = 0,
    has_base: bool = True,
) -> None:
    """Launch "measure", "write", "decode" or "checksum" on `rows` of `numel` values."""
    words, length = words_of(dtype), numel * dtype.itemsize // 2
    x = empty(rows, offset + length, dtype=torch.int16)[:, offset:]
    base = x if has_base else None
    messages = empty(rows, offset + words.most(length), dtype=torch.int32)[:, offset:]
    table, body = messages[0].tensor_split([words.groups(length)])
    if kernel == "measure":
        lossless.measure(x[0], x[0] if has_base else None, table, words)
    elif kernel == "write":
        lossless.write(x[0], x[0] if has_base else None, table, body, words)
    elif kernel == "decode":
        lossless.decode(messages, base, x, words)
    else:
        lossless.checksum(x)

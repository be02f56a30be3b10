"""The reference codec kernels. The docstring of `qcomm/codec/ops.py` is their contract."""

import torch
from torch import Tensor

from qcomm.formats import Format
from qcomm.formats.elements import Companded
from qcomm.ref.elements import CODECS, constant


def encode(
    input: Tensor,
    out: Tensor,
    fmt: Format,
    row_length: int,
    scale: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    rows = input.detach().float().reshape(-1, row_length)
    if scale != 1:
        rows = rows * constant(scale, rows)
    if residual is not None:
        factor = constant(1, rows) if residual_scale is None else residual_scale.reshape(())
        rows = rows + residual.view(rows.shape) * factor
    payload = _pack(rows, fmt, seed)
    out.view(-1).copy_(payload)
    if residual is not None:
        error = (rows - _unpack(payload, fmt, row_length)) / factor
        residual.view(rows.shape).copy_(error.where(error.isfinite(), 0))


def decode(payload: Tensor, out: Tensor, fmt: Format, row_length: int, divisor: float) -> None:
    first, *others = torch.atleast_2d(payload)
    total = _unpack(first, fmt, row_length)
    for other in others:
        total = total + _unpack(other, fmt, row_length)
    if divisor != 1:
        total = total / constant(divisor, total)
    out.detach().copy_(total.reshape(out.shape))


def recode(
    payload: Tensor,
    out: Tensor,
    fmt: Format,
    out_fmt: Format,
    numel: int,
    divisor: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    total = payload.new_empty(numel, dtype=torch.float32)
    decode(payload, total, fmt, numel, divisor)
    encode(total, out, out_fmt, numel, 1.0, residual, residual_scale, seed)


def _pack(rows: Tensor, fmt: Format, seed: Tensor | None) -> Tensor:
    """fp32 [rows, length] -> bytes."""
    filler = rows[:, -1:] if fmt.pads_with_last else rows.new_zeros(len(rows), 1)
    padding = filler.expand(-1, -rows.shape[1] % fmt.group_size)
    groups = torch.cat([rows, padding], dim=1).view(-1, fmt.group_size)
    codes, scales = CODECS[fmt.codec].encode(groups, fmt, seed)
    if fmt.scale is not None:
        finite = groups.isfinite().all(dim=1, keepdim=True)
        codes = codes.where(finite, 0)
        scales = scales.where(finite, scales.new_tensor(list(fmt.poison)))
    if isinstance(fmt.element, Companded):
        codes = _to_planes(codes, fmt.element)
    elif fmt.code_bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    gap = codes.new_zeros(len(codes), fmt.code_bytes - codes.shape[1])
    return torch.cat([codes, gap, scales], dim=1).view(-1)


def _unpack(payload: Tensor, fmt: Format, row_length: int) -> Tensor:
    """bytes -> fp32 [rows, row_length]."""
    groups = payload.view(-1, fmt.group_bytes)
    codes, scales = groups[:, : fmt.group_size * fmt.code_bits // 8], groups[:, fmt.code_bytes :]
    if isinstance(fmt.element, Companded):
        codes = _from_planes(codes, fmt.element)
    elif fmt.code_bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    values = CODECS[fmt.codec].decode(codes, scales, fmt)
    return values.reshape(-1, fmt.groups(row_length) * fmt.group_size)[:, :row_length]


def _to_planes(codes: Tensor, element: Companded) -> Tensor:
    """Pack each block into 32-bit words, plane by plane, and interleave the blocks' words."""
    planes = []
    for low, width in element.planes:
        parts = (codes >> low & 2**width - 1).view(len(codes), 8, width, 4, 8 // width)
        planes.append((parts << _places(width, codes)).sum(dim=4, dtype=torch.uint8))
    return torch.cat(planes, dim=2).transpose(1, 2).flatten(1)  # [group, word, block, byte]


def _from_planes(packed: Tensor, element: Companded) -> Tensor:
    words = packed.unflatten(1, (element.bits, 8, 4)).transpose(1, 2)
    codes = packed.new_zeros(len(packed), 256)
    for low, width in element.planes:
        parts = words[:, :, low : low + width, :, None] >> _places(width, packed) & 2**width - 1
        codes |= parts.flatten(1) << low
    return codes


def _places(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device)

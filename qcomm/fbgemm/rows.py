"""FBGEMM's row padding: each last-axis row is encoded by itself, as whole groups."""

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import functional, ops
from qcomm.formats import Format


def encode_rows(x: Tensor, fmt: Format, name: str, reference: bool = False) -> Tensor:
    """Encode [..., K] as [..., bytes]. `name` is what error messages call `x`.

    `reference` runs this one call on the ref backend, whichever the process has chosen.
    """
    x = functional.readable(name, x)
    out = empty_rows(x, fmt, name)
    if reference:
        ops.encode_on_ref(x, out, fmt.spec, x.shape[-1], seed=ops.draw_seed(fmt, x.device))
        return out
    return functional.encode_into(out, x, fmt, x.shape[-1])


def decode_rows(
    payload: Tensor, fmt: Format, dtype: torch.dtype, name: str, reference: bool = False
) -> Tensor:
    """Undo `encode_rows`. The padding stays: [..., bytes] -> [..., groups * group_size]."""
    out = empty_decoded_rows(payload, fmt, dtype, name)
    if reference:
        ops.decode_on_ref(functional.flat_bytes(payload), out, fmt.spec, out.numel())
        return out
    return functional.decode_into(out, payload, fmt)


def empty_rows(x: Tensor, fmt: Format, name: str) -> Tensor:
    """The buffer that `encode_rows` fills. An empty tensor keeps its shape."""
    *outer, width = _row_shape(name, x)
    return x.new_empty((*outer, fmt.nbytes(width) if x.numel() else width), dtype=torch.uint8)


def empty_decoded_rows(payload: Tensor, fmt: Format, dtype: torch.dtype, name: str) -> Tensor:
    """The buffer that `decode_rows` fills. An empty tensor keeps its shape."""
    checks.payload(name, payload)
    *outer, width = _row_shape(name, payload)
    if payload.numel():
        width = capacity(f"a row of {name}" if outer else name, width, fmt)
    return payload.new_empty((*outer, width), dtype=dtype)


def capacity(name: str, nbytes: int, fmt: Format) -> int:
    """Like `functional.capacity`, but a truncated payload is also a RuntimeError, as in FBGEMM."""
    try:
        return functional.capacity(name, nbytes, fmt)
    except ValueError as error:
        raise checks.RuntimeValueError(*error.args) from None


def _row_shape(name: str, tensor: Tensor) -> torch.Size:
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimensions, so it has no rows; pass {name}.reshape(1)")
    return tensor.shape

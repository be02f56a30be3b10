"""Unscaled formats as casts: a payload has one element for each value, and the input's shape.

Casts to and from the float formats are differentiable. A small tensor goes through torch's own
operations, which cost less to call, and a large one through the kernels, which pass over it once.
Both give the same bits. Compiled code calls the kernels at any size, since a compiler may drop a
rounding or divide through a reciprocal.
"""

from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import functional, launches, ops
from qcomm.formats import Format, format_with

KERNELS_FROM = 1 << 16  # values

# Half a step past the largest finite value, where rounding gives Inf.
_OVERFLOWS_AT = {torch.float16: 65520.0, torch.bfloat16: 255.5 * 2.0**120}


def narrow(x: Tensor, fmt: Format, scale: float = 1.0, name: str = "x") -> Tensor:
    """Encode `x * scale` as a tensor of `fmt.dtype`. An fp32 tensor is its own fp32 payload."""
    x = functional.readable(name, x)
    if fmt.dtype is torch.uint8:
        return _narrow(x, fmt, scale)
    if fmt.dtype is torch.float32 and scale == 1:
        return x.float()
    if _wants_kernels(x):
        return _narrow_op(x, fmt.spec, scale)
    scaled = x.float() if scale == 1 else x.float() * scale
    narrowed = scaled.to(fmt.dtype, memory_format=torch.contiguous_format)
    if fmt.clamp:  # rounding is monotonic, so clamping afterwards is the same on half the bytes
        limit = torch.finfo(fmt.dtype).max
        clamped = narrowed.clamp(-limit, limit)
        if not narrowed.requires_grad:
            return clamped
        # A value that rounds to the limit keeps its gradient, which torch 2.14's clamp drops.
        return narrowed.where(narrowed.isfinite(), clamped.detach())
    return narrowed


def widen(payload: Tensor, fmt: Format, divisor: float = 1.0, name: str = "payload") -> Tensor:
    """Undo `narrow`: widen to fp32, and only then divide."""
    checks.tensor(name, payload)
    if payload.dtype is not fmt.dtype:
        raise TypeError(
            f"{name} has dtype {payload.dtype}, but {fmt.name} travels as {fmt.dtype}; "
            "pass what was encoded, in the dtype that it was encoded to"
        )
    if fmt.dtype is torch.uint8:
        return _widen(payload, fmt.spec, divisor)
    if divisor == 1:
        return payload.float()  # exact, and a kernel would be no faster
    if _wants_kernels(payload):
        return _widen_op(payload, fmt.spec, divisor)
    return _divided(payload.float(), divisor)


def _wants_kernels(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.numel() >= KERNELS_FROM


def _divided(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_full((), divisor)  # a GPU divides by a Python number through its reciprocal


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _narrow(x: Tensor, fmt: Format, scale: float) -> Tensor:
    out = _empty(x, fmt.dtype)
    payload = out if fmt.dtype is torch.uint8 else _bytes(out)
    launches.run(ops.ENCODE, x, payload, fmt.spec, x.numel(), scale)
    return out


def _widen(payload: Tensor, format: str, divisor: float) -> Tensor:
    out = _empty(payload, torch.float32)
    launches.run(ops.DECODE, _bytes(payload.contiguous()), out, format, out.numel(), divisor)
    return out


def _bytes(dense: Tensor) -> Tensor:
    if dense.dtype is torch.uint8:
        return dense.flatten()
    # view(-1) would keep the stride of a lone value, and view(dtype) refuses any but 1.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _note_narrow(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, format, ctx.scale = inputs
    ctx.save_for_backward(x if format_with(format).clamp else None)


def _narrow_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (x,) = ctx.saved_tensors
    if x is not None:  # a value that was clamped has no gradient
        grad = grad.where((x.float() * ctx.scale).abs() < _OVERFLOWS_AT[grad.dtype], 0)
    return grad.float() * ctx.scale, None, None


def _note_widen(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.divisor = inputs[2]


def _widen_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _divided(grad, ctx.divisor), None, None


_narrow_op = ops.register(
    "narrow_cast(Tensor x, str format, float scale) -> Tensor",
    lambda x, format, scale: _narrow(x, format_with(format), scale),
    lambda x, format, scale: _empty(x, format_with(format).dtype),
)
_widen_op = ops.register(
    "widen_cast(Tensor payload, str format, float divisor) -> Tensor",
    _widen,
    lambda payload, format, divisor: _empty(payload, torch.float32),
)
torch.library.register_autograd(
    _narrow_op, _narrow_backward, setup_context=_note_narrow, lib=ops.library
)
torch.library.register_autograd(
    _widen_op, _widen_backward, setup_context=_note_widen, lib=ops.library
)

"""Encode and decode tensors: check the arguments, make the buffers, call a kernel."""

import torch
from torch import Tensor

from qcomm import checks
from qcomm._torch.tensors import is_watched
from qcomm.codec import launches, ops
from qcomm.formats import Format, get_format


def encoded_size(numel: int, format: str | Format) -> int:
    """The number of bytes that `encode` gives for `numel` values.

    Raises:
        TypeError: `numel` is not an integer.
        ValueError: `numel` is negative.
    """
    checks.count("numel", numel)
    return get_format(format).nbytes(numel)


def encode(x: Tensor, format: str | Format, out: Tensor | None = None) -> Tensor:
    """Encode a float tensor of any shape and stride, in row-major order, as flat uint8.

    The last group is padded.

    Args:
        out: contiguous uint8 of exactly `encoded_size(x.numel(), format)` bytes, to fill.

    Returns:
        The payload, which is `out` if that was given.

    Raises:
        TypeError: `x` is not a dense float tensor, or `out` is not uint8.
        ValueError: `out` has the wrong size, strides or device, or overlaps `x`.
    """
    spec = format if type(format) is str else get_format(format).spec
    tensors = (x,) if out is None else (x, out)
    launch, miss = launches.look_up(("encode", spec, out is None), tensors, is_watched)
    if launch:
        return launch(x, out)

    fmt, values = get_format(format), readable("x", x)
    if out is None:
        out = values.new_empty(fmt.nbytes(values.numel()), dtype=torch.uint8)
    checks.payload("out", out)
    if fmt.is_stochastic or values is not x:
        return encode_into(out, values, fmt, values.numel())
    launches.run(ops.ENCODE, x, out, fmt.spec, x.numel(), miss=miss)
    return out


def decode(
    payload: Tensor,
    format: str | Format,
    numel: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decode what `encode` gave into a flat tensor, or into `out` in row-major order.

    Args:
        numel: how many values were encoded. Defaults to the size of `out`, or else to every value
            in the payload, the last group's padding included.
        dtype: defaults to the dtype of `out`, or else to float32. Values are narrowed once.

    Returns:
        The values, which are `out` if that was given.

    Raises:
        TypeError: `payload` is not uint8, `numel` is not an integer, or `dtype` or `out` is not a
            float type that fits.
        ValueError: the payload's size does not fit the format or `numel`; or `out` requires grad,
            is on another device, or overlaps itself or `payload`.
    """
    miss = None
    # 64.0 equals 64 as a key, but must be refused.
    if (numel is None or type(numel) is int) and (dtype is None or type(dtype) is torch.dtype):
        spec = format if type(format) is str else get_format(format).spec
        tensors = (payload,) if out is None else (payload, out)
        launch, miss = launches.look_up(
            ("decode", spec, numel, dtype, out is None), tensors, is_watched
        )
        if launch:
            return launch(payload, out)

    fmt = get_format(format)
    checks.payload("payload", payload)
    if numel is not None:
        checks.count("numel", numel)
    if out is None:
        if numel is None:
            numel = capacity("payload", payload.numel(), fmt)
        out = payload.new_empty(numel, dtype=_output_dtype(dtype))
    else:
        _check_out(out, numel, dtype)
        # The memory of a negated view holds the negatives of its values.
        if not torch.compiler.is_compiling() and out.is_neg():
            return out.copy_(decode(payload, fmt, out.numel(), out.dtype).view(out.shape))
    flat = flat_bytes(payload)
    # A cached call would skip the flattening, and the check of `out` against the grad mode.
    if flat is not payload or out.requires_grad:
        miss = None
    launches.run(ops.DECODE, flat, out, fmt.spec, out.numel(), miss=miss)
    return out


def capacity(name: str, nbytes: int, fmt: Format) -> int:
    """Return the number of values in a payload of `nbytes`, which must be whole groups."""
    if nbytes % fmt.group_bytes:
        raise ValueError(
            f"{name} has {nbytes} bytes, which is no whole number of {fmt} groups of "
            f"{fmt.group_bytes} bytes; pass all of it, with the format and group size that "
            "encoded it"
        )
    return nbytes // fmt.group_bytes * fmt.group_size


def readable(name: str, x: Tensor) -> Tensor:
    """Return `x` if the kernels read its dtype, or a float32 copy if that is an 8-bit float."""
    checks.tensor(name, x)
    dtype = x.dtype
    if dtype in checks.KERNEL_DTYPES:
        return x
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        checks.floating(name, x)
    return x.float()


def encode_into(out: Tensor, x: Tensor, fmt: Format, row_length: int) -> Tensor:
    """Encode rows of `row_length` values, with a seed if the format needs one."""
    if fmt.is_stochastic:
        ops.encode(x, out, fmt.spec, row_length, seed=ops.draw_seed(fmt, x.device))
    else:
        launches.run(ops.ENCODE, x, out, fmt.spec, row_length)
    return out


def decode_into(out: Tensor, payload: Tensor, fmt: Format) -> Tensor:
    """Decode one row of `out.numel()` values."""
    launches.run(ops.DECODE, flat_bytes(payload), out, fmt.spec, out.numel())
    return out


def flat_bytes(payload: Tensor) -> Tensor:
    payload = payload.contiguous()
    return payload if payload.dim() == 1 else payload.view(-1)


def _output_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and dtype not in checks.KERNEL_DTYPES:
        raise TypeError(
            f"dtype={dtype} cannot hold decoded values; use float32, float16, bfloat16 or float64"
        )
    return dtype or torch.float32


def _check_out(out: Tensor, numel: int | None, dtype: torch.dtype | None) -> None:
    checks.floating("out", out)
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but dtype={dtype}; leave dtype out")
    if numel is not None and numel != out.numel():
        raise ValueError(f"out has {out.numel()} values, but numel={numel}; make them agree")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires grad, but decode is not differentiable; pass out.detach()")

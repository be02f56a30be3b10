"""The three codec kernels as `torch.ops.qcomm.*`. They write into the caller's buffers.

encode(input, out, format, row_length, scale, residual, residual_scale, seed)
    Read `input` in row-major order as rows of `row_length` values. Multiply by `scale`, add the
    residual, pad each row to whole groups, and pack into the contiguous bytes `out`.

decode(payload, out, format, row_length, divisor)
    `payload` is one run of bytes, or k of them as [k, bytes]. Unpack each, sum them in fp32 in
    order, divide by `divisor`, drop each row's padding, and narrow once into `out`.

recode(payload, out, format, out_format, numel, divisor, residual, residual_scale, seed)
    `decode` of one row of `numel` values, then `encode` as `out_format`, with no tensor between.

`input` and decode's `out` may have any strides. `residual` is fp32, flat or [rows, row_length],
with a last stride of 1. With s the one fp32 value in `residual_scale` (1 without it), a value v is
sent as `v + residual * s`, and its residual becomes `(that - what it decodes to) / s`, or zero
where this is not finite. Stochastic formats take their noise from `seed`, as `ref/noise.py`
defines: one int64, or a contiguous [rows, groups] of them that gives each group a number of its
own, so that its noise does not depend on where it lies. A `scale` or `divisor` is rounded to fp32
first.

`encode_on_ref` and `decode_on_ref` run the ref backend, whichever the process has chosen.

A backend's launcher may return an `Again`: a function that launches the same kernel on other
tensors. It takes those that the call used, in order, reads only their addresses, and checks
nothing. They must match the first call's tensors, as `launches.matcher` defines.

Compiled kernels trust their arguments, so everything that bounds an access is checked here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from qcomm import _torch, checks
from qcomm.codec import backends
from qcomm.formats import Format, cached_format

library = torch.library.Library("qcomm", "FRAGMENT")

Again = Callable[..., None] | None


class Op(NamedTuple):
    """Two ways to call one kernel, which take the same arguments and make the same checks."""

    dispatch: Callable[..., None]  # the torch op
    launch: Callable[..., Again]  # bypasses the dispatcher, so it needs `are_plain` tensors


def register(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """Define `torch.ops.qcomm.<name>` for every device, and return its overload."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qcomm::{name}", fake, lib=library)
    return getattr(torch.ops.qcomm, name).default


def draw_seed(fmt: Format, device: torch.device) -> Tensor | None:
    """A seed from torch's generator for `device`, if the format needs one."""
    return torch.randint(2**32, (), device=device) if fmt.is_stochastic else None


def _encode(
    input: Tensor,
    out: Tensor,
    format: str,
    row_length: int,
    scale: float = 1.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    seed: Tensor | None = None,
    backend: str | None = None,
) -> Again:
    fmt = cached_format(format)
    checks.floating("input", input)
    rows = _rows("input", input, row_length)
    _check_encoded_out(out, fmt, rows, row_length, "input", input, seed)
    if residual is not None:
        _check_residual(residual, residual_scale, rows, row_length, "input", input, out)
    kernels = backends.kernels("codec", f"encode {format}", input, backend)
    if not rows:
        return None
    _torch.tensors.mark_written((out,) if residual is None else (out, residual))
    return kernels.encode(input, out, fmt, row_length, scale, residual, residual_scale, seed)


def _decode(
    payload: Tensor,
    out: Tensor,
    format: str,
    row_length: int,
    divisor: float = 1.0,
    backend: str | None = None,
) -> Again:
    fmt = cached_format(format)
    checks.floating("out", out)
    rows = _rows("out", out, row_length)
    _check_payload(payload, fmt, rows, row_length)
    checks.same_device("out", out, "payload", payload)
    checks.distinct_elements("out", out)
    checks.apart("out", out, "payload", payload)
    kernels = backends.kernels("codec", f"decode {format}", out, backend)
    if not rows:
        return None
    _torch.tensors.mark_written((out,))
    return kernels.decode(payload, out, fmt, row_length, divisor)


def _recode(
    payload: Tensor,
    out: Tensor,
    format: str,
    out_format: str,
    numel: int,
    divisor: float = 1.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    seed: Tensor | None = None,
) -> Again:
    fmt, out_fmt = cached_format(format), cached_format(out_format)
    checks.count("numel", numel)
    _check_payload(payload, fmt, 1, numel)
    _check_encoded_out(out, out_fmt, 1, numel, "payload", payload, seed)
    if residual is not None:
        _check_residual(residual, residual_scale, 1, numel, "payload", payload, out)
    kernels = backends.kernels("codec", f"recode {format} to {out_format}", payload)
    if not numel:
        return None
    _torch.tensors.mark_written((out,) if residual is None else (out, residual))
    feedback = residual, residual_scale, seed
    return kernels.recode(payload, out, fmt, out_fmt, numel, divisor, *feedback)


def _rows(name: str, values: Tensor, row_length: int) -> int:
    numel = values.numel()
    if numel and (row_length < 1 or numel % row_length):
        raise ValueError(
            f"{name} has {numel} values, which is no whole number of rows of "
            f"row_length={row_length}; pass a length that divides it"
        )
    return numel and numel // row_length


def _check_size(name: str, nbytes: int, fmt: Format, rows: int, row_length: int) -> None:
    needed = rows * fmt.nbytes(row_length)
    if nbytes != needed:
        values = f"{rows} rows of {row_length}" if rows > 1 else rows * row_length
        raise ValueError(
            f"{name} has {nbytes} bytes, but {values} values in {fmt} take {needed}; "
            "size it with encoded_size(), and use one format and length on both sides"
        )


def _check_payload(payload: Tensor, fmt: Format, rows: int, row_length: int) -> None:
    checks.payload("payload", payload)
    shape = payload.shape
    stacked = len(shape) == 2 and shape[0] > 0
    if not (stacked or len(shape) == 1) or (shape[-1] > 1 and payload.stride(-1) != 1):
        raise ValueError(
            f"payload has shape {tuple(shape)} and strides {payload.stride()}; "
            "pass contiguous bytes, or k >= 1 runs of them as [k, bytes]"
        )
    _check_size("payload", shape[-1], fmt, rows, row_length)


def _check_encoded_out(
    out: Tensor,
    fmt: Format,
    rows: int,
    row_length: int,
    source_name: str,
    source: Tensor,
    seed: Tensor | None,
) -> None:
    checks.payload("out", out)
    _check_size("out", out.numel(), fmt, rows, row_length)
    if not out.is_contiguous():
        raise ValueError(f"out has strides {out.stride()}; pass a contiguous buffer for the bytes")
    checks.same_device("out", out, source_name, source)
    checks.apart("out", out, source_name, source)
    if seed is not None and seed.dim() == 2:
        _check_group_seeds(seed, (rows, fmt.groups(row_length)), out)
    elif seed is not None:
        _check_scalar("seed", seed, torch.int64, out)
    elif fmt.is_stochastic:
        raise ValueError(f"seed is None, but {fmt} is stochastic; pass one int64 in a tensor")


def _check_residual(
    residual: Tensor,
    scale: Tensor | None,
    rows: int,
    row_length: int,
    source_name: str,
    source: Tensor,
    out: Tensor,
) -> None:
    shapes = ((rows * row_length,), (rows, row_length))
    if (
        residual.dtype is not torch.float32
        or residual.shape not in shapes
        or (residual.shape[-1] > 1 and residual.stride(-1) != 1)
    ):
        raise ValueError(
            f"residual is {residual.dtype} of shape {tuple(residual.shape)} and strides "
            f"{residual.stride()}; pass float32 of shape {shapes[0]} or {shapes[1]} with a last "
            "stride of 1"
        )
    checks.same_device("residual", residual, "out", out)
    checks.distinct_elements("residual", residual)
    checks.apart("residual", residual, source_name, source)
    checks.apart("residual", residual, "out", out)
    if scale is not None:
        _check_scalar("residual_scale", scale, torch.float32, out)


def _check_group_seeds(seed: Tensor, shape: tuple[int, int], out: Tensor) -> None:
    if (seed.dtype, seed.shape) != (torch.int64, shape) or not seed.is_contiguous():
        raise ValueError(
            f"seed is {seed.dtype} of shape {tuple(seed.shape)} and strides {seed.stride()}; pass "
            f"one torch.int64, or a contiguous {shape} of them"
        )
    checks.same_device("seed", seed, "out", out)


def _check_scalar(name: str, value: Tensor, dtype: torch.dtype, out: Tensor) -> None:
    if value.dtype is not dtype or value.numel() != 1:
        raise ValueError(f"{name} has {value.numel()} values of {value.dtype}; pass one {dtype}")
    checks.same_device(name, value, "out", out)


def _fake(source: Tensor, out: Tensor, *args: Any, **kwargs: Any) -> None:
    # A fake also runs if only one tensor is on meta, and would leave a real `out` unwritten.
    checks.same_device("out", out, "its source", source)


_FEEDBACK = "Tensor(b!)? residual=None, Tensor? residual_scale=None, Tensor? seed=None"
_ENCODE = (
    "(Tensor input, Tensor(a!) out, str format, SymInt row_length, float scale=1., "
    f"{_FEEDBACK}) -> ()"
)
_DECODE = "(Tensor payload, Tensor(a!) out, str format, SymInt row_length, float divisor=1.) -> ()"
_RECODE = (
    "(Tensor payload, Tensor(a!) out, str format, str out_format, SymInt numel, "
    f"float divisor=1., {_FEEDBACK}) -> ()"
)


def _register_codec(schema: str, launch: Callable[..., Again]) -> Any:
    def kernel(*args: Any, **kwargs: Any) -> None:
        launch(*args, **kwargs)

    return register(schema, kernel, _fake)


encode = _register_codec(f"encode{_ENCODE}", _encode)
decode = _register_codec(f"decode{_DECODE}", _decode)
recode = _register_codec(f"recode{_RECODE}", _recode)
encode_on_ref = _register_codec(f"encode_on_ref{_ENCODE}", partial(_encode, backend="ref"))
decode_on_ref = _register_codec(f"decode_on_ref{_DECODE}", partial(_decode, backend="ref"))

ENCODE, DECODE, RECODE = Op(encode, _encode), Op(decode, _decode), Op(recode, _recode)


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps these tensors, and their memory holds their values."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or has_torch_function(tensors):
        return False
    for tensor in tensors:
        if tensor is not None and (_torch.tensors.is_wrapped(tensor) or tensor.is_neg()):
            return False
    return True

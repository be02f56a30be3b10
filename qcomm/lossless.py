"""Encode a tensor, or its change from an earlier one, and get back every bit."""

import math
import struct
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import _torch, checks
from qcomm._torch.compiler import never_compiled
from qcomm.codec import lossless as kernels
from qcomm.formats import round_up
from qcomm.formats.lossless import words_of

__all__ = ["decode", "encode"]

_MAGIC, _VERSION = b"QCLL", 1
# The magic, version, whether there is a base, dimensions, and the length of the dtype's name. Then
# the message's length in int32, its checksum, and the base's. docs/wire-formats.md has the rest.
_FIXED = struct.Struct("<4sB?BBQqq")
_MOST_DIMENSIONS = 255
_LONGEST_HEADER = 4096
_QUANTIZED = (torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4)
_RESEND = "get the payload again"


class _Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    has_base: bool
    length: int
    checksum: int = 0
    base_checksum: int = 0

    def pack(self) -> bytes:
        name, dims = str(self.dtype).removeprefix("torch.").encode(), len(self.shape)
        numbers = self.length, self.checksum, self.base_checksum
        packed = _FIXED.pack(_MAGIC, _VERSION, self.has_base, dims, len(name), *numbers)
        packed += struct.pack(f"<{dims}Q", *self.shape) + name
        packed = packed.ljust(_header_bytes(dims, len(name)) - 4, b"\0")
        return packed + struct.pack("<I", zlib.crc32(packed))


@never_compiled
def encode(x: Tensor, base: Tensor | None = None) -> Tensor:
    """Encode `x` losslessly, whatever its dtype, shape and strides. On a GPU the host waits.

    Args:
        base: an earlier value of `x`, which the decoder has too. Only the change is then stored.

    Returns:
        A flat uint8 tensor on the device of `x`, which records the dtype and the shape.

    Raises:
        TypeError: `x` or `base` is not a plain, dense tensor.
        ValueError: `base` has another dtype, shape or device, or `x` has over 255 dimensions.
    """
    _check_plain("x", x)
    if x.dim() > _MOST_DIMENSIONS:
        raise ValueError(f"x has {x.dim()} dimensions, over {_MOST_DIMENSIONS}; flatten some")
    header = _Header(x.dtype, tuple(x.shape), base is not None, length=0)
    if base is not None:
        _check_like("base", base, "x", header, x.device)
    words, new = words_of(x.dtype), kernels.as_words(x)
    old = None if base is None else kernels.as_words(base)
    table = kernels.measure(new, old, words)
    start, body = len(header.pack()), int(kernels.body_length(table))
    length = len(table) + body if body or base is None else 0

    payload = torch.empty(start + 4 * length, dtype=torch.uint8, device=x.device)
    message = payload[start:].view(torch.int32)
    if length:
        kernels.write(new, old, table, message, words)
    header = header._replace(
        length=length, checksum=_checksum(message), base_checksum=_checksum(old)
    )
    payload[:start] = torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8)
    return payload


@never_compiled
def decode(payload: Tensor, base: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Return the tensor that `encode` was given, bit for bit. On a GPU the host waits.

    The payload and the base are checked before anything is written.

    Args:
        base: the base that `encode` was given. A payload that was made without one ignores it.
        out: a tensor to write into, which may be `base` itself.

    Returns:
        `out`, or else a new contiguous tensor on the device of `payload`.

    Raises:
        TypeError: an argument is not a plain, dense tensor, or `payload` is not uint8.
        ValueError: the payload is cut, damaged, or newer than this qcomm; `base` is missing or is
            not the one that was encoded against; or `out` does not fit, or overlaps an input.
    """
    _check_plain("payload", payload)
    checks.payload("payload", payload)
    header, message = _read(payload)
    old = _checked_base(header, base, payload.device)
    if out is None:
        out = torch.empty(header.shape, dtype=header.dtype, device=payload.device)
    else:
        _check_out(out, header, payload, base if header.has_base else None)

    is_direct = kernels.has_word_view(out)
    new = kernels.as_words(out) if is_direct else _empty_words(header, payload.device)
    if old is not None and not len(message):
        new.copy_(old)
    else:
        bases = None if old is None else old[None]
        kernels.decode(message[None], bases, new[None], words_of(header.dtype))
    if not is_direct:
        kernels.store(out, new)
    torch.autograd.graph.increment_version(out)
    return out


def _read(payload: Tensor) -> tuple[_Header, Tensor]:
    """Return a payload's header and message, once both are known to be whole."""
    if payload.dim() != 1:
        raise ValueError(f"payload has shape {tuple(payload.shape)}; pass what encode returned")
    header, start = _read_header(payload[:_LONGEST_HEADER].cpu().numpy().tobytes())
    if len(payload) != start + 4 * header.length:
        problem = "is cut" if len(payload) < start + 4 * header.length else "has bytes added"
        raise ValueError(
            f"payload {problem}: it has {len(payload)} bytes, and was encoded with "
            f"{start + 4 * header.length}; {_RESEND}"
        )
    message = payload[start:]
    if message.stride(0) != 1 or (message.data_ptr() | int(message.storage_offset())) % 4:
        message = message.clone(memory_format=torch.contiguous_format)
    message = message.view(torch.int32)
    # The table has an entry for every 2 KiB, which bounds the tensor that a payload can claim.
    # A tensor that equals its base has no table, and is bounded by the base.
    has_table = header.length or not header.has_base
    groups = words_of(header.dtype).groups(_word_count(header)) if has_table else 0
    if (
        _checksum(message) != header.checksum
        or groups > header.length
        or groups + int(kernels.body_length(message[:groups])) != header.length
    ):
        raise ValueError(f"payload is damaged: its contents do not match its header; {_RESEND}")
    return header, message


def _read_header(data: bytes) -> tuple[_Header, int]:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ValueError(
            f"payload starts with {data[: len(_MAGIC)]!r}, so it is damaged or not lossless; pass "
            "what qcomm.lossless.encode returned"
        )
    _, version, has_base, dims, name_length, *numbers = _FIXED.unpack_from(data.ljust(_FIXED.size))
    if len(data) > len(_MAGIC) and version != _VERSION:
        raise ValueError(
            f"payload has version {version}, and this qcomm reads {_VERSION}; upgrade qcomm, or "
            f"if the payload is damaged, {_RESEND}"
        )
    end = _header_bytes(dims, name_length)
    if len(data) < end or struct.pack("<I", zlib.crc32(data[: end - 4])) != data[end - 4 : end]:
        raise ValueError(f"payload is cut or damaged in its header; {_RESEND}")
    *shape, name = struct.unpack_from(f"<{dims}Q{name_length}s", data, _FIXED.size)
    dtype = vars(torch).get(name.decode("latin-1"))
    if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
        raise ValueError(f"payload holds the dtype {name!r}, which is unknown; upgrade torch")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"payload is damaged: no tensor has the shape {shape!r:.200}; {_RESEND}")
    return _Header(dtype, tuple(shape), has_base, *numbers), end


def _checked_base(header: _Header, base: Tensor | None, device: torch.device) -> Tensor | None:
    """Return the words of the base, if the payload has one."""
    if not header.has_base:
        return None
    if base is None:
        raise ValueError("base is None, but payload holds a change; pass the base that encode got")
    _check_like("base", base, "the payload's tensor", header, device)
    old = kernels.as_words(base)
    if _checksum(old) != header.base_checksum:
        raise ValueError(
            "base has other values than the base that payload was encoded against; pass that one, "
            "apply any earlier payloads first, or encode again with no base"
        )
    return old


def _check_out(out: Tensor, header: _Header, payload: Tensor, base: Tensor | None) -> None:
    _check_like("out", out, "the payload's tensor", header, payload.device)
    checks.distinct_elements("out", out)
    checks.apart("out", out, "payload", payload)
    if base is not None and (out.data_ptr(), out.stride()) != (base.data_ptr(), base.stride()):
        checks.apart("out", out, "base", base)


def _check_plain(name: str, value: Any) -> None:
    checks.tensor(name, value)
    if value.dtype in _QUANTIZED:
        raise TypeError(f"{name} has dtype {value.dtype}; pass {name}.int_repr()")
    if _torch.tensors.is_wrapped(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} on {value.device}, whose bits cannot be read; "
            "pass a plain tensor, such as a DTensor's to_local() or full_tensor()"
        )


def _check_like(name: str, value: Any, other: str, header: _Header, device: torch.device) -> None:
    _check_plain(name, value)
    if (value.dtype, value.shape, value.device) != (header.dtype, header.shape, device):
        raise ValueError(
            f"{name} is {value.dtype} {tuple(value.shape)} on {value.device}, but {other} is "
            f"{header.dtype} {header.shape} on {device}; make them match"
        )


def _header_bytes(dims: int, name_length: int) -> int:
    return round_up(_FIXED.size + 8 * dims + name_length + 4, 16)


def _word_count(header: _Header) -> int:
    return (math.prod(header.shape) * header.dtype.itemsize + 1) // 2


def _empty_words(header: _Header, device: torch.device) -> Tensor:
    return torch.empty(_word_count(header), dtype=torch.int16, device=device)


def _checksum(flat: Tensor | None) -> int:
    if flat is None or not len(flat):
        return 0
    return int(kernels.checksum(flat.view(torch.int16)[None]))

"""Staged conversions between fp32 and the dtypes that tensors are stored in."""

import platform
import struct

import torch

from qcomm.cpu.vector import F16, F32, F64, I32, U16, U32, Vector, has_feature, minimum, where

STORAGE = {torch.float32: F32, torch.float64: F64, torch.float16: U16, torch.bfloat16: U16}

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000


def bits_of(number: float) -> int:
    """The fp32 pattern of a Python number."""
    return struct.unpack("<i", struct.pack("<f", number))[0]


def magnitude_bits(x: Vector) -> Vector:
    """The pattern of |x|. As integers these order like the numbers, with Inf and NaN on top."""
    return x.view(I32) & MAGNITUDE


def widen(stored: Vector, dtype: torch.dtype) -> Vector:
    """Lanes of `STORAGE[dtype]` as fp32."""
    if dtype is torch.bfloat16:
        return (stored.to(U32) << 16).view(F32)
    if dtype is torch.float16:
        return stored.view(F16).to(F32) if _converts_halves() else _widen_half(stored)
    return stored.to(F32)


def narrow(x: Vector, dtype: torch.dtype) -> Vector:
    """fp32 as lanes of `STORAGE[dtype]`, by RNE. Overflow gives Inf, and NaN stays NaN."""
    if dtype is torch.bfloat16:
        bits = x.view(U32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return where(x != x, 0x7FC0, rounded).to(U16)
    if dtype is torch.float16:
        return x.to(F16).view(U16) if _converts_halves() else _narrow_half(x)
    return x.to(STORAGE[dtype])


def _converts_halves() -> bool:
    """Without an instruction for it, LLVM calls a runtime routine that Numba does not link."""
    return has_feature("f16c") or platform.machine() in ("aarch64", "arm64")


def _widen_half(stored: Vector) -> Vector:
    bits = stored.to(U32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(F32) * 2.0**112).view(U32)
    magnitude = where(shifted >= 0x7C00 << 13, shifted | INFINITY, finite)
    return (magnitude | (bits & 0x8000) << 16).view(F32)


def _narrow_half(x: Vector) -> Vector:
    bits = magnitude_bits(x)
    normal = minimum((bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00)
    subnormal = (bits.view(F32) + 0.5).view(I32) - bits_of(0.5)  # the sum's last bit is 2**-24
    magnitude = where(bits > INFINITY, 0x7E00, where(bits < bits_of(2**-14), subnormal, normal))
    return (magnitude | (x.view(I32) >> 16 & 0x8000)).to(U16)

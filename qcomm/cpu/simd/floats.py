"""Staged conversions between fp32 and the dtypes that tensors are stored in."""

import functools
import platform
import struct
from collections.abc import Sequence

import torch

from qcomm.cpu.simd.vector import (
    F16,
    F32,
    F64,
    I32,
    U16,
    U32,
    Vector,
    broadcast,
    constant,
    has_feature,
    intrinsic,
    maximum,
    minimum,
    where,
)

STORAGE = {torch.float32: F32, torch.float64: F64, torch.float16: U16, torch.bfloat16: U16}

# An fp32 pattern is a sign bit, 8 bits of exponent with a bias of 127, and 23 of mantissa.
SIGN = -(2**31)
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000  # which is also the mask of the exponent
MANTISSA = 0x7FFFFF

# An fp16 pattern has 5 bits of exponent with a bias of 15, and 10 of mantissa.
_HALF_SIGN, _HALF_MAGNITUDE, _HALF_INFINITY, _HALF_NAN = 0x8000, 0x7FFF, 0x7C00, 0x7E00
_HALF_DROPS = 23 - 10
_HALF_REBIAS = 127 - 15
_BF16_NAN = 0x7FC0

_LESSER_MAGNITUDE, _GREATER_MAGNITUDE, _NO_SIGN = 2, 3, 8  # the choices of `vrangeps`


def bits_of(number: float) -> int:
    """The fp32 pattern of a Python number."""
    return struct.unpack("<i", struct.pack("<f", number))[0]


def magnitude_bits(x: Vector) -> Vector:
    """The pattern of |x|. As integers these order like the numbers, with Inf and NaN on top."""
    return x.view(I32) & MAGNITUDE


def clamp(x: Vector, limit: float) -> Vector:
    """Limit |x|, and keep the sign. NaN may become a number."""
    if _has_range(x):
        return _range(x, broadcast(limit, F32, x.lanes), _LESSER_MAGNITUDE)
    return minimum(maximum(x, -limit), limit)


def peak(vectors: Sequence[Vector]) -> Vector:
    """The largest magnitude in each lane of two or more vectors. A number may hide a NaN."""
    if _has_range(vectors[0]):
        return functools.reduce(lambda a, b: _range(a, b, _GREATER_MAGNITUDE | _NO_SIGN), vectors)
    return functools.reduce(maximum, map(magnitude_bits, vectors)).view(F32)


def _has_range(x: Vector) -> bool:
    return x.lanes == 16 and has_feature("avx512dq")


def _range(a: Vector, b: Vector, choice: int) -> Vector:
    """`vrangeps`, which picks one of two numbers, and by default gives it the sign of `a`."""
    every_lane, current_rounding = constant(0xFFFF, U16), constant(4, I32)
    name = "llvm.x86.avx512.mask.range.ps.512"
    return intrinsic(name, a, b, constant(choice, I32), a, every_lane, current_rounding)


def widen(stored: Vector, dtype: torch.dtype) -> Vector:
    """Convert lanes of `STORAGE[dtype]` to fp32."""
    if dtype is torch.bfloat16:
        return (stored.to(U32) << 16).view(F32)
    if dtype is torch.float16:
        return stored.view(F16).to(F32) if _converts_halves() else _widen_half(stored)
    return stored.to(F32)


def narrow(x: Vector, dtype: torch.dtype) -> Vector:
    """Round fp32 to `STORAGE[dtype]`, ties to even (RNE). Overflow gives Inf; NaN stays NaN."""
    if dtype is torch.bfloat16:
        rounded = _drop_bits(x.view(U32), 16)
        return where(x != x, _BF16_NAN, rounded).to(U16)
    if dtype is torch.float16:
        return x.to(F16).view(U16) if _converts_halves() else _narrow_half(x)
    return x.to(STORAGE[dtype])


def _converts_halves() -> bool:
    """Whether the CPU converts fp16. If not, LLVM calls a routine that Numba does not link."""
    return has_feature("f16c") or platform.machine() in ("aarch64", "arm64")


def _drop_bits(bits: Vector, count: int) -> Vector:
    """Shift right by RNE: add just under half a step, and one more if the last bit kept is odd."""
    return (bits + (2 ** (count - 1) - 1) + (bits >> count & 1)) >> count


def _widen_half(stored: Vector) -> Vector:
    """Shift fp16's fields into fp32's, subnormals included, then correct the exponent's bias."""
    bits = stored.to(U32)
    shifted = (bits & _HALF_MAGNITUDE) << _HALF_DROPS
    finite = (shifted.view(F32) * 2.0**_HALF_REBIAS).view(U32)
    magnitude = where(shifted >= _HALF_INFINITY << _HALF_DROPS, shifted | INFINITY, finite)
    return (magnitude | (bits & _HALF_SIGN) << 16).view(F32)


def _narrow_half(x: Vector) -> Vector:
    bits = magnitude_bits(x)
    normal = minimum(_drop_bits(bits - (_HALF_REBIAS << 23), _HALF_DROPS), _HALF_INFINITY)
    subnormal = (bits.view(F32) + 0.5).view(I32) - bits_of(0.5)  # the sum's last bit is 2**-24
    finite = where(bits < bits_of(2**-14), subnormal, normal)  # fp16's least normal number
    magnitude = where(bits > INFINITY, _HALF_NAN, finite)
    return (magnitude | (x.view(I32) >> 16 & _HALF_SIGN)).to(U16)

"""Conversions to and from fp32 that give the same bits on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from qcomm.triton import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)

# An fp32 pattern is a sign bit, 8 bits of exponent with a bias of 127, and 23 of mantissa.
NEGATIVE_ZERO = tl.constexpr(-(2**31))  # the sign bit alone, and the least int32
MAGNITUDE = tl.constexpr(0x7FFFFFFF)  # every bit but the sign, and the greatest int32
INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """fp16, bf16 or fp32 to fp32, exactly; fp64 to fp32 by RNE."""
    if _INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter's own cast loses subnormals
        wide = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to fp16, bf16, fp32 or fp64 by RNE. Overflow gives Inf, and NaN stays NaN."""
    if _INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = to_bits(x)
        # RNE: add just under half an ulp, plus one if the kept bit is odd. 0x7FFF is a bf16 NaN.
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(x == x, rounded, 0x7FFF).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in fp32, with one rounding."""
    if _INTERPRETED:  # its tl.fma rounds twice; a float64 sum rounded to odd narrows exactly
        product = a.to(tl.float64) * b.to(tl.float64)
        total = product + c.to(tl.float64)
        added = total - product  # Knuth's two-sum: `lost` is the sum's exact rounding error
        lost = (product - (total - added)) + (c.to(tl.float64) - added)
        bits = total.to(tl.int64, bitcast=True)
        odd = (bits - ((lost < 0) != (total < 0)).to(tl.int64)) | 1
        result = tl.where(tl.abs(lost) > 0, odd, bits).to(tl.float64, bitcast=True).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result

"""Each format's arithmetic, on tiles that hold one group, or a piece of one, in each row.

An encoder takes fp32 values and their group's `Extent`. It returns int32 codes (only the low
`code_bits` are valid), each group's scale bytes as one integer, and whether the group is finite.
The caller packs, pads, and writes the NaN scale of non-finite groups. A decoder takes scales and
codes, and ignores the bits above `code_bits`. `F` is a `wire.Wire`.

To add a format, write an encoder and a decoder, and call them from `encode` and `decode`.

Rounding and comparing are done on the bits, where a GPU and the interpreter agree. `tl.fma` appears
only where its product is exact, since the interpreter does not fuse it. A shift by 23 moves an
fp32 pattern's exponent field, whose bias is 127. An E8M0 scale is such a field by itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from qcomm.formats import tables
from qcomm.triton.floats import (
    INFINITY,
    MAGNITUDE,
    NEGATIVE_ZERO,
    fma,
    from_bits,
    narrow,
    to_bits,
    widen,
)

Encoded = tuple[tl.tensor, tl.tensor, tl.tensor]  # codes, scales, finite


class Extent(NamedTuple):
    """Each row's extremes, as [rows, 1] integers. NaN sorts beyond Inf in all of them."""

    amax: tl.tensor  # the bits of the largest magnitude
    low: tl.tensor  # the `_rank` of the minimum; `high` is that of the maximum
    high: tl.tensor
    amin: tl.tensor  # the bits of the smallest magnitude


_FLOAT32_MAX = tl.constexpr(tables.FLOAT32_MAX)
_LEAST_PEAK = tl.constexpr(tables.LEAST_PEAK)
_TINY_RANGE = tl.constexpr(tables.TINY_RANGE)
_INT8_STEP_MASK = tl.constexpr(tables.INT8_STEP_MASK)
_INT8_LEAST_STEP = tl.constexpr(tables.INT8_LEAST_STEP)
_INT8_ALIGNED_SPAN = tl.constexpr(tables.INT8_ALIGNED_SPAN)
_NOISE_STEP = tl.constexpr(tables.NOISE_STEP)
_NOISE_FIRST_MIXER, _NOISE_SECOND_MIXER = map(tl.constexpr, tables.NOISE_MIXERS)
# For small x, x + _ROUNDER rounds x to an integer n, and has the bits _ROUNDER_BITS + n.
_ROUNDER, _ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
# int4's 16 levels, packed as the bytes of one integer.
_INT4_LEVELS = tl.constexpr(
    int.from_bytes(bytes(level & 0xFF for level in tables.INT4_LEVELS), "little")
)


@triton.jit
def encode(
    x: tl.tensor,
    extent: "Extent",
    group: tl.tensor,
    lane: tl.tensor,
    seed: tl.tensor,
    F: tl.constexpr,
) -> "Encoded":
    if F.codec == "cast":
        encoded = _encode_cast(x, F)
    elif F.codec == "hfp8":
        encoded = _to_minifloat(x, F.ebits, F.bias, F.top), 0, True
    elif F.codec == "fp8":
        encoded = _encode_fp8(x, extent, F)
    elif F.codec == "int8":
        encoded = _encode_int8(x, extent, F)
    elif F.codec == "mx4":
        encoded = _encode_mx4(x, extent, group, lane, seed, F)
    elif F.codec == "mxfp8":
        encoded = _encode_mxfp8(x, extent, F)
    else:
        tl.static_assert(F.codec == "int4", "the format has no Triton encoder")
        encoded = _encode_int4(x, lane, F)
    return encoded


@triton.jit
def decode(codes: tl.tensor, scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.codec == "cast":
        x = _decode_cast(codes, F)
    elif F.codec == "hfp8":
        x = _from_minifloat(codes, 8, F.ebits, F.bias)
    elif F.codec == "fp8":
        x = _decode_fp8(codes, scale, F)
    elif F.codec == "int8":
        x = _decode_int8(codes, scale)
    elif F.codec == "mx4":
        x = _decode_mx4(codes, scale, F)
    elif F.codec == "mxfp8":
        x = _decode_mxfp8(codes, scale, F)
    else:
        tl.static_assert(F.codec == "int4", "the format has no Triton decoder")
        x = _decode_int4(codes, scale, F)
    return x


@triton.jit
def measure(x: tl.tensor, valid: "tl.tensor | None") -> "Extent":
    """Reduce each row's `valid` lanes to an `Extent`. The compiler drops unused fields."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & MAGNITUDE
    low = _rank(bits)
    high, least = low, magnitude
    if valid is not None:
        least = tl.where(valid, least, MAGNITUDE)
        magnitude = tl.where(valid, magnitude, 0)
        low = tl.where(valid, low, MAGNITUDE)
        high = tl.where(valid, high, NEGATIVE_ZERO)
    return Extent(
        tl.max(magnitude, 1)[:, None],
        tl.min(low, 1)[:, None],
        tl.max(high, 1)[:, None],
        tl.min(least, 1)[:, None],
    )


@triton.jit
def merge(a: "Extent", b: "Extent") -> "Extent":
    """Combine the extents of two pieces of a group."""
    return Extent(
        tl.maximum(a.amax, b.amax),
        tl.minimum(a.low, b.low),
        tl.maximum(a.high, b.high),
        tl.minimum(a.amin, b.amin),
    )


@triton.jit
def _rank(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts as the float does. This is its own inverse."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _keep_finite(x: tl.tensor, finite_scale: tl.tensor) -> tl.tensor:
    """Clamp overflow to FLT_MAX, unless the scale is at fault, as only another encoder's can be."""
    limit = tl.where(finite_scale, _FLOAT32_MAX, float("inf"))
    limit = tl.broadcast_to(limit, x.shape)
    return tl.clamp(x, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _noise(position: tl.tensor, seed: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return BITS random bits per position: the hash of `ref/noise.py`."""
    state = position.to(tl.uint32) * _NOISE_STEP + seed.to(tl.uint32)
    state = (state ^ (state >> 16)) * _NOISE_FIRST_MIXER
    state = (state ^ (state >> 13)) * _NOISE_SECOND_MIXER
    return (state >> (32 - BITS)).to(tl.int32)


@triton.jit
def _encode_cast(x: tl.tensor, F: tl.constexpr) -> "Encoded":
    dtype: tl.constexpr = getattr(tl, F.dtype)
    if F.clamp:
        x = tl.clamp(x, -F.top, F.top, propagate_nan=tl.PropagateNan.ALL)
    integer: tl.constexpr = tl.int16 if F.code_bits == 16 else tl.int32
    return narrow(x, dtype).to(integer, bitcast=True).to(tl.int32), 0, True


@triton.jit
def _decode_cast(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    integer: tl.constexpr = tl.int16 if F.code_bits == 16 else tl.int32
    return widen(codes.to(integer).to(getattr(tl, F.dtype), bitcast=True))


@triton.jit
def _to_minifloat(
    x: tl.tensor, EBITS: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    """The nearest 8-bit float, ties to the even code. Anything past TOP, even NaN, becomes TOP.

    Adding `counter`, whose ulp is one quantization step, rounds the magnitude to whole steps and
    leaves their count in the low bits. Those bits are preloaded so that the sum is the code.
    """
    MBITS: tl.constexpr = 7 - EBITS
    LOWEST: tl.constexpr = 128 - BIAS  # fp32's exponent field for the least normal magnitude
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & MAGNITUDE
    if TOP is not None:
        magnitude = tl.minimum(magnitude, to_bits(tl.full((), TOP, tl.float32)))
    exponent = tl.maximum(magnitude >> 23, LOWEST)
    # The exponent field makes the ulp one step; the low bits hold the binade's code offset.
    counter = exponent * (2**23 + 2**MBITS) + ((23 - MBITS) * 2**23 - LOWEST * 2**MBITS)
    return to_bits(from_bits(magnitude) + from_bits(counter)) | ((bits >> 24) & 0x80)  # the sign


@triton.jit
def _from_minifloat(
    codes: tl.tensor, WIDTH: tl.constexpr, EBITS: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """Shift a minifloat's fields into fp32's, subnormals included, then correct the bias."""
    # Keeps the sign and the other WIDTH - 1 bits, once the exponent's low bit is at bit 23.
    FIELDS: tl.constexpr = (2 ** (WIDTH - 1) - 1) * 2 ** (24 + EBITS - WIDTH) - 2**31
    x = from_bits(((codes << (32 - WIDTH)) >> (8 - EBITS)) & FIELDS)
    return x * 2.0 ** (127 - BIAS) if BIAS >= 0 else x * 2.0**127 * 2.0**-BIAS


@triton.jit
def _encode_fp8(x: tl.tensor, extent: "Extent", F: tl.constexpr) -> "Encoded":
    amax = from_bits(extent.amax)
    scale = tl.div_rn(F.top, tl.maximum(amax, _TINY_RANGE) + _TINY_RANGE)
    codes = _to_minifloat(x * scale, F.ebits, F.bias, None)  # x * scale rounds to at most the top
    return codes, scale.to(tl.uint32, bitcast=True).to(tl.int64), _is_finite(amax)


@triton.jit
def _decode_fp8(codes: tl.tensor, scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    divisor = from_bits(scale.to(tl.int32))
    return _keep_finite(
        tl.div_rn(_from_minifloat(codes, 8, F.ebits, F.bias), divisor), divisor != 0
    )


@triton.jit
def _encode_int8(x: tl.tensor, extent: "Extent", F: tl.constexpr) -> "Encoded":
    lo = from_bits(_rank(extent.low)) + 0.0  # turns -0.0 into +0.0
    hi = from_bits(_rank(extent.high)) + 0.0
    half = tl.where(hi - lo == float("inf"), 0.5, 1.0)  # keeps the span finite
    span = hi * half - lo * half
    step, inverse = tl.div_rn(span, 255.0 * half), tl.div_rn(255.0, span + _TINY_RANGE)
    if F.keep_zeros:  # `lo` moves down to a whole number of steps from zero
        aligned = (extent.amin == 0) & (span < _INT8_ALIGNED_SPAN)
        wider = to_bits(tl.maximum(tl.div_rn(span, 254.0), _INT8_LEAST_STEP)) & _INT8_STEP_MASK
        step = tl.where(aligned, from_bits(wider), step)
        inverse = tl.where(aligned, tl.div_rn(1.0, step), inverse)
        lo = tl.where(aligned, (2.0**23 - (0.5 - lo * inverse + 2.0**23)) * step, lo)
    codes = to_bits((x * half - lo * half) * inverse + 2.0**23)  # RNE into the low bits
    scale = step.to(tl.uint32, bitcast=True).to(tl.int64) | (to_bits(lo).to(tl.int64) << 32)
    return codes, scale, _is_finite(span)


@triton.jit
def _decode_int8(codes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    step = from_bits(scale.to(tl.int32))
    lo = from_bits((scale >> 32).to(tl.int32))
    x = fma((codes & 0xFF).to(tl.float32), step, lo)
    return _keep_finite(x, _is_finite(step) & _is_finite(lo))


@triton.jit
def _unscale(x: tl.tensor, e8m0: tl.tensor) -> tl.tensor:
    """x * 2**(127 - e8m0), for a byte up to 253."""
    return x * from_bits((254 - e8m0) << 23)


@triton.jit
def _rescale(x: tl.tensor, e8m0: tl.tensor) -> tl.tensor:
    """x * 2**(e8m0 - 127), kept finite. Setting bit 22 makes byte 0 2**-127, and byte 255 NaN."""
    factor = from_bits((e8m0 << 23) | tl.where((e8m0 == 0) | (e8m0 == 255), 1 << 22, 0))
    return tl.clamp(x * factor, -_FLOAT32_MAX, _FLOAT32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _encode_mx4(
    x: tl.tensor,
    extent: "Extent",
    group: tl.tensor,
    lane: tl.tensor,
    seed: tl.tensor,
    F: tl.constexpr,
) -> "Encoded":
    tl.static_assert(F.ebits + F.mbits == 3, "a nibble is a sign and an index from 0 to 7")
    DROPPED: tl.constexpr = 23 - F.mbits  # mantissa bits that fp32 has and an element lacks
    BIAS: tl.constexpr = 2 ** (F.ebits - 1) - 1
    amax = extent.amax
    offset = _noise(group, ~seed, DROPPED) if F.stochastic_scale else F.rounding_offset
    # The largest element has exponent `ebits`. Byte 252 is the format's largest scale, 2**125.
    scale = tl.minimum(tl.maximum(((amax + offset) >> 23) - F.ebits, 0), 252)

    # Scaled so that the element's subnormals are fp32's, the bits read as a fixed-point code index.
    # Ties go up, so the low 16 bits never matter; clearing them stops the scaling from rounding up.
    bits = x.to(tl.int32, bitcast=True)
    magnitude = from_bits(bits & (MAGNITUDE if F.stochastic_casting else MAGNITUDE - 0xFFFF))
    position = to_bits(_unscale(magnitude, scale) * 2.0 ** (BIAS - 127))
    if F.stochastic_casting:
        position += _noise(group * F.group_size + lane, seed, DROPPED)
    elif F.mbits == 0:  # e3m0 truncates anything below its least magnitude to zero
        position = tl.where(position < 2**DROPPED, 0, position + 2 ** (DROPPED - 1))
    else:
        position += 2 ** (DROPPED - 1)
    index = (tl.minimum(position.to(tl.uint32), 7 * 2**DROPPED) >> DROPPED).to(tl.int32)
    sign = (bits >> 28) & 8
    return index | sign, scale, amax < INFINITY


@triton.jit
def _decode_mx4(codes: tl.tensor, scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    x = _from_minifloat(codes, 4, F.ebits, 2 ** (F.ebits - 1) - 1)
    return _rescale(x + 0.0, scale)  # nibble 8 is +0.0


@triton.jit
def _encode_mxfp8(x: tl.tensor, extent: "Extent", F: tl.constexpr) -> "Encoded":
    amax = extent.amax
    # The largest element is 1.75 * 2**8. The sum carries into the exponent past a mantissa of 1.75.
    tl.static_assert(F.top == 1.75 * 2**8)
    scale = tl.maximum(((amax + 0x1FFFFF) >> 23) - 8, 0)
    return _to_minifloat(_unscale(x, scale), F.ebits, F.bias, None), scale, amax < INFINITY


@triton.jit
def _decode_mxfp8(codes: tl.tensor, scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    x = _from_minifloat(codes, 8, F.ebits, F.bias)
    return _rescale(tl.where(tl.abs(x) > F.top, float("nan"), x), scale)  # E4M3's NaN code


@triton.jit
def butterflies(x: tl.tensor) -> tl.tensor:
    """The unnormalised 32-point Walsh-Hadamard transform, in the order that the format fixes.

    A value's partner is found as (integer sum of the pair's bits) - (own bits). That is free within
    a thread and one shuffle across threads, whereas `tl.split` would go through shared memory.
    """
    lane = tl.arange(0, 32)[None, :]
    for level in tl.static_range(5):
        bits = tl.reshape(to_bits(x), (x.shape[0], 16 >> level, 2, 1 << level))
        partner = tl.reshape(tl.sum(bits, 2, keep_dims=True) - bits, x.shape)
        x = tl.fma(x, tl.where((lane >> level) & 1 == 0, 1.0, -1.0), from_bits(partner))
    return x


@triton.jit
def signs(lane: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.where(((tl.full((), F.flips, tl.uint32) >> lane.to(tl.uint32)) & 1) == 1, -1.0, 1.0)


@triton.jit
def _encode_int4(x: tl.tensor, lane: tl.tensor, F: tl.constexpr) -> "Encoded":
    tl.static_assert(x.shape[1] == 32, "a row is one whole rotation")
    y = butterflies(x * (signs(lane, F) * 2.0**-5))  # dividing by 32 first keeps the sums finite
    if F.keep_zeros:
        unrotated = measure(x, None).amin == 0
        y = tl.where(unrotated, x, y)
    extent = measure(y, None)
    lo = from_bits(_rank(extent.low))
    hi = from_bits(_rank(extent.high))
    peak = tl.where(hi >= -lo, hi, lo)
    scale = narrow(peak * 2.0**-7, tl.bfloat16)  # the peak is 128 steps
    if F.keep_zeros:  # an odd scale marks an unrotated group
        marked = (scale.to(tl.int16, bitcast=True) & -2) | unrotated.to(tl.int16)
        scale = marked.to(tl.bfloat16, bitcast=True)

    # floor(y / scale) with no division for each value: the nearest integer, then an exact check.
    step = tl.abs(widen(scale))
    y *= tl.where(peak < 0, -1.0, 1.0)
    nearest = y * tl.div_rn(1.0, step) + _ROUNDER
    excess = tl.fma(tl.full((), _ROUNDER, tl.float32) - nearest, step, y)  # never -0.0
    floor = to_bits(nearest) - _ROUNDER_BITS + (to_bits(excess) >> 31)
    # Three linear functions, in 1024ths, step up at the lowest 4, middle 7 and highest 4 of
    # INT4_THRESHOLDS, from nibble 9. They were fitted; test_shortcuts.py checks every `floor`.
    lower = tl.maximum(floor * 57 + 16276, 9 * 1024)
    nibble = tl.minimum(tl.maximum(lower, floor * 73 + 16964), floor * 57 + 17911) >> 10
    visible = tl.abs(peak) >= _LEAST_PEAK  # a smaller group is sent as zeros
    codes = tl.where(visible, nibble, 0)
    bits = tl.where(visible, scale.to(tl.int16, bitcast=True).to(tl.int32), 0)
    return codes, bits, _is_finite(lo) & _is_finite(hi)


@triton.jit
def _decode_int4(codes: tl.tensor, scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    step = from_bits(scale << 16)
    # A nibble's top bit selects a 64-bit word of eight levels, and its low three bits the byte.
    first = tl.full((), _INT4_LEVELS % 2**64, tl.uint64)
    last = tl.full((), _INT4_LEVELS // 2**64, tl.uint64)
    levels = (tl.where((codes & 8) == 0, first, last) >> ((codes & 7) * 8).to(tl.uint64)).to(
        tl.int8
    )
    x = butterflies(levels.to(tl.float32)) * signs(tl.arange(0, 32)[None, :], F) * step
    if F.keep_zeros:
        x = tl.where(scale & 1 == 1, levels.to(tl.float32) * step, x)
    return _keep_finite(x + 0.0, _is_finite(step))

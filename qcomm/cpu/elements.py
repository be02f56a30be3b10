"""Each format's arithmetic on vectors, as staged code. `ref/elements.py` is the specification."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from qcomm.cpu.floats import INFINITY, MAGNITUDE, STORAGE, bits_of, magnitude_bits, narrow, widen
from qcomm.cpu.flow import Variable, when
from qcomm.cpu.vector import (
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    U64,
    Lane,
    Vector,
    constant,
    floor,
    fma,
    has_feature,
    lookup,
    lookup_words,
    maximum,
    minimum,
    multiply_add,
    where,
)
from qcomm.formats import (
    FLOAT32_MAX,
    INT4_FLIPS,
    INT4_LEVELS,
    INT4_THRESHOLDS,
    MX4_MAGNITUDES,
    MX4_THRESHOLDS,
    Format,
    RoundingMode,
)

SIGN = -(2**31)

Noise = Callable[[int], Vector]  # gives this many random bits in each lane


class Plan(NamedTuple):
    """How to encode a batch of groups. Each vector has one lane for each group."""

    finite: Vector
    scale: Vector  # the bytes that follow the group's codes, as one unsigned integer
    factors: Sequence[Vector]  # fp32; `quantize` gets its own group's lane of each


class Codec:
    """An element codec. One with no scale needs only `quantize` and `dequantize`."""

    # What `plan` needs of each group: the lane type to compare `measure`'s bits as, and how.
    extremes: Sequence[tuple[Lane, Callable[[Vector, Vector], Vector]]] = ((I32, maximum),)

    def __init__(self, fmt: Format) -> None:
        self.fmt = fmt
        self.code_lane = STORAGE.get(fmt.dtype, U8)

    def transform(self, x: Vector) -> Vector:
        return x

    def measure(self, x: Vector) -> Vector:
        return magnitude_bits(x)

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        raise NotImplementedError

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        """fp32 -> one code in each lane. The codes of a group that is not finite are dropped."""
        raise NotImplementedError

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        raise NotImplementedError


def _limit(x: Vector, limit: float) -> Vector:
    return maximum(minimum(x, limit), -limit)


def _keep_finite(x: Vector, may_overflow: Vector) -> Vector:
    """Only a rare scale can decode past fp32's range, so a branch is cheaper than the limit."""
    result = Variable(x)
    with when(may_overflow, likely=False):
        result.set(_limit(x, FLOAT32_MAX))
    return result.get()


def _is_huge(magnitude: Vector) -> Vector:
    """Whether an fp32 pattern is finite, yet may overflow when multiplied by up to 2**16."""
    return (magnitude >= bits_of(2.0**110)) & (magnitude < INFINITY)


def _saturate(x: Vector, lane: Lane) -> Vector:
    """Narrow signed integers. Spelt this way, it is one pack instruction."""
    top = 2 ** (lane.bits - 1)
    return minimum(maximum(x, -top), top - 1).to(lane)


def _inverse_e8m0(byte: Vector) -> Vector:
    return ((254 - byte) << 23).view(F32)


def _from_e8m0(byte: Vector) -> Vector:
    exponent = byte.to(I32)
    return (exponent << 23 | where((byte + 1) <= 1, constant(1 << 22, I32), 0)).view(F32)


def _to_minifloat(magnitude: Vector, x: Vector, fmt: Format) -> Vector:
    """Codes for the fp32 patterns `magnitude`, by RNE, with the signs of `x`.

    Adding 2**23 steps makes the float adder round to whole steps and leave their count in the low
    bits. The first code of the value's binade is added in with them, so ties go to the even code.
    """
    dropped = 23 - (7 - fmt.ebits)
    least_normal = bits_of(2.0 ** (1 - fmt.bias))
    binade = maximum(magnitude & INFINITY, least_normal)
    addend = binade + (binade >> dropped) + ((dropped << 23) - (least_normal >> dropped))
    codes = ((magnitude.view(F32) + addend.view(F32)).view(I32) & 0x7F).to(I8)
    return (codes | _saturate(x.view(I32), I8) & -128).view(U8)


def _from_minifloat(codes: Vector, fmt: Format) -> Vector:
    """Never touches an fp32 subnormal, which some processors take 100 times longer over."""
    bits = codes.view(I8).to(I32)
    as_normal = (((bits & 0x7F) << 23 - (7 - fmt.ebits)) + (127 - fmt.bias << 23)).view(F32)
    magnitude = minimum(as_normal, as_normal + as_normal - 2.0 ** (1 - fmt.bias))
    return (magnitude.view(I32) | bits & SIGN).view(F32)


class Cast(Codec):
    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        if self.fmt.clamp:
            x = _limit(x, torch.finfo(self.fmt.dtype).max)
        return narrow(x, self.fmt.dtype)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        return widen(codes, self.fmt.dtype)


class Hfp8(Codec):
    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        return _to_minifloat(minimum(magnitude_bits(x), bits_of(self.fmt.top)), x, self.fmt)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        return _from_minifloat(codes, self.fmt)


class Fp8(Codec):
    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        scale = self.fmt.top / (1e-20 + maximum(amax.view(F32), 1e-20))
        return Plan(amax < INFINITY, scale.view(U32).to(U64), [scale])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        # The product passes `top` by a rounding error at most, which rounds back to `top`.
        return _to_minifloat(magnitude_bits(x * factors[0]), x, self.fmt)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        divisor = scale.view(F32)[0]
        size = magnitude_bits(divisor)
        is_tiny = (size > 0) & (size < bits_of(2.0**-110))
        return _keep_finite(_from_minifloat(codes, self.fmt) / divisor, is_tiny)


class Int8(Codec):
    # As integers, the bits give both ends of the range, and NaN is never lost in a comparison.
    extremes = ((I32, maximum), (U32, maximum), (U32, minimum))

    def measure(self, x: Vector) -> Vector:
        return x

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        most_positive, most_negative, least = (bits.view(I32) for bits in extremes)
        hi = where(most_positive >= 0, most_positive, least).view(F32) + 0.0
        lo = where(most_negative < 0, most_negative, least).view(F32) + 0.0
        half = where(hi - lo == math.inf, constant(0.5, F32), 1.0)
        span = hi * half - lo * half
        scale = (span / (255 * half)).view(U32).to(U64) | lo.view(U32).to(U64) << 32
        finite = maximum(magnitude_bits(hi), magnitude_bits(lo)) < INFINITY
        return Plan(finite, scale, [half, lo * half, 255 / (span + 1e-20)])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        half, start, inverse = factors
        return ((x * half - start) * inverse + 2.0**23).view(U32).to(U8)  # the sum rounds by RNE

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step, lo = scale.view(F32)[0], scale.view(F32)[1]
        size = maximum(magnitude_bits(step), magnitude_bits(lo))
        return _keep_finite(fma(codes.to(I32).to(F32), step, lo), _is_huge(size))


class Mx4(Codec):
    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        bits = amax.view(U32) + self.fmt.rounding_offset
        if self.fmt.rounding == RoundingMode.stochastic:
            bits += noise(23 - self.fmt.mbits)
        byte = minimum(maximum((bits >> 23).view(I32) - self.fmt.ebits, 0), 252)
        return Plan(amax < INFINITY, byte.to(U8), [_inverse_e8m0(byte)])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        scaled = x * factors[0]
        # No threshold has over two mantissa bits, so a float's top 11 bits settle its code.
        steps = [bits_of(t) >> 21 for t in MX4_THRESHOLDS[self.fmt.ebits, self.fmt.mbits]]
        if self.fmt.stochastic_casting:
            index, signs = self._random_index(scaled, noise), _saturate(x.view(I32), I8)
        elif x.lanes >= 16 and has_feature("avx512bw"):
            high, least = scaled.view(U16)[1::2], steps[0] - 1
            table = [sum(least + key >= step for step in steps) for key in range(32)]
            keys = minimum(maximum(high >> 5 & 0x3FF, least) - least, 31)
            return (lookup_words(table, keys) | high >> 12 & 8).to(U8)
        else:
            leading = (scaled.view(I32) >> 21).to(I16)
            keys = _saturate((leading & 0x3FF) - 512, I8)
            index = constant(0, I8)
            for step in steps:
                index += (keys >= step - 512).to(I8)
            signs = _saturate(leading, I8)
        return (index | where(signs < 0, constant(8, I8), 0)).view(U8)

    def _random_index(self, scaled: Vector, noise: Noise) -> Vector:
        """A float's pattern is linear between magnitudes, so it is an index with a fraction."""
        mbits = self.fmt.mbits
        least_normal = MX4_MAGNITUDES[self.fmt.ebits, mbits][1 << mbits]
        bits = magnitude_bits(scaled)
        subnormal = (bits.view(F32) + least_normal).view(I32)
        position = where(bits < bits_of(least_normal), subnormal, bits + (1 << 23))
        position += noise(23 - mbits).view(I32) - bits_of(least_normal)
        return minimum(position >> 23 - mbits, 7).to(I8)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        magnitudes = MX4_MAGNITUDES[self.fmt.ebits, self.fmt.mbits]
        unit = magnitudes[1]
        levels = [int(sign * magnitude / unit) for sign in (1, -1) for magnitude in magnitudes]
        step = _from_e8m0(scale)
        values = lookup(levels, codes).to(I32).to(F32) * (step * unit)
        return _keep_finite(values, _is_huge(step.view(I32)))


class Mxfp8(Codec):
    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        byte = maximum((amax.view(U32) + 0x1FFFFF >> 23).view(I32) - 8, 0)
        return Plan(amax < INFINITY, byte.to(U8), [_inverse_e8m0(byte)])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        return _to_minifloat(magnitude_bits(x * factors[0]), x, self.fmt)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step = _from_e8m0(scale)
        values = _keep_finite(_from_minifloat(codes, self.fmt) * step, _is_huge(step.view(I32)))
        return where(codes.view(I8).to(I32) & 0x7F == 0x7F, math.nan, values)


def _butterflies(x: Vector) -> Vector:
    """The 32-point Walsh-Hadamard transform. `a + b * -1` is `a - b` to the bit."""
    for distance in (1, 2, 4, 8, 16):
        signs = constant([-1 if j & distance else 1 for j in range(32)], x.lane)
        partners = x[[j ^ distance for j in range(32)]]
        x = multiply_add(x, signs, partners) if x.lane == F32 else x * signs + partners
    return x


_INT4_SIGNS = [-1 if INT4_FLIPS >> j & 1 else 1 for j in range(32)]


class Int4(Codec):
    extremes = ((I32, maximum), (U32, maximum))

    def transform(self, x: Vector) -> Vector:
        return _butterflies(x * constant([sign * 2**-5 for sign in _INT4_SIGNS], F32))

    def measure(self, x: Vector) -> Vector:
        return x

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        most_positive, most_negative = (bits.view(I32) for bits in extremes)
        peak = where(most_positive >= most_negative & MAGNITUDE, most_positive, most_negative)
        visible = peak & MAGNITUDE >= bits_of(2**-110)
        scale = narrow(peak.view(F32) * 2**-7, torch.bfloat16)
        divisor = where(visible, widen(scale, torch.bfloat16), math.inf)  # Inf gives nibbles of 0
        return Plan(peak & MAGNITUDE < INFINITY, where(visible, scale, 0), [divisor])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        whole = _saturate(floor(x / factors[0]).to(I32), I8)
        # Each run of 16 integers but the lowest holds one threshold, so one comparison settles it.
        run = whole.view(U8) >> 4
        thresholds = [*INT4_THRESHOLDS[7:], -128, *INT4_THRESHOLDS[:7]]
        return run + (whole >= lookup(thresholds, run)).to(U8) & 15

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step = widen(scale.view(U16), torch.bfloat16)
        sums = _butterflies(lookup(INT4_LEVELS, codes).to(I16)) * constant(_INT4_SIGNS, I16)
        values = multiply_add(sums.to(I32).to(F32), step, 0.0)  # the product is exact; -0 goes
        return _keep_finite(values, _is_huge(magnitude_bits(step)))


CODECS: dict[str, type[Codec]] = {
    "cast": Cast,
    "hfp8": Hfp8,
    "fp8": Fp8,
    "int8": Int8,
    "mx4": Mx4,
    "mxfp8": Mxfp8,
    "int4": Int4,
}

"""Each format's arithmetic on vectors, as staged code. `ref/elements.py` is the specification.

Much of it works on fp32 patterns, as `simd/floats.py` lays them out: a shift by 23 moves the
exponent field, and 127 is its bias. An E8M0 scale is such a field by itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qcomm.cpu.codec.wire import Wire
from qcomm.cpu.simd.floats import (
    INFINITY,
    MAGNITUDE,
    SIGN,
    STORAGE,
    bits_of,
    magnitude_bits,
    narrow,
    widen,
)
from qcomm.cpu.simd.flow import Variable, when
from qcomm.cpu.simd.vector import (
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
    any_lane,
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
from qcomm.formats import FLOAT32_MAX, RoundingMode, tables
from qcomm.formats.elements import Codebook, Float, Float4, Float8
from qcomm.formats.rotations import Hadamard
from qcomm.formats.scales import RoundedExponent, rounding_offset
from qcomm.formats.tables import LEAST_PEAK, TINY_RANGE

Noise = Callable[[int], Vector]  # noise(n) returns n random bits in each lane


class Plan(NamedTuple):
    """How to encode a batch of groups. Each vector has one lane for each group."""

    finite: Vector
    scale: Vector  # the bytes that follow the group's codes, as one unsigned integer
    factors: Sequence[Vector]  # fp32; `quantize` gets its own group's lane of each


class Codec:
    """An element codec. One with no scale needs only `quantize` and `dequantize`."""

    # For each vector that `measure` returns: the lane type to compare it as, and the reduction.
    extremes: Sequence[tuple[Lane, Callable[[Vector, Vector], Vector]]] = ((I32, maximum),)

    def __init__(self, wire: Wire) -> None:
        self.wire, self.code_lane = wire, STORAGE.get(wire.element.dtype, U8)
        # Subclasses narrow the types of these records.
        self.element: Any = wire.element
        self.scale: Any = wire.scale
        self.rotation: Any = wire.rotation
        if wire.keep_zeros:
            self.extremes = (*self.extremes, (I32, minimum))  # the least magnitude

    def rotate(self, x: Vector) -> Vector:
        return x

    def measure(self, x: Vector, rotated: Vector) -> Sequence[Vector]:
        return [magnitude_bits(x)]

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
    """Clamp to ±FLT_MAX if `may_overflow`. That is rare, so a branch beats always clamping."""
    result = Variable(x)
    with when(may_overflow, likely=False):
        result.set(_limit(x, FLOAT32_MAX))
    return result.get()


def _is_huge(magnitude: Vector) -> Vector:
    """Whether an fp32 pattern is finite, yet may overflow when multiplied by up to 2**16."""
    return (magnitude >= bits_of(2.0**110)) & (magnitude < INFINITY)


def _saturate(x: Vector, lane: Lane) -> Vector:
    """Narrow signed integers with saturation. LLVM turns this form into one pack instruction."""
    top = 2 ** (lane.bits - 1)
    return minimum(maximum(x, -top), top - 1).to(lane)


def _inverse_e8m0(byte: Vector) -> Vector:
    """2**(127 - byte), whose biased exponent is 254 - byte."""
    return ((254 - byte) << 23).view(F32)


def _from_e8m0(byte: Vector) -> Vector:
    """2**(byte - 127). The top mantissa bit makes byte 0 the subnormal 2**-127, and 255 NaN."""
    exponent = byte.to(I32)
    return (exponent << 23 | where((byte + 1) <= 1, constant(1 << 22, I32), 0)).view(F32)


def _to_minifloat(magnitude: Vector, x: Vector, element: Float8) -> Vector:
    """Round the fp32 patterns `magnitude` to minifloat codes by RNE, with the signs of `x`.

    Adding 2**23 steps makes the float adder round to whole steps and leave their count in the low
    bits. The first code of the value's binade is added in with them, so ties go to the even code.
    """
    dropped = 23 - (7 - element.ebits)  # mantissa bits that fp32 has and a code lacks
    least_normal = bits_of(2.0 ** (1 - element.bias))
    binade = maximum(magnitude & INFINITY, least_normal)
    addend = binade + (binade >> dropped) + ((dropped << 23) - (least_normal >> dropped))
    codes = ((magnitude.view(F32) + addend.view(F32)).view(I32) & 0x7F).to(I8)
    return (codes | _saturate(x.view(I32), I8) & -128).view(U8)


def _from_minifloat(codes: Vector, element: Float8) -> Vector:
    """Decode minifloats without fp32 subnormals, which are 100 times slower on some processors.

    The fields are shifted into fp32's as if the code were normal. A subnormal code then has a false
    leading 1, which `2 * x - least_normal` removes. That expression is less than x exactly when the
    code is subnormal, so the minimum of the two is the value.
    """
    bits = codes.view(I8).to(I32)
    as_normal = (((bits & 0x7F) << 23 - (7 - element.ebits)) + (127 - element.bias << 23)).view(F32)
    magnitude = minimum(as_normal, as_normal + as_normal - 2.0 ** (1 - element.bias))
    return (magnitude.view(I32) | bits & SIGN).view(F32)


class Cast(Codec):
    element: Float

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        if self.element.clamp:
            x = _limit(x, self.element.top)
        return narrow(x, self.element.dtype)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        return widen(codes, self.element.dtype)


class Hfp8(Codec):
    element: Float8

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        return _to_minifloat(minimum(magnitude_bits(x), bits_of(self.element.top)), x, self.element)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        return _from_minifloat(codes, self.element)


class Fp8(Codec):
    element: Float8

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        scale = self.element.top / (TINY_RANGE + maximum(amax.view(F32), TINY_RANGE))
        return Plan(amax < INFINITY, scale.view(U32).to(U64), [scale])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        # The product exceeds `top` by a rounding error at most, and so rounds back to `top`.
        return _to_minifloat(magnitude_bits(x * factors[0]), x, self.element)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        divisor = scale.view(F32)[0]
        size = magnitude_bits(divisor)
        is_tiny = (size > 0) & (size < bits_of(2.0**-110))  # so the quotient may overflow
        return _keep_finite(_from_minifloat(codes, self.element) / divisor, is_tiny)


class Int8(Codec):
    # Comparing the bits as integers finds both ends of the range, and never loses a NaN.
    extremes = ((I32, maximum), (U32, maximum), (U32, minimum))

    def measure(self, x: Vector, rotated: Vector) -> Sequence[Vector]:
        return [x, x, x, *[magnitude_bits(x)] * self.wire.keep_zeros]

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        most_positive, most_negative, least = (bits.view(I32) for bits in extremes[:3])
        hi = where(most_positive >= 0, most_positive, least).view(F32) + 0.0
        lo = where(most_negative < 0, most_negative, least).view(F32) + 0.0
        half = where(hi - lo == math.inf, constant(0.5, F32), 1.0)  # keeps the span finite
        span = hi * half - lo * half
        finite = maximum(magnitude_bits(hi), magnitude_bits(lo)) < INFINITY
        step, inverse = span / (255 * half), 255 / (span + TINY_RANGE)
        if self.wire.keep_zeros:  # `lo` moves down to a whole number of steps from zero
            aligned = (extremes[3] == 0) & (span < tables.INT8_ALIGNED_SPAN)
            wider = maximum(span / 254, tables.INT8_LEAST_STEP).view(I32) & tables.INT8_STEP_MASK
            step = where(aligned, wider.view(F32), step)
            inverse = where(aligned, 1 / step, inverse)
            lo = where(aligned, 0.0 - (0.5 - lo * inverse + 2.0**23 - 2.0**23) * step, lo)
        scale = step.view(U32).to(U64) | lo.view(U32).to(U64) << 32
        return Plan(finite, scale, [half, lo * half, inverse])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        half, start, inverse = factors
        # Adding 2**23 rounds to a whole number by RNE, and leaves it in the low bits.
        return ((x * half - start) * inverse + 2.0**23).view(U32).to(U8)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step, lo = scale.view(F32)[0], scale.view(F32)[1]
        size = maximum(magnitude_bits(step), magnitude_bits(lo))
        return _keep_finite(fma(codes.to(I32).to(F32), step, lo), _is_huge(size))


class Mx4(Codec):
    element: Float4
    scale: RoundedExponent

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        bits = amax.view(U32) + rounding_offset(self.scale.rounding, self.element.mbits)
        if self.scale.rounding == RoundingMode.stochastic:
            bits += noise(23 - self.element.mbits)
        # The largest element has exponent `ebits`. Byte 252 is the format's largest scale, 2**125.
        byte = minimum(maximum((bits >> 23).view(I32) - self.element.ebits, 0), 252)
        return Plan(amax < INFINITY, byte.to(U8), [_inverse_e8m0(byte)])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        scaled = x * factors[0]
        # No threshold has over two mantissa bits, so a float's top 11 bits settle its code: the
        # sign, and a key of 10 bits (0x3FF). The sign becomes the nibble's top bit (8).
        steps = [bits_of(t) >> 21 for t in self.element.thresholds]
        if self.element.stochastic_casting:
            index, signs = self._random_index(scaled, noise), _saturate(x.view(I32), I8)
        elif x.lanes >= 16 and has_feature("avx512bw"):
            # The thresholds span under 32 keys, so one table that starts just below them is enough.
            high, least = scaled.view(U16)[1::2], steps[0] - 1
            table = [sum(least + key >= step for step in steps) for key in range(32)]
            keys = minimum(maximum(high >> 5 & 0x3FF, least) - least, 31)
            return (lookup_words(table, keys) | high >> 12 & 8).to(U8)
        else:
            # Minus 512, the thresholds' keys fit a signed byte, and saturating keeps the order.
            leading = (scaled.view(I32) >> 21).to(I16)
            keys = _saturate((leading & 0x3FF) - 512, I8)
            index = constant(0, I8)
            for step in steps:
                index += (keys >= step - 512).to(I8)
            signs = _saturate(leading, I8)
        return (index | where(signs < 0, constant(8, I8), 0)).view(U8)

    def _random_index(self, scaled: Vector, noise: Noise) -> Vector:
        """Round stochastically, reading each float's bits as a fixed-point index of the magnitudes.

        Noise added to the fraction carries into the index with the right probability. Adding the
        least normal magnitude makes subnormals linear too; other values move up a binade to match.
        """
        mbits = self.element.mbits
        least_normal = self.element.magnitudes[1 << mbits]
        bits = magnitude_bits(scaled)
        subnormal = (bits.view(F32) + least_normal).view(I32)
        position = where(bits < bits_of(least_normal), subnormal, bits + (1 << 23))
        position += noise(23 - mbits).view(I32) - bits_of(least_normal)
        return minimum(position >> 23 - mbits, 7).to(I8)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        magnitudes = self.element.magnitudes
        unit = magnitudes[1]
        levels = [int(sign * magnitude / unit) for sign in (1, -1) for magnitude in magnitudes]
        step = _from_e8m0(scale)
        values = lookup(levels, codes).to(I32).to(F32) * (step * unit)
        return _keep_finite(values, _is_huge(step.view(I32)))


class Mxfp8(Codec):
    element: Float8

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        (amax,) = extremes
        # The largest element is 1.75 * 2**8. The sum carries if the mantissa exceeds 1.75.
        byte = maximum((amax.view(U32) + 0x1FFFFF >> 23).view(I32) - 8, 0)
        return Plan(amax < INFINITY, byte.to(U8), [_inverse_e8m0(byte)])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        return _to_minifloat(magnitude_bits(x * factors[0]), x, self.element)

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step = _from_e8m0(scale)
        values = _keep_finite(_from_minifloat(codes, self.element) * step, _is_huge(step.view(I32)))
        return where(codes.view(I8).to(I32) & 0x7F == 0x7F, math.nan, values)  # E4M3's NaN


def _butterflies(x: Vector) -> Vector:
    """The 32-point Walsh-Hadamard transform. `a + b * -1` is `a - b` to the bit."""
    for distance in (1, 2, 4, 8, 16):
        signs = constant([-1 if j & distance else 1 for j in range(32)], x.lane)
        partners = x[[j ^ distance for j in range(32)]]
        x = multiply_add(x, signs, partners) if x.lane == F32 else x * signs + partners
    return x


class Int4(Codec):
    element: Codebook
    rotation: Hadamard
    extremes = ((I32, maximum), (U32, maximum))

    def rotate(self, x: Vector) -> Vector:
        """Rotate a group. Dividing by 32 here keeps sums finite, and decoding need not divide."""
        y = _butterflies(x * constant([sign * 2**-5 for sign in self.rotation.signs], F32))
        return where(any_lane(x == 0), x, y) if self.wire.keep_zeros else y

    def measure(self, x: Vector, rotated: Vector) -> Sequence[Vector]:
        return [rotated, rotated, *[magnitude_bits(x)] * self.wire.keep_zeros]

    def plan(self, extremes: Sequence[Vector], noise: Noise) -> Plan:
        most_positive, most_negative = (bits.view(I32) for bits in extremes[:2])
        peak = where(most_positive >= most_negative & MAGNITUDE, most_positive, most_negative)
        visible = peak & MAGNITUDE >= bits_of(LEAST_PEAK)  # a smaller group is sent as zeros
        scale = narrow(peak.view(F32) * 2**-7, torch.bfloat16)  # the peak is 128 steps
        if self.wire.keep_zeros:  # an odd scale marks an unrotated group
            scale = scale & 0xFFFE | (extremes[2] == 0).to(U16)
        divisor = where(visible, widen(scale, torch.bfloat16), math.inf)  # Inf gives nibbles of 0
        return Plan(peak & MAGNITUDE < INFINITY, where(visible, scale, 0), [divisor])

    def quantize(self, x: Vector, factors: Sequence[Vector], noise: Noise) -> Vector:
        whole = _saturate(floor(x / factors[0]).to(I32), I8)
        # Each run of 16 integers but the lowest holds one threshold, so one comparison settles it.
        run = whole.view(U8) >> 4
        negative, positive = self.element.thresholds[:7], self.element.thresholds[7:]
        thresholds = [*positive, -128, *negative]  # by run, as unsigned bytes order them
        return run + (whole >= lookup(thresholds, run)).to(U8) & 15

    def dequantize(self, codes: Vector, scale: Vector) -> Vector:
        step = widen(scale.view(U16), torch.bfloat16)
        levels = lookup(self.element.levels, codes).to(I16)
        sums = _butterflies(levels) * constant(self.rotation.signs, I16)
        if self.wire.keep_zeros:
            sums = where(scale.view(U16) & 1 == 1, levels, sums)
        values = multiply_add(sums.to(I32).to(F32), step, 0.0)  # exact, and turns -0 into +0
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

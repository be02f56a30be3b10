"""Each format's arithmetic, to be read beside docs/wire-formats.md.

An encoder takes fp32 [groups, group_size] and returns uint8 codes (one per byte, however narrow)
and scale bytes; a decoder does the reverse. The caller packs, pads, and writes the NaN scale of
non-finite groups, so an encoder of a scaled format may return anything for such a group.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from qcomm.formats import FLOAT32_MAX, Format, RoundingMode, tables
from qcomm.formats.elements import Codebook, Companded, Float4
from qcomm.formats.rotations import Hadamard
from qcomm.formats.tables import LEAST_PEAK, TINY_RANGE
from qcomm.ref.noise import for_groups, for_values

Encoded = tuple[Tensor, Tensor]


def constant(value: float | Sequence[float], like: Tensor) -> Tensor:
    """Make an fp32 tensor. With a Python number as an operand, torch divides via a reciprocal."""
    return torch.tensor(value, dtype=torch.float32, device=like.device)


def _reinterpret(columns: Tensor, dtype: torch.dtype) -> Tensor:
    """View the bytes of each row as another dtype. They are copied first, to align them."""
    return columns.flatten().clone().view(dtype).view(len(columns), -1)


def _amax(x: Tensor) -> Tensor:
    return x.abs().amax(dim=1, keepdim=True)


def _count_reached(x: Tensor, thresholds: Sequence[float]) -> Tensor:
    return torch.bucketize(x.contiguous(), constant(thresholds, x), right=True)


def _keep_finite(x: Tensor, finite_scale: Tensor) -> Tensor:
    """Clamp overflow to FLT_MAX, unless the scale is at fault, as only another encoder's can be."""
    return x.clamp(-FLOAT32_MAX, FLOAT32_MAX).where(finite_scale, x)


def _powers_of_two(exponent: Tensor) -> Tensor:
    """2**exponent, exactly, for -127 to 127; NaN for 128, which is E8M0's byte 255."""
    table = constant([2.0**e for e in range(-127, 128)] + [float("nan")], exponent)
    return table[exponent.long() + 127]


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c with one rounding. The float64 sum is rounded to odd, to avoid double rounding."""
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    added = total - product  # Knuth's two-sum, which finds the sum's exact rounding error
    lost = (product - (total - added)) + (addend - added)
    move = (lost.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(move, total.nextafter(lost * torch.inf), total).float()


def _encode_cast(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    if fmt.clamp:
        x = x.clamp(-fmt.top, fmt.top)
    codes = _reinterpret(x.to(fmt.dtype), torch.uint8)
    return codes, codes[:, :0]


def _decode_cast(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    return _reinterpret(codes, fmt.dtype).float()


def _hfp8_magnitudes(fmt: Format, like: Tensor) -> Tensor:
    steps = 2 ** (7 - fmt.ebits)
    fields = [divmod(code, steps) for code in range(128)]
    return constant(
        [((e > 0) + m / steps) * 2.0 ** (max(e, 1) - fmt.bias) for e, m in fields], like
    )


def _to_hfp8(x: Tensor, fmt: Format) -> Tensor:
    magnitudes = _hfp8_magnitudes(fmt, x)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    limited = x.abs().where(x.abs() < fmt.top, fmt.top).contiguous()
    down = torch.bucketize(limited, midpoints)
    up = torch.bucketize(limited, midpoints, right=True)  # differs from `down` only on a tie
    return (torch.where(down % 2 == 0, down, up) + 128 * x.signbit()).byte()


def _from_hfp8(codes: Tensor, fmt: Format) -> Tensor:
    magnitudes = _hfp8_magnitudes(fmt, codes)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


def _encode_hfp8(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    codes = _to_hfp8(x, fmt)
    return codes, codes[:, :0]


def _decode_hfp8(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    return _from_hfp8(codes, fmt)


def _encode_fp8(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    scale = constant(fmt.top, x) / (TINY_RANGE + _amax(x).clamp(min=TINY_RANGE))
    scales = torch.cat([scale, torch.zeros_like(scale)], dim=1)
    return _to_hfp8(x * scale, fmt), _reinterpret(scales, torch.uint8)


def _decode_fp8(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    scale = _reinterpret(scales, torch.float32)[:, :1]
    return _keep_finite(_from_hfp8(codes, fmt) / scale, scale != 0)


def _encode_int8(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    lo = x.amin(dim=1, keepdim=True) + 0.0  # turns -0.0 into +0.0
    hi = x.amax(dim=1, keepdim=True) + 0.0
    half = torch.where((hi - lo).isinf(), constant(0.5, x), constant(1, x))
    span = hi * half - lo * half
    step, inverse = span / (255 * half), constant(255, x) / (span + TINY_RANGE)
    if fmt.keep_zeros:  # `lo` moves down to a whole number of steps from zero
        aligned = (x == 0).any(dim=1, keepdim=True) & (span < tables.INT8_ALIGNED_SPAN)
        wider = (span / constant(254, x)).clamp(min=tables.INT8_LEAST_STEP)
        wider = (wider.view(torch.int32) & tables.INT8_STEP_MASK).view(torch.float32)
        step, inverse = wider.where(aligned, step), (constant(1, x) / wider).where(aligned, inverse)
        lo = (0.0 - (0.5 - lo * inverse).round() * step).where(aligned, lo)
    codes = ((x * half - lo * half) * inverse).round().byte()
    return codes, _reinterpret(torch.cat([step, lo], dim=1), torch.uint8)


def _decode_int8(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    scale, lo = _reinterpret(scales, torch.float32).split(1, dim=1)
    return _keep_finite(_fma(codes, scale, lo), scale.isfinite() & lo.isfinite())


def _encode_mx4(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    element = cast(Float4, fmt.element)
    noise_bits = 23 - fmt.mbits  # the mantissa bits that fp32 has and an element lacks
    bits = _amax(x).view(torch.int32).long() + fmt.rounding_offset
    if seed is not None and fmt.rounding == RoundingMode.stochastic:
        bits += for_groups(seed, len(x), noise_bits)
    exponent = ((bits >> 23) - 127 - fmt.ebits).clamp(-127, 125)
    scaled = x.abs() * _powers_of_two(-exponent)
    if seed is not None and fmt.stochastic_casting:
        magnitudes = element.magnitudes
        below = _count_reached(scaled, magnitudes[1:-1])
        a, b = constant(magnitudes, x)[below], constant(magnitudes, x)[below + 1]
        chance = ((scaled - a) / (b - a) * 2**noise_bits).round()
        noise = for_values(seed, len(x), fmt.group_size, noise_bits)
        index = below + (chance + noise >= 2**noise_bits)
    else:
        index = _count_reached(scaled, element.thresholds)
    return (index + 8 * x.signbit()).byte(), (exponent + 127).byte()


def _decode_mx4(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    magnitudes = constant(cast(Float4, fmt.element).magnitudes, codes)
    values = torch.cat([magnitudes, 0.0 - magnitudes])[codes.long()]  # nibble 8 is +0.0
    return (values * _powers_of_two(scales.int() - 127)).clamp(-FLOAT32_MAX, FLOAT32_MAX)


def _encode_mxfp8(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    limits = _powers_of_two(torch.arange(-127, 127, device=x.device)) * fmt.top
    exponent = torch.bucketize(_amax(x), limits) - 127  # the least with amax <= top * 2**exponent
    codes = (x * _powers_of_two(-exponent)).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), (exponent + 127).byte()


def _decode_mxfp8(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    values = codes.view(torch.float8_e4m3fn).float()
    return (values * _powers_of_two(scales.int() - 127)).clamp(-FLOAT32_MAX, FLOAT32_MAX)


def _butterflies(x: Tensor) -> Tensor:
    """The unnormalised 32-point Walsh-Hadamard transform, in the order that the format fixes."""
    for distance in (1, 2, 4, 8, 16):
        low, high = x.reshape(-1, 2, distance).unbind(dim=1)
        x = torch.stack([low + high, low - high], dim=1)
    return x.view(-1, 32)


def _signs(fmt: Format, like: Tensor) -> Tensor:
    return constant(cast(Hadamard, fmt.rotation).signs, like)


def _encode_int4(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    y = _butterflies(x * _signs(fmt, x) * 2**-5)
    unrotated = (x == 0).any(dim=1, keepdim=True) & fmt.keep_zeros
    y = x.where(unrotated, y)
    lo, hi = y.amin(dim=1, keepdim=True), y.amax(dim=1, keepdim=True)
    peak = torch.where(hi >= -lo, hi, lo)
    scale = (peak * 2**-7).bfloat16()
    if fmt.keep_zeros:
        scale = (scale.view(torch.int16) & -2 | unrotated).view(torch.bfloat16)
    reached = _count_reached(y / scale.float(), cast(Codebook, fmt.element).thresholds)
    codes = ((reached + 9) % 16).byte()  # seven thresholds lie below zero, whose nibble is 0
    visible = peak.abs() >= LEAST_PEAK
    return codes.where(visible, 0), _reinterpret(scale, torch.uint8).where(visible, 0)


def _decode_int4(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    scale = _reinterpret(scales, torch.bfloat16).float()
    levels = constant(cast(Codebook, fmt.element).levels, codes)[codes.long()]
    unrotated = (scales[:, :1] & 1 == 1) & fmt.keep_zeros
    sums = levels.where(unrotated, _butterflies(levels) * _signs(fmt, codes))
    return _keep_finite(sums * scale + 0.0, scale.isfinite())


def _rot_steps(fields: Tensor, exponent: Tensor) -> Tensor:
    """Return each block's step. A field counts eighths of a binade down to 2**-8 of the group's
    largest step, and halves of a binade below that."""
    below = 127 - fields
    eighths = 8 * exponent + 7 - torch.maximum(below, 4 * below - 192)
    return (eighths.clamp(min=0).where(fields > 0, 0).int() << 20).view(torch.float32)


def _encode_rot(x: Tensor, fmt: Format, seed: Tensor | None) -> Encoded:
    element, middle = cast(Companded, fmt.element), 2 ** (fmt.code_bits - 1)
    y = _butterflies(x.view(-1, 32) * _signs(fmt, x) * 2**-5).view(-1, 8, 32)
    blocks = x.view(y.shape)
    blurred = (blocks == 0).any(dim=2) & (y.abs().amax(dim=2) >= LEAST_PEAK)
    unrotated = blurred.any(dim=1, keepdim=True) & fmt.keep_zeros
    y = blocks.where(unrotated[..., None], y)
    amax = y.abs().amax(dim=2)
    visible = amax >= LEAST_PEAK
    peak = constant(element.unrotated_peak, x).where(unrotated, constant(element.peak, x))
    wanted = (amax * (constant(1, x) / peak)).view(torch.int32).long()
    # Round the step to 3 mantissa bits: to nearest, or upwards in an unrotated group.
    eighths = (wanted + torch.where(unrotated, 2**20 - 1, 2**19) >> 20).where(visible, 0)
    exponent = eighths.amax(dim=1, keepdim=True) >> 3
    if fmt.keep_zeros:  # an even exponent marks an unrotated group
        exponent += (exponent & 1) == unrotated
    below = 8 * exponent + 7 - eighths
    fields = (127 - torch.minimum(below, (below >> 2) + 48)).clamp(min=0).where(visible, 0)

    t = y * (constant(1, x) / _rot_steps(fields, exponent))[..., None]
    thirds = t + t + t.clamp(-element.knee, element.knee)  # the position, in thirds of a cell
    cells = _fma(thirds, constant(1 / 3, x), middle + 0.5 * unrotated[..., None]).clamp(
        0, 2 * middle - 1
    )
    codes = cells.where(fields[..., None] > 0, 0).byte().flatten(1)
    places = torch.arange(0, 63, 7, device=x.device)
    scales = (torch.cat([fields, exponent], dim=1) << places).sum(dim=1, keepdim=True)
    return codes, _reinterpret(scales, torch.uint8)


def _decode_rot(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    knee, middle = cast(Companded, fmt.element).knee, 2 ** (fmt.code_bits - 1)
    fields = _reinterpret(scales, torch.int64) >> torch.arange(0, 56, 7, device=codes.device) & 127
    exponent = scales[:, 7:].long()
    unrotated = ((exponent & 1 == 0) & fmt.keep_zeros).repeat_interleave(8, dim=0)
    v = codes.reshape(-1, 32).float() - (middle - 0.5) - 0.5 * unrotated
    levels = 3 * v - v.clamp(-knee, knee)  # doubled, so that every sum is exact
    sums = levels.where(unrotated, _butterflies(levels) * _signs(fmt, codes))
    x = sums * (_rot_steps(fields, exponent).view(-1, 1) * 0.5) + 0.0
    return x.clamp(-FLOAT32_MAX, FLOAT32_MAX).view(codes.shape).where(exponent < 255, torch.nan)


class Codec(NamedTuple):
    encode: Callable[[Tensor, Format, Tensor | None], Encoded]
    decode: Callable[[Tensor, Tensor, Format], Tensor]


CODECS = {
    "cast": Codec(_encode_cast, _decode_cast),
    "hfp8": Codec(_encode_hfp8, _decode_hfp8),
    "fp8": Codec(_encode_fp8, _decode_fp8),
    "int8": Codec(_encode_int8, _decode_int8),
    "mx4": Codec(_encode_mx4, _decode_mx4),
    "mxfp8": Codec(_encode_mxfp8, _decode_mxfp8),
    "int4": Codec(_encode_int4, _decode_int4),
    "rot": Codec(_encode_rot, _decode_rot),
}

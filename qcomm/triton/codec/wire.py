"""A format as the kernels see it. They are compiled from this alone, so it is the cache's key."""

import functools
import math
from typing import NamedTuple

from qcomm.formats import Format, RoundingMode
from qcomm.formats.scales import Multiplier


class Wire(NamedTuple):
    """A format's records as plain constants, with a kernel's group and the payload's alignment.

    A format without scales has no groups of its own, so a kernel cuts it into any that suit.
    """

    codec: str
    group_size: int
    code_bits: int
    unit_values: int  # a unit is the fewest whole bytes that hold whole codes
    unit_bytes: int
    code_bytes: int
    scale_bytes: int
    group_bytes: int
    code_alignment: int  # divides the address of every group
    scale_alignment: int  # divides the address of every scale
    staged: bool  # whether `words.py` can move whole groups
    per_thread: int  # values of a group that a thread should hold, if Triton would give it fewer
    poison: int  # like every scale, its bytes as one little-endian integer
    pads_with_last: bool
    rotates: bool  # so that every value depends on all the codes of its block of 32
    flips: int
    dividing: bool  # decoding divides each value, and division's slow path needs registers
    dtype: str  # a name in triton.language
    clamp: bool
    ebits: int
    mbits: int
    bias: int
    top: float
    knee: int
    inverse_peak: float
    keep_zeros: bool
    inverse_unrotated_peak: float
    rounding_offset: int
    stochastic_scale: bool
    stochastic_casting: bool
    numbered: bool  # the seed is a number for each group


@functools.lru_cache(maxsize=1024)
def describe(fmt: Format, group_size: int, misalignment: int, numbered: bool = False) -> Wire:
    """`misalignment` is the low four bits of the payloads' addresses, or-ed together."""
    code_bytes = fmt.code_bytes * (group_size // fmt.group_size)
    scale_bytes = len(fmt.poison)
    group_bytes = code_bytes + scale_bytes
    # Each alignment is a kernel to compile, so there are three: the best, one word and one byte.
    best = math.gcd(group_bytes, 16)
    word = math.gcd(best, max(fmt.code_alignment, fmt.code_bits // 8))
    alignment = next(size for size in (best, word, 1) if misalignment % size == 0)
    rotates = fmt.rotation is not None
    # Staging takes two or more whole words of codes, and a scale that starts as its size needs.
    in_words = code_bytes % 4 == 0 and group_size * fmt.code_bits >= 64
    staged = scale_bytes > 0 and in_words and alignment >= min(scale_bytes, 4)
    # Every thread of a group works out its scale, and rotating across threads takes shuffles.
    per_thread = 16 if rotates else 8 if staged or (fmt.scale and alignment < 4) else 1
    return Wire(
        codec=fmt.codec,
        group_size=group_size,
        code_bits=fmt.code_bits,
        unit_values=max(8 // fmt.code_bits, 1),
        unit_bytes=max(fmt.code_bits // 8, 1),
        code_bytes=code_bytes,
        scale_bytes=scale_bytes,
        group_bytes=group_bytes,
        code_alignment=alignment,
        scale_alignment=math.gcd(alignment, code_bytes),
        staged=staged,
        per_thread=per_thread,
        poison=int.from_bytes(fmt.poison, "little", signed=scale_bytes == 8),
        pads_with_last=fmt.pads_with_last,
        rotates=rotates,
        flips=fmt.rotation.flips if fmt.rotation else 0,
        dividing=isinstance(fmt.scale, Multiplier),
        dtype=str(fmt.dtype).removeprefix("torch."),
        clamp=fmt.clamp,
        ebits=fmt.ebits,
        mbits=fmt.mbits,
        bias=fmt.bias,
        top=fmt.top,
        knee=getattr(fmt.element, "knee", 0),
        inverse_peak=1 / getattr(fmt.element, "peak", 1),
        keep_zeros=fmt.keep_zeros,
        inverse_unrotated_peak=1 / getattr(fmt.element, "unrotated_peak", 1),
        rounding_offset=fmt.rounding_offset,
        stochastic_scale=fmt.rounding == RoundingMode.stochastic,
        stochastic_casting=fmt.stochastic_casting,
        numbered=numbered and fmt.is_stochastic,
    )

"""A format as compile-time constants. Kernels see nothing else of it, so this keys their cache."""

import functools
import math
from typing import NamedTuple

from qcomm.formats import Format, RoundingMode
from qcomm.formats.scales import Multiplier


class Wire(NamedTuple):
    """A `Format` flattened to constants, plus the kernel's group size and the payload's alignment.

    A format without scales has no groups, so the launcher picks a convenient `group_size` for it.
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
    staged: bool  # whether `words.py` can move whole groups in aligned 128-bit accesses
    per_thread: int  # the least number of a group's values that one thread should hold
    poison: int  # the scale bytes of a group with NaN or Inf, as a little-endian integer
    pads_with_last: bool
    rotates: bool  # if so, each decoded value depends on all 32 codes of its block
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
    numbered: bool  # `seed` holds one counter per group instead of a single key


@functools.lru_cache(maxsize=1024)
def describe(fmt: Format, group_size: int, misalignment: int, numbered: bool = False) -> Wire:
    """Build a `Wire`. `misalignment` is the bitwise OR of the payloads' addresses, modulo 16."""
    code_bytes = fmt.code_bytes * (group_size // fmt.group_size)
    scale_bytes = len(fmt.poison)
    group_bytes = code_bytes + scale_bytes
    # Each alignment compiles its own kernel, so allow only three: the best, one word and one byte.
    best = math.gcd(group_bytes, 16)
    word = math.gcd(best, max(fmt.code_alignment, fmt.code_bits // 8))
    alignment = next(size for size in (best, word, 1) if misalignment % size == 0)
    rotates = fmt.rotation is not None
    # `words.py` needs at least two whole 32-bit words of codes, and an aligned scale.
    in_words = code_bytes % 4 == 0 and group_size * fmt.code_bits >= 64
    staged = scale_bytes > 0 and in_words and alignment >= min(scale_bytes, 4)
    # Few threads per group: each one recomputes the scale, and rotating across them needs shuffles.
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

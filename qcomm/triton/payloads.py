"""Load and store the codes and scales of a payload, at any byte alignment.

A tile holds LANES values of each group, from position `base`. `group` is a column of int64 group
numbers, and `count` a column of how many values each holds: none, past the payload's end.
"""

import triton
import triton.language as tl


@triton.jit
def load_groups(payload, group, count, base, LANES: tl.constexpr, F: tl.constexpr):
    """The codes of a tile, and its column of scales."""
    start = payload + group * F.group_bytes
    at, mask = _code_units(start, count, base, LANES, F)
    codes = _load(at, mask, (F.code_bits + 7) // 8, F.code_alignment)
    if F.code_bits == 4:
        codes = tl.interleave(codes, codes >> 4)
    return codes, _load_scales(start, count > 0, F)


@triton.jit
def load_values(payload, index, mask, F: tl.constexpr):
    """The code and the scale of each value in a tile of any indices."""
    group = index.to(tl.uint64) // F.group_size
    lane = (index - group.to(tl.int64) * F.group_size).to(tl.int32)
    start = payload + group.to(tl.int64) * F.group_bytes
    if F.code_bits == 4:
        codes = _load(start + (lane >> 1), mask, 1, 1) >> ((lane & 1) * 4)
    else:
        codes = _load(start + lane * (F.code_bits // 8), mask, F.code_bits // 8, F.code_alignment)
    return codes, _load_scales(start, mask, F)


@triton.jit
def store_codes(payload, group, count, base, codes, F: tl.constexpr):
    LANES: tl.constexpr = codes.shape[1]
    if F.code_bits == 4:
        low, high = tl.split(tl.reshape(codes, (codes.shape[0], LANES // 2, 2)))
        codes = (low & 15) | (high << 4)
    at, mask = _code_units(payload + group * F.group_bytes, count, base, LANES, F)
    _store(at, codes, mask, (F.code_bits + 7) // 8, F.code_alignment)


@triton.jit
def store_scales(payload, group, count, scales, F: tl.constexpr):
    at = payload + group * F.group_bytes + F.code_bytes
    _store(at, scales, count > 0, F.scale_bytes, F.scale_alignment)


@triton.jit
def _load_scales(start, mask, F: tl.constexpr):
    scales = 0
    if F.scale_bytes > 0:
        scales = _load(start + F.code_bytes, mask, F.scale_bytes, F.scale_alignment)
    return scales


@triton.jit
def _code_units(start, count, base, LANES: tl.constexpr, F: tl.constexpr):
    """Pointers to a tile's codes, or pairs of 4-bit codes, and which of them exist."""
    SIZE: tl.constexpr = (F.code_bits + 7) // 8
    ALIGNMENT: tl.constexpr = F.code_alignment
    SHARING: tl.constexpr = 2 if F.code_bits == 4 else 1
    unit = base // SHARING + tl.arange(0, LANES // SHARING)[None, :]
    if F.scale_bytes > 0:
        mask = (count > 0) & (unit < F.code_bytes // SIZE)
    else:
        mask = unit < count
    if F.code_alignment >= SIZE:
        at = tl.multiple_of(start.to(tl.pointer_type(_unsigned(SIZE))) + unit, (SIZE, ALIGNMENT))
    else:
        at = start + unit * SIZE
    return at, mask


@triton.constexpr_function
def _unsigned(size):
    return getattr(tl, f"uint{8 * size}")


@triton.jit
def _load(at, mask, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Little-endian integers of SIZE bytes, in pieces as wide as their alignment allows."""
    PIECE: tl.constexpr = min(SIZE, ALIGNMENT)
    integer: tl.constexpr = tl.int64 if SIZE == 8 else tl.int32
    at = at.to(tl.pointer_type(_unsigned(PIECE)))
    value = tl.load(at, mask).to(integer)
    for piece in tl.static_range(1, SIZE // PIECE):
        value |= tl.load(at + piece, mask).to(integer) << (8 * PIECE * piece)
    return value


@triton.jit
def _store(at, value, mask, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr):
    """The low SIZE bytes of each integer, likewise."""
    PIECE: tl.constexpr = min(SIZE, ALIGNMENT)
    at = at.to(tl.pointer_type(_unsigned(PIECE)))
    for piece in tl.static_range(SIZE // PIECE):
        tl.store(at + piece, (value >> (8 * PIECE * piece)).to(_unsigned(PIECE)), mask)

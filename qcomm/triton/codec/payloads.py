"""Load and store the codes and scales of a payload, at any byte alignment.

`start` holds [groups, 1] pointers, and `bounds` says which groups exist and how many values each
holds. A tile covers LANES values of each group, from lane `base` on. `F` is a `wire.Wire`.
"""

import triton
import triton.language as tl

from qcomm.triton.codec.strides import Bounds


@triton.jit
def find_groups(
    payload: tl.tensor, first: tl.tensor, F: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Return [GROUPS, 1] pointers to the groups that start at the int64 index `first`."""
    ALIGNMENT: tl.constexpr = F.code_alignment
    start = payload + first * F.group_bytes + tl.arange(0, GROUPS)[:, None] * F.group_bytes
    return tl.multiple_of(start, (ALIGNMENT, ALIGNMENT))


@triton.jit
def load_groups(
    start: tl.tensor, bounds: "Bounds", base: tl.tensor, LANES: tl.constexpr, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Load a tile's codes and its [groups, 1] scales."""
    tl.static_assert(F.unit_values <= 2, "only 4-bit codes share a byte")
    UNITS: tl.constexpr = LANES // F.unit_values
    # Triton gives a thread one load's worth of values, so RUN loads give it `per_thread` of them.
    RUN: tl.constexpr = max(min(F.per_thread, LANES // 2) // F.unit_values, 1)
    unit = base // F.unit_values + RUN * tl.arange(0, UNITS // RUN)[None, :]
    codes = _load_run(start, bounds, unit, RUN, 1, F)
    if F.unit_values == 2:
        codes = tl.interleave(codes, codes >> 4)
    return codes, _load_scales(start, bounds.exists, F)


@triton.jit
def load_values(
    payload: tl.tensor, index: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Load the code and the scale of each value, for arbitrary flat indices `index`."""
    group = (index.to(tl.uint64) // F.group_size).to(tl.int64)
    lane = (index - group * F.group_size).to(tl.int32)
    start = payload + group * F.group_bytes
    codes = load_integers(
        start + lane // F.unit_values * F.unit_bytes, mask, F.unit_bytes, F.code_alignment
    )
    if F.unit_values == 2:
        codes >>= (lane & 1) * 4
    return codes, _load_scales(start, mask, F)


@triton.jit
def store_codes(
    start: tl.tensor, bounds: "Bounds", base: tl.tensor, codes: tl.tensor, F: tl.constexpr
) -> None:
    tl.static_assert(F.unit_values <= 2, "only 4-bit codes share a byte")
    UNITS: tl.constexpr = codes.shape[1] // F.unit_values
    if F.unit_values == 2:
        low, high = tl.split(tl.reshape(codes, (codes.shape[0], UNITS, 2)))
        codes = (low & 15) | (high << 4)
    at, mask = _find_units(start, bounds, base // F.unit_values + tl.arange(0, UNITS)[None, :], F)
    store_integers(at, codes, mask, F.unit_bytes, F.code_alignment)


@triton.jit
def store_scales(start: tl.tensor, bounds: "Bounds", scales: tl.tensor, F: tl.constexpr) -> None:
    store_integers(start + F.code_bytes, scales, bounds.exists, F.scale_bytes, F.scale_alignment)


@triton.jit
def _load_scales(start: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tensor:
    scales = 0
    if F.scale_bytes > 0:
        scales = load_integers(start + F.code_bytes, mask, F.scale_bytes, F.scale_alignment)
    return scales


@triton.jit
def _load_run(
    start: tl.tensor,
    bounds: "Bounds",
    unit: tl.tensor,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Load RUN units, STEP apart, starting at each `unit`, with a separate load for each."""
    if RUN == 1:
        at, mask = _find_units(start, bounds, unit, F)
        codes = load_integers(at, mask, F.unit_bytes, F.code_alignment)
    else:
        even = _load_run(start, bounds, unit, RUN // 2, 2 * STEP, F)
        codes = tl.interleave(even, _load_run(start, bounds, unit + STEP, RUN // 2, 2 * STEP, F))
    return codes


@triton.jit
def _find_units(
    start: tl.tensor, bounds: "Bounds", unit: tl.tensor, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Return pointers to units of codes, and their mask. A scaled group is always stored whole."""
    SIZE: tl.constexpr = F.unit_bytes
    mask = bounds.exists & (unit < (F.code_bytes // SIZE if F.scale_bytes > 0 else bounds.length))
    if F.code_alignment >= SIZE:  # a typed pointer lets Triton vectorize adjacent units
        at = start.to(tl.pointer_type(unsigned(SIZE))) + unit
    else:
        at = start + unit * SIZE
    return at, mask


@triton.constexpr_function
def unsigned(size: int) -> tl.dtype:
    return getattr(tl, f"uint{8 * size}")


@triton.jit
def load_integers(
    at: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Load little-endian integers of SIZE bytes, in pieces as wide as ALIGNMENT allows."""
    PIECE: tl.constexpr = min(SIZE, ALIGNMENT)
    integer: tl.constexpr = tl.int64 if SIZE == 8 else tl.int32
    at = at.to(tl.pointer_type(unsigned(PIECE)))
    value = tl.load(at, mask).to(integer)
    for piece in tl.static_range(1, SIZE // PIECE):
        value |= tl.load(at + piece, mask).to(integer) << (8 * PIECE * piece)
    return value


@triton.jit
def store_integers(
    at: tl.tensor, value: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> None:
    """Store the low SIZE bytes of each integer, in pieces as wide as ALIGNMENT allows."""
    PIECE: tl.constexpr = min(SIZE, ALIGNMENT)
    at = at.to(tl.pointer_type(unsigned(PIECE)))
    for piece in tl.static_range(SIZE // PIECE):
        tl.store(at + piece, (value >> (8 * PIECE * piece)).to(unsigned(PIECE)), mask)

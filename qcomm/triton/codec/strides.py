"""Load and store a tensor's values by their row-major indices, whatever its shape and strides.

Value i lies at `i * step + sum(i // period * jump)`. There is one (period, jump) pair, or *wrap*,
for each dimension that cannot be merged with the next inner one. A contiguous tensor has none. A
GPU has no integer division instruction, so each period is passed as a reciprocal: see `divider`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

Wraps = tuple[int, ...]  # divider, jump, divider, jump, ...


class Strided(NamedTuple):
    """A tensor and its layout. Launchers unpack this into kernel arguments."""

    tensor: Any  # or None
    step: Any
    between: Wraps  # wraps that fall on group boundaries, computed once per group
    within: Wraps  # wraps that may fall inside a group, computed per value


class Firsts(NamedTuple):
    """The index of each group's first value, as origin + offset, so accesses share a base."""

    origin: tl.tensor  # a scalar
    offset: tl.tensor  # [groups, 1]


class Bounds(NamedTuple):
    """The mask of a tile's loads and stores."""

    exists: tl.tensor  # [groups, 1]: whether each group is in bounds
    length: tl.tensor  # values per group, without padding: [groups, 1], or one scalar for all


def divider(divisor: int) -> int:
    """Return the 64-bit fixed-point reciprocal that `divide` takes. Its low byte holds the shift.

    Its relative excess is under 2**-54, so quotients are exact for dividends below 2**54.
    It is always odd and above 2**63, so Triton compiles one kernel for all divisors.
    """
    shift = (divisor - 1).bit_length()
    # 56 bits of reciprocal, rounded up; then 7 bits that hold the shift, and a 1.
    return (2 ** (55 + shift) // divisor + 1 << 8) + 2 * shift + 1


@triton.jit
def divide(index: tl.tensor, divider: tl.tensor) -> tl.tensor:
    """index // divisor. The divider is 2**(63 + shift) / divisor, so the index is doubled."""
    quotient = tl.umulhi((2 * index).to(tl.uint64), divider) >> ((divider >> 1) & 63)
    return quotient.to(tl.int64)


def strided(tensor: Tensor | None, run: int) -> Strided:
    """Describe a tensor's layout. No group may straddle a multiple of `run`."""
    if tensor is None or tensor.is_contiguous():
        return Strided(tensor, 1, (), ())
    dims = [
        (size, stride)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1
    ]
    period, step = dims.pop()
    reach = period * step
    between: list[int] = []
    within: list[int] = []
    for size, stride in reversed(dims):
        if stride != reach:
            (within if period % run else between).extend((divider(period), stride - reach))
        period, reach = period * size, size * stride
    return Strided(tensor, step, tuple(between), tuple(within))


@triton.jit
def load_tile(
    strided: "Strided",
    firsts: "Firsts",
    bounds: "Bounds",
    base: tl.tensor,
    LANES: tl.constexpr,
    PER_THREAD: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Load values `base` to `base + LANES` of the groups that start at `firsts`."""
    PARTS: tl.constexpr = _parts(strided.tensor.dtype.element_ty, LANES, PER_THREAD)
    WIDTH: tl.constexpr = (32 if IN_BLOCKS else LANES) // PARTS
    return _load(strided, firsts, bounds, base + _first_part(LANES, PARTS, WIDTH), PARTS, WIDTH)


@triton.jit
def store_tile(
    strided: "Strided",
    firsts: "Firsts",
    bounds: "Bounds",
    base: tl.tensor,
    x: tl.tensor,
    PER_THREAD: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
) -> None:
    LANES: tl.constexpr = x.shape[1]
    PARTS: tl.constexpr = _parts(strided.tensor.dtype.element_ty, LANES, PER_THREAD)
    WIDTH: tl.constexpr = (32 if IN_BLOCKS else LANES) // PARTS
    _store(strided, firsts, bounds, base + _first_part(LANES, PARTS, WIDTH), x, PARTS, WIDTH)


@triton.constexpr_function
def _parts(dtype: tl.dtype, lanes: int, per_thread: int) -> int:
    """Return how many separate accesses give each thread `per_thread` values of a row.

    Triton gives a thread 128 bits per access, so a row (with IN_BLOCKS, each block of 32) is cut
    into parts of WIDTH values. Triton 3.6 would spread an extra axis of parts over the threads.
    """
    return max(min(per_thread, lanes // 2) * dtype.primitive_bitwidth // 128, 1)


@triton.jit
def _first_part(LANES: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, LANES // PARTS)[None, :]
    if PARTS > 1 and WIDTH * PARTS < LANES:
        lane = lane // WIDTH * (WIDTH * PARTS) + lane % WIDTH
    return lane


@triton.jit
def _load(
    strided: "Strided",
    firsts: "Firsts",
    bounds: "Bounds",
    lane: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load PARTS parts of WIDTH values, starting at `lane`, and join them in order."""
    if PARTS == 1:
        at, mask = _address(strided, firsts, bounds, lane)
        x = tl.load(at, mask)
    else:
        low = _load(strided, firsts, bounds, lane, PARTS // 2, WIDTH)
        high = _load(strided, firsts, bounds, lane + PARTS // 2 * WIDTH, PARTS // 2, WIDTH)
        both = tl.reshape(
            tl.join(low, high), (2 * low.numel // (PARTS * WIDTH), PARTS // 2 * WIDTH, 2)
        )
        x = tl.reshape(tl.permute(both, (0, 2, 1)), (low.shape[0], 2 * low.shape[1]))
    return x


@triton.jit
def _store(
    strided: "Strided",
    firsts: "Firsts",
    bounds: "Bounds",
    lane: tl.tensor,
    x: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if PARTS == 1:
        at, mask = _address(strided, firsts, bounds, lane)
        tl.store(at, x, mask)
    else:
        both = tl.reshape(x, (x.numel // (PARTS * WIDTH), 2, PARTS // 2 * WIDTH))
        low, high = tl.split(
            tl.reshape(tl.permute(both, (0, 2, 1)), (x.shape[0], x.shape[1] // 2, 2))
        )
        _store(strided, firsts, bounds, lane, low, PARTS // 2, WIDTH)
        _store(strided, firsts, bounds, lane + PARTS // 2 * WIDTH, high, PARTS // 2, WIDTH)


@triton.jit
def _address(
    strided: "Strided", firsts: "Firsts", bounds: "Bounds", lane: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """Return pointers to these lanes of each group, and their mask."""
    tensor, step, between, within = strided
    first = firsts.origin + firsts.offset
    at = tensor + firsts.origin * step + firsts.offset * step
    for wrap in tl.static_range(0, len(between), 2):
        at += divide(first, between[wrap]) * between[wrap + 1]
    at += lane.to(tl.int64) * step
    for wrap in tl.static_range(0, len(within), 2):
        at += divide(first + lane, within[wrap]) * within[wrap + 1]
    return at, bounds.exists & (lane < bounds.length)

"""Load and store a tensor's values by their row-major indices, whatever its shape and strides.

Value i lies at `i * step + sum(i // period * jump)`, with a period and a jump for each dimension
that does not carry on where the one inside it ends. A contiguous tensor has none. A GPU has no
instruction to divide integers, so each period travels as a `divider`.
"""

import triton
import triton.language as tl
from torch import Tensor

Wraps = tuple[int, ...]  # divider, jump, divider, jump, ...
View = tuple[tl.tensor, tl.tensor, Wraps, Wraps]  # a tensor, and then its `layout`
Bounds = tuple[tl.tensor, tl.tensor]  # which of a tile's groups exist, and each one's values


def divider(divisor: int) -> int:
    """What `divide` needs: a 64-bit reciprocal, whose low byte holds its exponent.

    It is too large by under 2**-54 of itself, so quotients are exact for dividends below 2**54.
    It is always odd and above 2**63, so Triton compiles one kernel for all divisors.
    """
    shift = (divisor - 1).bit_length()
    return (2 ** (55 + shift) // divisor + 1 << 8) + 2 * shift + 1


@triton.jit
def divide(index: tl.tensor, divider: tl.tensor) -> tl.tensor:
    quotient = tl.umulhi((2 * index).to(tl.uint64), divider) >> ((divider >> 1) & 63)
    return quotient.to(tl.int64)


def layout(tensor: Tensor | None, run: int) -> tuple[int, Wraps, Wraps]:
    """The step, the wraps that fall between groups, and those that may fall within one.

    No group straddles a multiple of `run`. The first kind of wrap is worked out once for each
    group, and the second for each value.
    """
    if tensor is None or tensor.is_contiguous():
        return 1, (), ()
    dims = [dim for dim in zip(tensor.shape, tensor.stride(), strict=True) if dim[0] > 1]
    period, step = dims.pop()
    reach = period * step
    between: list[int] = []
    within: list[int] = []
    for size, stride in reversed(dims):
        if stride != reach:
            (within if period % run else between).extend((divider(period), stride - reach))
        period, reach = period * size, size * stride
    return step, tuple(between), tuple(within)


@triton.jit
def load_tile(
    view: "View",
    first: tl.tensor,
    bounds: "Bounds",
    base: tl.tensor,
    LANES: tl.constexpr,
    SHARE: tl.constexpr,
) -> tl.tensor:
    """Values `base` to `base + LANES` of the groups that start at the indices `first`."""
    at, mask = _address(view, first, bounds, base, LANES, SHARE)
    x = tl.load(at, mask)
    if len(at.shape) == 3:
        x = tl.reshape(tl.permute(x, (1, 0, 2)), (first.shape[0], LANES))
    return x


@triton.jit
def store_tile(
    view: "View",
    first: tl.tensor,
    bounds: "Bounds",
    base: tl.tensor,
    x: tl.tensor,
    SHARE: tl.constexpr,
) -> None:
    at, mask = _address(view, first, bounds, base, x.shape[1], SHARE)
    if len(at.shape) == 3:
        x = tl.permute(tl.reshape(x, (x.shape[0], at.shape[0], at.shape[2])), (1, 0, 2))
    tl.store(at, x, mask)


@triton.jit
def _address(
    view: "View",
    first: tl.tensor,
    bounds: "Bounds",
    base: tl.tensor,
    LANES: tl.constexpr,
    SHARE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """A tile's pointers and mask.

    Triton gives a thread 128 bits of each row. To give it SHARE values, the rows are cut into
    parts, which go along a new first axis.
    """
    tensor, step, between, within = view
    BITS: tl.constexpr = min(SHARE, LANES // 2) * tensor.dtype.element_ty.primitive_bitwidth
    PARTS: tl.constexpr = max(BITS // 128, 1)
    lane = base + tl.arange(0, LANES // PARTS)[None, :]
    if PARTS > 1:
        lane = lane[None, :, :] + tl.arange(0, PARTS)[:, None, None] * (LANES // PARTS)

    at = tensor + first * step
    for wrap in tl.static_range(0, len(between), 2):
        at += divide(first, between[wrap]) * between[wrap + 1]
    at += lane.to(tl.int64) * step
    for wrap in tl.static_range(0, len(within), 2):
        at += divide(first + lane, within[wrap]) * within[wrap + 1]
    exists, count = bounds
    return at, exists & (lane < count)

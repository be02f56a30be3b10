"""Find a tensor's values from their row-major indices, whatever its shape and strides.

Value i lies at `i * step + sum(i // period * jump)`, with a period and a jump for each dimension
that does not carry on where the one inside it ends. A contiguous tensor has none. A GPU has no
instruction to divide integers, so each period travels as a `divider`.
"""

import triton
import triton.language as tl
from torch import Tensor

Wraps = tuple[int, ...] | None  # divider, jump, divider, jump, ...


def divider(divisor: int) -> int:
    """What `divide` needs: a 64-bit reciprocal, whose low byte holds its exponent.

    It is too large by under 2**-54 of itself, so quotients are exact for dividends below 2**54.
    It is always odd and above 2**63, so Triton compiles one kernel for all divisors.
    """
    shift = (divisor - 1).bit_length()
    return (2 ** (55 + shift) // divisor + 1 << 8) + 2 * shift + 1


@triton.jit
def divide(index, divider):
    quotient = tl.umulhi((2 * index).to(tl.uint64), divider) >> ((divider >> 1) & 63)
    return quotient.to(tl.int64)


def layout(tensor: Tensor | None, run: int) -> tuple[int | None, Wraps, Wraps]:
    """The step, the wraps that no group straddles, and the rest. None straddles a multiple of `run`.

    The first kind is worked out once for each group, and the second for each value.
    """
    if tensor is None or tensor.is_contiguous():
        return 1, None, None
    dims = [dim for dim in zip(tensor.shape, tensor.stride(), strict=True) if dim[0] > 1]
    period, step = dims.pop()
    reach = period * step
    between: list[int] = []
    within: list[int] = []
    for size, stride in reversed(dims):
        if stride != reach:
            (within if period % run else between).extend((divider(period), stride - reach))
        period, reach = period * size, size * stride
    return step, tuple(between) or None, tuple(within) or None


@triton.jit
def pointers(view, first, lane):
    """Pointers to the values `first + lane` of `view`, which is a tensor and then its `layout`."""
    tensor, step, between, within = view
    at = tensor + first * step
    if between is not None:
        for wrap in tl.static_range(0, len(between), 2):
            at += divide(first, between[wrap]) * between[wrap + 1]
    at += lane.to(tl.int64) * step
    if within is not None:
        for wrap in tl.static_range(0, len(within), 2):
            at += divide(first + lane, within[wrap]) * within[wrap + 1]
    return at

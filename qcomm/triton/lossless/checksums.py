"""The kernel that sums a mix of each 8 bytes of a row with their position, modulo 2**64."""

import triton
import triton.language as tl

from qcomm.formats.lossless import MULTIPLIER, POSITION_STEP

_MULTIPLIER, _POSITION_STEP = tl.constexpr(MULTIPLIER), tl.constexpr(POSITION_STEP)


@triton.jit(do_not_specialize=range(5))
def checksum_kernel(
    first: tl.int32,
    length: tl.int64,
    rows: tl.tensor,
    row_stride: tl.int64,
    sums: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """Add WORDS words of one row to its sum. Integers add up to the same in any order."""
    number, per_row = first + tl.program_id(0), tl.cdiv(length, WORDS).to(tl.int32)
    row, offset = (number // per_row).to(tl.int64), (number % per_row).to(tl.int64) * WORDS
    start, count = (
        rows + (row * row_stride + offset),
        tl.minimum(length - offset, WORDS).to(tl.int32),
    )
    index = tl.arange(0, WORDS // 4)
    if (start.to(tl.int64) & 15 == 0) & (count == WORDS):
        units = tl.load(tl.multiple_of(start.to(tl.pointer_type(tl.uint64)), 16) + index)
        total = tl.sum(_mix(units, offset))
    else:
        word = tl.arange(0, WORDS)
        units = tl.load(start + word, word < count, 0).to(tl.uint16)
        units = _widen(_widen(units, tl.uint32), tl.uint64)
        total = tl.sum(tl.where(4 * index < count, _mix(units, offset), 0))
    tl.atomic_add(sums + row, total.to(tl.int64), sem="relaxed")


@triton.jit
def _widen(parts: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Join neighbours into numbers of `dtype`, which is twice as wide."""
    low, high = tl.split(tl.reshape(parts, (parts.numel // 2, 2)))
    return high.to(dtype) << parts.dtype.primitive_bitwidth | low


@triton.jit
def _mix(units: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Mix units of 8 bytes, of which the first starts `offset` words into its row."""
    position = (offset >> 2).to(tl.uint64) + tl.arange(1, units.numel + 1).to(tl.uint64)
    units += position * _POSITION_STEP
    for _ in tl.static_range(2):
        units = (units ^ units >> 32) * _MULTIPLIER
    return units ^ units >> 32

"""Small numbers, one for each word of a group, held as a plane of masks for each binary digit.

Comparing such numbers takes a few logical operations for hundreds of words at once. They become
masks, and numbers again, in *steps* of `mask_lanes()` words.
"""

from collections.abc import Sequence

from qcomm.cpu.lossless.masks import BLOCKS
from qcomm.cpu.simd.bits import as_lanes, mask_lanes
from qcomm.cpu.simd.flow import Pointer, stack
from qcomm.cpu.simd.vector import I8, U8, U16, U64, Lane, Operand, Vector, constant, where


class Digits:
    """`count` planes, whose starts are `blocks` masks apart. They have room for one more."""

    def __init__(self, count: int, blocks: Operand = BLOCKS) -> None:
        self._masks, self._blocks = stack(U64, (count + 1) * BLOCKS), blocks

    def __getitem__(self, digit: int) -> Pointer:
        return self._masks + digit * self._blocks

    def store(self, step: Vector, numbers: Vector, digits: range) -> None:
        """Store up to 8 digits of a step's numbers."""
        lane, of_byte = Lane("u", mask_lanes()), (numbers >> digits.start).to(I8)
        for place, digit in enumerate(digits):
            self[digit].view(lane).store(step, (of_byte << 7 - place < 0).view(lane))

    def load(self, step: Vector, digits: range) -> Vector:
        """Return a step's numbers, with only up to 8 of their digits."""
        lane, of_byte = Lane("u", mask_lanes()), constant([0] * mask_lanes(), U8)
        for place, digit in enumerate(digits):
            is_set = as_lanes(self[digit].view(lane).load(step))
            of_byte |= where(is_set, constant(2**place, U8), 0)
        return of_byte.to(U16) << digits.start

    def masks(self, block: Vector, count: int, digits: range) -> list[Vector]:
        return [self[digit].load(block, count) for digit in digits]


def exceed(digits: Sequence[Vector], limit: int) -> Vector:
    """Return masks of the numbers that are over `limit`. The lowest digit comes first."""
    is_over = constant([0] * digits[0].lanes, U64)
    for place, digit in enumerate(digits):
        is_over = digit & is_over if limit >> place & 1 else digit | is_over
    return is_over

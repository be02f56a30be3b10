"""Small numbers, one for each word of a group, held as masks of their binary digits.

Comparing such numbers takes a few logical operations for hundreds of words at once.
"""

from collections.abc import Iterable, Sequence

from qcomm.cpu.lossless.masks import BLOCKS
from qcomm.cpu.simd.bits import as_lanes
from qcomm.cpu.simd.flow import stack
from qcomm.cpu.simd.vector import I8, U8, U16, U64, Lane, Vector, constant, where


class Digits:
    def __init__(self, count: int) -> None:
        self._masks = stack(U64, count * BLOCKS)

    def store(self, step: Vector, numbers: Vector, digits: range) -> None:
        """Store up to 8 digits of `mask_lanes()` numbers, for the words from `first` on."""
        lane, of_byte = Lane("u", numbers.lanes), (numbers >> digits.start).to(I8)
        for shift, digit in enumerate(digits):
            masks = (self._masks + digit * BLOCKS).view(lane)
            masks.store(step, (of_byte << 7 - shift < 0).view(lane))

    def load(self, block: Vector, lanes: int, digits: Iterable[int]) -> list[Vector]:
        return [self._masks.load(digit * BLOCKS + block, lanes) for digit in digits]


def exceed(digits: Sequence[Vector], limit: int) -> Vector:
    """Return masks of the numbers that are over `limit`. The lowest digit comes first."""
    is_over = constant([0] * digits[0].lanes, U64)
    for place, digit in enumerate(digits):
        is_over = digit & is_over if limit >> place & 1 else digit | is_over
    return is_over


def numbers_of(digits: Sequence[Vector]) -> Vector:
    """Return a number for each bit of a mask, given the masks of up to 8 digits."""
    numbers = constant([0] * digits[0].lane.bits, U8)
    for place, mask in enumerate(digits):
        numbers |= where(as_lanes(mask), constant(2**place, U8), 0)
    return numbers.to(U16)

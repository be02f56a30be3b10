"""The constants of the lossless code. docs/wire-formats.md specifies it."""

from typing import NamedTuple

import torch

from qcomm.formats.format import round_up

GROUP = 1024  # words
ESCAPE = 8  # a quotient this large is not coded, and the word is sent whole
SPANS = (64, 16, 4, 1)  # the levels of a sparse group's bitmap, in words
WEIGHT_BITS = 12  # a word this many binades under its group's largest still counts in the scale

# A group's entry in the table. The entry of an unchanged group is 0.
SIZE = 0x3FF  # the length of the group's body, in int32
SPARSE = 1 << 10  # only the words that differ from the base are coded
FRESH = 1 << 11  # words are coded by their own exponents, and not by their distance from the base
SCALE_SHIFT, SCALE = 12, 0xFFF  # an exponent, from which the decoder works out each word's width

# The checksum adds up a mix of each 8 bytes with their position.
POSITION_STEP = 0x9E3779B97F4A7C15
MULTIPLIER = 0xD6E8FEB86659FD93


class Words(NamedTuple):
    """How a dtype's values are cut into the 16-bit words that are coded."""

    per_value: int  # 1, 2 or 4. The words of each significance form groups of their own
    mantissa_bits: int  # below the exponent in a value's top word; `INTEGER` if there is none

    def mantissa_of(self, place: int) -> int:
        """Return the mantissa bits of a value's word `place`, counted from the lowest."""
        return self.mantissa_bits if place == self.per_value - 1 else INTEGER

    def groups(self, words: int) -> int:
        return round_up(words, GROUP * self.per_value) // GROUP

    def most(self, words: int) -> int:
        """Return the length of the longest message for so many words, in int32."""
        return self.groups(words) + round_up(words, 2 * self.per_value) // 2


INTEGER = 15

_FLOATS = {
    torch.bfloat16: Words(1, 7),
    torch.float16: Words(1, 10),
    torch.complex32: Words(1, 10),
    torch.float32: Words(2, 7),
    torch.complex64: Words(2, 7),
    torch.float64: Words(4, 4),
    torch.complex128: Words(4, 4),
}


def words_of(dtype: torch.dtype) -> Words:
    """Other dtypes count as integers. Those of one byte are coded in pairs."""
    return _FLOATS.get(dtype) or Words(max(dtype.itemsize // 2, 1), INTEGER)

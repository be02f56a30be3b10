"""The arithmetic that takes a word to its quotient and remainder, and back. See `ref/lossless.py`.

By distance:  d = zigzag(ordinal(word) - ordinal(base)), less 1 in a sparse group
              width = clamp(scale - exponent(base), 0, widest)
              quotient, remainder = divmod(d, 2**width)
Fresh:        quotient, odd = divmod(zigzag(exponent(word) - scale), 2)
              remainder = odd, the word's mantissa, and then its sign as the lowest bit
"""

from qcomm.cpu.simd.vector import I16, I64, U16, Vector, constant, maximum, minimum, where
from qcomm.formats.lossless import FRESH, INTEGER, SCALE, SCALE_SHIFT, SPARSE

WIDEST = 15  # bits in a remainder


class Layout:
    """Where the words of a group have their exponents. An integer's exponent is always 0."""

    def __init__(self, mantissa: Vector) -> None:
        self.mantissa, self.is_float = mantissa.to(U16), mantissa != INTEGER

    def exponents(self, words: Vector) -> Vector:
        return (words & 0x7FFF) >> self.mantissa

    def mantissas(self, words: Vector) -> Vector:
        return words & (constant(1, U16) << self.mantissa) - 1

    def ordinals(self, words: Vector) -> Vector:
        """Map floats to integers in the order of their values, modulo 2**16, or map those back."""
        return words ^ _signs(words) & self.is_float.to(U16) * 0x7FFF

    def distances(self, words: Vector, base: Vector) -> Vector:
        return _zigzag(self.ordinals(words) - self.ordinals(base))


class Code:
    """The Rice code that a group's entry selects."""

    def __init__(self, layout: Layout, entry: Vector) -> None:
        self.layout, self.scale = layout, (entry >> SCALE_SHIFT & SCALE).to(U16)
        self.is_sparse, self.is_fresh = entry & SPARSE != 0, entry & FRESH != 0
        self.least = self.is_sparse.to(U16)  # the least distance of a coded word
        self._widths_scale = where(self.is_fresh, SCALE, self.scale)  # fresh words are the widest
        self.widest = minimum(layout.mantissa + 1 + self.is_fresh.to(U16), WIDEST)
        self.planes = minimum(self._widths_scale, self.widest).to(I64)  # of remainders

    def widths(self, exponents: Vector) -> Vector:
        """Return the widths of the remainders, given the exponents of the base."""
        return minimum(maximum(exponents, self._widths_scale) - exponents, self.widest)

    def split_fresh(self, words: Vector) -> tuple[Vector, Vector]:
        """Return quotients and remainders. A remainder's bits above its width are arbitrary."""
        ranks, layout = _zigzag(self.layout.exponents(words) - self.scale), self.layout
        return ranks >> 1, (ranks << layout.mantissa | layout.mantissas(words)) << 1 | words >> 15

    def join_fresh(self, quotients: Vector, remainders: Vector) -> Vector:
        layout, unsigned = self.layout, remainders >> 1
        exponents = _unzigzag(quotients << 1 | unsigned >> layout.mantissa) + self.scale
        return remainders << 15 | exponents << layout.mantissa | layout.mantissas(unsigned)

    def split(self, distances: Vector, widths: Vector) -> tuple[Vector, Vector]:
        """Return quotients and remainders. A remainder's bits above its width are arbitrary."""
        return distances - self.least >> widths, distances - self.least

    def join(self, quotients: Vector, remainders: Vector, widths: Vector, base: Vector) -> Vector:
        steps = _unzigzag((quotients << widths | remainders) + self.least)
        return self.layout.ordinals(self.layout.ordinals(base) + steps)


def _signs(words: Vector) -> Vector:
    return (words.view(I16) >> 15).view(U16)


def _zigzag(signed: Vector) -> Vector:
    return signed << 1 ^ _signs(signed)


def _unzigzag(ranks: Vector) -> Vector:
    return ranks >> 1 ^ -(ranks & 1)

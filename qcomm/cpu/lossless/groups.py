"""A group's words as dense arrays, whatever the dtype and wherever the tensor ends."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcomm.cpu.lossless.words import Layout
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, when, zeros
from qcomm.cpu.simd.vector import I64, U16, Vector, constant, minimum, shuffle, where
from qcomm.formats.lossless import GROUP, INTEGER

LANES = 32  # words in a cache line

_INTERLEAVED = (2, 4)  # words in a value
_LONGEST = max(_INTERLEAVED) * GROUP


class Group(NamedTuple):
    """Both arrays have `GROUP` words. Those of the base and of an input end in zeros."""

    words: Pointer
    base: Pointer
    length: Vector
    layout: Layout
    prefetch: Callable[[Vector, int], None]  # (first, count): those words of the next tile

    @property
    def raw_size(self) -> Vector:
        return self.length + 1 >> 1


class Tile:
    """`GROUP` values of a row, which make one group for each word of a value."""

    def __init__(self, number: Vector, length: Vector, per_value: Vector, mantissa: Vector) -> None:
        self._number, self._per_value, self._mantissa = number, per_value, mantissa
        self._size = per_value * GROUP
        self._start = number * self._size
        self._length = minimum(length - self._start, self._size)
        self._ahead: list[Pointer] = []

    def load(self, row: Vector) -> Pointer:
        """Return the tile's groups, one after another. A row at address 0 stands for zeros."""
        source, padded, split = self._within(row), stack(U16, _LONGEST), stack(U16, _LONGEST)
        found = Variable(zeros(U16, _LONGEST).address)
        with when(row != 0):
            found.set(source.address)
            with when(self._length < self._size):
                padded.clear(self._size)
                padded.copy_from(source, self._length)
                found.set(padded.address)
            for per_value in _INTERLEAVED:
                with when(self._per_value == per_value):
                    for i in loop(0, GROUP, LANES):
                        values = Pointer(found.get(), U16).load(i * per_value, LANES * per_value)
                        for place in range(per_value):
                            split.store(i + place * GROUP, values[place::per_value])
                    found.set(split.address)
        self._ahead.append(
            Pointer(where(row != 0, (source + self._size).address, found.get()), U16)
        )
        return Pointer(found.get(), U16)

    @contextlib.contextmanager
    def storing(self, row: Vector) -> Iterator[Pointer]:
        """Yield room for the tile's groups, which are in the row once the `with` block ends."""
        target, padded, split = self._within(row), stack(U16, _LONGEST), stack(U16, _LONGEST)
        is_short = self._length < self._size
        joined = Pointer(where(is_short, padded.address, target.address), U16)
        self._ahead.append(target + self._size)
        yield Pointer(where(self._per_value == 1, joined.address, split.address), U16)
        for per_value in _INTERLEAVED:
            with when(self._per_value == per_value):
                for i in loop(0, GROUP, LANES):
                    places = [split.load(i + place * GROUP, LANES) for place in range(per_value)]
                    joined.store(i * per_value, _interleave(places))
        with when(is_short):
            target.copy_from(padded, self._length)

    def groups(self, words: Pointer, base: Pointer) -> Iterator[tuple[Vector, Group]]:
        """Loop over the tile's groups, and yield each with its index in the table."""
        for place in loop(0, self._per_value):
            start, is_top = place * GROUP, place == self._per_value - 1
            count = Variable(constant(GROUP, I64))
            with when(self._length < self._size):
                count.set((self._length - place + self._per_value - 1) // self._per_value)
            layout = Layout(where(is_top, self._mantissa, INTEGER))
            prefetch = functools.partial(self._prefetch, start)
            group = Group(words + start, base + start, count.get(), layout, prefetch)
            yield self._number * self._per_value + place, group

    def _within(self, row: Vector) -> Pointer:
        return Pointer(row, U16) + self._start

    def _prefetch(self, start: Vector, first: Vector, count: int) -> None:
        for each in self._ahead:
            for line in range(0, count, LANES):
                each.prefetch(start + first + line)


def _interleave(places: list[Vector]) -> Vector:
    if len(places) == 1:
        return places[0]
    even, odd = _interleave(places[0::2]), _interleave(places[1::2])
    return shuffle(even, odd, [i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)])

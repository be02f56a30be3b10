"""A group's words as dense arrays, whatever the dtype and wherever the tensor ends."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcomm.cpu.lossless.words import Layout
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, until, when, zeros
from qcomm.cpu.simd.vector import I64, U16, Vector, any_lane, constant, minimum, shuffle, where
from qcomm.formats.lossless import GROUP, INTEGER

LANES = 32  # words in a cache line

_INTERLEAVED = (2, 4)  # words in a value
_LONGEST = max(_INTERLEAVED) * GROUP

# `prefetch(i)` fetches the cache line of a group's word i, but from the next tile. A burst of
# these would stall, so they are spread over the longest loop that a group takes.
Prefetch = Callable[[Vector], None]


class Group(NamedTuple):
    """Both arrays have room for `GROUP` words. An input that has fewer is filled with zeros."""

    words: Pointer
    base: Pointer
    length: Vector
    layout: Layout
    prefetch: Prefetch

    @property
    def raw_size(self) -> Vector:
        return self.length + 1 >> 1

    def fill(self, source: Pointer) -> None:
        for i in loop(0, GROUP, LANES):
            self.prefetch(i)
            self.words.store(i, source.load(i, LANES))


class Tile:
    """`GROUP` values of a row and of its base. They make one group for each word of a value.

    `row` and `base` are addresses, and a base at 0 stands for zeros. `shape` is the row's length
    in words, and then its `Words`.
    """

    def __init__(self, number: Vector, row: Vector, base: Vector, *shape: Vector) -> None:
        length, self._per_value, self._mantissa = shape
        self._first, self._size = number * self._per_value, self._per_value * GROUP
        start, self._has_base = self._first * GROUP, base != 0
        self._length = minimum(length - start, self._size)
        self._is_short = self._length < self._size
        self._words = Pointer(row, U16) + start
        self._base = (Pointer(base, U16) + start).where(self._has_base, zeros(U16, _LONGEST))

    def may_differ(self) -> Vector:
        """Compare the row with its base, up to the first change. A short tile is not compared."""
        i, differs = Variable(constant(0, I64)), Variable(self._is_short)
        with when(~self._is_short), until(lambda: differs.get() | (i.get() == self._size)):
            words, base = (each.load(i.get(), 2 * LANES) for each in (self._words, self._base))
            differs.set(any_lane((words ^ base).view(I64) != 0))
            i.set(i.get() + 2 * LANES)
        return differs.get()

    def keep_base(self) -> None:
        with when(self._words.address != self._base.address):
            self._words.copy_from(self._base, self._length)

    def inputs(self) -> Iterator[tuple[Vector, Group]]:
        """Loop over the groups, and yield each with its index in the table."""
        yield from self._groups(self._split(self._words))

    def outputs(self) -> Iterator[tuple[Vector, Group]]:
        """Loop like `inputs`. The words that the loop gives the groups end up in the row."""
        padded, split = stack(U16, _LONGEST), stack(U16, _LONGEST)
        joined = padded.where(self._is_short, self._words)
        yield from self._groups(joined.where(self._per_value == 1, split))
        for per_value, i in self._interleaved():
            places = [split.load(i + place * GROUP, LANES) for place in range(per_value)]
            joined.store(i * per_value, _interleave(places))
        with when(self._is_short):
            self._words.copy_from(padded, self._length)

    def _split(self, words: Pointer) -> Pointer:
        """Return the groups of the row or of the base, one after another."""
        padded, split = stack(U16, _LONGEST), stack(U16, _LONGEST)
        with when(self._is_short):
            padded.clear(self._size)
            padded.copy_from(words, self._length)
        words = padded.where(self._is_short, words)
        for per_value, i in self._interleaved():
            values = words.load(i * per_value, LANES * per_value)
            for place in range(per_value):
                split.store(i + place * GROUP, values[place::per_value])
        return words.where(self._per_value == 1, split)

    def _interleaved(self) -> Iterator[tuple[int, Vector]]:
        """If a value has several words, loop over vectors of values. Yield that number too."""
        for per_value in _INTERLEAVED:
            with when(self._per_value == per_value):
                for i in loop(0, GROUP, LANES):
                    yield per_value, i

    def _groups(self, words: Pointer) -> Iterator[tuple[Vector, Group]]:
        split = Variable(self._base.address)
        with when(self._has_base):
            split.set(self._split(self._base).address)
        base = Pointer(split.get(), U16)
        for place in loop(0, self._per_value):
            start, is_top = place * GROUP, place == self._per_value - 1
            length = self._length - place + self._per_value - 1 >> (self._per_value >> 1)
            layout = Layout(where(is_top, self._mantissa, INTEGER))
            prefetch = functools.partial(self._prefetch, start + self._size)
            yield self._first + place, Group(words + start, base + start, length, layout, prefetch)

    def _prefetch(self, start: Vector, i: Vector) -> None:
        (self._words + start).prefetch(i)
        (self._base + start).where(self._has_base, self._words + start).prefetch(i)


def _interleave(places: list[Vector]) -> Vector:
    if len(places) == 1:
        return places[0]
    even, odd = _interleave(places[0::2]), _interleave(places[1::2])
    return shuffle(even, odd, [i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)])

"""Choose a group's code and count its bits. `_choose` in `ref/lossless.py` explains the choice."""

import functools
import itertools
import operator
from collections.abc import Callable

from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.lossless.masks import BLOCKS, any_in_spans, changes
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.bits import bit_length, count_ones
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import (
    I16,
    I32,
    I64,
    U16,
    U32,
    Lane,
    Vector,
    constant,
    dot_pairs,
    maximum,
    minimum,
    reduce,
    where,
)
from qcomm.formats.lossless import ESCAPE, FRESH, GROUP, SCALE_SHIFT, SPANS, SPARSE, WEIGHT_BITS


def entry_of(group: Group, has_base: Vector) -> Vector:
    """Return the group's entry in the table."""
    entry, length = Variable(constant(0, I64)), Variable(constant(0, I64))
    is_fresh = Variable(group.layout.is_float)

    def choose(coding: _ByDistance | _Fresh) -> None:
        with when(coding.changed > 0):
            entry.set(coding.entry())
            length.set(coding.length(Code(group.layout, entry.get())))

    with when(has_base | ~group.layout.is_float):
        by_distance = _ByDistance(group)
        is_fresh.set(group.layout.is_float & (8 * by_distance.far > by_distance.changed))
        with when(~is_fresh.get()):
            choose(by_distance)
    with when(is_fresh.get()):
        choose(_Fresh(group))
    with when(entry.get() & SPARSE != 0):
        length.set(length.get() + _bitmap_length(changes(group, prefetches=False)))
    size = length.get() + 31 >> 5
    return where(size < group.raw_size, entry.get() | size, group.raw_size)


class _ByDistance:
    """What a group takes if its words are coded by their distance from the base."""

    def __init__(self, group: Group) -> None:
        self._group, layout = group, group.layout
        self._distances, self._exponents = stack(U16, GROUP), stack(U16, GROUP)
        unchanged, near, top = _zeros(), _zeros(), _zeros()
        farthest_near = (constant(4, U16) << layout.mantissa) - 1
        for i in loop(0, GROUP, LANES):
            group.prefetch(i)
            base = group.base.load(i, LANES)
            distances = layout.distances(group.words.load(i, LANES), base)
            self._distances.store(i, distances)
            self._exponents.store(i, exponents := layout.exponents(base))
            unchanged.set(unchanged.get() + (distances == 0).to(U16))
            near.set(near.get() + (distances <= farthest_near).to(U16))
            top.set(maximum(top.get(), exponents))
        self.changed, self.far = GROUP - _sum(unchanged), GROUP - _sum(near)
        self._top = reduce(top.get(), maximum)

    def entry(self) -> Vector:
        """Return the entry, less its size."""
        layout, count = self._group.layout, self._group.length
        totals = _zeros(I32, LANES // 2)  # a lane adds 64 terms, each under 2**23
        for is_float in either(layout.is_float):
            for i in loop(0, GROUP, LANES):
                distances = self._distances.load(i, LANES)
                if is_float:
                    binades = minimum(self._top - self._exponents.load(i, LANES), 15)
                    weights = constant(2**WEIGHT_BITS, U16) >> binades
                    capped = minimum(distances, (constant(2, U16) << layout.mantissa) - 1)
                    totals.set(totals.get() + dot_pairs(capped.view(I16), weights.view(I16)))
                else:  # every weight is the same
                    pairs = distances.view(U32)
                    totals.set(totals.get() + ((pairs & 0xFFFF) + (pairs >> 16)).view(I32))
        total = reduce(totals.get().to(I64), operator.add)
        total = where(layout.is_float, total, total << WEIGHT_BITS)
        among = bit_length(where(layout.is_float, count, self.changed)) + WEIGHT_BITS
        scale = maximum(self._top.to(I64) + bit_length(total + (total >> 2)) - among, 0)
        return scale << SCALE_SHIFT | (5 * self.changed < count).to(I64) * SPARSE

    def length(self, code: Code) -> Vector:
        """Return the body's bits, less any bitmap."""

        def lengths(distances: Vector, exponents: Vector) -> Vector:
            widths = code.widths(exponents)
            return _lengths(code.split(distances, widths)[0], widths)

        # In a sparse group a distance of 0 wraps around. It then counts as much as a zero does:
        # for floats it is an escape, and integers all have one width.
        coded = where(code.is_sparse, self.changed, self._group.length)
        return _add_up(lengths, self._distances, self._exponents, zeros=GROUP - coded)


class _Fresh:
    """What a group takes if its words are coded by their own exponents."""

    def __init__(self, group: Group) -> None:
        self._group = group
        changed, exponents = _zeros(), _zeros()  # a lane adds 32 exponents, each under 2**11
        for i in loop(0, GROUP, LANES):
            group.prefetch(i)
            words = group.words.load(i, LANES)
            is_changed = words != group.base.load(i, LANES)
            changed.set(changed.get() + is_changed.to(U16))
            exponents.set(exponents.get() + where(is_changed, group.layout.exponents(words), 0))
        self.changed, self._exponents = _sum(changed), _sum(exponents)

    def entry(self) -> Vector:
        scale = (4 * self._exponents + 5 * self.changed) // (4 * self.changed)
        count = self._group.length
        is_sparse = 16 * (count - self.changed) >= count
        return scale << SCALE_SHIFT | FRESH | is_sparse.to(I64) * SPARSE

    def length(self, code: Code) -> Vector:
        group = self._group

        def lengths(words: Vector, base: Vector) -> Vector:
            of_coded = _lengths(code.split_fresh(words)[0], code.widest)
            return where(words ^ base >= code.least, of_coded, 0)

        return _add_up(lengths, group.words, group.base, zeros=GROUP - group.length)


def _lengths(quotients: Vector, widths: Vector) -> Vector:
    return where(quotients < ESCAPE, quotients + widths, ESCAPE + 15) + 1


def _add_up(lengths: Callable[..., Vector], *arrays: Pointer, zeros: Vector) -> Vector:
    """Sum `lengths` over whole arrays, and take off what so many `zeros` added."""
    totals = _zeros()
    for i in loop(0, GROUP, LANES):
        totals.set(totals.get() + lengths(*(each.load(i, LANES) for each in arrays)))
    return _sum(totals) - zeros * lengths(*[constant(0, U16)] * len(arrays)).to(I64)


def _bitmap_length(masks: Pointer) -> Vector:
    lengths = [
        count_ones(any_in_spans(masks.load(0, BLOCKS), span)) * (span // part)
        for span, part in itertools.pairwise(SPANS)
    ]
    return GROUP // SPANS[0] + reduce(functools.reduce(operator.add, lengths), operator.add)


def _zeros(lane: Lane = U16, lanes: int = LANES) -> Variable:
    return Variable(constant([0] * lanes, lane))


def _sum(totals: Variable) -> Vector:
    return reduce(totals.get().to(I32), operator.add).to(I64)

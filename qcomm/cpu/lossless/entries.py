"""Choose a group's code and count its bits. `_choose` in `ref/lossless.py` explains the choice."""

import functools
import itertools
import operator
from collections.abc import Callable

from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.lossless.masks import BLOCKS, any_in_spans, find_changes
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.bits import bit_length, count_ones
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import (
    I16,
    I32,
    I64,
    U16,
    U32,
    U64,
    Lane,
    Vector,
    constant,
    dot_pairs,
    maximum,
    minimum,
    reduce,
    where,
)
from qcomm.formats.lossless import ESCAPE, FRESH, GROUP, SCALE_SHIFT, SPANS, SPARSE

_WEIGHT_BITS = 12


def entry_of(group: Group, has_base: Vector) -> Vector:
    masks, entry = stack(U64, BLOCKS), Variable(constant(0, I64))
    changed = find_changes(group, masks, False)
    with when(changed > 0):
        length = Variable(constant(0, I64))
        is_fresh = Variable(group.layout.is_float)
        with when(has_base | ~group.layout.is_float):
            change = _Change(group)
            is_fresh.set(is_fresh.get() & (8 * change.far > changed))
            with when(~is_fresh.get()):
                entry.set(change.entry(changed))
                length.set(change.length(Code(group.layout, entry.get()), changed))
        with when(is_fresh.get()):
            entry.set(_fresh_entry(group, changed))
            length.set(_fresh_length(group, Code(group.layout, entry.get())))
        with when(entry.get() & SPARSE != 0):
            length.set(length.get() + _bitmap_length(masks))
        size = length.get() + 31 >> 5
        entry.set(where(size < group.raw_size, entry.get() | size, group.raw_size))
    return entry.get()


class _Change:
    """A group's distances from its base, and the code that suits them."""

    def __init__(self, group: Group) -> None:
        self._group, layout = group, group.layout
        self._distances, self._exponents = stack(U16, GROUP), stack(U16, GROUP)
        far, top = _zeros(), _zeros()
        for i in loop(0, GROUP, LANES):
            group.prefetch(i, LANES)
            base = group.base.load(i, LANES)
            distances = layout.distances(group.words.load(i, LANES), base)
            self._distances.store(i, distances)
            self._exponents.store(i, layout.exponents(base))
            far.set(far.get() + (distances >= constant(4, U16) << layout.mantissa).to(U16))
            top.set(maximum(top.get(), layout.exponents(base)))
        self.far, self._top = _sum(far), reduce(top.get(), maximum)

    def entry(self, changed: Vector) -> Vector:
        layout, count = self._group.layout, self._group.length
        totals = _zeros(I32, LANES // 2)
        for is_float in either(layout.is_float):
            for i in loop(0, GROUP, LANES):
                distances = self._distances.load(i, LANES)
                if is_float:
                    drop = minimum(self._top - self._exponents.load(i, LANES), 15)
                    weights = constant(2**_WEIGHT_BITS, U16) >> drop
                    capped = minimum(distances, (constant(2, U16) << layout.mantissa) - 1)
                    totals.set(totals.get() + dot_pairs(capped.view(I16), weights.view(I16)))
                else:
                    pairs = distances.view(U32)
                    totals.set(totals.get() + ((pairs & 0xFFFF) + (pairs >> 16)).view(I32))
        total = reduce(totals.get().to(I64), operator.add)
        total = where(layout.is_float, total, total << _WEIGHT_BITS)
        among = bit_length(where(layout.is_float, count, changed)) + _WEIGHT_BITS
        scale = maximum(self._top.to(I64) + bit_length(total + (total >> 2)) - among, 0)
        return scale << SCALE_SHIFT | (5 * changed < count).to(I64) * SPARSE

    def length(self, code: Code, changed: Vector) -> Vector:
        def lengths(distances: Vector, exponents: Vector) -> Vector:
            widths = code.widths(exponents)
            quotients, _ = code.split(distances, widths)
            return _lengths(quotients, widths)

        coded = where(code.is_sparse, changed, self._group.length)
        return _add_up(GROUP - coded, lengths, self._distances, self._exponents)


def _fresh_entry(group: Group, changed: Vector) -> Vector:
    totals = _zeros()  # a lane adds 32 exponents, each of at most 11 bits
    for i in loop(0, GROUP, LANES):
        group.prefetch(i, LANES)
        words, base = group.words.load(i, LANES), group.base.load(i, LANES)
        totals.set(totals.get() + where(words != base, group.layout.exponents(words), 0))
    scale = (_sum(totals).to(U32) // changed.to(U32)).to(I64) + 1
    is_sparse = 16 * (group.length - changed) >= group.length
    return scale << SCALE_SHIFT | FRESH | is_sparse.to(I64) * SPARSE


def _fresh_length(group: Group, code: Code) -> Vector:
    def lengths(words: Vector, base: Vector) -> Vector:
        quotients, _ = code.split_fresh(words)
        return where(words ^ base >= code.least, _lengths(quotients, group.layout.widest), 0)

    return _add_up(GROUP - group.length, lengths, group.words, group.base)


def _lengths(quotients: Vector, widths: Vector) -> Vector:
    return where(quotients < ESCAPE, quotients + widths + 1, ESCAPE + 16)


def _add_up(extra: Vector, lengths: Callable[..., Vector], *arrays: Pointer) -> Vector:
    """Sum `lengths` over whole arrays, and take off what the zeros past the tensor's end add."""
    totals = _zeros()
    for i in loop(0, GROUP, LANES):
        totals.set(totals.get() + lengths(*(each.load(i, LANES) for each in arrays)))
    of_zero = lengths(*[constant(0, U16)] * len(arrays)).to(I64)
    return _sum(totals) - of_zero * extra


def _bitmap_length(masks: Pointer) -> Vector:
    changed = masks.load(0, BLOCKS)
    lengths = [
        count_ones(any_in_spans(changed, span)) * (span // part)
        for span, part in itertools.pairwise(SPANS)
    ]
    return reduce(functools.reduce(operator.add, lengths), operator.add) + GROUP // SPANS[0]


def _zeros(lane: Lane = U16, lanes: int = LANES) -> Variable:
    return Variable(constant([0] * lanes, lane))


def _sum(totals: Variable) -> Vector:
    return reduce(totals.get().to(I32), operator.add).to(I64)

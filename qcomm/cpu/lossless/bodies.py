"""Write and read the body of a group that is neither unchanged nor raw.

The changed words of a sparse group are first packed together. So the planes of quotients and
remainders always cover dense arrays, and their cost follows the number of words that are coded.
"""

import functools
import itertools
import operator
from collections.abc import Iterator

from qcomm.cpu.lossless.entries import find_changes
from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.lossless.planes import (
    BLOCK,
    BLOCKS,
    Reader,
    Writer,
    bitmap_level,
    gather,
    parts,
    scatter,
)
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.bits import as_lanes, count_ones, lowest_bits
from qcomm.cpu.simd.flow import Pointer, Variable, as_long_as, either, loop, stack, when
from qcomm.cpu.simd.vector import (
    I8,
    I64,
    U8,
    U16,
    U64,
    Operand,
    Vector,
    broadcast,
    constant,
    minimum,
    reduce,
    where,
)
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS


def write_body(group: Group, code: Code) -> Pointer:
    """Return the group's body, on the stack."""
    writer, changes = Writer(), stack(U64, BLOCKS)
    packed_words, packed_base, count = stack(U16, GROUP), stack(U16, GROUP), Variable(group.count)
    with when(code.is_sparse):
        find_changes(group, changes)
        _write_bitmap(writer, changes)
        gather(group.words, changes, BLOCKS, packed_words)
        count.set(gather(group.base, changes, BLOCKS, packed_base))
    words = _pick(code.is_sparse, packed_words, group.words)
    base = _pick(code.is_sparse, packed_base, group.base)
    _write_words(writer, group._replace(words=words, base=base, count=count.get()), code)
    return writer.finish()


def read_body(body: Pointer, group: Group, code: Code) -> None:
    """Fill in the group's words, which may be its base."""
    reader, changes = Reader(body), stack(U64, BLOCKS)
    packed, count = stack(U16, GROUP), Variable(group.count)
    with when(code.is_sparse):
        _read_bitmap(reader, changes)
        count.set(gather(group.base, changes, BLOCKS, packed))
    words, base = (_pick(code.is_sparse, packed, each) for each in (group.words, group.base))
    _read_words(reader, group._replace(words=words, base=base, count=count.get()), code)
    with when(code.is_sparse):
        keep_base(group)
        scatter(packed, changes, BLOCKS, group.words)


def keep_base(group: Group) -> None:
    with when(group.words.address != group.base.address):
        for i in loop(0, GROUP, LANES):
            group.prefetch(i)
            group.words.store(i, group.base.load(i, LANES))


def _write_bitmap(writer: Writer, changes: Pointer) -> None:
    for span, part in itertools.pairwise((BLOCK, *SPANS)):

        def masks(block: Vector, span: int = span, part: int = part) -> tuple[Vector, Vector]:
            changed = changes.load(block)
            spans = constant(1, U64) if span == BLOCK else bitmap_level(changed, span)
            return bitmap_level(changed, part), parts(spans, span, part)

        writer.plane(BLOCKS, masks)


def _read_bitmap(reader: Reader, changes: Pointer) -> None:
    changes.store(0, constant([1] * BLOCKS, U64))
    for span, part in itertools.pairwise((BLOCK, *SPANS)):

        def present(block: Vector, span: int = span, part: int = part) -> Vector:
            return parts(changes.load(block), span, part)

        for block, plane in reader.plane(BLOCKS, present):
            changes.store(block, plane)


class _Fields:
    """A byte for each word's quotient and width, two for its remainder, and masks of the words."""

    def __init__(self, count: Vector) -> None:
        self.blocks = count + (BLOCK - 1) >> 6
        self.quotients, self.widths = stack(I8, GROUP), stack(I8, GROUP)
        self.remainders = stack(I8, 2 * GROUP)  # the low bytes, and then the high ones
        self.coded, self.undecided = stack(U64, BLOCKS), stack(U64, BLOCKS)
        real = lowest_bits(count - constant(range(0, GROUP, BLOCK), I64))
        self.coded.store(0, real)
        self.undecided.store(0, real)  # after the planes of quotients, these are the escapes

    def has_bit(self, block: Vector, bit: Vector) -> Vector:
        is_wider = self.widths.load(block * BLOCK, BLOCK) > bit.to(I8)
        return is_wider.view(U64) & self.coded.load(block) & ~self.undecided.load(block)

    def bytes_with(self, bit: Vector) -> tuple[Pointer, Vector]:
        """Return the bytes that hold a bit of the remainders, and its value in them."""
        return self.remainders + (bit >> 3) * GROUP, constant(1, I8) << (bit & 7).to(I8)

    def count_escapes(self) -> Vector:
        return reduce(count_ones(self.undecided.load(0, BLOCKS)), operator.add)


def _write_words(writer: Writer, group: Group, code: Code) -> None:
    fields, layout = _Fields(group.count), group.layout
    for is_fresh in either(code.is_fresh):
        for i in loop(0, group.count, BLOCK):
            group.prefetch(i)
            group.prefetch(i + LANES)
            words, base = group.words.load(i, BLOCK), group.base.load(i, BLOCK)
            if is_fresh:
                widths = broadcast(layout.widest, U16, BLOCK)
                quotients, remainders = code.split_fresh(words)
            else:
                widths = code.widths(layout.exponents(base))
                quotients, remainders = code.split(layout.distances(words, base), widths)
            fields.quotients.store(i, minimum(quotients, ESCAPE).to(I8))
            fields.widths.store(i, widths.to(I8))
            fields.remainders.store(i, remainders.to(I8))
            with when(layout.widest > 8):
                fields.remainders.store(i + GROUP, (remainders >> 8).to(I8))

    for level in _planes(writer.position, ESCAPE):

        def of_quotients(block: Vector, level: Vector = level) -> tuple[Vector, Vector]:
            present = fields.undecided.load(block)
            plane = (fields.quotients.load(block * BLOCK, BLOCK) > level.to(I8)).view(U64)
            fields.undecided.store(block, plane & present)
            return plane, present

        writer.plane(fields.blocks, of_quotients)

    for bit in _planes(writer.position, layout.widest.to(I64)):

        def of_remainders(block: Vector, bit: Vector = bit) -> tuple[Vector, Vector]:
            array, value = fields.bytes_with(bit)
            plane = array.load(block * BLOCK, BLOCK) & value != 0
            return plane.view(U64), fields.has_bit(block, bit)

        writer.plane(fields.blocks, of_remainders)

    with when(fields.count_escapes() > 0):
        escapes = stack(U16, GROUP)
        writer.words(escapes, gather(group.words, fields.undecided, fields.blocks, escapes))


def _read_words(reader: Reader, group: Group, code: Code) -> None:
    fields, layout = _Fields(group.count), group.layout
    for i in loop(0, group.count, BLOCK):
        group.prefetch(i)
        group.prefetch(i + LANES)
        widths = code.widths(layout.exponents(group.base.load(i, BLOCK)))
        fields.widths.store(i, where(code.is_fresh, layout.widest.to(I8), widths.to(I8)))
        for array in (fields.quotients, fields.remainders, fields.remainders + GROUP):
            array.store(i, constant([0] * BLOCK, I8))

    for _ in _planes(reader.position, ESCAPE):
        for block, plane in reader.plane(fields.blocks, fields.undecided.load):
            fields.undecided.store(block, plane)
            _add(fields.quotients + block * BLOCK, plane, 1)

    for bit in _planes(reader.position, layout.widest.to(I64)):
        array, value = fields.bytes_with(bit)
        for block, plane in reader.plane(fields.blocks, functools.partial(fields.has_bit, bit=bit)):
            _add(array + block * BLOCK, plane, value)

    for is_fresh in either(code.is_fresh):
        for i in loop(0, group.count, LANES):
            arrays = (fields.quotients, fields.widths, fields.remainders, fields.remainders + GROUP)
            quotients, widths, low, high = (a.load(i, LANES).view(U8).to(U16) for a in arrays)
            if is_fresh:
                words = code.join_fresh(quotients, high << 8 | low)
            else:
                words = code.join(quotients, high << 8 | low, widths, group.base.load(i, LANES))
            group.words.store(i, words)

    with when((count := fields.count_escapes()) > 0):
        escapes = stack(U16, GROUP)
        reader.words(escapes, count)
        scatter(escapes, fields.undecided, fields.blocks, group.words)


def _planes(position: Variable, most: Operand) -> Iterator[Vector]:
    """Loop over at most so many planes, and stop after one that has nothing present."""
    number, start = Variable(constant(0, I64)), Variable(constant(-1, I64))
    with as_long_as(lambda: (number.get() < most) & (position.get() != start.get())):
        start.set(position.get())
        yield number.get()
        number.set(number.get() + 1)


def _add(array: Pointer, mask: Vector, value: Operand) -> None:
    old = array.load(0, BLOCK)
    array.store(0, where(as_lanes(mask), old + value, old))


def _pick(condition: Vector, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(where(condition, yes.address, no.address), yes.lane)

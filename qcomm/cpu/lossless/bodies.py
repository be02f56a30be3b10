"""Write and read the body of a group that is neither unchanged nor raw.

The changed words of a sparse group are first packed together. So the planes of quotients and
remainders always cover dense arrays, and their cost follows the number of words that are coded.
"""

import functools
import itertools
import operator
from collections.abc import Iterator

from qcomm.cpu.lossless.digits import Digits, exceed
from qcomm.cpu.lossless.groups import Group
from qcomm.cpu.lossless.masks import BLOCK, BLOCKS, Selection, any_in_spans, changes, parts_of
from qcomm.cpu.lossless.planes import Reader, Writer
from qcomm.cpu.lossless.words import WIDEST, Code
from qcomm.cpu.simd.bits import lowest_bits, mask_lanes
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import I64, U16, U64, Vector, constant, minimum
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS

_LEVELS = list(itertools.pairwise((BLOCK, *SPANS)))  # of the bitmap: a span, and its parts' span
_NIBBLE = range(4)  # the digits of a width, or of a quotient up to `ESCAPE`
_UNDER_ESCAPE = range((ESCAPE - 1).bit_length())  # the digits of a quotient that is coded


def write_body(group: Group, code: Code) -> Pointer:
    """Return the group's body, on the stack."""
    writer, length = Writer(), Variable(group.length)
    words, base = stack(U16, GROUP), stack(U16, GROUP)
    with when(code.is_sparse):
        masks, changed = changes(group, prefetches=True), Selection()
        spans = constant([1] * BLOCKS, U64)
        for span, part in _LEVELS:
            parts = any_in_spans(masks.load(0, BLOCKS), part)
            writer.put(0, parts, parts_of(spans, span, part))
            writer.keep(BLOCKS)
            spans = parts
        length.set(changed.select(masks, BLOCKS))
        changed.gather(group.words, words)
        changed.gather(group.base, base)
    words, base = words.where(code.is_sparse, group.words), base.where(code.is_sparse, group.base)
    _write_words(writer, group._replace(words=words, base=base, length=length.get()), code)
    return writer.finish(group.prefetch)


def read_body(body: Pointer, group: Group, code: Code) -> None:
    """Fill in the group's words, which may be its base."""
    reader, length = Reader(body), Variable(group.length)
    packed, changed = stack(U16, GROUP), Selection()
    with when(code.is_sparse):
        group.fill(group.base)
        masks = stack(U64, BLOCKS)
        masks.store(0, constant([1] * BLOCKS, U64))
        for span, part in _LEVELS:
            masks.store(0, parts_of(masks.load(0, BLOCKS), span, part))
            reader.read(masks, masks, BLOCKS)
        length.set(changed.select(masks, BLOCKS))
        changed.gather(group.base, packed)
    words, base = (packed.where(code.is_sparse, each) for each in (group.words, group.base))
    _read_words(reader, group._replace(words=words, base=base, length=length.get()), code)
    with when(code.is_sparse):
        changed.scatter(packed, group.words)


def _write_words(writer: Writer, group: Group, code: Code) -> None:
    layout, blocks, lanes = group.layout, _blocks(group), mask_lanes()
    prefixes, all_remainders = Digits(8), Digits(WIDEST)  # a prefix is a quotient and a width
    for is_fresh in either(code.is_fresh):
        for step, i in _steps(group):
            words, base = group.words.load(i, lanes), group.base.load(i, lanes)
            if is_fresh:
                widths = code.widest
                quotients, remainders = code.split_fresh(words)
            else:
                widths = code.widths(layout.exponents(base))
                quotients, remainders = code.split(layout.distances(words, base), widths)
            prefixes.store(step, minimum(quotients, ESCAPE) | widths << 4, range(8))
            for byte in _bytes(code):
                all_remainders.store(step, remainders, byte)

    escapes = stack(U64, BLOCKS)
    for block, coded in _vectors_of_masks(group):
        digits, present = prefixes.masks(block, coded.lanes, range(8)), coded
        for level in range(ESCAPE):
            plane = exceed(digits[:4], level) & coded
            writer.put(level * blocks + block, plane, present)
            present = plane
        escapes.store(block, present)
        for byte in _bytes(code):
            for bit in byte:
                plane = all_remainders[bit].load(block, coded.lanes)
                has_bit = exceed(digits[4:], bit) & coded & ~present
                writer.put((ESCAPE + bit) * blocks + block, plane, has_bit)
    writer.keep((ESCAPE + code.planes) * blocks)

    escaped, packed = Selection(), stack(U16, GROUP)
    with when((count := escaped.select(escapes, blocks)) > 0):
        escaped.gather(group.words, packed)
        writer.add_words(packed, count)


def _read_words(reader: Reader, group: Group, code: Code) -> None:
    layout, blocks, lanes = group.layout, _blocks(group), mask_lanes()
    at_least = Digits(1 + ESCAPE, blocks)  # plane n has the quotients that are at least n
    for block, coded in _vectors_of_masks(group):
        at_least[0].store(block, coded)
    reader.read_nested(at_least[0], blocks, ESCAPE, group.prefetch)

    all_widths, width_digits = stack(U16, GROUP), Digits(len(_NIBBLE))
    for step, i in _steps(group):
        all_widths.store(i, widths := code.widths(layout.exponents(group.base.load(i, lanes))))
        width_digits.store(step, widths, _NIBBLE)
    all_quotients, all_remainders = Digits(len(_UNDER_ESCAPE)), Digits(WIDEST, blocks)
    for block, coded in _vectors_of_masks(group):
        for digit in _UNDER_ESCAPE:  # a digit flips at each multiple of its value
            flips = at_least.masks(block, coded.lanes, range(2**digit, ESCAPE, 2**digit))
            all_quotients[digit].store(block, functools.reduce(operator.xor, flips))
        digits = width_digits.masks(block, coded.lanes, _NIBBLE)
        has_remainder = coded & ~at_least[ESCAPE].load(block, coded.lanes)
        for byte in _bytes(code):
            for bit in byte:  # what is present, until the plane itself is read
                all_remainders[bit].store(block, exceed(digits, bit) & has_remainder)
    reader.read(all_remainders[0], all_remainders[0], code.planes * blocks)

    for step, i in _steps(group):
        quotients = all_quotients.load(step, _UNDER_ESCAPE)
        remainders = Variable(constant([0] * lanes, U16))
        for byte in _bytes(code):
            remainders.set(remainders.get() | all_remainders.load(step, byte))
        for is_fresh in either(code.is_fresh):
            if is_fresh:
                words = code.join_fresh(quotients, remainders.get())
            else:
                widths, base = all_widths.load(i, lanes), group.base.load(i, lanes)
                words = code.join(quotients, remainders.get(), widths, base)
            group.words.store(i, words)

    escaped, packed = Selection(), stack(U16, GROUP)
    with when((count := escaped.select(at_least[ESCAPE], blocks)) > 0):
        reader.read_words(packed, count)
        escaped.scatter(packed, group.words)


def _blocks(group: Group) -> Vector:
    return (group.length + BLOCK - 1) // BLOCK


def _steps(group: Group) -> Iterator[tuple[Vector, Vector]]:
    """Loop over the steps of `Digits`, and yield each with its first word."""
    for step in loop(0, _blocks(group) * (BLOCK // mask_lanes())):
        yield step, step * mask_lanes()


def _vectors_of_masks(group: Group) -> Iterator[tuple[Vector, Vector]]:
    """Loop over vectors of blocks. Yield a vector's first block, and masks of the group's words.

    The last vector comes first, so that what it stores past a plane's end is overwritten.
    """
    words = mask_lanes() // 8 * BLOCK
    last = group.length - 1 & -words
    for done in loop(0, group.length, words):
        starts = last - done + constant(range(0, words, BLOCK), I64)
        yield (last - done) // BLOCK, lowest_bits(group.length - starts)


def _bytes(code: Code) -> Iterator[range]:
    """Yield the bits of a remainder's low byte, and then those of its high byte if it has one."""
    yield range(8)
    with when(code.planes > 8):
        yield range(8, WIDEST)

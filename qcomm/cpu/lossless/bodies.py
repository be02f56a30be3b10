"""Write and read the body of a group that is neither unchanged nor raw.

The changed words of a sparse group are first packed together. So the planes of quotients and
remainders always cover dense arrays, and their cost follows the number of words that are coded.
An array of masks holds one plane after another, each of `blocks` masks.
"""

import functools
import itertools
import operator
from collections.abc import Iterator

from qcomm.cpu.lossless.digits import Digits, exceed, numbers_of
from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.lossless.masks import BLOCK, BLOCKS, Selection, any_in_spans, find_changes, parts_of
from qcomm.cpu.lossless.planes import SLACK, WIDEST, Reader, Writer
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.bits import lowest_bits, mask_lanes
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import (
    I64,
    U16,
    U64,
    Lane,
    Vector,
    constant,
    minimum,
)
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS

_LEVELS = list(itertools.pairwise((BLOCK, *SPANS)))  # of the bitmap: a span, and the parts it has


def write_body(group: Group, code: Code) -> Pointer:
    """Return the group's body, on the stack."""
    writer, length = Writer(), Variable(group.length)
    words, base = stack(U16, GROUP), stack(U16, GROUP)
    with when(code.is_sparse):
        masks, changes = stack(U64, BLOCKS), Selection()
        find_changes(group, masks)
        spans = constant([1] * BLOCKS, U64)
        for span, part in _LEVELS:
            parts = any_in_spans(masks.load(0, BLOCKS), part)
            writer.put(0, parts, parts_of(spans, span, part))
            writer.keep(BLOCKS)
            spans = parts
        length.set(changes.select(masks, BLOCKS))
        changes.gather(group.words, words)
        changes.gather(group.base, base)
    _write_words(writer, _packed_if(code.is_sparse, group, words, base, length.get()), code)
    return writer.finish()


def read_body(body: Pointer, group: Group, code: Code) -> None:
    """Fill in the group's words, which may be its base."""
    reader, length = Reader(body), Variable(group.length)
    packed, changes = stack(U16, GROUP), Selection()
    with when(code.is_sparse):
        keep_base(group)
        masks = stack(U64, BLOCKS)
        masks.store(0, constant([1] * BLOCKS, U64))
        for span, part in _LEVELS:
            masks.store(0, parts_of(masks.load(0, BLOCKS), span, part))
            reader.read(masks, masks, BLOCKS)
        length.set(changes.select(masks, BLOCKS))
        changes.gather(group.base, packed)
    _read_words(reader, _packed_if(code.is_sparse, group, packed, packed, length.get()), code)
    with when(code.is_sparse):
        changes.scatter(packed, group.words)


def keep_base(group: Group) -> None:
    for i in loop(0, GROUP, LANES):
        group.prefetch(i, LANES)
        group.words.store(i, group.base.load(i, LANES))


def _packed_if(
    is_sparse: Vector, group: Group, words: Pointer, base: Pointer, length: Vector
) -> Group:
    words, base = words.where(is_sparse, group.words), base.where(is_sparse, group.base)
    return group._replace(words=words, base=base, length=length)


def _write_words(writer: Writer, group: Group, code: Code) -> None:
    layout, blocks, lanes = group.layout, group.length + (BLOCK - 1) >> 6, mask_lanes()
    prefixes, all_remainders = Digits(8), Digits(WIDEST)
    for is_fresh in either(code.is_fresh):
        for step in loop(0, blocks * (BLOCK // lanes)):
            i = step * lanes
            group.prefetch(i, lanes)
            words, base = group.words.load(i, lanes), group.base.load(i, lanes)
            if is_fresh:
                widths = layout.widest
                quotients, remainders = code.split_fresh(words)
            else:
                widths = code.widths(layout.exponents(base))
                quotients, remainders = code.split(layout.distances(words, base), widths)
            prefixes.store(step, minimum(quotients, ESCAPE) | widths << 4, range(8))
            for byte in _bytes(code):
                all_remainders.store(step, remainders, byte)

    escapes = stack(U64, BLOCKS)
    for block, present in _vectors_of_masks(group):
        digits, real = prefixes.load(block, present.lanes, range(8)), present
        for level in range(ESCAPE):
            plane = exceed(digits[:4], level) & real
            writer.put(level * blocks + block, plane, present)
            present = plane
        escapes.store(block, present)
        for byte in _bytes(code):
            for bit, plane in zip(byte, all_remainders.load(block, real.lanes, byte), strict=True):
                has_bit = exceed(digits[4:], bit) & real & ~present
                writer.put((ESCAPE + bit) * blocks + block, plane, has_bit)
    writer.keep((ESCAPE + code.planes) * blocks)

    selection, packed = Selection(), stack(U16, GROUP)
    with when((count := selection.select(escapes, blocks)) > 0):
        selection.gather(group.words, packed)
        writer.add_words(packed, count)


def _read_words(reader: Reader, group: Group, code: Code) -> None:
    layout, blocks, lanes = group.layout, group.length + (BLOCK - 1) >> 6, mask_lanes()
    unary, binary = (stack(U64, planes * BLOCKS + SLACK) for planes in (1 + ESCAPE, WIDEST))
    for block, real in _vectors_of_masks(group):
        unary.store(block, real)
    reader.read_nested(unary, blocks, ESCAPE)
    escapes, all_widths, width_digits = unary + ESCAPE * blocks, stack(U16, GROUP), Digits(4)

    for step in loop(0, blocks * (BLOCK // lanes)):
        widths = code.widths(layout.exponents(group.base.load(step * lanes, lanes)))
        all_widths.store(step * lanes, widths)
        width_digits.store(step, widths, range(4))
    quotient_digits = stack(U64, 3 * BLOCKS)
    for block, real in _vectors_of_masks(group):
        digits = width_digits.load(block, real.lanes, range(4))
        has_remainder = real & ~escapes.load(block, real.lanes)
        for byte in _bytes(code):
            for bit in byte:
                binary.store(bit * blocks + block, exceed(digits, bit) & has_remainder)
        # A quotient's digit flips at each multiple of its value. An escape's does not matter.
        for digit in range(3):
            flips = range(2**digit, ESCAPE, 2**digit)
            masks = [unary.load(n * blocks + block, real.lanes) for n in flips]
            quotient_digits.store(digit * BLOCKS + block, functools.reduce(operator.xor, masks))
    reader.read(binary, binary, code.planes * blocks)

    for step in loop(0, blocks * (BLOCK // lanes)):
        i, lane = step * lanes, Lane("u", lanes)
        group.prefetch(i, lanes)
        quotients = numbers_of(
            [(quotient_digits + d * BLOCKS).view(lane).load(step) for d in range(3)]
        )
        total = Variable(constant([0] * lanes, U16))
        for byte in _bytes(code):
            digits = [(binary + bit * blocks).view(lane).load(step) for bit in byte]
            total.set(total.get() | numbers_of(digits) << byte.start)
        for is_fresh in either(code.is_fresh):
            if is_fresh:
                words = code.join_fresh(quotients, total.get())
            else:
                widths, base = all_widths.load(i, lanes), group.base.load(i, lanes)
                words = code.join(quotients, total.get(), widths, base)
            group.words.store(i, words)

    selection, packed = Selection(), stack(U16, GROUP)
    with when((count := selection.select(escapes, blocks)) > 0):
        reader.read_words(packed, count)
        selection.scatter(packed, group.words)


def _vectors_of_masks(group: Group) -> Iterator[tuple[Vector, Vector]]:
    """Loop over a vector of blocks at a time. Yield the first, and masks of the group's words.

    The last vector comes first, because what it stores past a plane's end must be overwritten.
    """
    lanes = mask_lanes() // 8
    words = lanes * BLOCK
    last = group.length - 1 & -words
    for done in loop(0, group.length, words):
        firsts = last - done + constant(range(0, words, BLOCK), I64)
        yield last - done >> 6, lowest_bits(group.length - firsts)


def _bytes(code: Code) -> Iterator[range]:
    """Yield the bits of a remainder's low byte, and then those of its high byte if it has one."""
    yield range(8)
    with when(code.planes > 8):
        yield range(8, WIDEST)

"""Write and read the body of a group that is neither unchanged nor raw.

The changed words of a sparse group are first packed together. So the planes of quotients and
remainders always cover dense arrays, and their cost follows the number of words that are coded.
An array of masks holds one plane after another, each of `blocks` masks.
"""

import functools
import itertools
import operator
from collections.abc import Iterator

from qcomm.cpu.lossless.groups import LANES, Group
from qcomm.cpu.lossless.masks import BLOCK, BLOCKS, Selection, any_in_spans, find_changes, parts_of
from qcomm.cpu.lossless.planes import SLACK, WIDEST, Reader, Writer
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.bits import as_lanes, lowest_bits
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import I8, I64, U8, U16, U64, Vector, broadcast, constant, minimum, where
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
    layout, blocks = group.layout, group.length + (BLOCK - 1) >> 6
    escapes = stack(U64, BLOCKS)
    for block in loop(0, blocks):
        group.prefetch(block * BLOCK, BLOCK)
        words, base = (each.load(block * BLOCK, BLOCK) for each in (group.words, group.base))
        fields = [Variable(constant([0] * BLOCK, lane)) for lane in (I8, I8, U16)]
        for is_fresh in either(code.is_fresh):
            if is_fresh:
                widths = broadcast(layout.widest, U16, BLOCK)
                quotients, remainders = code.split_fresh(words)
            else:
                widths = code.widths(layout.exponents(base))
                quotients, remainders = code.split(layout.distances(words, base), widths)
            values = minimum(quotients, ESCAPE).to(I8), widths.to(I8), remainders
            for field, value in zip(fields, values, strict=True):
                field.set(value)
        quotients, widths, remainders = (field.get() for field in fields)
        is_real = constant(range(BLOCK), I8) < minimum(group.length - block * BLOCK, BLOCK).to(I8)
        quotients = where(is_real, quotients, -1)

        present = is_real.view(U64)
        for level in range(ESCAPE):
            plane = (quotients > level).view(U64)
            writer.put(level * blocks + block, plane, present)
            present = plane
        escapes.store(block, present)

        widths = where(quotients.view(U8) < ESCAPE, widths, 0)
        for byte in _bytes(code):
            of_byte = (remainders >> byte.start).to(I8)
            for bit in byte:
                plane, present = of_byte << 7 - bit % 8 < 0, widths > bit
                writer.put((ESCAPE + bit) * blocks + block, plane.view(U64), present.view(U64))
    writer.keep((ESCAPE + code.planes) * blocks)

    selection, packed = Selection(), stack(U16, GROUP)
    with when((count := selection.select(escapes, blocks)) > 0):
        selection.gather(group.words, packed)
        writer.add_words(packed, count)


def _read_words(reader: Reader, group: Group, code: Code) -> None:
    layout, blocks = group.layout, group.length + (BLOCK - 1) >> 6
    unary, binary = (stack(U64, planes * BLOCKS + SLACK) for planes in (1 + ESCAPE, WIDEST))
    unary.store(0, lowest_bits(group.length - constant(range(0, GROUP, BLOCK), I64)))
    reader.read_nested(unary, blocks, ESCAPE)
    escapes, all_widths = unary + ESCAPE * blocks, stack(U16, GROUP)

    for is_fresh in either(code.is_fresh):
        for block in loop(0, blocks):
            group.prefetch(block * BLOCK, BLOCK)
            has_remainder = unary.load(block) & ~escapes.load(block)
            if is_fresh:
                widths = broadcast(layout.widest, U16, BLOCK)
            else:
                widths = code.widths(layout.exponents(group.base.load(block * BLOCK, BLOCK)))
                all_widths.store(block * BLOCK, widths)
            for byte in _bytes(code):
                for bit in byte:
                    if is_fresh:
                        present = where(layout.widest > bit, has_remainder, 0)
                    else:
                        present = (widths.to(I8) > bit).view(U64) & has_remainder
                    binary.store(bit * blocks + block, present)
    reader.read(binary, binary, code.planes * blocks)

    for block in loop(0, blocks):
        # A quotient's digit flips at each multiple of its value. An escape's does not matter.
        digits = [
            functools.reduce(
                operator.xor, [unary.load(n * blocks + block) for n in range(value, ESCAPE, value)]
            )
            for value in (2**digit for digit in range((ESCAPE - 1).bit_length()))
        ]
        quotients, total = _numbers(digits), Variable(constant([0] * BLOCK, U16))
        for byte in _bytes(code):
            digits = [binary.load(bit * blocks + block) for bit in byte]
            total.set(total.get() | _numbers(digits) << byte.start)
        i = block * BLOCK
        for is_fresh in either(code.is_fresh):
            if is_fresh:
                words = code.join_fresh(quotients, total.get())
            else:
                widths, base = all_widths.load(i, BLOCK), group.base.load(i, BLOCK)
                words = code.join(quotients, total.get(), widths, base)
            group.words.store(i, words)

    selection, packed = Selection(), stack(U16, GROUP)
    with when((count := selection.select(escapes, blocks)) > 0):
        reader.read_words(packed, count)
        selection.scatter(packed, group.words)


def _bytes(code: Code) -> Iterator[range]:
    """Yield the bits of a remainder's low byte, and then those of its high byte if it has one."""
    yield range(8)
    with when(code.planes > 8):
        yield range(8, WIDEST)


def _numbers(digits: list[Vector]) -> Vector:
    """Return a block's numbers, given a mask for each of their binary digits, the lowest first."""
    numbers = constant([0] * BLOCK, U8)
    for mask in reversed(digits):
        numbers = numbers + numbers + as_lanes(mask).to(U8)
    return numbers.to(U16)

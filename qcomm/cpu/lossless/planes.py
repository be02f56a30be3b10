"""Write and read a body's planes. A plane is a mask of 64 bits for each *block* of 64 words.

A second mask says which of a block's bits are *present* in the body, which holds only those.
"""

from collections.abc import Callable, Iterator

from qcomm.cpu.simd import bits
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack
from qcomm.cpu.simd.vector import I64, U16, U64, Operand, Vector, constant, minimum, where
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS

BLOCK = 64
BLOCKS = GROUP // BLOCK

# No entry or body can lead a reader or writer further than this many int32: a full bitmap, an
# escape for every word, and the two uint64 that the last access spans.
REACH = (sum(GROUP // span for span in SPANS) + GROUP * (ESCAPE + 16)) // 32 + 4

_TOGETHER = 4  # blocks in one vector, on a processor that cannot move their bits one by one


def firsts(span: int) -> int:
    """Return a mask of the first word of each span. In a bitmap that word stands for its span."""
    return sum(1 << word for word in range(0, BLOCK, span))


def bitmap_level(changed: Vector, span: int) -> Vector:
    """Return which spans have a changed word."""
    for digit in range(span.bit_length() - 1):
        changed |= changed >> 2**digit
    return changed & firsts(span)


def parts(spans: Vector, span: int, part: int) -> Vector:
    """Return the first word of each part of the spans that are set."""
    return spans * (firsts(part) % 2**span)


def gather(words: Pointer, masks: Pointer, blocks: Operand, packed: Pointer) -> Vector:
    """Copy the words under `masks` to the start of `packed`, and return their number."""
    count = Variable(constant(0, I64))
    for block in loop(0, blocks):
        mask = masks.load(block)
        bits.compress(words + block * BLOCK, mask, packed + count.get())
        count.set(count.get() + bits.count_ones(mask))
    return count.get()


def scatter(packed: Pointer, masks: Pointer, blocks: Operand, words: Pointer) -> None:
    count = Variable(constant(0, I64))
    for block in loop(0, blocks):
        mask = masks.load(block)
        bits.expand(packed + count.get(), mask, words + block * BLOCK)
        count.set(count.get() + bits.count_ones(mask))


class Writer:
    """Appends bits to an array of `REACH` int32. The bits that follow the last are zeros."""

    def __init__(self) -> None:
        self.body = stack(U64, REACH // 2)
        self.position, self._last = Variable(constant(0, I64)), Variable(constant(0, U64))

    def plane(self, blocks: Operand, masks: Callable[[Vector], tuple[Vector, Vector]]) -> None:
        """Append a plane. `masks(block)` gives a block's bits, and which of them are present."""
        if bits.has_bit_moves():
            for block in loop(0, blocks):
                plane, present = masks(block)
                self._append(bits.extract(plane, present), bits.count_ones(present))
            return
        planes, presents = stack(U64, BLOCKS), stack(U64, BLOCKS)
        for block in loop(0, blocks):
            plane, present = masks(block)
            planes.store(block, plane)
            presents.store(block, present)
        for block in loop(0, blocks, _TOGETHER):
            plane, present = planes.load(block, _TOGETHER), presents.load(block, _TOGETHER)
            planes.store(block, bits.extract(plane, present))
        for block in loop(0, blocks):
            self._append(planes.load(block), bits.count_ones(presents.load(block)))

    def words(self, words: Pointer, count: Vector) -> None:
        for i in loop(0, count, 4):
            length = minimum(count - i, 4) * 16
            self._append(words.load(i, 4).view(U64) & bits.lowest_bits(length), length)

    def finish(self) -> Pointer:
        self.body.store(self.position.get() >> 6, self._last.get())
        return self.body

    def _append(self, value: Vector, length: Vector) -> None:
        start = self.position.get()
        used, end = (start & 63).view(U64), start + length
        merged = self._last.get() | value << used
        self.body.store(start >> 6, merged)
        self._last.set(where(start ^ end > 63, value >> 1 >> (used ^ 63), merged))
        self.position.set(end)


class Reader:
    """Takes bits from an array of `REACH` int32."""

    def __init__(self, body: Pointer) -> None:
        self._body, self.position = body.view(U64), Variable(constant(0, I64))

    def plane(
        self, blocks: Operand, present: Callable[[Vector], Vector]
    ) -> Iterator[tuple[Vector, Vector]]:
        """Loop over a plane, and yield each block with its bits. Absent bits are zeros."""
        if bits.has_bit_moves():
            for block in loop(0, blocks):
                mask = present(block)
                yield block, bits.deposit(self._take(bits.count_ones(mask)), mask)
            return
        planes, presents = stack(U64, BLOCKS), stack(U64, BLOCKS)
        for block in loop(0, blocks):
            presents.store(block, mask := present(block))
            planes.store(block, self._take(bits.count_ones(mask)))
        for block in loop(0, blocks, _TOGETHER):
            plane, mask = planes.load(block, _TOGETHER), presents.load(block, _TOGETHER)
            planes.store(block, bits.deposit(plane, mask))
        for block in loop(0, blocks):
            yield block, planes.load(block)

    def words(self, words: Pointer, count: Vector) -> None:
        """Read the words that end a body, and up to three more."""
        for i in loop(0, count, 4):
            words.store(i, self._take(64).view(U16))

    def _take(self, length: Operand) -> Vector:
        """Return the next 64 bits, and move on by `length`."""
        start = self.position.get()
        self.position.set(start + length)
        pair = self._body + (start >> 6)
        return bits.shift_pair(pair.load(1), pair.load(0), start)

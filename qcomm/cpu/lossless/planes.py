"""Move a body's planes between masks and a stream of bits.

Each mask of a plane comes with a second, of the bits that are *present*. The stream has only those.
"""

from qcomm.cpu.lossless.masks import BLOCKS
from qcomm.cpu.simd import bits
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack
from qcomm.cpu.simd.vector import (
    I64,
    U16,
    U64,
    Operand,
    Vector,
    broadcast,
    constant,
)
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS

WIDEST = 15  # bits of a remainder
SLACK = 8  # masks in a vector. An array of masks has room for one more vector than it holds

# No entry or body can lead a reader or writer further than this many int32: a full bitmap, an
# escape for every word, and two vectors.
REACH = (sum(GROUP // span for span in SPANS) + GROUP * (ESCAPE + 16)) // 32 + 4 * SLACK

_LANES = 4
_MOST_MASKS = (len(SPANS) + ESCAPE + WIDEST + 16) * BLOCKS + SLACK


class Writer:
    """Collects all of a body's masks, and then packs them in one pass.

    Let a mask's present bits be v, and start at bit p of the stream. A running XOR of the values
    rotate_left(v, p) has every bit in its place within 64. Its state is noted at each multiple of
    64 bits, and the XOR of two consecutive notes is then 64 bits of the stream.
    """

    def __init__(self) -> None:
        self._planes, self._present = stack(U64, _MOST_MASKS), stack(U64, _MOST_MASKS)
        self._count = Variable(constant(0, I64))

    def put(self, index: Operand, plane: Vector, present: Vector) -> None:
        """Set masks, `index` places after those that have been kept."""
        self._planes.store(self._count.get() + index, plane)
        self._present.store(self._count.get() + index, present)

    def keep(self, count: Operand) -> None:
        self._count.set(self._count.get() + count)

    def add_words(self, words: Pointer, count: Vector) -> None:
        for i in loop(0, count, 4 * SLACK):
            lengths = 16 * (count - i - constant(range(0, 4 * SLACK, 4), I64))
            self.put(i >> 2, words.load(i, 4 * SLACK).view(U64), bits.lowest_bits(lengths))
        self.keep(count + 3 >> 2)

    def finish(self) -> Pointer:
        """Return the stream, which ends in zeros up to a multiple of 64 bits."""
        notes = stack(U64, REACH // 2 + 1) + 1
        position, state = Variable(constant(0, I64)), Variable(constant(0, U64))
        if not bits.has_bit_moves():
            for i in loop(0, self._count.get(), _LANES):
                planes, present = self._planes.load(i, _LANES), self._present.load(i, _LANES)
                self._planes.store(i, bits.extract(planes, present))
        for i in loop(0, self._count.get()):
            start, value, present = position.get(), self._planes.load(i), self._present.load(i)
            if bits.has_bit_moves():
                value = bits.extract(value, present)
            notes.store(start >> 6, state.get() ^ value << (start & 63).view(U64))
            state.set(state.get() ^ bits.rotate_left(value, start))
            position.set(start + bits.count_ones(present))
        notes.store(-1, constant(0, U64))
        notes.store(position.get() >> 6, state.get())
        body = stack(U64, REACH // 2)
        for i in loop(0, position.get() + 63 >> 6, SLACK):
            body.store(i, notes.load(i, SLACK) ^ notes.load(i - 1, SLACK))
        return body


class Reader:
    """Takes bits from an array of `REACH` int32."""

    def __init__(self, body: Pointer) -> None:
        self._body, self._position = body.view(U64), Variable(constant(0, I64))

    def read(self, present: Pointer, planes: Pointer, count: Operand) -> None:
        """Read `count` masks into `planes`, which may be `present`. Absent bits become zeros.

        The masks that follow in `planes` may be overwritten, with bits of those in `present`.
        """
        if bits.has_bit_moves():
            for i in loop(0, count):
                mask = present.load(i)
                planes.store(i, bits.deposit(self._take(bits.count_ones(mask)), mask))
            return
        values = stack(U64, WIDEST * BLOCKS + SLACK)
        for i in loop(0, count):
            values.store(i, self._take(bits.count_ones(present.load(i))))
        for i in loop(0, count, _LANES):
            planes.store(i, bits.deposit(values.load(i, _LANES), present.load(i, _LANES)))

    def read_nested(self, masks: Pointer, blocks: Vector, planes: int) -> None:
        """Read planes that follow the one in `masks`. Each has the set bits of the one before."""
        if bits.has_bit_moves():
            self.read(masks, masks + blocks, planes * blocks)
        else:
            for start in loop(0, planes * blocks, blocks):
                self.read(masks + start, masks + (start + blocks), blocks)

    def read_words(self, words: Pointer, count: Vector) -> None:
        """Read the words that end a body into an array with room for a group."""
        start = self._position.get()
        shifts = broadcast(start, I64, SLACK)
        for i in loop(0, count, 4 * SLACK):
            pairs = self._body + ((start >> 6) + (i >> 2))
            values = bits.shift_pair(pairs.load(1, SLACK), pairs.load(0, SLACK), shifts)
            words.store(i, values.view(U16))

    def _take(self, length: Operand) -> Vector:
        """Return the next 64 bits, and move on by `length`."""
        start = self._position.get()
        self._position.set(start + length)
        pair = self._body + (start >> 6)
        return bits.shift_pair(pair.load(1), pair.load(0), start)

"""Move a body's planes between masks and a stream of bits.

Each mask of a plane comes with a second, of the bits that are *present*. The stream has only those.
"""

from collections.abc import Iterator

from qcomm.cpu.lossless.groups import LANES, Prefetch
from qcomm.cpu.lossless.masks import BLOCKS
from qcomm.cpu.lossless.words import WIDEST
from qcomm.cpu.simd import bits
from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack
from qcomm.cpu.simd.vector import I64, U16, U64, Operand, Vector, broadcast, constant
from qcomm.formats.lossless import ESCAPE, GROUP, SPANS

_MASKS = LANES // 4  # in a vector

# No entry or body leads a reader or writer further than this many int32: a full bitmap, an escape
# for every word, and two vectors.
REACH = (sum(GROUP // span for span in SPANS) + GROUP * (ESCAPE + 16)) // 32 + LANES

_MOST_MASKS = (len(SPANS) + ESCAPE + WIDEST + 16) * BLOCKS + _MASKS


class Writer:
    """Collects all of a body's masks, and then packs them in one pass.

    Let a mask's present bits be v, and start at bit p of the stream. A running XOR of the values
    rotate_left(v, p) holds every bit at its place modulo 64. Its state is noted at each multiple
    of 64 bits, and the XOR of two consecutive notes is then 64 bits of the stream.
    """

    def __init__(self) -> None:
        self._planes, self._present = stack(U64, _MOST_MASKS), stack(U64, _MOST_MASKS)
        self._count = Variable(constant(0, I64))

    def put(self, index: Operand, plane: Vector, present: Vector) -> None:
        """Set a vector of masks, `index` places after those that have been kept."""
        self._planes.store(self._count.get() + index, plane)
        self._present.store(self._count.get() + index, present)

    def keep(self, count: Operand) -> None:
        self._count.set(self._count.get() + count)

    def add_words(self, words: Pointer, count: Vector) -> None:
        for i in loop(0, count, LANES):
            lengths = 16 * (count - i - constant(range(0, LANES, 4), I64))
            self.put(i >> 2, words.load(i, LANES).view(U64), bits.lowest_bits(lengths))
        self.keep(count + 3 >> 2)

    def finish(self, prefetch: Prefetch) -> Pointer:
        """Return the stream, which ends in zeros up to a multiple of 64 bits."""
        nothing = constant([0] * _MASKS, U64)
        self.put(0, nothing, nothing)
        if not bits.has_bit_moves():
            for i in loop(0, self._count.get(), _MASKS):
                plane, present = self._planes.load(i, _MASKS), self._present.load(i, _MASKS)
                self._planes.store(i, bits.extract(plane, present))

        notes, body = stack(U64, REACH // 2 + 1) + 1, stack(U64, REACH // 2)
        position, state = Variable(constant(0, I64)), Variable(constant(0, U64))
        notes.store(-1, state.get())
        for i in _unrolled(self._count.get(), _MASKS, prefetch):
            start, value, present = position.get(), self._planes.load(i), self._present.load(i)
            if bits.has_bit_moves():
                value = bits.extract(value, present)
            notes.store(start >> 6, state.get() ^ value << (start & 63).view(U64))
            state.set(state.get() ^ bits.rotate_left(value, start))
            position.set(start + bits.count_ones(present))
        notes.store(position.get() >> 6, state.get())
        for i in loop(0, position.get() + 63 >> 6, _MASKS):
            body.store(i, notes.load(i, _MASKS) ^ notes.load(i - 1, _MASKS))
        return body


class Reader:
    """Takes bits from an array of `REACH` int32."""

    def __init__(self, body: Pointer) -> None:
        self._body, self._position = body.view(U64), Variable(constant(0, I64))

    def read(self, present: Pointer, planes: Pointer, count: Operand) -> None:
        """Read `count` masks into `planes`, which may be `present`. Absent bits become zeros.

        Up to a whole vector, the masks that follow get arbitrary bits among those in `present`.
        """
        if bits.has_bit_moves():
            for i in loop(0, count):
                planes.store(i, self._read_mask(present.load(i)))
            return
        values = stack(U64, WIDEST * BLOCKS)
        for i in loop(0, count):
            values.store(i, self._take(present.load(i)))
        for i in loop(0, count, _MASKS):
            planes.store(i, bits.deposit(values.load(i, _MASKS), present.load(i, _MASKS)))

    def read_nested(self, masks: Pointer, blocks: Vector, planes: int, prefetch: Prefetch) -> None:
        """Read planes after the one in `masks`. A plane's set bits are present in the next."""
        if bits.has_bit_moves():
            for i in _unrolled(planes * blocks, planes // 2, prefetch):
                masks.store(i + blocks, self._read_mask(masks.load(i)))
            return
        for start in loop(0, planes * blocks, blocks):
            self.read(masks + start, masks + (start + blocks), blocks)

    def read_words(self, words: Pointer, count: Vector) -> None:
        """Read the words that end a body, into an array with room for a group."""
        start = self._position.get()
        for i in loop(0, count, LANES):
            pairs = self._body + ((start >> 6) + (i >> 2))
            high, low = pairs.load(1, _MASKS), pairs.load(0, _MASKS)
            words.store(i, bits.shift_pair(high, low, broadcast(start, I64, _MASKS)).view(U16))

    def _read_mask(self, present: Vector) -> Vector:
        return bits.deposit(self._take(present), present)

    def _take(self, present: Vector) -> Vector:
        """Return the next 64 bits, and move on by as many as are present."""
        start = self._position.get()
        self._position.set(start + bits.count_ones(present))
        pair = self._body + (start >> 6)
        return bits.shift_pair(pair.load(1), pair.load(0), start)


def _unrolled(count: Vector, together: int, prefetch: Prefetch) -> Iterator[Vector]:
    """Loop up to `count`, rounded up to a multiple of `together`. Each turn prefetches a line."""
    for first in loop(0, count, together):
        prefetch(first * (LANES // together))
        for i in range(together):
            yield first + i

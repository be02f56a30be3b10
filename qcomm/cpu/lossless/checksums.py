"""The checksum: the sum over i of mix(i-th 8 bytes + (i + 1) * POSITION_STEP), modulo 2**64."""

import operator

from qcomm.cpu.simd.flow import Pointer, Variable, loop, stack, when
from qcomm.cpu.simd.vector import U16, U64, Vector, constant, minimum, reduce, where
from qcomm.formats.lossless import MULTIPLIER, POSITION_STEP

PIECE = 1 << 16  # words; threads share a row in pieces, whose sums they add atomically

_TERMS = 8  # of the sum at once
_WORDS = 4 * _TERMS
_AHEAD = 2048  # the prefetch distance, in words


def add_up(
    first: Vector, last: Vector, length: Vector, rows: Vector, stride: Vector, totals: Vector
) -> None:
    """Add pieces `first` to `last`, counted through all rows, to the totals of their rows."""
    pieces, lanes = (length + (PIECE - 1)) // PIECE, constant(range(_TERMS), U64)
    padded = stack(U16, _WORDS)
    for piece in loop(first, last):
        row, start = piece // pieces, piece % pieces * PIECE
        words, count = Pointer(rows, U16) + (row * stride + start), minimum(length - start, PIECE)
        positions = Variable((lanes + (start // 4 + 1).view(U64)) * POSITION_STEP)
        total, whole = Variable(constant([0] * _TERMS, U64)), count & -_WORDS
        for i in loop(0, whole, _WORDS):
            words.prefetch(i + _AHEAD)
            total.set(total.get() + _mix(words.load(i, _WORDS).view(U64) + positions.get()))
            positions.set(positions.get() + _TERMS * POSITION_STEP % 2**64)
        with when(whole < count):
            padded.clear(_WORDS)
            padded.copy_from(words + whole, count - whole)
            terms = _mix(padded.load(0, _WORDS).view(U64) + positions.get())
            total.set(total.get() + where(4 * lanes < (count - whole).view(U64), terms, 0))
        (Pointer(totals, U64) + row).fetch_add(reduce(total.get(), operator.add))


def _mix(x: Vector) -> Vector:
    for _ in range(2):
        x = (x ^ x >> 32) * MULTIPLIER
    return x ^ x >> 32

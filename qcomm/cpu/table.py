"""Helpers for the staged kernels that walk a segment table."""

from collections.abc import Iterator
from typing import Any

from qcomm.cpu.simd.flow import Pointer, loop
from qcomm.cpu.simd.vector import F32, I64, Operand, Vector, broadcast
from qcomm.ref.segment_table import FIELDS, Entry

WIDTHS = (16, 4, 1)  # lanes in the vectors that cover a row
LANES = WIDTHS[0]


def load_entry(table: Vector, number: Vector) -> Any:
    """Load row `number` of the table as an `Entry` of scalars."""
    fields: list[Any] = [Pointer(table, I64).load(number * FIELDS + k) for k in range(FIELDS)]
    return Entry(*fields)


def vectors(start: Operand, stop: Vector) -> Iterator[tuple[Vector, int]]:
    """Yield (index, lanes) from `start` to `stop`: wide vectors first, then narrower ones."""
    start = broadcast(start, I64)
    for lanes in WIDTHS:
        end = stop - (stop - start & lanes - 1)
        for index in loop(start, end, lanes):
            yield index, lanes
        start = end


def power(biased: Vector) -> Vector:
    """The fp32 power of two with this int32 exponent field."""
    return (biased << 23).view(F32)

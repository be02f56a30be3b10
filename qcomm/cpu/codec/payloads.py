"""Load and store the codes and scales of a run of groups, as staged code."""

from collections.abc import Iterator

from qcomm.cpu.codec.wire import Wire
from qcomm.cpu.simd.flow import Pointer, loop
from qcomm.cpu.simd.vector import F32, I64, U8, U16, Lane, Vector, constant, minimum
from qcomm.formats import round_up
from qcomm.formats.scales import Scale


class Groups:
    """The addresses of the fp32 values, codes and scales in a run of scaled groups."""

    def __init__(
        self, wire: Wire, scale: Scale, values: Vector, payload: Vector, size: Vector
    ) -> None:
        self.lanes, self.one_vector = wire.lanes, wire.one_vector
        self.size = constant(self.lanes, I64) if self.one_vector else size
        self._code_bits, self._alignment = wire.element.bits, scale.alignment
        self._scale_bytes = len(scale.poison)
        self._code_bytes = round_up(self.size * self._code_bits // 8, self._alignment)
        self._values, self._payload = Pointer(values, F32), Pointer(payload, U8)

    def values(self, group: Vector) -> Pointer:
        return self._values + group * self.size

    def scale(self, group: Vector) -> Pointer:
        return (self._codes(group) + self._code_bytes).view(Lane("u", 8 * self._scale_bytes))

    def columns(self) -> Iterator[Vector]:
        """Yield where each vector of a group starts. The last moves back to end with the group."""
        if self.one_vector:
            yield constant(0, I64)
        else:
            for column in loop(0, self.size, self.lanes):
                yield minimum(column, self.size - self.lanes)

    def clear_gap(self, group: Vector) -> None:
        """Zero the padding between codes and scale. It may overwrite codes, so call it first."""
        if self._alignment > 1 and not (self.one_vector and self.lanes >= self._alignment):
            gap = constant([0] * self._alignment, U8)
            self._codes(group).store(self._code_bytes - self._alignment, gap)

    def store_codes(self, group: Vector, column: Vector, codes: Vector) -> None:
        if self._code_bits == 4:
            pairs = codes.view(U16)  # the shift puts the high byte's nibble above the low one's
            column, codes = column >> 1, (pairs | pairs >> 4).to(U8)
        self._codes(group).store(column, codes)

    def load_codes(self, group: Vector, column: Vector) -> Vector:
        if self._code_bits == 8:
            return self._codes(group).load(column, self.lanes)
        pairs = self._codes(group).load(column >> 1, self.lanes // 2).to(U16)
        return (pairs | pairs << 4).view(U8) & 15

    def _codes(self, group: Vector) -> Pointer:
        return self._payload + group * (self._code_bytes + self._scale_bytes)

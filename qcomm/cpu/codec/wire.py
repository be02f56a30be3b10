"""`Wire`: all that a codec loop is compiled from, and so the key of the compile cache."""

from typing import NamedTuple

from qcomm.formats import Format
from qcomm.formats.elements import Element
from qcomm.formats.rotations import Hadamard
from qcomm.formats.scales import Scale

LANES = 32  # values in the widest vector


class Wire(NamedTuple):
    """A format's records, and how its groups are cut into vectors.

    The group size comes at run time, so one loop serves all sizes that are cut alike.
    """

    codec: str
    element: Element
    scale: Scale | None
    rotation: Hadamard | None
    lanes: int
    one_vector: bool  # whether one vector holds a whole group, which makes its size a constant

    @property
    def keep_zeros(self) -> bool:
        return self.scale is not None and self.scale.keep_zeros


def describe(fmt: Format) -> Wire:
    lanes = min(LANES, 1 << fmt.group_size.bit_length() - 1)
    return Wire(fmt.codec, fmt.element, fmt.scale, fmt.rotation, lanes, lanes == fmt.group_size)

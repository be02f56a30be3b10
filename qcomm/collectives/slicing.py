"""Cut a buffer into windows, which bound scratch memory, and those into slices, which overlap.

Every cut falls between two groups, so none changes a result.
"""

import itertools
import math

from qcomm.comm.link import Link
from qcomm.formats import Format, round_up

WINDOW = 1 << 25  # values

_SMALL_SLICE = 640 << 10  # bytes, on average; a smaller one costs more to launch than it hides
_ENOUGH_SLICES = 6  # more are cut only to keep each under `_LARGE_SLICE`
_LARGE_SLICE = 4 << 20


def aligned_run(alignment: int, fmt: Format) -> int:
    """Return the fewest values that are whole groups, in a multiple of `alignment` bytes."""
    return fmt.group_size * alignment // math.gcd(fmt.group_bytes, alignment)


def unit(alignment: int, *formats: Format) -> int:
    """Return the step between cuts: aligned in each format, and for a GPU's 16-value loads."""
    return math.lcm(16, *(aligned_run(alignment, fmt) for fmt in formats))


def windows(span: slice, step: int, rows: int = 1) -> list[slice]:
    """Cut a span of columns into about equal parts, at multiples of `step` from its start."""
    count = max(1, math.ceil(length(span) * rows / WINDOW))
    width = round_up(max(1, math.ceil(length(span) / count)), step)
    return [
        slice(start, min(start + width, span.stop)) for start in range(span.start, span.stop, width)
    ]


def slices(link: Link, span: slice, step: int, nbytes: int) -> list[slice]:
    """Cut a span that takes `nbytes` encoded, at multiples of `step` from its start."""
    return list(filter(length, cut(span, step, taper(link, nbytes))))


def taper(link: Link, nbytes: int) -> list[int]:
    """Return the relative sizes of the slices for so many bytes.

    One slice is encoded or decoded while another is on the wire. The wire waits for the first
    one's encoding, and the caller for the last one's decoding, so those two are made small: six
    slices are 1, 3, 6, 6, 3 and 1 parts.
    """
    if not link.overlaps:
        return [1]
    count = max(1, min(_ENOUGH_SLICES, nbytes // _SMALL_SLICE), math.ceil(nbytes / _LARGE_SLICE))
    return [(1, 3, 6)[min(k, count - 1 - k, 2)] for k in range(count)]


def cut(span: slice, step: int, weights: list[int]) -> list[slice]:
    """Cut `span` into a part for each weight. Some may be empty."""
    *ends, total = itertools.accumulate(weights)
    edges = (span.start + length(span) * end // total // step * step for end in ends)
    return list(itertools.starmap(slice, itertools.pairwise([span.start, *edges, span.stop])))


def part(span: slice, index: int, room: int) -> slice:
    """Return part `index` of a span, cut every `room` values. The last may be short or empty."""
    start = min(span.start + index * room, span.stop)
    return slice(start, min(start + room, span.stop))


def relative(span: slice, outer: slice) -> slice:
    return slice(span.start - outer.start, span.stop - outer.start)


def length(span: slice) -> int:
    return span.stop - span.start

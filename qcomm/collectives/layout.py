"""Keep the parameters of a buffer apart, and their idle rows at zero.

Each parameter is padded to whole groups, so none shares a scale with another. Rows of one parameter
may share a scale, and a residual can outlast its row's gradient. Where either could disturb a row
that is zero on every rank, ranks exchange a flag for each row, and write zeros over the idle ones.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm import backends
from qcomm.collectives import slicing, tape
from qcomm.collectives.nodes import Route
from qcomm.formats import Format, get_format, round_up
from qcomm.segment_table import COLUMNS, FILL_IDLE, MARK, NO_FLAGS, PAD, UNPAD, Entry

_SHORTEST_INNER_ROW = 32  # values; so a convolution has a flag for each filter, not for each tap
_NATIVE = {torch.float16: get_format("fp16"), torch.bfloat16: get_format("bf16")}


class Segment(NamedTuple):
    """Columns of a buffer that belong to one parameter. Value i is in row i // row_width % rows."""

    name: str
    width: int
    fmt: Format
    gather_fmt: Format  # for an all-reduce's second rounding
    row_width: int
    rows: int

    @classmethod
    def of(cls, name: str, like: Tensor, fmt: Format, gather_fmt: Format) -> "Segment":
        """For values in the order in which the dense `like` has them in memory."""
        if like.is_complex():
            like = torch.view_as_real(like)
        while like.dim() > 2 and len(like) == 1:  # as in a table of positions, [1, length, width]
            like = like[0]
        width = like.numel()
        if like.dim() < 2 or len(like) == 1 or not width:
            return cls(name, width, fmt, gather_fmt, max(width, 1), 1)
        if not like.is_contiguous():
            return cls(name, width, fmt, gather_fmt, like.stride(0), len(like))
        inner = [like.shape[dim:].numel() for dim in range(1, like.dim())]
        row_width = min((size for size in inner if size >= _SHORTEST_INNER_ROW), default=inner[0])
        return cls(name, width, fmt, gather_fmt, row_width, width // row_width)

    @property
    def unit(self) -> int:
        """The fewest values that are whole groups in both formats."""
        return math.lcm(self.fmt.group_size, self.gather_fmt.group_size)

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.fmt, self.gather_fmt

    def in_formats(self, fmt: Format, gather_fmt: Format) -> "Segment":
        return self._replace(fmt=fmt, gather_fmt=gather_fmt)

    def needs_flags(self, error_feedback: bool) -> bool:
        if error_feedback:  # fp32 makes no residuals, and pays out at once any that it is given
            return any(fmt.dtype is not torch.float32 for fmt in self.formats)
        rows_share_blocks = any(self.row_width % fmt.block_size for fmt in self.formats)
        blurs = not all(fmt.keeps_zeros for fmt in self.formats)
        return self.rows > 1 and rows_share_blocks and blurs


def no_wider(fmt: Format, dtype: torch.dtype) -> Format:
    """fp32 for values of 16 bits is their own dtype, which gives the same in half the bytes."""
    return _NATIVE.get(dtype, fmt) if fmt.dtype is torch.float32 else fmt


def parts(segments: Sequence[Segment], height: int) -> Iterator[tuple[slice, list[Segment]]]:
    """A buffer's columns and segments, in parts if it is too large to copy for padding whole."""
    is_copied = any(s.width % s.unit or s.formats != segments[0].formats for s in segments)
    most = slicing.WINDOW // height if is_copied else math.inf
    start = stop = 0
    part: list[Segment] = []
    for segment in (segment for segment in segments if segment.width):
        if part and stop - start + segment.width > most:
            yield slice(start, stop), part
            start, part = stop, []
        part.append(segment)
        stop += segment.width
    if part:
        yield slice(start, stop), part


class Layout:
    """Where some segments lie once they are padded. Buffers are [height, columns].

    Segments of the same formats are put side by side, so that they take one collective. The widest
    groups come first, which keeps the others aligned.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, error_feedback: bool = False
    ) -> None:
        starts = [0, *itertools.accumulate(segment.width for segment in segments)]
        order = sorted(range(len(segments)), key=lambda index: _rank(segments[index]))
        self.segments = [segments[index] for index in order]
        self.spans: dict[str, slice] = {}  # each segment's values, without its padding
        self.width = self.flag_count = 0
        entries = []
        for index, segment in zip(order, self.segments, strict=True):
            flagged = segment.needs_flags(error_feedback)
            entries.append(
                Entry(
                    start=self.width,
                    length=segment.width,
                    packed_start=starts[index],
                    pads_with_last=segment.fmt.pads_with_last,
                    first_flag=self.flag_count if flagged else NO_FLAGS,
                    row_width=segment.row_width,
                    rows=segment.rows,
                )
            )
            self.spans[segment.name] = slice(self.width, self.width + segment.width)
            self.width += round_up(segment.width, segment.unit)
            self.flag_count += segment.rows * flagged
        self.is_copied = self.width > starts[-1] or order != sorted(order)
        self.table = torch.tensor([*entries, Entry(self.width)], device=device)
        self._keys = torch.tensor([zlib.crc32(name.encode()) for name in self.spans], device=device)

    def runs(self) -> Iterator[tuple[slice, Format, Format]]:
        """The columns and the formats of each run of segments that have the same formats."""
        start = 0
        for (fmt, gather_fmt), run in itertools.groupby(self.segments, lambda s: s.formats):
            span = slice(start, start + sum(round_up(s.width, s.unit) for s in run))
            yield span, fmt, gather_fmt
            start = span.stop

    def room_for(self, packed: Tensor, route: Route) -> Tensor:
        """A buffer for the padded form of `packed`: that itself, if the two are alike."""
        if not self.is_copied:
            return packed
        return route.scratch.take(len(packed), self.width, dtype=packed.dtype)

    def pad(self, packed: Tensor, route: Route) -> Tensor:
        padded = self.room_for(packed, route)
        if self.is_copied:
            self._run("pad", PAD, padded, packed)
        return padded

    def unpad(self, padded: Tensor, packed: Tensor) -> None:
        if self.is_copied:
            self._run("unpad", UNPAD, padded, packed)

    def find_used(self, padded: Tensor, route: Route) -> Tensor | None:
        """The flags of the rows that are not zero on every rank. This is a collective."""
        if not self.flag_count or route.across is None:
            return None
        count = len(padded) * self.flag_count
        share = round_up(math.ceil(count / route.node_size), route.across.alignment)
        shares = route.scratch.take(route.node_size, share)
        tape.do(Tensor.zero_, shares)
        flags = shares.view(-1)[:count].view(len(padded), -1)
        self._run("mark rows", MARK, padded, None, flags)
        if route.inside:
            route.inside.largest(shares)
        route.across.largest(shares[route.place])
        if route.inside:
            route.inside.all_gather(shares).send().wait()
        return flags

    def fill_idle(self, target: Tensor, source: Tensor | None, flags: Tensor, first: int) -> None:
        """Copy `source`, or zeros, to the idle rows and the padding of columns `first` and on."""
        self._run("fill idle rows", FILL_IDLE, target, source, flags, first)

    def group_numbers(self, columns: slice, fmt: Format) -> Tensor:
        """A number for each group in `columns`, from its parameter's name and its place there."""
        firsts = torch.arange(columns.start, columns.stop, fmt.group_size, device=self._keys.device)
        starts = self.table[:, COLUMNS.start].contiguous()
        segment = torch.bucketize(firsts, starts, right=True) - 1
        return self._keys[segment] + (firsts - starts[segment]) // fmt.group_size

    def _run(
        self,
        name: str,
        job: int,
        padded: Tensor,
        other: Tensor | None,
        flags: Tensor | None = None,
        first: int = 0,
    ) -> None:
        kernels = backends.kernels("segments", name, padded)
        tape.launch(kernels.run, job, padded, other, flags, self.table, first)


def _rank(segment: Segment) -> tuple[int, str, str]:
    return -segment.unit, segment.fmt.spec, segment.gather_fmt.spec

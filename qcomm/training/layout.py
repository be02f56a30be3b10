"""Keep the parameters of a buffer apart, and bring their rows and columns to one size.

Each parameter is padded to whole groups, so none shares a scale with another. Within a parameter,
neighbouring values do share one, and a large row or column would swamp a small one, which Adam then
magnifies. So ranks agree on a power of two for each row and column, divide by it before
quantizing, and multiply afterwards: they *balance* it. `ref/segment_table.py` says how those
powers are chosen.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.codec import backends
from qcomm.collectives import slicing
from qcomm.comm import tape
from qcomm.comm.route import Route
from qcomm.formats import Format, keeping_zeros, round_up
from qcomm.ref.segment_table import COLUMNS, LEND, PAD, REPAY, UNPAD, Entry

_SHORTEST_INNER_ROW = 32  # values; so a convolution has a row for each filter, not for each tap
# A vector has an exponent for each value, which for a long one would cost most of the saving.
_LONGEST_BALANCED_VECTOR = 2**16 - 1
_WIDEST_BALANCED_ROW = 2**30  # a GPU finds a value's column in 32 bits


class Segment(NamedTuple):
    """The columns of a buffer that belong to one parameter, whose rows lie end to end there."""

    name: str
    width: int
    fmt: Format
    gather_fmt: Format  # for an all-reduce's result
    row_width: int = 0  # 0 if it is not balanced
    taps: int = 1  # neighbouring values of a row that count as one column
    shares_columns: bool = False  # whether the parameter's shards have one set of column exponents

    @classmethod
    def of(
        cls,
        name: str,
        like: Tensor,
        fmt: Format,
        gather_fmt: Format,
        shard_dim: int = 0,
        shards: int = 1,
    ) -> "Segment":
        """Describe values that lie in the order in which the dense `like` has them in memory.

        `like` is the parameter, or one of the `shards` that FSDP cuts along `shard_dim`.
        """
        whole = cls(name, like.numel(), fmt, gather_fmt)
        dims = [
            d for d in range(like.dim()) if like.shape[d] > 1 or (d == shard_dim and shards > 1)
        ]
        dims.sort(key=like.stride, reverse=True)
        if len(dims) < 2 or not whole.width:
            is_short = whole.width * shards <= _LONGEST_BALANCED_VECTOR
            return whole._replace(row_width=whole.width * is_short)
        inner = [math.prod(like.shape[d] for d in dims[k:]) for k in range(len(dims) + 1)]
        cut = max((k for k in range(1, len(dims)) if inner[k] >= _SHORTEST_INNER_ROW), default=1)
        return whole._replace(
            row_width=inner[cut] * (inner[cut] <= _WIDEST_BALANCED_ROW),
            taps=inner[cut + 1],
            shares_columns=shard_dim in dims[:cut],
        )

    @property
    def unit(self) -> int:
        """The fewest values that are whole groups in both formats."""
        return math.lcm(self.fmt.group_size, self.gather_fmt.group_size)

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.fmt, self.gather_fmt

    def in_formats(self, fmt: Format, gather_fmt: Format) -> "Segment":
        return self._replace(fmt=fmt, gather_fmt=gather_fmt)

    def is_lossy(self, dtype: torch.dtype) -> bool:
        """Whether its formats are coarser than values of this dtype."""
        return any(fmt.dtype not in (torch.float32, dtype) for fmt in self.formats)

    def for_gradients(self, dtype: torch.dtype) -> "Segment":
        """Switch to formats that keep zeros, and drop balancing if they have `dtype`'s range."""
        has_range = all(f.dtype in (torch.float32, torch.bfloat16, dtype) for f in self.formats)
        keeping = self.in_formats(*map(keeping_zeros, self.formats))
        return keeping._replace(row_width=0) if has_range else keeping


def bucket_layout(parameter: Tensor, is_row_major: bool) -> Tensor:
    """Return a meta tensor of real numbers, with the strides of the gradient in DDP's bucket.

    Those are the parameter's own strides, unless it has gaps or the bucket `is_row_major`.
    """
    like = torch.empty_like(parameter, device="meta")
    if is_row_major or like.stride() != parameter.stride():
        like = like.contiguous()
    return torch.view_as_real(like) if like.is_complex() else like


def layouts(
    segments: Sequence[Segment], device: torch.device, height: int, in_flight: int
) -> list["Layout"]:
    """Lay a buffer out: whole, or in several layouts if a padded copy would be too large."""
    is_copied = any(s.width % s.unit or s.formats != segments[0].formats for s in segments)
    most = slicing.WINDOW // (height * in_flight) if is_copied else math.inf
    found, start, stop = [], 0, 0
    some: list[Segment] = []
    for segment in (segment for segment in segments if segment.width):
        if some and stop - start + segment.width > most:
            found.append(Layout(some, device, height, start))
            start, some = stop, []
        some.append(segment)
        stop += segment.width
    return [*found, Layout(some, device, height, start)] if some else found


class Layout:
    """Where consecutive segments of a *packed* buffer lie in a *padded* one.

    Buffers are [height, columns], and the segments begin at column `start` of the packed buffer.
    Segments of the same formats are put side by side, so that they take one collective. The widest
    groups come first, which keeps the others aligned.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, height: int = 1, start: int = 0
    ) -> None:
        starts = [0, *itertools.accumulate(segment.width for segment in segments)]
        order = sorted(range(len(segments)), key=lambda index: _order(segments[index]))
        self.segments = [segments[index] for index in order]
        self.span = slice(start, start + starts[-1])  # the columns of the packed buffer
        self.widths = {segment.name: segment.width for segment in self.segments}
        self.spans: dict[str, slice] = {}  # each segment's padded columns, less the padding
        # The exponents of all rows come first, and then those of all columns.
        self._row_count = height * sum(s.width // s.row_width for s in segments if s.row_width)
        self.width, first_row, self.exponent_count = 0, 0, self._row_count
        entries = []
        for index, segment in zip(order, self.segments, strict=True):
            rows = segment.row_width and segment.width // segment.row_width
            columns = segment.row_width // segment.taps
            entries.append(
                Entry(
                    start=self.width,
                    length=segment.width,
                    packed_start=starts[index],
                    pads_with_last=segment.fmt.pads_with_last,
                    rows=rows,
                    row_width=segment.row_width or 1,
                    taps=segment.taps if rows else 1,
                    first_row=first_row,
                    first_column=self.exponent_count,
                    column_step=0 if segment.shares_columns else columns,
                )
            )
            self.spans[segment.name] = slice(self.width, self.width + segment.width)
            self.width += round_up(segment.width, segment.unit)
            first_row += height * rows
            self.exponent_count += columns * (1 if segment.shares_columns else height)
        last = Entry(self.width, first_row=first_row, first_column=self.exponent_count)
        self.is_copied = self.width > starts[-1] or order != sorted(order)
        self.table = torch.tensor([*entries, last], device=device)
        self._keys = torch.tensor([zlib.crc32(name.encode()) for name in self.spans], device=device)

    def by_format(self) -> Iterator[tuple[slice, Format, Format]]:
        """Yield the padded columns that each pair of formats has, with those formats."""
        start = 0
        for (fmt, gather_fmt), same in itertools.groupby(self.segments, lambda s: s.formats):
            span = slice(start, start + sum(round_up(s.width, s.unit) for s in same))
            yield span, fmt, gather_fmt
            start = span.stop

    def room_for(self, packed: Tensor, route: Route) -> Tensor:
        """Return a buffer for the padded form of `packed`: itself, if it needs no padding."""
        if not self.is_copied:
            return packed
        return route.scratch.take(len(packed), self.width, dtype=packed.dtype)

    def find_exponents(self, packed: Tensor, route: Route) -> Tensor | None:
        """Return each row's and column's largest exponent on any rank. This is a collective."""
        if not self.exponent_count or not route.crosses:
            return None
        exponents = route.room_for_largest(self.exponent_count)
        kernels = backends.kernels("balance", "measure", packed)
        counts = self._row_count, self.exponent_count
        tape.launch(kernels.measure, packed, exponents, self.table, *counts)
        route.largest(exponents)
        return exponents

    def pad(self, packed: Tensor, route: Route, exponents: Tensor | None) -> Tensor:
        """Pad `packed`, and balance it by any `exponents`: in place, if it needs no padding."""
        padded = self.room_for(packed, route)
        if self.is_copied or exponents is not None:
            self._run("pad", PAD, padded, packed, 0, exponents)
        return padded

    def unpad(
        self, padded: Tensor, packed: Tensor, exponents: Tensor | None, shards: Tensor | None
    ) -> None:
        if self.is_copied or exponents is not None:
            self._run("unpad", UNPAD, padded, packed, 0, exponents, shards)

    def convert(
        self, job: int, payload: Tensor, packed: Tensor, columns: slice, *others: Any
    ) -> None:
        """Run PAD and encode, or decode and run UNPAD, in one kernel of the `cpu` backend."""
        kernels = backends.kernels("segments", "convert", packed)
        kernels.convert(job, payload, packed, self.table, columns, *others)

    def lend(self, lent: Tensor, residual: Tensor, first: int, *others: Tensor | None) -> None:
        """Run the job LEND of `ref/segment_table.py`, from column `first` on."""
        self._run("lend residuals", LEND, lent, residual, first, *others)

    def repay(self, balanced: Tensor, total: Tensor, first: int, *others: Tensor | None) -> None:
        """Run the job REPAY of `ref/segment_table.py`, from column `first` on."""
        self._run("undo balancing", REPAY, balanced, total, first, *others)

    def group_numbers(self, columns: slice, fmt: Format) -> Tensor:
        """Number each group in `columns` by its parameter's name and its place in it."""
        firsts = torch.arange(columns.start, columns.stop, fmt.group_size, device=self._keys.device)
        starts = self.table[:, COLUMNS.start].contiguous()
        segment = torch.bucketize(firsts, starts, right=True) - 1
        return self._keys[segment] + (firsts - starts[segment]) // fmt.group_size

    def _run(
        self, name: str, job: int, padded: Tensor, other: Tensor, first: int, *others: Tensor | None
    ) -> None:
        kernels = backends.kernels("segments", name, padded)
        tape.launch(kernels.run, job, padded, other, self.table, first, *others)


def _order(segment: Segment) -> tuple[int, str, str]:
    return -segment.unit, segment.fmt.spec, segment.gather_fmt.spec

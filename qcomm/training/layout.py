"""Keep the parameters of a buffer apart, and bring their rows and columns to one size.

Each parameter is padded to whole groups, so none shares a scale with another. Within a parameter,
neighbouring values do share one, and a large row or column would swamp a small one, which Adam then
magnifies. So ranks agree on a power of two for each row and column, divide by it before rounding,
and multiply afterwards. `segment_table.py` says how those powers are chosen.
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
from qcomm.comm.topology import Route
from qcomm.formats import Format, get_format, keeping_zeros, round_up
from qcomm.ref.segment_table import COLUMNS, LEND, PAD, REPAY, UNPAD, Entry

_SHORTEST_INNER_ROW = 32  # values; so a convolution has a row for each filter, not for each tap
# A vector has an exponent for each value, which for a long one would cost most of the saving.
_LONGEST_BALANCED_VECTOR = 2**16 - 1
_WIDEST_BALANCED_ROW = 2**30  # a GPU finds a value's column in 32 bits
_NATIVE = {torch.float16: get_format("fp16"), torch.bfloat16: get_format("bf16")}


class Segment(NamedTuple):
    """Columns of a buffer that belong to one parameter: rows of it, one after the other."""

    name: str
    width: int
    fmt: Format
    gather_fmt: Format  # for an all-reduce's second rounding
    row_width: int = 0  # 0 if it is not balanced
    taps: int = 1  # neighbouring values of a row that count as one column
    shares_columns: bool = False  # with the parameter's other shards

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
        """For values in the order in which the dense `like` has them in memory.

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

    def is_rounded(self, dtype: torch.dtype) -> bool:
        """Whether its formats are coarser than values of this dtype."""
        return any(fmt.dtype not in (torch.float32, dtype) for fmt in self.formats)

    def for_gradients(self, dtype: torch.dtype) -> "Segment":
        """In formats that keep zeros, and balanced unless those have the range of `dtype`."""
        has_range = all(f.dtype in (torch.float32, torch.bfloat16, dtype) for f in self.formats)
        keeping = self.in_formats(*map(keeping_zeros, self.formats))
        return keeping._replace(row_width=0) if has_range else keeping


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

    def __init__(self, segments: Sequence[Segment], device: torch.device, height: int = 1) -> None:
        starts = [0, *itertools.accumulate(segment.width for segment in segments)]
        order = sorted(range(len(segments)), key=lambda index: _rank(segments[index]))
        self.segments = [segments[index] for index in order]
        self.spans: dict[str, slice] = {}  # each segment's values, without its padding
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

    def find_exponents(self, packed: Tensor, route: Route) -> Tensor | None:
        """The largest that any rank has for each row and column. This is a collective."""
        if not self.exponent_count or not route.crosses:
            return None
        shares = route.zeroed_shares(self.exponent_count)
        kernels, counts = (
            backends.kernels("balance", "measure", packed),
            (self._row_count, self.exponent_count),
        )
        tape.launch(kernels.measure, packed, shares.view(-1), self.table, *counts)
        return route.largest(shares)

    def pad(self, packed: Tensor, route: Route, exponents: Tensor | None = None) -> Tensor:
        """With `exponents`, it is also balanced: in place, if it needs no padding."""
        padded = self.room_for(packed, route)
        if self.is_copied or exponents is not None:
            self._run("pad", PAD, padded, packed, 0, exponents)
        return padded

    def unpad(
        self,
        padded: Tensor,
        packed: Tensor,
        exponents: Tensor | None = None,
        shards: Tensor | None = None,
    ) -> None:
        if self.is_copied or exponents is not None:
            self._run("unpad", UNPAD, padded, packed, 0, exponents, shards)

    def convert(
        self, job: int, payload: Tensor, packed: Tensor, columns: slice, *others: Any
    ) -> None:
        """On the CPU back end, the job PAD and then encoding, or decoding and then UNPAD."""
        kernels = backends.kernels("segments", "convert", packed)
        kernels.convert(job, payload, packed, self.table, columns, *others)

    def lend(self, lent: Tensor, residual: Tensor, first: int, *others: Tensor | None) -> None:
        """The job LEND, on columns `first` and on. `others` are its remaining tensors."""
        self._run("lend residuals", LEND, lent, residual, first, *others)

    def repay(self, balanced: Tensor, total: Tensor, first: int, *others: Tensor | None) -> None:
        """The job REPAY, likewise."""
        self._run("undo balancing", REPAY, balanced, total, first, *others)

    def group_numbers(self, columns: slice, fmt: Format) -> Tensor:
        """A number for each group in `columns`, from its parameter's name and its place there."""
        firsts = torch.arange(columns.start, columns.stop, fmt.group_size, device=self._keys.device)
        starts = self.table[:, COLUMNS.start].contiguous()
        segment = torch.bucketize(firsts, starts, right=True) - 1
        return self._keys[segment] + (firsts - starts[segment]) // fmt.group_size

    def _run(
        self, name: str, job: int, padded: Tensor, other: Tensor, first: int, *others: Tensor | None
    ) -> None:
        kernels = backends.kernels("segments", name, padded)
        tape.launch(kernels.run, job, padded, other, self.table, first, *others)


def _rank(segment: Segment) -> tuple[int, str, str]:
    return -segment.unit, segment.fmt.spec, segment.gather_fmt.spec

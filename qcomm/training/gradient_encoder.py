"""Quantize a buffer of gradients: padded and balanced, with residuals, noise and a monitor."""

import bisect
import contextlib
import random
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from qcomm.collectives.encoder import Encoder, decode, decode_sum, encode, recode
from qcomm.collectives.slicing import length
from qcomm.comm.route import Route
from qcomm.formats import Format
from qcomm.metrics.monitor import Monitor
from qcomm.ref.segment_table import PAD, UNPAD
from qcomm.training.layout import Layout, Segment
from qcomm.training.residuals import BufferResiduals


class GradientEncoder(Encoder):
    """Serves one buffer in one backward pass. Making one is a collective, and fills `padded`.

    `noise_key` is the same on every rank of the route. `shards` lists the rows of a reduce-scatter
    that this rank carries between nodes.
    """

    residuals: BufferResiduals | None = None
    # The factors for the residuals before the sum and after it.
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)
    monitor: Monitor | None = None  # set in a step that it samples
    monitors_first = True  # if not, the monitor sees only the quantization after the sum

    def __init__(
        self, route: Route, layout: Layout, packed: Tensor, noise_key: str, shards: Tensor | None
    ) -> None:
        super().__init__(noise_key)
        self.route, self.layout, self._packed, self._shards = route, layout, packed, shards
        self._exponents = layout.find_exponents(packed, route)
        self.padded = self._pad()

    def _pad(self) -> Tensor:
        return self.layout.pad(self._packed, self.route, self._exponents)

    def unpad(self, result: Tensor, out: Tensor, shard: Tensor | None = None) -> None:
        """Undo the padding and balancing of the collective's `result`, into `out`."""
        self.layout.unpad(result, out, self._exponents, shard)

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        columns = columns or slice(0, self.layout.width)
        residual = self.residuals.before_sum_at(columns) if self.residuals else None
        # Which rank of a node encodes a value depends on the buckets, so noise goes by the node.
        rows = torch.atleast_2d(values)
        seed = self._seeds(fmt, columns, len(rows), f"node {self.route.node}")
        with self._lending(residual, rows, columns, self.scales[0]) as lent:
            encode(values, out, fmt, lent, self.scales[0], seed)
        if self.monitor and self.monitors_first:
            self._show(self.monitor, rows, out, fmt, columns, False)

    def recode(
        self,
        payloads: Tensor,
        out: Tensor,
        fmt: Format,
        out_fmt: Format,
        divisor: float,
        columns: slice,
    ) -> None:
        residual = self.residuals.after_sum_at(columns) if self.residuals else None
        seed = self._seeds(out_fmt, columns, 1, "sum")
        if residual is None and self.monitor is None:
            recode(payloads, out, fmt, out_fmt, length(columns), divisor, None, None, seed)
            return
        with self.route.scratch:  # the residual and the monitor both need the sum in memory
            total = self.route.scratch.take(1, length(columns), dtype=torch.float32)
            decode_sum(payloads, total[0], fmt, divisor)
            with self._lending(residual, total, columns, self.scales[1]) as lent:
                encode(total, out, out_fmt, lent, self.scales[1], seed)
            if self.monitor:
                self._show(self.monitor, total, out, out_fmt, columns, True)

    @contextlib.contextmanager
    def _lending(
        self, residual: Tensor | None, values: Tensor, columns: slice, scale: Tensor | None
    ) -> Iterator[Tensor | None]:
        """Yield the residuals for the kernel to add and replace, in the balanced values' units.

        The residual of a zero is held back until that value has a gradient again. fp32 leaves no
        new residual, so there all residuals are added at once.
        """
        if residual is None or not self._segment_at(columns).is_lossy(torch.float32):
            yield residual
            return
        with self.route.scratch:
            lent = self.route.scratch.take(*residual.shape, dtype=residual.dtype)
            units = self._exponents, self._shards
            self.layout.lend(lent, residual, columns.start, *units, values, scale)
            yield lent
            self.layout.repay(lent, residual, columns.start, *units)

    def _segment_at(self, columns: slice) -> Segment:
        return self.layout.segments[self._overlapping(columns).start]

    def _overlapping(self, columns: slice) -> slice:
        """Return the indices of the segments that have any of these columns."""
        spans = list(self.layout.spans.values())
        low = bisect.bisect_right(spans, columns.start, key=lambda span: span.start) - 1
        return slice(low, bisect.bisect_left(spans, columns.stop, key=lambda span: span.start))

    def _seeds(self, fmt: Format, columns: slice, height: int, who: str) -> Tensor | None:
        if not fmt.is_stochastic:
            return None
        draw = random.Random(f"{self._noise_key} {who}").getrandbits
        numbers = self.layout.group_numbers(columns, fmt)
        rows = torch.arange(height, device=numbers.device)[:, None]
        return numbers + (rows * draw(32) + draw(32))

    def _show(
        self,
        monitor: Monitor,
        values: Tensor,
        payload: Tensor,
        fmt: Format,
        columns: slice,
        is_sum: bool,
    ) -> None:
        decoded = torch.empty(values.shape, dtype=torch.float32, device=values.device)
        decode(payload, decoded, fmt)
        if self._exponents is not None:
            values, decoded = (self._unbalanced(each, columns) for each in (values, decoded))
        some = self._overlapping(columns)
        names, table = list(self.layout.spans)[some], self.layout.table[some.start : some.stop + 1]
        monitor.record(names, table, columns.start, values, decoded, fmt, is_sum)

    def _unbalanced(self, values: Tensor, columns: slice) -> Tensor:
        total = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
        self.layout.repay(values.float(), total, columns.start, self._exponents, self._shards)
        return total


class FusedEncoder(GradientEncoder):
    """Pads and balances inside the CPU's codec kernels, which saves two passes over memory.

    `padded` then only stands for its columns, and has no memory.
    """

    def _pad(self) -> Tensor:
        return torch.empty(1, self.layout.width, device="meta")

    def unpad(self, result: Tensor, out: Tensor, shard: Tensor | None = None) -> None:
        pass

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        self.layout.convert(PAD, out, self._packed, cast(slice, columns), self._exponents, fmt)

    def decode(self, payload: Tensor, out: Tensor, fmt: Format, columns: slice) -> None:
        self.layout.convert(UNPAD, payload, self._packed, columns, self._exponents, fmt)

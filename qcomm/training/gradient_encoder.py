"""Round a training run's gradients: with residuals, each parameter's own noise, and an observer."""

import bisect
import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from qcomm.collectives.encoder import Encoder, decode, decode_sum, encode, recode
from qcomm.collectives.slicing import length
from qcomm.comm.topology import Route
from qcomm.formats import Format
from qcomm.ref.segment_table import PAD, UNPAD
from qcomm.training.feedback import Feedback
from qcomm.training.layout import Layout, Segment
from qcomm.training.observer import Observer


@dataclass
class GradientEncoder(Encoder):
    """For one padded buffer in one backward pass."""

    route: Route
    layout: Layout
    noise_key: str  # the same on every rank of the route
    exponents: Tensor | None  # by which the buffer was balanced
    shards: Tensor | None  # those that this rank carries between nodes, unless it is all
    feedback: Feedback | None = None
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)  # of its two residuals
    observer: Observer | None = None  # in a step that it samples
    shows_first: bool = True  # or else only the rounding after the sum

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        columns = columns or slice(0, self.layout.width)
        residual = self.feedback.before_sum_at(columns) if self.feedback else None
        # Which rank of a node rounds a value depends on the buckets, so the node picks the noise.
        rows = torch.atleast_2d(values)
        seed = self._numbers(fmt, columns, len(rows), f"node {self.route.node}")
        with self._lending(residual, rows, columns, self.scales[0]) as lent:
            encode(values, out, fmt, lent, self.scales[0], seed)
        if self.observer and self.shows_first:
            self._show(self.observer, rows, out, fmt, columns, False)

    def recode(
        self,
        payloads: Tensor,
        out: Tensor,
        fmt: Format,
        out_fmt: Format,
        divisor: float,
        columns: slice,
    ) -> None:
        residual = self.feedback.after_sum_at(columns) if self.feedback else None
        seed = self._numbers(out_fmt, columns, 1, "sum")
        if residual is None and self.observer is None:
            recode(payloads, out, fmt, out_fmt, length(columns), divisor, None, None, seed)
            return
        with self.route.scratch:  # both need to see the sum
            total = self.route.scratch.take(1, length(columns), dtype=torch.float32)
            decode_sum(payloads, total[0], fmt, divisor)
            with self._lending(residual, total, columns, self.scales[1]) as lent:
                encode(total, out, out_fmt, lent, self.scales[1], seed)
            if self.observer:
                self._show(self.observer, total, out, out_fmt, columns, True)

    @contextlib.contextmanager
    def _lending(
        self, residual: Tensor | None, values: Tensor, columns: slice, scale: Tensor | None
    ) -> Iterator[Tensor | None]:
        """Gives the residuals for the encoder to add and replace, in the balanced values' units.

        Those of zeros are held back until their values have a gradient again. fp32 makes no new
        residuals, so it pays out at once all that it is given.
        """
        if residual is None or not self._segment_at(columns).is_rounded(torch.float32):
            yield residual
            return
        with self.route.scratch:
            lent = self.route.scratch.take(*residual.shape, dtype=residual.dtype)
            units = self.exponents, self.shards
            self.layout.lend(lent, residual, columns.start, *units, values, scale)
            yield lent
            self.layout.repay(lent, residual, columns.start, *units)

    def _segment_at(self, columns: slice) -> Segment:
        return self.layout.segments[self._overlapping(columns).start]

    def _overlapping(self, columns: slice) -> slice:
        """The numbers of the segments that have any of these columns."""
        spans = list(self.layout.spans.values())
        low = bisect.bisect_right(spans, columns.start, key=lambda span: span.start) - 1
        return slice(low, bisect.bisect_left(spans, columns.stop, key=lambda span: span.start))

    def _numbers(self, fmt: Format, columns: slice, height: int, who: str) -> Tensor | None:
        if not fmt.is_stochastic:
            return None
        draw = random.Random(f"{self.noise_key} {who}").getrandbits
        numbers = self.layout.group_numbers(columns, fmt)
        rows = torch.arange(height, device=numbers.device)[:, None]
        return numbers + (rows * draw(32) + draw(32))

    def _show(
        self,
        observer: Observer,
        values: Tensor,
        payload: Tensor,
        fmt: Format,
        columns: slice,
        is_sum: bool,
    ) -> None:
        decoded = torch.empty(values.shape, dtype=torch.float32, device=values.device)
        decode(payload, decoded, fmt)
        if self.exponents is not None:
            values, decoded = (self._unbalanced(each, columns) for each in (values, decoded))
        some = self._overlapping(columns)
        names, table = list(self.layout.spans)[some], self.layout.table[some.start : some.stop + 1]
        observer.record(names, table, columns.start, values, decoded, fmt, is_sum)

    def _unbalanced(self, values: Tensor, columns: slice) -> Tensor:
        total = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
        self.layout.repay(values.float(), total, columns.start, self.exponents, self.shards)
        return total


@dataclass
class PaddingEncoder(GradientEncoder):
    """Pads and balances `packed` as it encodes, and undoes that as it decodes.

    The padded buffer then only stands for its columns, and is never touched.
    """

    packed: Tensor = field(kw_only=True)

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        self.layout.convert(PAD, out, self.packed, cast(slice, columns), self.exponents, fmt)

    def decode(self, payload: Tensor, out: Tensor, fmt: Format, columns: slice) -> None:
        self.layout.convert(UNPAD, payload, self.packed, columns, self.exponents, fmt)

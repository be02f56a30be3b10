"""Round a training run's gradients: with residuals, each parameter's own noise, and an observer."""

import bisect
import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qcomm.collectives.encoder import Encoder, decode, decode_sum, encode, recode
from qcomm.collectives.feedback import Feedback
from qcomm.collectives.layout import Layout
from qcomm.collectives.nodes import Route
from qcomm.collectives.observer import Observer
from qcomm.collectives.slicing import length
from qcomm.formats import Format


@dataclass
class GradientEncoder(Encoder):
    """For one padded buffer in one step."""

    route: Route
    layout: Layout
    noise_key: str  # the same on every rank of the route
    flags: Tensor | None  # of the rows that this rank carries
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
        node = self.route.across.rank if self.route.across else 0
        seed = self._numbers(fmt, columns, values.numel() // length(columns), f"node {node}")
        with self._keeping_idle(residual, columns):
            encode(values, out, fmt, residual, self.scales[0], seed)
        if self.observer and self.shows_first:
            self._show(self.observer, torch.atleast_2d(values), out, fmt, columns, False)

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
        feedback = residual, self.scales[1], self._numbers(out_fmt, columns, 1, "sum")
        with self._keeping_idle(residual, columns):
            recode(payloads, out, fmt, out_fmt, length(columns), divisor, *feedback)
        if self.observer:
            total = out.new_empty(1, length(columns), dtype=torch.float32)
            decode_sum(payloads, total[0], fmt, divisor)
            self._show(self.observer, total, out, out_fmt, columns, True)

    @contextlib.contextmanager
    def _keeping_idle(self, residual: Tensor | None, columns: slice) -> Iterator[None]:
        """Nothing is delivered to an idle row, so its residual waits until it is used again."""
        if residual is None or self.flags is None:
            yield
            return
        with self.route.scratch:
            kept = self.route.scratch.take(*residual.shape, dtype=residual.dtype)
            self.layout.fill_idle(kept, residual, self.flags, columns.start)
            yield
            self.layout.fill_idle(residual, kept, self.flags, columns.start)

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
        if self.flags is not None:
            self.layout.fill_idle(decoded, None, self.flags, columns.start)
            if is_sum:  # which holds the first rounding's blur
                self.layout.fill_idle(values, None, self.flags, columns.start)
        names, spans = list(self.layout.spans), list(self.layout.spans.values())
        low = bisect.bisect_right(spans, columns.start, key=lambda span: span.start) - 1
        high = bisect.bisect_left(spans, columns.stop, key=lambda span: span.start)
        table = self.layout.table[low : high + 1]
        observer.record(names[low:high], table, columns.start, values, decoded, fmt, is_sum)

"""Reduce a training run's gradients, step after step. DDP and FSDP2 adapt to this."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.collectives import agreement, all_reduce, handover, tape
from qcomm.collectives.feedback import BEFORE_SUM, SCATTER, Feedback, Residuals
from qcomm.collectives.gradient_encoder import GradientEncoder
from qcomm.collectives.layout import Layout, Segment, no_wider, parts
from qcomm.collectives.link import Traffic
from qcomm.collectives.nodes import Route
from qcomm.collectives.observer import Observer
from qcomm.collectives.reduce_scatter import pick_rows, reduce_scatter, rows_carried
from qcomm.collectives.slicing import length
from qcomm.collectives.tape import Tape


class Reduction(NamedTuple):
    """One buffer's, apart from its values."""

    segments: Sequence[Segment]
    divisor: float
    settings: agreement.Settings  # what else its ranks must agree on
    later_divisor: float = 1  # by which the wrapper goes on to divide the result
    observed: bool = True  # if not, its first rounding goes unseen
    noise_key: str = ""  # tells apart the groups of ranks whose results will be summed


class _Part(NamedTuple):
    span: slice  # of the packed buffer
    layout: Layout
    windows: list[all_reduce.Window]  # for an all-reduce
    carried: Tensor | None  # the rows that this rank carries between nodes, unless it is all
    widths: dict[str, int]  # of its segments, and the key to its residuals


class _Plan(NamedTuple):
    route: Route
    segments: Sequence[Segment]
    parts: list[_Part]
    summary: str  # of the segments, for ranks to compare
    numel: int  # of the buffer
    dtype: torch.dtype
    tape: Tape | None  # unless its kernels draw noise, or its route cannot be taped


class Reducer:
    """Owns the residuals, the counters and the step.

    A step's reductions lie between `begin_step` and `end_step`, and may run on a lane's thread.
    """

    def __init__(
        self,
        error_feedback: bool,
        grad_scaler: torch.amp.GradScaler | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.traffic, self.observer, self.grad_scaler = Traffic(), observer, grad_scaler
        self.residuals = Residuals() if error_feedback else None
        self.step = 0
        self.in_step = False
        self._loss_scale: Tensor | None = None  # of the latest step
        self._plans: dict[tuple[str, str], _Plan] = {}  # by stage and first parameter

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "observer": None, "_plans": {}}

    def begin_step(self, device: torch.device) -> None:
        """Call it before each reduction, on backward's own thread and stream."""
        if not self.in_step:
            self.in_step = True
            self.follow_loss_scale(device)

    def end_step(self, overflowed: Tensor | None) -> None:
        """Its reductions must have run. `overflowed` is the same on all ranks, if it is needed."""
        self.step, self.in_step = self.step + 1, False
        if self.residuals and overflowed is not None:
            self.residuals.drop_if(overflowed)
        if self.observer is not None:
            self.observer.end_step()

    def follow_loss_scale(self, device: torch.device | None = None) -> None:
        """If the scaler backed off, it skipped a step: perhaps for gradients that we never see."""
        before, scaler = self._loss_scale, self.grad_scaler
        device = device if before is None else before.device
        if self.residuals is None or scaler is None or device is None:
            return
        # Unlike get_scale(), this keeps the host from waiting.
        self._loss_scale = scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        if before is not None and isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
            backed_off = before * scaler.get_backoff_factor()
            self.residuals.drop_if(torch.isclose(self._loss_scale, backed_off, atol=0))

    def restore(self, step: int, traffic: Traffic, residuals: Residuals) -> None:
        self.step, self.in_step, self._loss_scale = step, False, None
        self.traffic.sent, self.traffic.plain = traffic.sent, traffic.plain  # tapes add to this one
        if self.residuals:
            self.residuals, self._plans = residuals, {}

    def all_reduce(self, route: Route, values: Tensor, reduction: Reduction) -> None:
        """Sum the flat `values` and divide, in place."""
        plan = self._plan(BEFORE_SUM, route, values, reduction)
        self._run(BEFORE_SUM, self._all_reduce, plan, reduction, values)

    def reduce_scatter(
        self, route: Route, output: Tensor, input: Tensor, reduction: Reduction
    ) -> None:
        """Sum row r of the flat `input`, and divide, into rank r's `output`. Both may change."""
        plan = self._plan(SCATTER, route, input, reduction)
        self._run(SCATTER, self._reduce_scatter, plan, reduction, output, input)

    def _run(
        self,
        stage: str,
        function: Callable[..., None],
        plan: _Plan,
        reduction: Reduction,
        *buffers: Tensor,
    ) -> None:
        """Call `function(plan, reduction, *buffers)`, or play the plan's tape of it."""
        residuals, scale = self.residuals, self._loss_scale
        renews = residuals and not all(residuals.of(stage, part.widths) for part in plan.parts)
        if plan.tape and (renews or (scale is not None and scale.device != buffers[0].device)):
            plan.tape.erase()  # it holds the residuals of before, and makes no copy of the scale
        elif plan.tape and not (self.observer and self.observer.sampling):
            plan.tape.run(
                (reduction.divisor, reduction.later_divisor),
                lambda *_: function(plan, reduction, *buffers),
                *(buffers if scale is None else (*buffers, scale)),  # a new one in each step
            )
            return
        function(plan, reduction, *buffers)

    def _all_reduce(self, plan: _Plan, reduction: Reduction, values: Tensor) -> None:
        route = plan.route
        for part in plan.parts:
            packed, layout = values[None, part.span], part.layout
            with self._reducing(BEFORE_SUM, route, part, packed, reduction) as (padded, encoder):
                all_reduce.all_reduce(route, part.windows, padded[0], reduction.divisor, encoder)
                if encoder.flags is not None:
                    layout.fill_idle(padded, None, encoder.flags, 0)
                layout.unpad(padded, packed)

    def _reduce_scatter(
        self, plan: _Plan, reduction: Reduction, output: Tensor, input: Tensor
    ) -> None:
        route = plan.route
        rows = input.view(route.size, len(output))
        for part in plan.parts:
            packed, layout = output[None, part.span], part.layout
            with self._reducing(SCATTER, route, part, rows[:, part.span], reduction) as prepared:
                padded, encoder = prepared
                result = layout.room_for(packed, route)
                for span, fmt, _ in layout.runs():
                    reduce_scatter(route, result[0], padded, span, fmt, reduction.divisor, encoder)
                if encoder.flags is not None and route.across:
                    layout.fill_idle(result, None, encoder.flags[None, route.across.rank], 0)
                layout.unpad(result, packed)

    @contextlib.contextmanager
    def counting(
        self, route: Route, ring_bytes: int, sampled: dict[str, int] | None = None
    ) -> Iterator[None]:
        """Count the traffic caused inside. The observer divides it by the `sampled` widths."""
        before = route.sent
        yield
        sent, plain = route.sent - before, route.ring_bytes(ring_bytes)
        tape.do(self.traffic.add, sent, plain)
        if self.observer is not None and sampled:
            self.observer.count(sampled, sent, plain - sent)

    @contextlib.contextmanager
    def _reducing(
        self, stage: str, route: Route, part: _Part, packed: Tensor, reduction: Reduction
    ) -> Iterator[tuple[Tensor, GradientEncoder]]:
        """Gives the padded values and their encoder, with the residuals in place."""
        layout, observer = part.layout, self.observer
        encoder = GradientEncoder(route, layout, f"{stage} {self.step} {reduction.noise_key}", None)
        sampled = part.widths if observer and observer.sampling else None
        if sampled:
            encoder.observer, encoder.shows_first = observer, reduction.observed
        with route.scratch:
            padded = layout.pad(packed, route)
            if self.residuals:
                self._add_feedback(self.residuals, encoder, stage, part, padded, reduction)
            with self.counting(route, packed.nbytes * (1 if stage == SCATTER else 2), sampled):
                encoder.flags = layout.find_used(padded, route)
                if encoder.flags is not None and part.carried is not None:
                    encoder.flags = pick_rows(route, encoder.flags, part.carried)
                yield padded, encoder

    def _plan(self, stage: str, route: Route, values: Tensor, reduction: Reduction) -> _Plan:
        """Ranks check that they agree: each time, unless the host would have to wait for it."""
        segments, device = reduction.segments, values.device
        key = (stage, segments[0].name)
        plan = self._plans.get(key)
        wanted = route, segments, values.dtype
        is_new = plan is None or (plan.route, plan.segments, plan.dtype) != wanted
        if plan is None or is_new:
            plan = self._new_plan(stage, route, segments, values)
        if values.numel() != plan.numel:
            raise RuntimeError(
                f"torch {torch.__version__} has put {len(values)} gradients in a buffer for "
                f"{plan.summary}, in a way that qcomm does not know; upgrade qcomm"
            )
        if is_new or agreement.wanted(device):
            links = [link for link in (route.inside, route.across) if link]
            settings = {**reduction.settings, "gradients": plan.summary, "dtype": values.dtype}
            if self.residuals:
                settings["residuals"] = "new or just loaded" if is_new else "in use"
            agreement.check(links, settings)
        self._plans[key] = plan
        return plan

    def _new_plan(
        self, stage: str, route: Route, segments: Sequence[Segment], like: Tensor
    ) -> _Plan:
        device = like.device
        planned, carried, height = [], None, route.size if stage == SCATTER else 1
        if stage == SCATTER and route.inside and route.across:
            carried = torch.tensor(rows_carried(route), device=device)
        for span, some in parts(self._narrowed(route, segments, like.dtype), height):
            layout = Layout(some, device, self.residuals is not None)
            runs = [] if stage == SCATTER else layout.runs()
            windows = [window for run in runs for window in all_reduce.plan(route, *run)]
            widths = {segment.name: segment.width for segment in layout.segments}
            planned.append(_Part(span, layout, windows, carried, widths))
        values = sum(segment.width for segment in segments)
        digest = agreement.digest([segment[1:] for segment in segments]) % 2**32
        summary = f"{len(segments)} parameters of {values} values (layout {digest:08x})"
        is_noisy = any(each.fmt.is_stochastic or each.gather_fmt.is_stochastic for each in segments)
        recorder = Tape() if route.can_be_taped and not is_noisy else None
        return _Plan(route, segments, planned, summary, height * values, like.dtype, recorder)

    def _narrowed(
        self, route: Route, segments: Sequence[Segment], dtype: torch.dtype
    ) -> Sequence[Segment]:
        """A residual, or a node's sum, has more bits than the buffer's own values."""
        if self.residuals:
            return segments
        first = torch.float32 if route.inside else dtype
        return [
            s.in_formats(no_wider(s.fmt, first), no_wider(s.gather_fmt, dtype)) for s in segments
        ]

    def _add_feedback(
        self,
        residuals: Residuals,
        encoder: GradientEncoder,
        stage: str,
        part: _Part,
        padded: Tensor,
        reduction: Reduction,
    ) -> None:
        route, device, after = encoder.route, padded.device, reduction.later_divisor
        encoder.scales = self._scale(route, reduction.divisor * after), self._scale(route, after)
        encoder.feedback = residuals.of(stage, part.widths)
        if encoder.feedback:
            return
        encoder.feedback = feedback = _zero_feedback(stage, route, part, device)
        pieces = [
            piece._replace(start=piece.start + part.layout.spans[name].start)
            for name, piece in residuals.replace(feedback)
        ]
        if route.across is None:  # nothing is rounded here, so what is owed is paid at once
            handover.add(padded, pieces, encoder.scales[0])
        elif stage == SCATTER:
            handover.for_reduce_scatter(route, pieces, feedback)
        else:
            self.traffic.sent += handover.for_all_reduce(route, part.windows, pieces, feedback)

    def _scale(self, route: Route, divisor: float) -> Tensor:
        """What takes a residual to the units of values that are still to be divided."""
        scale = route.scratch.take(dtype=torch.float32)
        if self._loss_scale is None:
            tape.do(Tensor.fill_, scale, divisor)
        else:
            loss_scale = self._loss_scale.to(scale.device)
            tape.do(lambda factor: torch.mul(factor, divisor, out=scale), loss_scale)
        return scale


def _zero_feedback(stage: str, route: Route, part: _Part, device: torch.device) -> Feedback:
    layout = part.layout
    owned = [each.owned for window in part.windows for each in window.slices]
    if stage == SCATTER:
        rows, columns = rows_carried(route), [slice(0, layout.width)] if route.across else []
    else:
        rows, columns = [0], [window.share for window in part.windows if window.slices]
    return Feedback(
        widths=part.widths,
        before_sum=torch.zeros(
            len(rows), sum(map(length, columns)), dtype=torch.float32, device=device
        ),
        owned=owned,
        after_sum=torch.zeros(sum(map(length, owned)), dtype=torch.float32, device=device),
        stage=stage,
        starts=[span.start for span in layout.spans.values()],
        rows=rows,
        columns=columns,
    )

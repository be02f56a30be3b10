"""Reduce a training run's gradients, step after step. DDP and FSDP2 adapt to this."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.codec import backends
from qcomm.collectives import all_reduce
from qcomm.collectives.reduce_scatter import reduce_scatter, rows_carried
from qcomm.collectives.slicing import length
from qcomm.comm import agreement, tape
from qcomm.comm.link import Traffic
from qcomm.comm.tape import Tape
from qcomm.comm.topology import Route
from qcomm.training import handover
from qcomm.training.accumulation import Earlier
from qcomm.training.feedback import BEFORE_SUM, SCATTER, Feedback, Residuals
from qcomm.training.gradient_encoder import GradientEncoder, PaddingEncoder
from qcomm.training.layout import Layout, Segment, no_wider, parts
from qcomm.training.observer import Observer


class Reduction(NamedTuple):
    """Settings for reducing one buffer."""

    segments: Sequence[Segment]
    divisor: float
    settings: agreement.Settings  # what else its ranks must agree on
    later_divisor: float = 1  # by which the wrapper goes on to divide the result
    observed: bool = True  # if not, its first rounding goes unseen
    noise_key: str = ""  # tells apart the groups of ranks whose results will be summed
    is_off: bool = False  # compression, so that bf16 travels as bf16 even after a node's sum
    earlier: Earlier | None = None  # for a buffer that backward passes add up in


class _Part(NamedTuple):
    span: slice  # of the packed buffer
    layout: Layout
    windows: list[all_reduce.Window]  # for an all-reduce
    widths: dict[str, int]  # of its segments, and the key to its residuals


class _Plan(NamedTuple):
    route: Route
    segments: Sequence[Segment]
    parts: list[_Part]
    summary: str  # of the segments, for ranks to compare
    numel: int  # of the buffer
    dtype: torch.dtype
    is_off: bool
    rounds: bool  # any value more coarsely than its dtype does
    is_direct: bool  # its values go straight to the codec, which draws no noise and is not taped
    carried: Tensor | None  # the rows of a reduce-scatter that this rank carries between nodes
    own_row: Tensor | None  # and the one that it ends with
    tape: Tape | None  # unless its kernels draw noise, or its route cannot be taped


class Reducer:
    """Owns the residuals, the counters and the step.

    A step has one backward pass or several. A pass's reductions lie between `begin_pass` and
    `end_pass`, and may run on a lane's thread.
    """

    in_pass = False
    passes = 0  # that have ended in this step

    def __init__(
        self,
        error_feedback: bool,
        grad_scaler: torch.amp.GradScaler | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.traffic, self.observer, self.grad_scaler = Traffic(), observer, grad_scaler
        self.residuals = Residuals() if error_feedback else None
        self.step = 0
        self._loss_scale: Tensor | None = None  # of the latest pass
        self._plans: dict[tuple[str, str], _Plan] = {}  # by stage and first parameter

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "observer": None, "_plans": {}}

    def begin_pass(self, device: torch.device) -> None:
        """Call it before each reduction, on backward's own thread and stream."""
        if not self.in_pass:
            self.in_pass = True
            self.follow_loss_scale(device)

    def end_pass(self, overflowed: Tensor | None) -> None:
        """Its reductions must have run. `overflowed` is the same on all ranks, if it is needed."""
        self.passes, self.in_pass = self.passes + 1, False
        if self.residuals and overflowed is not None:
            self.residuals.drop_if(overflowed)
        if self.observer is not None and self.passes == 1:
            self.observer.end_step()

    def go_to(self, step: int) -> None:
        self.step, self.passes = step, 0

    @property
    def _sampling(self) -> bool:
        """An observer sees the first pass of the steps that it samples."""
        return self.observer is not None and not self.passes and self.observer.sampling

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
        self.go_to(step)
        self.in_pass, self._loss_scale = False, None
        self.traffic.sent, self.traffic.plain = traffic.sent, traffic.plain  # tapes add to this one
        if self.residuals:
            self.residuals, self._plans = residuals, {}

    def all_reduce(self, route: Route, values: Tensor, reduction: Reduction) -> None:
        """Sum the flat `values` and divide, in place."""
        earlier = reduction.earlier if route.crosses and not reduction.is_off else None
        ballot = earlier.ballot(values.device) if earlier else None
        plan = self._plan(BEFORE_SUM, route, values, reduction, ballot)
        with contextlib.ExitStack() as stack:
            if earlier and ballot is not None and plan.rounds:
                stack.enter_context(earlier.taken_out(values, ballot))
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
        elif plan.tape and not self._sampling:
            plan.tape.run(
                (reduction.divisor, reduction.later_divisor),
                lambda *_: function(plan, reduction, *buffers),
                *(buffers if scale is None else (*buffers, scale)),  # a new one in each step
            )
            return
        function(plan, reduction, *buffers)

    def _all_reduce(self, plan: _Plan, reduction: Reduction, values: Tensor) -> None:
        route, divisor = plan.route, reduction.divisor
        # The CPU's kernels can pad and balance each tile on its way, if only they need it so.
        in_tiles = plan.is_direct and not (self.residuals or self._sampling)
        in_tiles = in_tiles and backends.resolve(values) == "cpu"
        for part in plan.parts:
            packed, layout = values[None, part.span], part.layout
            if in_tiles:
                with route.scratch, self.counting(route, route.fewest_bytes("all_reduce", packed)):
                    exponents = layout.find_exponents(packed, route)
                    padding = PaddingEncoder(route, layout, "", exponents, None, packed=packed)
                    columns = torch.empty(layout.width, device="meta")
                    all_reduce.all_reduce(route, part.windows, columns, divisor, padding)
                continue
            with self._reducing(BEFORE_SUM, plan, part, packed, reduction) as (padded, encoder):
                all_reduce.all_reduce(route, part.windows, padded[0], divisor, encoder)
                layout.unpad(padded, packed, encoder.exponents)

    def _reduce_scatter(
        self, plan: _Plan, reduction: Reduction, output: Tensor, input: Tensor
    ) -> None:
        route = plan.route
        rows = input.view(route.size, len(output))
        for part in plan.parts:
            packed, layout = output[None, part.span], part.layout
            with self._reducing(SCATTER, plan, part, rows[:, part.span], reduction) as prepared:
                padded, encoder = prepared
                result = layout.room_for(packed, route)
                for span, fmt, _ in layout.runs():
                    reduce_scatter(route, result[0], padded, span, fmt, reduction.divisor, encoder)
                layout.unpad(result, packed, encoder.exponents, plan.own_row)

    @contextlib.contextmanager
    def counting(
        self, route: Route, plain: int, sampled: dict[str, int] | None = None
    ) -> Iterator[None]:
        """Count the traffic caused inside. The observer divides it by the `sampled` widths."""
        before = route.sent
        yield
        sent = route.sent - before
        tape.do(self.traffic.add, sent, plain)
        if self.observer is not None and sampled:
            self.observer.count(sampled, sent, plain - sent)

    @contextlib.contextmanager
    def _reducing(
        self, stage: str, plan: _Plan, part: _Part, packed: Tensor, reduction: Reduction
    ) -> Iterator[tuple[Tensor, GradientEncoder]]:
        """Gives the padded and balanced values and their encoder, with the residuals in place."""
        route, layout = plan.route, part.layout
        noise_key = f"{stage} {self.step} {self.passes} {reduction.noise_key}"
        encoder = GradientEncoder(route, layout, noise_key, None, plan.carried)
        sampled = part.widths if self._sampling else None
        if sampled:
            encoder.observer, encoder.shows_first = self.observer, reduction.observed
        plain = route.fewest_bytes("reduce_scatter" if stage == SCATTER else "all_reduce", packed)
        with route.scratch, self.counting(route, plain, sampled):
            encoder.exponents = layout.find_exponents(packed, route)
            padded = layout.pad(packed, route, encoder.exponents)
            if self.residuals:
                self._add_feedback(self.residuals, encoder, stage, part, padded, reduction)
            yield padded, encoder

    def _plan(
        self,
        stage: str,
        route: Route,
        values: Tensor,
        reduction: Reduction,
        ballot: Tensor | None = None,
    ) -> _Plan:
        """Ranks check that they agree. A GPU's host waits for the answer only for a new plan."""
        segments = reduction.segments
        key = (stage, segments[0].name)
        plan = self._plans.get(key)
        wanted = route, segments, values.dtype, reduction.is_off
        is_new = plan is None or (plan.route, plan.segments, plan.dtype, plan.is_off) != wanted
        if plan is None or is_new:
            plan = self._new_plan(stage, route, reduction, values)
        if values.numel() != plan.numel:
            raise RuntimeError(
                f"torch {torch.__version__} has put {len(values)} gradients in a buffer for "
                f"{plan.summary}, in a way that qcomm does not know; upgrade qcomm"
            )
        settings = {**reduction.settings, "gradients": plan.summary, "dtype": values.dtype}
        settings["compression"] = "off" if reduction.is_off else "on"
        if self.residuals:
            settings["residuals"] = "new or just loaded" if is_new else "in use"
        agreement.check(route.links, settings, waits=is_new, largest=ballot)
        self._plans[key] = plan
        return plan

    def _new_plan(self, stage: str, route: Route, reduction: Reduction, like: Tensor) -> _Plan:
        device, dtype, segments = like.device, like.dtype, reduction.segments
        as_sent = [s.for_gradients(dtype) for s in self._narrowed(route, reduction, dtype)]
        planned, height = [], route.size if stage == SCATTER else 1
        for span, some in parts(as_sent, height):
            layout = Layout(some, device, height)
            runs = [] if stage == SCATTER else layout.runs()
            windows = [window for run in runs for window in all_reduce.plan(route, *run)]
            widths = {segment.name: segment.width for segment in layout.segments}
            planned.append(_Part(span, layout, windows, widths))
        carried = own_row = None
        if stage == SCATTER:
            carried = torch.tensor(rows_carried(route), dtype=torch.int64, device=device)
            own_row = torch.tensor([route.rank], device=device)
        values = sum(segment.width for segment in segments)
        digest = agreement.digest([segment[1:] for segment in segments]) % 2**32
        is_noisy = any(fmt.is_stochastic for each in segments for fmt in each.formats)
        return _Plan(
            route=route,
            segments=segments,
            parts=planned,
            summary=f"{len(segments)} parameters of {values} values (layout {digest:08x})",
            numel=height * values,
            dtype=dtype,
            is_off=reduction.is_off,
            rounds=route.crosses and any(each.is_rounded(dtype) for each in as_sent),
            is_direct=not (route.inside or route.can_be_taped or is_noisy),
            carried=carried,
            own_row=own_row,
            tape=Tape() if route.can_be_taped and not is_noisy else None,
        )

    def _narrowed(
        self, route: Route, reduction: Reduction, dtype: torch.dtype
    ) -> Sequence[Segment]:
        """A residual, or a node's sum, has more bits than the buffer's own values.

        With compression off, a sum of bf16 is narrowed all the same, as torch narrows it. One of
        fp16 is not, since it could overflow where the mean would not.
        """
        if self.residuals:
            return reduction.segments
        is_plain = route.size == route.nodes or (reduction.is_off and dtype is torch.bfloat16)
        first = dtype if is_plain else torch.float32
        return [
            s.in_formats(no_wider(s.fmt, first), no_wider(s.gather_fmt, dtype))
            for s in reduction.segments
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
        if not route.crosses:  # nothing is rounded here, so what is owed is paid at once
            handover.add(padded, pieces, encoder.scales[0])
        elif stage == SCATTER:
            handover.for_reduce_scatter(route, pieces, feedback)
        else:
            handover.for_all_reduce(route, part.windows, pieces, feedback)

    def _scale(self, route: Route, divisor: float) -> Tensor:
        """What takes a residual to the units of values that are still to be divided."""
        scale = route.scratch.take(dtype=torch.float32)
        if self._loss_scale is None:
            tape.do(Tensor.fill_, scale, divisor)
        else:
            loss_scale = self._loss_scale.to(scale.device)
            tape.do(lambda factor: torch.mul(factor, divisor, out=scale), loss_scale)
        return scale


def without_residuals() -> Reducer:
    return Reducer(error_feedback=False)


def _zero_feedback(stage: str, route: Route, part: _Part, device: torch.device) -> Feedback:
    layout = part.layout
    owned = [each.owned for window in part.windows for each in window.slices]
    if stage == SCATTER:
        rows, columns = rows_carried(route), [slice(0, layout.width)] if route.crosses else []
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

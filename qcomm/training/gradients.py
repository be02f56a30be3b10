"""Reduce a training run's gradients, step after step. The DDP and FSDP2 hooks adapt to this.

For each buffer, the reducer:
1. finds its plan, or makes one, and checks that ranks agree on it;
2. pads and balances each parameter (`layout.py`);
3. runs the collective, whose `GradientEncoder` adds the residuals and draws the noise;
4. undoes the padding and balancing, and counts the bytes.

On NCCL, a hook's step that rounds nothing goes to torch's own collective instead.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from qcomm.codec import backends
from qcomm.collectives import all_reduce
from qcomm.collectives.all_reduce import Window
from qcomm.collectives.encoder import no_wider
from qcomm.collectives.reduce_scatter import reduce_scatter, rows_carried
from qcomm.comm import agreement, tape
from qcomm.comm.link import Link
from qcomm.comm.meter import Metered
from qcomm.comm.route import Route
from qcomm.comm.tape import Tape
from qcomm.comm.traffic import ByteCount
from qcomm.training import handover
from qcomm.training.accumulation import Earlier
from qcomm.training.gradient_encoder import FusedEncoder, GradientEncoder
from qcomm.training.layout import Layout, Segment, layouts
from qcomm.training.policy import FP32, OFF, Policy
from qcomm.training.residuals import BEFORE_SUM, SCATTER, Residuals


class Reduction(NamedTuple):
    """Settings for reducing one buffer."""

    segments: Sequence[Segment]
    divisor: float
    settings: agreement.Settings  # what else the ranks must agree on
    later_divisor: float = 1  # DDP or FSDP2 goes on to divide the result by this
    monitors_first: bool = True  # whether a monitor sees the quantization before the sum
    noise_key: str = ""  # differs between groups of ranks whose results will be summed
    policy: Policy | None = None  # a hook's, for this step; None in a direct call or a region
    earlier: Earlier | None = None  # what the buffer held before this backward pass
    run_alone: Callable[[], None] | None = None  # the lane's, if its jobs overlap

    @property
    def is_off(self) -> bool:
        """Compression is off, so bf16 travels as bf16 even after a node's sum in fp32."""
        return self.policy is not None and self.policy.is_off


class _Plan(NamedTuple):
    """What stays the same for one buffer from step to step."""

    stage: str  # SCATTER for a reduce-scatter, and BEFORE_SUM for an all-reduce
    case: tuple[Route, Sequence[Segment], torch.dtype, Policy | None]
    route: Route  # the case's route, or its ranks as one node if `by_torch`
    by_torch: Link | None  # the link whose own collective sums the buffer, if nothing is rounded
    layouts: list[tuple[Layout, list[Window]]]  # a reduce-scatter has no windows
    summary: str  # of the segments, for ranks to compare
    numel: int
    is_lossy: bool  # some value is sent in a format coarser than its dtype
    can_fuse: bool  # a `FusedEncoder` would do: no sum inside the node, no noise and no tape
    carried: Tensor | None  # the rows of a reduce-scatter that this rank carries between nodes
    own_row: Tensor | None  # the row of a reduce-scatter that this rank ends with
    tape: Tape | None  # None if a format draws noise, or the route cannot be taped


class Reducer:
    """Owns a run's plans, residuals, byte count and step number.

    A step has one backward pass or several. A pass's reductions lie between `begin_pass` and
    `end_pass`, and may run on a lane's thread.
    """

    def __init__(self, policy: Policy = OFF) -> None:
        self._monitor, self._grad_scaler = policy.monitor, policy.grad_scaler
        self.residuals = Residuals() if policy.error_feedback else None
        self.count = Metered()
        self.step, self.in_pass = 0, False
        self.passes = 0  # the passes that have ended in this step
        self.loss_scale: Tensor | None = None  # of the latest pass
        self._plans: dict[tuple[str, str], _Plan] = {}  # by stage and first parameter

    def begin_pass(self, device: torch.device) -> None:
        """Call this before each reduction, on backward's own thread and stream."""
        if not self.in_pass:
            self.in_pass = True
            self.follow_loss_scale(device)

    def end_pass(self, overflowed: Tensor | None) -> None:
        """Call this once the pass's reductions have run. All ranks pass the same `overflowed`."""
        self.passes, self.in_pass = self.passes + 1, False
        if self.residuals and overflowed is not None:
            self.residuals.drop_if(overflowed)
        if self._monitor is not None and self.passes == 1:
            self._monitor.end_step()

    def go_to(self, step: int) -> None:
        self.step, self.passes = step, 0

    def follow_loss_scale(self, device: torch.device | None = None) -> None:
        """Read the loss scale. If it has backed off, a step was skipped, so drop the residuals.

        The overflow may have been in gradients that this reducer never sees.
        """
        before, scaler = self.loss_scale, self._grad_scaler
        device = device if before is None else before.device
        if self.residuals is None or scaler is None or device is None:
            return
        # Unlike get_scale(), this keeps the host from waiting.
        self.loss_scale = scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        if before is not None and isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
            backed_off = before * scaler.get_backoff_factor()
            self.residuals.drop_if(torch.isclose(self.loss_scale, backed_off, atol=0))

    def restore(self, step: int, count: ByteCount, residuals: Residuals) -> None:
        self.go_to(step)
        self.in_pass, self.loss_scale = False, None
        self.count.sent, self.count.plain = count.sent, count.plain  # tapes hold `self.count`
        if self.residuals:
            self.residuals, self._plans = residuals, {}

    def all_reduce(self, route: Route, values: Tensor, reduction: Reduction) -> None:
        """Sum the flat `values` over the ranks and divide, in place."""
        earlier = reduction.earlier if route.crosses and not reduction.is_off else None
        vote = earlier.vote(values.device) if earlier else None
        totals = None if vote is None else vote.clone()
        plan = self._agreed_plan(BEFORE_SUM, route, values, reduction, totals)
        if plan.is_lossy and earlier and earlier.values is not None:
            with earlier.taken_out(values, cast(Tensor, vote), cast(Tensor, totals), route.size):
                self._run(self._all_reduce, plan, reduction, values)
        else:
            self._run(self._all_reduce, plan, reduction, values)

    def reduce_scatter(
        self, route: Route, output: Tensor, input: Tensor, reduction: Reduction
    ) -> None:
        """Sum row r of the flat `input`, and divide, into rank r's `output`. `input` may change."""
        plan = self._agreed_plan(SCATTER, route, input, reduction)
        self._run(self._reduce_scatter, plan, reduction, output, input)

    def _all_reduce(self, plan: _Plan, reduction: Reduction, values: Tensor) -> None:
        fuses = plan.can_fuse and not (self.residuals or self._is_sampling)
        kind = FusedEncoder if fuses and backends.resolve(values) == "cpu" else GradientEncoder

        def reduce(part: tuple[Layout, list[Window]]) -> None:
            layout, windows = part
            packed = values[None, layout.span]
            with self._encoder(kind, plan, reduction, layout, windows, packed) as encoder:
                padded, divisor = encoder.padded, reduction.divisor
                if plan.by_torch:
                    plan.by_torch.average(padded[0], divisor)
                else:
                    all_reduce.all_reduce(plan.route, windows, padded[0], divisor, encoder)
                encoder.unpad(padded, packed)

        plan.route.scratch.for_each(plan.layouts, reduce)

    def _reduce_scatter(
        self, plan: _Plan, reduction: Reduction, output: Tensor, input: Tensor
    ) -> None:
        route, divisor = plan.route, reduction.divisor

        def scatter(part: tuple[Layout, list[Window]]) -> None:
            layout, windows = part
            rows = input.view(route.size, len(output))[:, layout.span]
            packed = output[None, layout.span]
            with self._encoder(GradientEncoder, plan, reduction, layout, windows, rows) as encoder:
                result, padded = layout.room_for(packed, route), encoder.padded
                for span, fmt, _ in layout.by_format():
                    if plan.by_torch:  # all its segments have one format
                        plan.by_torch.average_rows(result[0], padded, divisor)
                    else:
                        reduce_scatter(route, result[0], padded, span, fmt, divisor, encoder)
                encoder.unpad(result, packed, plan.own_row)

        route.scratch.for_each(plan.layouts, scatter)

    @contextlib.contextmanager
    def _encoder(
        self,
        kind: type[GradientEncoder],
        plan: _Plan,
        reduction: Reduction,
        layout: Layout,
        windows: Sequence[Window],
        packed: Tensor,
    ) -> Iterator[GradientEncoder]:
        """Prepare to send `packed`, and afterwards count the bytes that the caller sent."""
        route, monitor = plan.route, self._monitor if self._is_sampling else None
        noise_key = f"{plan.stage} {self.step} {self.passes} {reduction.noise_key}"
        before = route.sent
        encoder = kind(route, layout, packed, noise_key, plan.carried)
        encoder.monitor, encoder.monitors_first = monitor, reduction.monitors_first
        if self.residuals:
            self._add_residuals(self.residuals, encoder, plan.stage, windows, reduction)
        yield encoder
        collective = "reduce_scatter" if plan.stage == SCATTER else "all_reduce"
        real, *_ = plan.case  # unlike `route`, it knows the nodes in any case
        sent, plain = route.sent - before, real.fewest_bytes(collective, packed)
        if plan.by_torch:  # NCCL does not say which algorithm it ran
            sent = real.fewest_bytes(collective, packed, packed.element_size())
        tape.do(self.count.add, sent, plain)
        if monitor is not None:
            monitor.count(layout.widths, sent, plain - sent)

    @property
    def _is_sampling(self) -> bool:
        """A monitor sees the first pass of the steps that it samples."""
        return self._monitor is not None and not self.passes and self._monitor.sampling

    def _run(
        self, function: Callable[..., None], plan: _Plan, reduction: Reduction, *buffers: Tensor
    ) -> None:
        """Call `function(plan, reduction, *buffers)`, or play the plan's tape of that call."""
        # The loss scale is a new tensor in each step, so the tape takes it as an argument.
        tensors = buffers if self.loss_scale is None else (*buffers, self.loss_scale)
        key, taped = (reduction.divisor, reduction.later_divisor), plan.tape
        if taped and self.residuals and self._would_be_stale(plan, buffers[0].device):
            taped.erase()
            taped = None
        elif self._is_sampling:
            taped = None
        if taped and taped.play(key, tensors):
            return
        if reduction.run_alone:  # buffers hand residuals to each other, and share the monitor
            reduction.run_alone()
        if taped:
            taped.record(key, lambda *_: function(plan, reduction, *buffers), tensors)
        else:
            function(plan, reduction, *buffers)

    def _would_be_stale(self, plan: _Plan, device: torch.device) -> bool:
        """A tape holds the residuals that it was recorded with, and cannot move the loss scale."""
        if self.loss_scale is not None and self.loss_scale.device != device:
            return True
        residuals = self.residuals
        return bool(residuals and not all(residuals.of(plan.stage, e) for e, _ in plan.layouts))

    def _agreed_plan(
        self,
        stage: str,
        route: Route,
        values: Tensor,
        reduction: Reduction,
        totals: Tensor | None = None,
    ) -> _Plan:
        """Ranks check that they agree. A GPU's host waits for the answer only for a new plan."""
        segments = reduction.segments
        key = (stage, segments[0].name)
        plan = self._plans.get(key)
        is_new = plan is None or plan.case != (route, segments, values.dtype, reduction.policy)
        if plan is None or is_new:
            plan = _new_plan(stage, route, reduction, values, self.residuals is not None)
        if values.numel() != plan.numel:
            raise RuntimeError(
                f"torch {torch.__version__} has put {len(values)} gradients in a buffer for "
                f"{plan.summary}, in a way that qcomm does not know; upgrade qcomm"
            )
        settings = {**reduction.settings, "gradients": plan.summary, "dtype": values.dtype}
        settings["compression"] = "off" if reduction.is_off else "on"
        if self.residuals:
            settings["residuals"] = "new or just loaded" if is_new else "in use"
        agreement.check(route.links, settings, waits=is_new, totals=totals)
        self._plans[key] = plan
        return plan

    def _add_residuals(
        self,
        residuals: Residuals,
        encoder: GradientEncoder,
        stage: str,
        windows: Sequence[Window],
        reduction: Reduction,
    ) -> None:
        """Give `encoder` its buffer's residuals. A new buffer first collects its parameters'."""
        route, layout, later = encoder.route, encoder.layout, reduction.later_divisor
        encoder.scales = self._scale(route, reduction.divisor * later), self._scale(route, later)
        encoder.residuals = residuals.of(stage, layout)
        if encoder.residuals:
            return
        encoder.residuals = new = handover.zeros(stage, route, layout, windows)
        pieces = [
            piece._replace(start=piece.start + layout.spans[name].start)
            for name, piece in residuals.replace(new)
        ]
        if not route.crosses:  # nothing is quantized here, so add the residuals to the gradient
            handover.add(encoder.padded, pieces, encoder.scales[0])
        elif stage == SCATTER:
            handover.for_reduce_scatter(route, pieces, new)
        else:
            handover.for_all_reduce(route, windows, pieces, new)

    def _scale(self, route: Route, divisor: float) -> Tensor:
        """Return the factor that takes a residual to the units of values not yet divided."""
        scale = route.scratch.take(dtype=torch.float32)
        if self.loss_scale is None:
            tape.do(Tensor.fill_, scale, divisor)
        else:
            loss_scale = self.loss_scale.to(scale.device)
            tape.do(lambda factor: torch.mul(factor, divisor, out=scale), loss_scale)
        return scale


def _new_plan(
    stage: str, route: Route, reduction: Reduction, like: Tensor, has_residuals: bool
) -> _Plan:
    device, dtype, segments, policy = like.device, like.dtype, reduction.segments, reduction.policy
    case = route, segments, dtype, policy
    by_torch = route.whole if policy and not (route.crosses and policy.rounds(dtype)) else None
    if by_torch:
        route, as_sent = route.as_one_node(), [each.in_formats(FP32, FP32) for each in segments]
    else:
        as_sent = list(segments if has_residuals else _narrowed(route, reduction, dtype))
    as_sent = [segment.for_gradients(dtype) for segment in as_sent]
    planned, height = [], route.size if stage == SCATTER else 1
    for layout in layouts(as_sent, device, height, route.in_flight):
        ranges = [] if stage == SCATTER else layout.by_format()
        planned.append((layout, [w for each in ranges for w in all_reduce.plan(route, *each)]))
    carried = own_row = None
    if stage == SCATTER:
        carried = torch.tensor(rows_carried(route), dtype=torch.int64, device=device)
        own_row = torch.tensor([route.rank], device=device)
    values = sum(segment.width for segment in segments)
    digest = agreement.digest([bool(by_torch), *(segment[1:] for segment in segments)]) % 2**32
    is_noisy = any(fmt.is_stochastic for each in as_sent for fmt in each.formats)
    return _Plan(
        stage=stage,
        case=case,
        route=route,
        by_torch=by_torch,
        layouts=planned,
        summary=f"{len(segments)} parameters of {values} values (layout {digest:08x})",
        numel=height * values,
        is_lossy=route.crosses and any(each.is_lossy(dtype) for each in as_sent),
        can_fuse=not (route.inside or route.can_be_taped or is_noisy),
        carried=carried,
        own_row=own_row,
        tape=Tape() if route.can_be_taped and not is_noisy else None,
    )


def _narrowed(route: Route, reduction: Reduction, dtype: torch.dtype) -> Sequence[Segment]:
    """Replace "fp32" with the buffer's 16-bit dtype wherever the values have no more bits.

    On gloo a node's sum has more bits. With compression off, a sum of bf16 is narrowed all the
    same, as torch narrows it. A sum of fp16 is not: it could overflow where the mean would not.
    """
    is_narrow = dtype is torch.bfloat16 and (reduction.is_off or route.whole is not None)
    is_plain = route.size == route.nodes or is_narrow
    first = dtype if is_plain else torch.float32
    return [
        s.in_formats(no_wider(s.fmt, first), no_wider(s.gather_fmt, dtype))
        for s in reduction.segments
    ]

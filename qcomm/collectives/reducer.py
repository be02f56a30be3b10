"""Reduce a training run's gradients, step after step. DDP and FSDP2 adapt to this."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.collectives import all_reduce
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.feedback import Residuals, Share
from qcomm.collectives.link import Traffic
from qcomm.collectives.nodes import Route
from qcomm.collectives.reduce_scatter import reduce_scatter, rows_carried
from qcomm.formats import Format

ALL_REDUCE, REDUCE_SCATTER = "all_reduce", "reduce_scatter"


class Segment(NamedTuple):
    """Columns of a buffer that belong to one parameter.

    Neighbours with the same formats are sent together. Otherwise no group holds values of both.
    """

    name: str
    width: int
    fmt: Format
    gather_fmt: Format  # for an all-reduce's second rounding


class Observer(Protocol):
    """Sees what a rank sends, in the steps that it samples. `Monitor` is one."""

    @property
    def sampling(self) -> bool: ...

    def record(self, name: str, values: Tensor, decoded: Tensor) -> None: ...

    def count(self, name: str, sent: float, saved: float) -> None: ...

    def end_step(self) -> None: ...


class _Plan(NamedTuple):
    route: Route
    segments: Sequence[Segment]
    windows: list[all_reduce.Window]
    share: Share | None
    owned: list[slice]


class Reducer:
    """Owns the residuals, the counters, the step and the seed.

    `all_reduce` and `reduce_scatter` note what depends on the step, and give a function that does
    the rest on a route. That may run later, on a lane's thread.
    """

    def __init__(
        self,
        error_feedback: bool,
        grad_scaler: torch.amp.GradScaler | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.traffic, self.observer, self.grad_scaler = Traffic(), observer, grad_scaler
        # By collective, since HSDP takes a parameter through both.
        self.residuals = {
            key: Residuals() for key in (ALL_REDUCE, REDUCE_SCATTER) if error_feedback
        }
        self.step = 0
        self.seed = torch.initial_seed()  # drawing from torch's generator would shift dropout
        self._calls = 0  # in this step
        self._plans: dict[tuple[str, int], _Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "observer": None, "_plans": {}}

    @property
    def needs_names(self) -> bool:
        """If not, one segment can stand for all parameters that have the same formats."""
        return bool(self.residuals) or self.observer is not None

    @property
    def sampling(self) -> bool:
        return self.observer is not None and self.observer.sampling

    def all_reduce(
        self, values: Tensor, segments: Sequence[Segment], divisor: float, observed: bool = True
    ) -> Callable[[Route], None]:
        """Sum the flat `values` and divide, in place. Unless `observed`, only bytes are counted."""
        sampling = self.sampling
        encoder = self._encoder(segments, sampling and observed)

        def run(route: Route) -> None:
            if route.size == 1:
                return
            plan = self._plan(route, segments, len(values))
            self._add_feedback(
                encoder, ALL_REDUCE, segments, 1, plan.share, plan.owned, divisor, values.device
            )
            with self.counting(route, 2 * values.nbytes, segments if sampling else ()):
                all_reduce.all_reduce(route, plan.windows, values, divisor, encoder)

        return run

    def reduce_scatter(
        self, output: Tensor, input: Tensor, segments: Sequence[Segment], divisor: float
    ) -> Callable[[Route], None]:
        """Sum row r of the flat `input`, and divide, into rank r's `output`."""
        sampling = self.sampling
        encoder = self._encoder(segments, sampling)

        def run(route: Route) -> None:
            rows, share = input.view(route.size, len(output)), None
            if route.inside:
                share = Share(
                    route.size, rows_carried(route), [slice(0, len(output))] if route.across else []
                )
            self._add_feedback(
                encoder, REDUCE_SCATTER, segments, route.size, share, [], divisor, input.device
            )
            with self.counting(route, input.nbytes, segments if sampling else ()):
                for span, fmt, _ in _runs(segments):
                    reduce_scatter(route, output, rows, span, fmt, divisor, encoder)

        return run

    @contextlib.contextmanager
    def counting(
        self, route: Route, ring_bytes: int, sampled: Sequence[Segment] = ()
    ) -> Iterator[None]:
        """Count the traffic caused inside. For the observer, divide it among segments by width."""
        before = route.sent
        yield
        sent, plain = route.sent - before, route.ring_bytes(ring_bytes)
        self.traffic.add(sent, plain)
        if self.observer is not None:
            total = max(1, sum(segment.width for segment in sampled))
            for name, width, *_ in sampled:
                self.observer.count(name, sent * width / total, (plain - sent) * width / total)

    def end_step(self) -> None:
        """If the step is `sampling`, its reductions must have run."""
        self.step, self._calls = self.step + 1, 0
        if self.observer is not None:
            self.observer.end_step()

    def state(self) -> dict[str, Any]:
        return {
            "bytes_sent": self.traffic.sent,
            "bytes_saved": self.traffic.saved,
            "step": self.step,
            "seed": self.seed,
            "residuals": [
                {**entry, "collective": collective}
                for collective, residuals in self.residuals.items()
                for entry in residuals.state()
            ],
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Carry on from what `state` gave. If it is refused, nothing changes."""
        if state["residuals"] and not self.residuals:
            raise ValueError(
                "state_dict holds residuals, which would be lost with error_feedback=False; "
                "turn it on, or start without the state"
            )
        traffic = Traffic(state["bytes_sent"], state["bytes_sent"] + state["bytes_saved"])
        step, seed, entries = state["step"], state["seed"], state["residuals"]
        self.residuals = {
            key: Residuals.from_state([each for each in entries if each["collective"] == key])
            for key in self.residuals
        }
        self.traffic, self.step, self.seed, self._calls = traffic, step, seed, 0

    def _plan(self, route: Route, segments: Sequence[Segment], numel: int) -> _Plan:
        key = (segments[0].name, numel)
        plan = self._plans.get(key)
        if plan is None or (plan.route, plan.segments) != (route, segments):
            windows = [each for run in _runs(segments) for each in all_reduce.plan(route, *run)]
            owned = [each.owned for window in windows for each in window.slices]
            share = None
            if route.inside:
                share = Share(1, [0], [window.share for window in windows if window.slices])
            plan = self._plans[key] = _Plan(route, segments, windows, share, owned)
        return plan

    def _encoder(self, segments: Sequence[Segment], observed: bool) -> Encoder:
        self._calls += 1
        encoder = Encoder(f"{self.seed} {dist.get_rank()} {self.step} {self._calls}")
        if observed and self.observer is not None:
            encoder.observe = functools.partial(_show, self.observer, segments)
        return encoder

    def _add_feedback(
        self,
        encoder: Encoder,
        collective: str,
        segments: Sequence[Segment],
        height: int,
        share: Share | None,
        owned: Sequence[slice],
        divisor: float,
        device: torch.device,
    ) -> None:
        if not self.residuals:
            return
        widths = {segment.name: segment.width for segment in segments}
        residuals = self.residuals[collective]
        encoder.feedback, encoder.carried = residuals.of(
            widths, height, share, owned, divisor, device
        )
        if self.grad_scaler is not None:  # unlike get_scale(), this keeps the host from waiting
            one = torch.ones((), dtype=torch.float32, device=device)
            encoder.loss_scale = self.grad_scaler.scale(one)


def _runs(segments: Sequence[Segment]) -> Iterator[tuple[slice, Format, Format]]:
    """The columns and the formats of each run of segments that have the same formats."""
    start = 0
    for formats, run in itertools.groupby(segments, lambda each: (each.fmt, each.gather_fmt)):
        span = slice(start, start + sum(segment.width for segment in run))
        yield span, *formats
        start = span.stop


def _show(
    observer: Observer, segments: Sequence[Segment], column: int, values: Tensor, decoded: Tensor
) -> None:
    """Show the observer each parameter's part of the columns from `column` on."""
    start = -column
    for name, width, *_ in segments:
        if start < values.shape[1] and start + width > 0:
            span = slice(max(start, 0), start + width)
            observer.record(name, values[:, span], decoded[:, span])
        start += width

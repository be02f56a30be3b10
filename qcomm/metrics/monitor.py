"""Sample the error of what a training run sends."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.metrics.reports import GradientReport, Sample, decibels, from_tally
from qcomm.metrics.sinks import as_sink
from qcomm.metrics.tally import Tally, reduce
from qcomm.metrics.text import percent

_logger = logging.getLogger(__name__)
_GPU_SLICE = 1 << 20  # values; each slice takes dozens of launches


@dataclass
class _Seen:
    """One parameter's part of a step. Its sums stay on the device until the step ends."""

    sums: list[tuple[int, Tensor]] = field(default_factory=list)  # with their counts of values
    sent: float = 0
    saved: float = 0


class Monitor:
    """Measures the gradients that this rank sends; pass it to `compress_ddp` or `compress_fsdp`.

    It only looks, and never communicates, so any of the ranks may have one.

    Args:
        sinks: where each `Sample` goes: a `logging.Logger`, a TensorBoard `SummaryWriter` or a
            callable. With none, to the logger "qcomm.metrics.monitor" at INFO.
        every: sample steps 0, `every`, 2 * `every`, ... A step is a backward pass that reduces.
        min_snr_db: warn, once for each parameter, when its SNR is lower. None never does.

    Attributes:
        step: the number of the next step. Set it when resuming a run.
        latest: the last `Sample`, or None before the first.

    Raises:
        TypeError: a sink is none of those, or `every` or `min_snr_db` is of the wrong type.
        ValueError: `every` is under 1, or `min_snr_db` is NaN.
    """

    def __init__(self, *sinks: Any, every: int = 100, min_snr_db: float | None = 10.0) -> None:
        checks.count("every", every)
        if every == 0:
            raise ValueError("every=0 samples nothing; pass 1 for every step, or a larger interval")
        self._every = every
        self._min_snr_db = -math.inf if min_snr_db is None else decibels("min_snr_db", min_snr_db)
        self._sinks = [as_sink(sink) for sink in sinks or [_logger]]
        self.step = 0
        self.latest: Sample | None = None
        self._seen: defaultdict[str, _Seen] = defaultdict(_Seen)
        self._events: dict[torch.Stream, torch.Event] = {}  # the end of our work on each stream
        self._warned: set[object] = set()

    def __setattr__(self, name: str, value: Any) -> None:
        checks.settable(self, name, value, allowed=("step", "latest"))
        super().__setattr__(name, value)

    # The hooks drive a monitor through these four, which are `collectives.reducer.Observer`.

    @property
    def sampling(self) -> bool:
        """Whether the current step is sampled. The next two methods are called only then."""
        return self.step % self._every == 0

    def record(self, name: str, values: Tensor, decoded: Tensor) -> None:
        """Take in a piece of a parameter's gradient, and what the other ranks will decode."""
        unit = 1 if values.is_cpu else _GPU_SLICE
        self._seen[name].sums.extend(reduce([(values, decoded)], unit=unit))
        if not values.is_cpu:
            stream = torch.accelerator.current_stream(values.device)
            self._events[stream] = stream.record_event()

    def count(self, name: str, sent: float, saved: float) -> None:
        self._seen[name].sent += sent
        self._seen[name].saved += saved

    def end_step(self) -> None:
        step, due = self.step, self.sampling
        self.step += 1
        if not due:
            return
        self.latest = sample = self._collect(step)
        self._check(sample)
        for sink in self._sinks:
            try:
                sink(sample)
            except Exception as error:  # raised here, it would leave the other ranks waiting
                if self._is_new(id(sink)):
                    _warn(
                        f"a sink raised {error!r} at step {step}. Training goes on, and the sink "
                        "gets later samples; its further errors are not shown"
                    )

    def _collect(self, step: int) -> Sample:
        seen, self._seen = self._seen, defaultdict(_Seen)
        rows = iter(self._fetch([sums for each in seen.values() for _, sums in each.sums]))
        parameters, total = {}, Tally()
        for name, each in seen.items():
            tally = sum((Tally.of(numel, next(rows)) for numel, _ in each.sums), Tally())
            parameters[name] = _report(tally, each.sent, each.saved)
            total += tally
        sent = sum(each.sent for each in seen.values())
        saved = sum(each.saved for each in seen.values())
        return Sample(step=step, total=_report(total, sent, saved), parameters=parameters)

    def _fetch(self, sums: list[Tensor]) -> list[list[float]]:
        """Bring the step's sums to the host, which waits for a GPU just this once."""
        events, self._events = self._events, {}
        for stream, event in events.items():
            torch.accelerator.current_stream(stream.device).wait_event(event)
        if not sums:
            return []
        return torch.stack([row.to(sums[0].device) for row in sums]).tolist()

    def _check(self, sample: Sample) -> None:
        overflowed, noisy = {}, {}
        for name, report in sample.parameters.items():
            if report.overflow_ratio:
                overflowed[name] = f"{percent(report.overflow_ratio)} of its values"
            elif report.snr_db < self._min_snr_db:
                noisy[name] = f"{report.snr_db:.1f} dB"
        self._name_once(
            "overflow",
            overflowed,
            f"at step {sample.step}, gradients overflowed the format",
            "Use a format with more range, such as bf16, or a lower loss scale",
        )
        self._name_once(
            "snr",
            noisy,
            f"at step {sample.step}, the gradient SNR fell under {self._min_snr_db:g} dB",
            "Use a format with more bits, or a lower min_snr_db",
        )

    def _name_once(self, kind: str, figures: Mapping[str, str], fault: str, remedy: str) -> None:
        """One warning for all the parameters that have not had this `kind` of fault before."""
        new = [f"{name!r} ({text})" for name, text in figures.items() if self._is_new((kind, name))]
        if new:
            _warn(f"{fault} in {', '.join(new)}. {remedy}")

    def _is_new(self, key: object) -> bool:
        new = key not in self._warned
        self._warned.add(key)
        return new


def _report(tally: Tally, sent: float, saved: float) -> GradientReport:
    return from_tally(GradientReport, tally, bytes_sent=round(sent), bytes_saved=round(saved))


def _warn(message: str) -> None:
    try:
        warnings.warn(f"qcomm.Monitor: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # under -W error; only this rank would stop
        _logger.warning("%s", message)

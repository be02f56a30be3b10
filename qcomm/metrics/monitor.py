"""Sample the error of what a training run sends."""

import glob
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.formats import Format, keeping_zeros
from qcomm.metrics.advice import wider_format
from qcomm.metrics.reports import ErrorStatistics, GradientReport, Sample, decibels, from_tally
from qcomm.metrics.sinks import as_sink
from qcomm.metrics.tally import Sums, Tally, fetch, reduce
from qcomm.metrics.text import percent

_logger = logging.getLogger(__name__)
_NO_VALUES = Tally()

_Key = tuple[str, bool]  # a parameter's name, and whether this is the rounding of its sum


@dataclass
class _Seen:
    """A step so far, by the bucket. Only its end does any work for each parameter."""

    sums: list[Sums] = field(default_factory=list)
    rounded: list[tuple[Sequence[str], Format, bool]] = field(default_factory=list)  # for each
    traffic: list[tuple[Mapping[str, int], float, float]] = field(default_factory=list)


class Monitor:
    """Measures the gradients that this rank sends; pass it to `compress_ddp` or `compress_fsdp`.

    It sees both of an all-reduce's roundings, of the values that this rank rounds. It only looks,
    and never communicates, so any of the ranks may have one.

    Args:
        sinks: where each `Sample` goes: a `logging.Logger`, a TensorBoard `SummaryWriter` or a
            callable. With none, to the logger "qcomm.metrics.monitor" at INFO.
        every: sample steps 0, `every`, 2 * `every`, ... A step is an optimiser step, of which it
            sees the first backward pass that reduces.
        min_snr_db: when either rounding gives a parameter less, warn once, and suggest an override.
            None never does.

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
        self._seen = _Seen()
        self._events: dict[torch.Stream, torch.Event] = {}  # the end of our work on each stream
        self._warned: set[object] = set()

    def __setattr__(self, name: str, value: Any) -> None:
        checks.settable(self, name, value, allowed=("step", "latest"))
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_seen": None, "_events": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy starts its step afresh. In release 4212b55, `_seen` was a dict."""
        self.__dict__.update(state, _seen=_Seen())

    # The hooks drive a monitor through these four, which are `collectives.observer.Observer`.

    @property
    def sampling(self) -> bool:
        """Whether the current step is sampled. The next two methods are called only then."""
        return self.step % self._every == 0

    def record(
        self,
        names: Sequence[str],
        table: Tensor,
        first: int,
        values: Tensor,
        decoded: Tensor,
        fmt: Format,
        is_sum: bool,
    ) -> None:
        """Take in some columns of a buffer of gradients, and what the other ranks will decode."""
        self._seen.sums.append(reduce(values, decoded, table, first))
        self._seen.rounded.append((names, fmt, is_sum))
        if not values.is_cpu:
            stream = torch.accelerator.current_stream(values.device)
            self._events[stream] = stream.record_event()

    def count(self, widths: Mapping[str, int], sent: float, saved: float) -> None:
        self._seen.traffic.append((widths, sent, saved))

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
        """Bring the step's sums to the host, which waits for a GPU just this once."""
        seen, self._seen = self._seen, _Seen()
        events, self._events = self._events, {}
        for stream, event in events.items():
            torch.accelerator.current_stream(stream.device).wait_event(event)
        both: dict[_Key, Tally] = {}
        formats: dict[_Key, Format] = {}
        rows = [((name, is_sum), fmt) for names, fmt, is_sum in seen.rounded for name in names]
        for (key, fmt), tally in zip(rows, fetch(seen.sums), strict=True):
            both[key], formats[key] = both[key] + tally if key in both else tally, fmt
        tallies = {name: tally for (name, is_sum), tally in both.items() if not is_sum}
        of_sums = {name: tally for (name, is_sum), tally in both.items() if is_sum}

        sent, saved = defaultdict[str, float](float), defaultdict[str, float](float)
        for widths, all_sent, all_saved in seen.traffic:
            whole = sum(widths.values())
            for name, width in widths.items():
                sent[name] += all_sent * width / whole
                saved[name] += all_saved * width / whole

        parameters = {
            name: _report(tallies.get(name, _NO_VALUES), sent[name], saved[name])
            for name in {**sent, **tallies}
        }
        total = _report(sum(tallies.values(), _NO_VALUES), sum(sent.values()), sum(saved.values()))
        second = {name: from_tally(ErrorStatistics, tally) for name, tally in of_sums.items()}
        all_second = from_tally(ErrorStatistics, sum(of_sums.values(), _NO_VALUES))

        return Sample(
            step=step,
            total=total,
            parameters=parameters,
            second_total=all_second if second else None,
            second_parameters=second,
            overrides=self._overrides(formats, parameters, second),
        )

    def _overrides(
        self,
        formats: Mapping[_Key, Format],
        first: Mapping[str, ErrorStatistics],
        second: Mapping[str, ErrorStatistics],
    ) -> dict[str, str]:
        wider: dict[str, Format] = {}
        for (name, is_sum), fmt in formats.items():
            if better := wider_format(fmt, (second if is_sum else first)[name], self._min_snr_db):
                # An override replaces both formats, so it should be no narrower than either.
                others = formats.get((name, not is_sum), better), wider.get(name, better)
                wider[name] = max(better, *others, key=lambda each: each.code_bits)
        # The hooks add `keep_zeros` by themselves.
        return {glob.escape(name): keeping_zeros(fmt, False).spec for name, fmt in wider.items()}

    def _check(self, sample: Sample) -> None:
        overflowed, noisy = {}, {}
        roundings: dict[str, Mapping[str, ErrorStatistics]]
        roundings = {" in the second rounding": sample.second_parameters, "": sample.parameters}
        for which, reports in roundings.items():
            for name, report in reports.items():
                if report.overflow_ratio:
                    overflowed[name] = f"{percent(report.overflow_ratio)} of its values{which}"
                elif report.snr_db < self._min_snr_db:
                    noisy[name] = f"{report.snr_db:.1f} dB{which}"
        self._name_once(
            "overflow",
            overflowed,
            sample,
            "gradients overflowed the format",
            "Use a format with more range, such as bf16, or a lower loss scale",
        )
        self._name_once(
            "snr",
            noisy,
            sample,
            f"the gradient SNR fell under {self._min_snr_db:g} dB",
            "Use a format with more bits, or a lower min_snr_db",
        )

    def _name_once(
        self, kind: str, figures: Mapping[str, str], sample: Sample, fault: str, remedy: str
    ) -> None:
        """One warning for all the parameters that have not had this `kind` of fault before."""
        new = [name for name in figures if self._is_new((kind, name))]
        if new:
            listed = ", ".join(f"{name!r} ({figures[name]})" for name in new)
            patterns = set(map(glob.escape, new))
            overrides = {key: fmt for key, fmt in sample.overrides.items() if key in patterns}
            advice = f". For these alone, pass overrides={overrides}" if overrides else ""
            _warn(f"at step {sample.step}, {fault} in {listed}. {remedy}{advice}")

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

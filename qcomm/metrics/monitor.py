"""Sample the quantization error of the gradients that a training run sends."""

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
from qcomm.metrics.tally import DeviceTallies, Tally, fetch, tally_segments
from qcomm.metrics.text import percent

_logger = logging.getLogger(__name__)
_NO_VALUES = Tally()

_Key = tuple[str, bool]  # a parameter's name, and whether this is the second quantization


@dataclass
class _Seen:
    """The current step's records, one per bucket. Per-parameter work waits for the step's end.

    Pickles from release 4212b55 name this class.
    """

    tallies: list[DeviceTallies] = field(default_factory=list)
    # For each item of `tallies`: its parameters, its format, and whether its values are sums.
    labels: list[tuple[Sequence[str], Format, bool]] = field(default_factory=list)
    traffic: list[tuple[Mapping[str, int], float, float]] = field(default_factory=list)


class Monitor:
    """Measures the gradients that this rank sends; pass it to `compress_ddp` or `compress_fsdp`.

    A monitor measures both quantizations of an all-reduce, for the values that this rank quantizes.
    It changes no result and never communicates, so it may run on any subset of the ranks.

    Args:
        sinks: where each `Sample` goes: a `logging.Logger`, a TensorBoard `SummaryWriter` or a
            callable. The default is the logger "qcomm.metrics.monitor", at INFO.
        every: sample steps 0, `every`, 2 * `every`, ... Steps are optimizer steps, and a sample
            covers the step's first backward pass that communicates.
        min_snr_db: warn once, and suggest an override, when a parameter's SNR falls under this in
            either quantization. None turns that warning off.

    Attributes:
        step: the number of the next step. Set it when resuming a run.
        latest: the last `Sample`, or None before the first.

    Raises:
        TypeError: a sink, `every` or `min_snr_db` has the wrong type.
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
        self._events: dict[torch.Stream, torch.Event] = {}  # the last tally on each stream
        self._warned: set[object] = set()

    def __setattr__(self, name: str, value: Any) -> None:
        checks.settable(self, name, value, allowed=("step", "latest"))
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_seen": None, "_events": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Start the current step afresh, dropping any `_seen` that an old pickle holds."""
        self.__dict__.update(state, _seen=_Seen())

    # The hooks call the next four members.

    @property
    def sampling(self) -> bool:
        """Whether the current step is sampled. The hooks call `record` and `count` only then."""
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
        """Tally some columns of a gradient buffer against what the other ranks will decode.

        `values` are a padded buffer's columns from `first` on. `table` has the parameters in those
        columns, as `ref/segment_table.py` describes, and `names` names them. If `is_sum`, the
        values are an all-reduce's sum. They last only for this call, on the current stream.
        """
        self._seen.tallies.append(tally_segments(values, decoded, table, first))
        self._seen.labels.append((names, fmt, is_sum))
        if not values.is_cpu:
            stream = torch.accelerator.current_stream(values.device)
            self._events[stream] = stream.record_event()

    def count(self, widths: Mapping[str, int], sent: float, saved: float) -> None:
        """Record one buffer's bytes, which its parameters share in proportion to `widths`."""
        self._seen.traffic.append((widths, sent, saved))

    def end_step(self) -> None:
        step, due = self.step, self.sampling
        self.step += 1
        if not due:
            return
        self.latest = sample = self._collect(step)
        self._warn_of_faults(sample)
        for sink in self._sinks:
            try:
                sink(sample)
            except Exception as error:  # raising here would leave the other ranks waiting
                if self._is_new(id(sink)):
                    _warn(
                        f"a sink raised {error!r} at step {step}. Training goes on, and the sink "
                        "gets later samples; its further errors are not shown"
                    )

    def _collect(self, step: int) -> Sample:
        """Build the step's sample. This is the only time that the host waits for a GPU."""
        seen, self._seen = self._seen, _Seen()
        events, self._events = self._events, {}
        for stream, event in events.items():
            torch.accelerator.current_stream(stream.device).wait_event(event)
        both: dict[_Key, Tally] = {}
        formats: dict[_Key, Format] = {}
        rows = [((name, is_sum), fmt) for names, fmt, is_sum in seen.labels for name in names]
        for (key, fmt), tally in zip(rows, fetch(seen.tallies), strict=True):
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

    def _warn_of_faults(self, sample: Sample) -> None:
        overflowed, noisy = {}, {}
        stages: dict[str, Mapping[str, ErrorStatistics]]
        stages = {" in the second rounding": sample.second_parameters, "": sample.parameters}
        for which, reports in stages.items():
            for name, report in reports.items():
                if report.overflow_ratio:
                    overflowed[name] = f"{percent(report.overflow_ratio)} of its values{which}"
                elif report.snr_db < self._min_snr_db:
                    noisy[name] = f"{report.snr_db:.1f} dB{which}"
        self._warn_once(
            "overflow",
            overflowed,
            sample,
            "gradients overflowed the format",
            "Use a format with more range, such as bf16, or a lower loss scale",
        )
        self._warn_once(
            "snr",
            noisy,
            sample,
            f"the gradient SNR fell under {self._min_snr_db:g} dB",
            "Use a format with more bits, or a lower min_snr_db",
        )

    def _warn_once(
        self, kind: str, figures: Mapping[str, str], sample: Sample, fault: str, remedy: str
    ) -> None:
        """Give one warning for all parameters that have this `kind` of fault for the first time."""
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
    except RuntimeWarning:  # under -W error, raising would stop only this rank
        _logger.warning("%s", message)

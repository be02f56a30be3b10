"""A training run's options, checked once, and the format that each parameter has in each step."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from qcomm import _torch, checks
from qcomm.collectives import arguments
from qcomm.comm import agreement
from qcomm.formats import Format, get_format
from qcomm.metrics.advice import DEFAULT_SCHEDULE
from qcomm.metrics.monitor import Monitor

Formats = str | Format | Mapping[int, str | Format]  # one format, or a schedule by first step
Overrides = Mapping[str, str | Format]
Aliases = Sequence[str]  # all the names that a pattern may use for one parameter

FP32 = get_format("fp32")


class Policy(NamedTuple):
    """All the options of a hook. A policy never changes: `set_format` makes another."""

    schedule: tuple[tuple[int, Format], ...] = ((0, FP32),)  # (first step, format), in order
    gather_fmt: Format | None = None  # None follows the schedule
    overrides: tuple[tuple[str, Format], ...] = ()
    is_off: bool = False  # nothing is quantized, but the other fields are kept for later
    start_step: int = 0
    error_feedback: bool = False
    grad_scaler: torch.amp.GradScaler | None = None
    monitor: Monitor | None = None

    @classmethod
    def of(
        cls,
        format: Formats | None = None,
        *,
        start_step: int = 0,
        error_feedback: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        monitor: Monitor | None = None,
        **formats: Any,
    ) -> "Policy":
        """Check a user's options. `formats` are the keywords of `changed`."""
        checks.count("start_step", start_step, of="steps")
        if not isinstance(error_feedback, bool):
            raise TypeError(f"error_feedback must be True or False, not {error_feedback!r}")
        if grad_scaler is not None and not callable(getattr(grad_scaler, "scale", None)):
            raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}")
        if monitor is not None and not isinstance(monitor, Monitor):
            raise TypeError(f"monitor must be a qcomm.Monitor, not {monitor!r}")
        policy = cls().changed(DEFAULT_SCHEDULE if format is None else format, **formats)
        return policy._replace(
            is_off=False,
            start_step=int(start_step),
            error_feedback=error_feedback,
            grad_scaler=grad_scaler,
            monitor=monitor,
        )

    def changed(
        self,
        format: Formats,
        *,
        gather_format: str | Format | None = None,
        overrides: Overrides | None = None,
    ) -> "Policy":
        """Return the policy after `set_format`. "fp32" with no other option turns it off."""
        schedule, changes = _checked_schedule(format), dict[str, Any]()
        if gather_format is not None:
            changes["gather_fmt"] = arguments.wire_format("gather_format", gather_format)
        if overrides is not None:
            changes["overrides"] = _checked_overrides(overrides)
        is_off = schedule == OFF.schedule and not changes
        return self._replace(schedule=schedule, is_off=is_off, **changes)

    def formats(self) -> dict[str, Any]:
        """Return the arguments of `changed` that give these formats, as plain data."""
        return {
            "format": {step: fmt.spec for step, fmt in self.schedule},
            "gather_format": self.gather_fmt and self.gather_fmt.spec,
            "overrides": {pattern: fmt.spec for pattern, fmt in self.overrides},
        }

    def changes_from(self, initial: "Policy") -> dict[str, Any]:
        """Return what `set_format` has done to `initial`, as plain data for a checkpoint."""
        if self == initial:
            return {}
        ours, theirs = self.formats(), initial.formats()
        # The order of overrides counts, and `==` on dicts would miss it.
        changed = {name: value for name, value in ours.items() if str(value) != str(theirs[name])}
        return {"format": ours["format"], "is_off": self.is_off, **changed}

    def with_changes(self, changes: Mapping[str, Any]) -> "Policy":
        """Apply the result of `changes_from`."""
        if not changes:
            return self
        formats = dict(changes)
        is_off = bool(formats.pop("is_off"))
        return self.changed(**formats)._replace(is_off=is_off)

    @property
    def last_change(self) -> int:
        """The step from which the formats stay as they are."""
        return max(self.start_step, self.schedule[-1][0])

    def at(self, step: int) -> "Policy":
        """Return the policy of one step, whose schedule has a single format."""
        if self.is_off or step < self.start_step:
            return OFF
        if len(self.schedule) == 1:
            return self
        begun = [fmt for first, fmt in self.schedule if first <= step]
        return self._replace(schedule=((0, begun[-1]),))

    def rounds(self, dtype: torch.dtype) -> bool:
        """Whether a step sends any gradient of this dtype in fewer bits. Call `at` first."""
        formats = self.schedule[0][1], self.gather_fmt, *(fmt for _, fmt in self.overrides)
        exact = (dtype, torch.promote_types(dtype, torch.float32))
        return not self.is_off and any(fmt and fmt.dtype not in exact for fmt in formats)

    def gradient_formats(self, names: Aliases) -> tuple[Format, Format]:
        """Return a parameter's formats before the sum and after it. Call `at` first."""
        fmt, override = self.schedule[0][1], self._override(names)
        return override or fmt, override or self.gather_fmt or fmt

    def check_matches(self, parameters: Mapping[Any, Aliases]) -> None:
        """Raise if a pattern of `overrides` matches no parameter."""
        names = {name for aliases in parameters.values() for name in aliases}
        matched = set(map(self._first_match(), names))
        for index, (pattern, _) in enumerate(self.overrides):
            # Earlier patterns may have taken all of this pattern's names.
            if index not in matched and not any(fnmatch.fnmatchcase(n, pattern) for n in names):
                plain = [aliases[0] for aliases in parameters.values()]
                closest = difflib.get_close_matches(pattern.strip("*."), plain, cutoff=0)
                raise ValueError(
                    f"overrides has the pattern {pattern!r}, which matches no parameter; remove "
                    f"it, or make it match whole names, such as {', '.join(map(repr, closest))}"
                )

    def settings(self, step: int) -> agreement.Settings:
        """Return what ranks must agree on, so that they change formats in the same step."""
        formats = self.formats()
        format = formats["format"] if len(self.schedule) > 1 else self.schedule[0][1]
        return {
            "format": f"{format}{', turning compression off' * self.is_off}",
            "gather_format": self.gather_fmt or str(format),
            "overrides": str(formats["overrides"]),
            "start_step": self.start_step,
            "steps until start_step": max(self.start_step - step, 0),
            "steps until the last change of format": max(self.last_change - step, 0),
            "error_feedback": self.error_feedback,
        }

    def _override(self, names: Aliases) -> Format | None:
        index = min(map(self._first_match(), names), default=len(self.overrides))
        return self.overrides[index][1] if index < len(self.overrides) else None

    def _first_match(self) -> Callable[[str], int]:
        return _matcher(*[pattern for pattern, _ in self.overrides])


OFF = Policy(is_off=True)


def aliases(model: nn.Module, prefix: str = "") -> dict[Tensor, list[str]]:
    """Return the names that a pattern may use for each parameter. A tied one has several.

    A name may also start with the wrapper's `prefix`, or with a dot, so that "*.bias" finds "bias".
    """
    found: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        plain = _torch.modules.without_wrappers(name)
        found.setdefault(parameter, []).extend([plain, f".{plain}", name, prefix + name])
    return found


@functools.lru_cache(maxsize=8)
def _matcher(*patterns: str) -> Callable[[str], int]:
    """Map a name to the index of the first pattern that it matches, or else to len(patterns)."""
    # Each alternative ends in an empty group, which numbers it. The last matches any name.
    match = re.compile("|".join(f"{fnmatch.translate(p)}()" for p in (*patterns, "*"))).match
    return functools.cache(lambda name: cast(Any, match(name)).lastindex - 1)


def _checked_schedule(format: Formats) -> tuple[tuple[int, Format], ...]:
    if not isinstance(format, Mapping):
        return ((0, arguments.wire_format("format", format)),)
    schedule = []
    for step, each in format.items():
        checks.count(f"the step of format[{step!r}]", step, of="steps")
        schedule.append((int(step), _checked_entry(f"format[{step!r}]", each)))
    if 0 not in dict(schedule):
        raise ValueError(
            f"format={dict(format)!r:.200} has no format for step 0; start the schedule there, as "
            'in {0: "rot8", 100: "rot4"}'
        )
    return tuple(sorted(schedule, key=lambda pair: pair[0]))


def _checked_overrides(overrides: Overrides) -> tuple[tuple[str, Format], ...]:
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError(
            f"overrides must map patterns of parameter names to formats, not {overrides!r:.200}; "
            'pass a dict such as {"*.bias": "fp32"}'
        )
    return tuple((key, _checked_entry(f"overrides[{key!r}]", f)) for key, f in overrides.items())


def _checked_entry(name: str, format: str | Format) -> Format:
    """Check one value of a mapping of formats, and name its key in any error."""
    try:
        return arguments.wire_format("its format", format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None

"""Which format each parameter travels in, at each step."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from qcomm import _torch, checks
from qcomm.collectives import arguments
from qcomm.comm import agreement
from qcomm.formats import Format, get_format
from qcomm.metrics.advice import DEFAULT_SCHEDULE

Formats = str | Format | Mapping[int, str | Format]  # one, or a schedule of them by first step
Overrides = Mapping[str, str | Format]
Spellings = Sequence[str]  # of one parameter's name

FP32 = get_format("fp32")


class Policy(NamedTuple):
    fmt: Format  # from step 0
    gather_fmt: Format | None = None  # None follows the format in force
    param_fmt: Format | None = None  # None is exact
    overrides: tuple[tuple[str, Format], ...] = ()
    start_step: int = 0
    is_off: bool = False  # so that the options wait for another format
    later: tuple[tuple[int, Format], ...] = ()  # the rest of a schedule, in order

    @classmethod
    def of(cls, format: Formats | None, start_step: int, **options: Any) -> "Policy":
        checks.count("start_step", start_step, of="steps")
        format = DEFAULT_SCHEDULE if format is None else format
        return (
            cls(FP32, start_step=int(start_step)).changed(format, **options)._replace(is_off=False)
        )

    def changed(
        self,
        format: Formats,
        *,
        gather_format: str | Format | None = None,
        param_format: str | Format | None = None,
        overrides: Overrides | None = None,
    ) -> "Policy":
        """With the options that are given. "fp32" with none of them turns everything off."""
        ((_, fmt), *later), changes = _schedule(format), dict[str, Any]()
        if gather_format is not None:
            changes["gather_fmt"] = arguments.wire_format("gather_format", gather_format)
        if param_format is not None:
            changes["param_fmt"] = _for_parameters(param_format)
        if overrides is not None:
            changes["overrides"] = _checked(overrides)
        is_off = fmt == FP32 and not later and not changes
        return self._replace(fmt=fmt, later=tuple(later), is_off=is_off, **changes)

    def changes_from(self, built: "Policy") -> dict[str, Any]:
        """What `set_format` has done to `built`, as plain data for a checkpoint."""
        if self == built:
            return {}
        ours, theirs = self.options(), built.options()
        # The order of overrides counts, and `==` on dicts would miss it.
        options = {name: value for name, value in ours.items() if str(value) != str(theirs[name])}
        return {"format": self._schedule(), "is_off": self.is_off, **options}

    def with_changes(self, changes: Mapping[str, Any]) -> "Policy":
        """Undo `changes_from`."""
        if not changes:
            return self
        options = dict(changes)
        is_off = bool(options.pop("is_off"))
        return self.changed(**options)._replace(is_off=is_off)

    @property
    def last_change(self) -> int:
        """The step from which the formats stay as they are."""
        return max(self.start_step, self.later[-1][0] if self.later else 0)

    def at(self, step: int) -> "Policy":
        """The policy of one step, which has no schedule."""
        if self.is_off or step < self.start_step:
            return OFF
        begun = [fmt for first, fmt in self.later if first <= step]
        return self._replace(fmt=begun[-1] if begun else self.fmt, later=()) if self.later else self

    def gradient_formats(self, names: Spellings) -> tuple[Format, Format]:
        """Before the sum, and after it."""
        chosen = self._override(names)
        return chosen or self.fmt, chosen or self.gather_fmt or self.fmt

    def weight_format(self, names: Spellings) -> Format:
        """An override that is a wider plain float spares the weights too. No other touches them."""
        fmt, chosen = self.param_fmt or FP32, self._override(names)
        is_wider = chosen and chosen.codec == "cast" and chosen.code_bits > fmt.code_bits
        return chosen if chosen and is_wider else fmt

    def check_matches(self, parameters: Mapping[Any, Spellings]) -> None:
        names = {name for spellings in parameters.values() for name in spellings}
        matched = set(map(self._first_match(), names))
        for index, (pattern, _) in enumerate(self.overrides):
            # Earlier patterns may have taken all of this pattern's names.
            if index not in matched and not any(fnmatch.fnmatchcase(n, pattern) for n in names):
                plain = [spellings[0] for spellings in parameters.values()]
                closest = difflib.get_close_matches(pattern.strip("*."), plain, cutoff=0)
                raise ValueError(
                    f"overrides has the pattern {pattern!r}, which matches no parameter; remove "
                    f"it, or make it match whole names, such as {', '.join(map(repr, closest))}"
                )

    def settings(self, step: int) -> agreement.Settings:
        """What ranks must agree on, if they are to change formats together."""
        format = self._schedule() if self.later else self.fmt
        return {
            "format": f"{format}{', turning compression off' * self.is_off}",
            "gather_format": self.gather_fmt or str(format),
            "param_format": self.param_fmt,
            "overrides": str(self.options()["overrides"]),
            "start_step": self.start_step,
            "steps until start_step": max(self.start_step - step, 0),
            "steps until the last change of format": max(self.last_change - step, 0),
        }

    def _schedule(self) -> dict[int, str]:
        return {step: fmt.spec for step, fmt in ((0, self.fmt), *self.later)}

    def options(self) -> dict[str, Any]:
        """Those of `changed`, as plain data."""
        return {
            "gather_format": self.gather_fmt and self.gather_fmt.spec,
            "param_format": self.param_fmt and self.param_fmt.spec,
            "overrides": {pattern: fmt.spec for pattern, fmt in self.overrides},
        }

    def _override(self, names: Spellings) -> Format | None:
        index = min(map(self._first_match(), names), default=len(self.overrides))
        return self.overrides[index][1] if index < len(self.overrides) else None

    def _first_match(self) -> Callable[[str], int]:
        return _matcher(*[pattern for pattern, _ in self.overrides])


OFF = Policy(FP32, is_off=True)


def spellings(model: nn.Module, prefix: str = "") -> dict[Tensor, list[str]]:
    """All that a pattern may call each parameter. A tied one has several names.

    Each may also start with the wrapper's `prefix`, or with a dot, so that "*.bias" finds "bias".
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


def _schedule(format: Formats) -> list[tuple[int, Format]]:
    """Each format with its first step, in order."""
    if not isinstance(format, Mapping):
        return [(0, arguments.wire_format("format", format))]
    schedule = []
    for step, each in format.items():
        checks.count(f"the step of format[{step!r}]", step, of="steps")
        schedule.append((int(step), _one_of(f"format[{step!r}]", each)))
    if 0 not in dict(schedule):
        raise ValueError(
            f"format={dict(format)!r:.200} has no format for step 0; start the schedule there, as "
            'in {0: "rot8", 100: "rot4"}'
        )
    return sorted(schedule, key=lambda pair: pair[0])


def _one_of(name: str, format: str | Format) -> Format:
    """A value in a mapping of formats."""
    try:
        return arguments.wire_format("its format", format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _checked(overrides: Overrides) -> tuple[tuple[str, Format], ...]:
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError(
            f"overrides must map patterns of parameter names to formats, not {overrides!r:.200}; "
            'pass a dict such as {"*.bias": "fp32"}'
        )
    return tuple((key, _one_of(f"overrides[{key!r}]", each)) for key, each in overrides.items())


def _for_parameters(param_format: str | Format) -> Format:
    fmt = arguments.wire_format("param_format", param_format)
    if fmt.is_stochastic:
        raise ValueError(
            f"param_format={fmt.spec!r} is stochastic, so backward would see other weights "
            "than forward did; use a deterministic format"
        )
    return fmt

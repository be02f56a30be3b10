"""Which format each parameter travels in, at each step."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from qcomm import _torch, checks
from qcomm.collectives import agreement, arguments
from qcomm.formats import Format, get_format

Overrides = Mapping[str, str | Format]
Spellings = Sequence[str]  # of one parameter's name

FP32 = get_format("fp32")


class Policy(NamedTuple):
    fmt: Format
    gather_fmt: Format | None = None  # None follows `fmt`
    param_fmt: Format | None = None  # None is exact
    overrides: tuple[tuple[str, Format], ...] = ()
    start_step: int = 0
    is_off: bool = False  # so that the options wait for another format

    @classmethod
    def of(cls, format: str | Format, start_step: int, **options: Any) -> "Policy":
        checks.count("start_step", start_step, of="steps")
        return (
            cls(FP32, start_step=int(start_step)).changed(format, **options)._replace(is_off=False)
        )

    def changed(
        self,
        format: str | Format,
        *,
        gather_format: str | Format | None = None,
        param_format: str | Format | None = None,
        overrides: Overrides | None = None,
    ) -> "Policy":
        """With the options that are given. "fp32" with none of them turns everything off."""
        fmt, changes = arguments.wire_format("format", format), dict[str, Any]()
        if gather_format is not None:
            changes["gather_fmt"] = arguments.wire_format("gather_format", gather_format)
        if param_format is not None:
            changes["param_fmt"] = _for_parameters(param_format)
        if overrides is not None:
            changes["overrides"] = _checked(overrides)
        return self._replace(fmt=fmt, is_off=fmt == FP32 and not changes, **changes)

    def at(self, step: int) -> "Policy":
        return EXACT if self.is_off or step < self.start_step else self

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
        names = [name for spellings in parameters.values() for name in spellings]
        for pattern, _ in self.overrides:
            if not any(fnmatchcase(name, pattern) for name in names):
                plain = [spellings[0] for spellings in parameters.values()]
                closest = difflib.get_close_matches(pattern.strip("*."), plain, cutoff=0)
                raise ValueError(
                    f"overrides has the pattern {pattern!r}, which matches no parameter; remove "
                    f"it, or make it match whole names, such as {', '.join(map(repr, closest))}"
                )

    def settings(self, step: int) -> agreement.Settings:
        """What ranks must agree on, if they are to change formats together."""
        return {
            "format": f"{self.fmt}{', turning compression off' * self.is_off}",
            "gather_format": self.gather_fmt or self.fmt,
            "param_format": self.param_fmt,
            "overrides": str({pattern: fmt.spec for pattern, fmt in self.overrides}),
            "start_step": self.start_step,
            "steps until start_step": max(self.start_step - step, 0),
        }

    def _override(self, names: Spellings) -> Format | None:
        for pattern, fmt in self.overrides:
            if any(fnmatchcase(name, pattern) for name in names):
                return fmt
        return None


EXACT = Policy(FP32)


def spellings(model: nn.Module, prefix: str = "") -> dict[Tensor, list[str]]:
    """All that a pattern may call each parameter. A tied one has several names.

    Each may also start with the wrapper's `prefix`, or with a dot, so that "*.bias" finds "bias".
    """
    found: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        plain = _torch.without_wrappers(name)
        found.setdefault(parameter, []).extend([plain, f".{plain}", name, prefix + name])
    return found


def _checked(overrides: Overrides) -> tuple[tuple[str, Format], ...]:
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError(
            f"overrides must map patterns of parameter names to formats, not {overrides!r:.200}; "
            'pass a dict such as {"*.bias": "fp32"}'
        )
    checked = []
    for pattern, format in overrides.items():
        try:
            checked.append((pattern, arguments.wire_format("its format", format)))
        except (TypeError, ValueError) as error:
            raise type(error)(f"overrides[{pattern!r}]: {error}") from None
    return tuple(checked)


def _for_parameters(param_format: str | Format) -> Format:
    fmt = arguments.wire_format("param_format", param_format)
    if fmt.is_stochastic:
        raise ValueError(
            f"param_format={fmt.spec!r} is stochastic, so backward would see other weights "
            "than forward did; use a deterministic format"
        )
    return fmt

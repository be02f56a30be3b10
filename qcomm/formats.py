"""What each wire format is: a frozen record and its sizes. docs/formats.md gives the bytes."""

import dataclasses
import enum
import numbers
from dataclasses import dataclass, field
from typing import Any

import torch


class RoundingMode(enum.IntEnum):
    """How MX4 rounds a group's largest magnitude to the power of two that scales the group."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


_ROUNDING_MODES = tuple(RoundingMode)  # torch 2.11's compiler cannot iterate over an enum

# By (ebits, mbits): the magnitude of each MX4 index, and the smallest value given each from 1 up.
MX4_MAGNITUDES = {(2, 1): (0, 0.5, 1, 1.5, 2, 3, 4, 6), (3, 0): (0, 0.25, 0.5, 1, 2, 4, 8, 16)}
MX4_THRESHOLDS = {
    (2, 1): (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5),
    (3, 0): (0.25, 0.375, 0.75, 1.5, 3, 6, 12),
}

# The level of each int4 nibble, the boundaries between levels, and the signs before the rotation.
INT4_LEVELS = (0, 14, 28, 42, 56, 72, 90, 108, 126, -114, -96, -78, -60, -44, -28, -14)
INT4_THRESHOLDS = (-105, -87, -69, -52, -36, -21, -7, 7, 21, 35, 49, 64, 81, 99, 117)
INT4_FLIPS = 0x5310D2A2

FLOAT32_MAX = torch.finfo(torch.float32).max

_NAMED: dict[str, "Format"] = {}


@dataclass(frozen=True, kw_only=True, repr=False)
class Format:
    """A wire format. Get one from `get_format`; `str()` gives a name that it accepts again.

    A payload is a run of groups with no header. Each holds the codes of `group_size` values and
    then their scale, so any cut between two groups leaves two valid payloads.
    """

    name: str
    group_size: int = 1
    rounding: RoundingMode = RoundingMode.even
    clamp: bool = False
    stochastic_casting: bool = False
    ebits: int = 0
    mbits: int = 0
    bias: int = 0

    # The remaining fields follow from the name, and are for qcomm's own use.
    codec: str  # the element codec that every back end has for it
    options: tuple[str, ...] = ()  # the fields above that get_format may change
    code_bits: int = 8
    code_alignment: int = 1  # a group's codes are zero-padded to a multiple of this many bytes
    poison: bytes = b""  # the scale of a group that holds NaN or Inf; every scale is this long
    dtype: torch.dtype = torch.uint8  # what the payload's bytes are, to torch
    pads_with_last: bool = False  # fill a short group with its last value, not with zeros

    spec: str = field(init=False)  # the canonical string, which is how a format crosses an op
    code_bytes: int = field(init=False)
    group_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        _check(self)
        plain = _NAMED.get(self.name, self)
        changed = [key for key in self.options if getattr(self, key) != getattr(plain, key)]
        spec = ":".join([self.name] + [f"{key}={_spell(getattr(self, key))}" for key in changed])
        code_bytes = round_up(self.group_size * self.code_bits // 8, self.code_alignment)
        object.__setattr__(self, "spec", spec)
        object.__setattr__(self, "code_bytes", code_bytes)
        object.__setattr__(self, "group_bytes", code_bytes + len(self.poison))

    def __str__(self) -> str:
        return self.spec

    def __repr__(self) -> str:
        return f"get_format({self.spec!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_format, (self.spec,)

    @property
    def bits_per_value(self) -> float:
        """Bits on the wire for each value of a whole group, its share of the scale included."""
        return 8 * self.group_bytes / self.group_size

    @property
    def is_stochastic(self) -> bool:
        """Whether encoding draws random numbers."""
        return self.stochastic_casting or self.rounding == RoundingMode.stochastic

    @property
    def keeps_non_finite(self) -> bool:
        """Whether NaN and Inf always decode to NaN or Inf."""
        return bool(self.poison) or (self.dtype.is_floating_point and not self.clamp)

    @property
    def top(self) -> float:
        """The largest magnitude that an HFP8 code is given."""
        return 2.0 ** (2**self.ebits - 2 - self.bias) * (2 - 2.0**-self.mbits)

    @property
    def rounding_offset(self) -> int:
        """What MX4 adds to the bits of a group's largest magnitude before taking the exponent."""
        offsets = {
            RoundingMode.nearest: 0x4AFB0C,  # carries into the exponent past sqrt(2)
            RoundingMode.even: 2 ** (22 - self.mbits) - 1,
            RoundingMode.ceil: 0x7FFFFF,
        }
        return offsets.get(self.rounding, 0)

    def groups(self, numel: int) -> int:
        """The number of groups that `numel` values fill, the last perhaps in part."""
        return (numel + self.group_size - 1) // self.group_size

    def nbytes(self, numel: int) -> int:
        """The size of the payload for `numel` values."""
        return self.groups(numel) * self.group_bytes


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def get_format(
    format: str | Format,
    *,
    group_size: int | None = None,
    rounding: RoundingMode | int | str | None = None,
    clamp: bool | None = None,
    stochastic_casting: bool | None = None,
    ebits: int | None = None,
    mbits: int | None = None,
    bias: int | None = None,
) -> Format:
    """Look a format up by name, in any letter case, and change the options given.

    Options may also follow the name, as in "mx4:group_size=64:rounding=ceil". An option that the
    format does not have is an error.

    Args:
        group_size: values that share a scale (int8, fp8, fp8_bwd; mx4, where it must be even).
        rounding: how mx4 picks its scale: a `RoundingMode`, its name or its number.
        clamp: make fp16 or bf16 saturate, even Inf, where they would overflow.
        stochastic_casting: round mx4's values up or down at random, without bias.
        ebits, mbits: the element type of mx4, (2, 1) or (3, 0), or of hfp8.
        bias: hfp8's exponent bias.
    """
    changes: dict[str, Any] = {}
    if isinstance(format, Format):
        base = format
    elif isinstance(format, str):
        name, *settings = format.lower().split(":")
        if name not in _NAMED:
            raise ValueError(f"unknown format {format!r}; use one of {', '.join(_NAMED)}")
        base = _NAMED[name]
        for setting in settings:
            key, _, text = setting.partition("=")
            changes[key] = _read(text)
    else:
        raise TypeError(
            f"format must be a name or a Format, not {format!r}; use one of {', '.join(_NAMED)}"
        )

    given = {
        "group_size": group_size,
        "rounding": rounding,
        "clamp": clamp,
        "stochastic_casting": stochastic_casting,
        "ebits": ebits,
        "mbits": mbits,
        "bias": bias,
    }
    changes.update({key: value for key, value in given.items() if value is not None})
    if not changes:
        return base
    for key, value in changes.items():
        fixed_group = key == "group_size" and value == base.group_size
        if key not in base.options and not fixed_group:
            raise ValueError(
                f"{base.name} has no option {key}, but got {key}={value!r}; leave it out "
                f"(its options: {', '.join(base.options) or 'none'})"
            )
    return dataclasses.replace(base, **{key: _typed(key, value) for key, value in changes.items()})


def format_names() -> tuple[str, ...]:
    return tuple(_NAMED)


def as_rounding_mode(mode: Any, argument: str = "rounding") -> RoundingMode:
    """Accept a RoundingMode (FBGEMM's too), its name or its number. None means even."""
    if mode is None:
        return RoundingMode.even
    if isinstance(mode, RoundingMode):
        return mode
    if isinstance(mode, (str, int)) and not isinstance(mode, bool):
        for known in _ROUNDING_MODES:
            if (mode.lower() == known.name) if isinstance(mode, str) else (mode == known.value):
                return known
    choices = ", ".join(f"{known.name} ({known.value})" for known in _ROUNDING_MODES)
    raise ValueError(f"{argument}={mode!r} is not a rounding mode; use one of {choices}")


def _typed(key: str, value: Any) -> Any:
    if key == "rounding":
        return as_rounding_mode(value)
    if key in ("clamp", "stochastic_casting"):
        if value not in (True, False):
            raise TypeError(f"{key} must be True or False, not {value!r}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{key} must be an integer, not {value!r}")
    return int(value)


def _spell(value: Any) -> str:
    return value.name if isinstance(value, RoundingMode) else str(value).lower()


def _read(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.removeprefix("-").isdecimal() else text


def _check(fmt: Format) -> None:
    if not 1 <= fmt.group_size <= 2**30:
        raise ValueError(f"group_size={fmt.group_size} is out of range; use 1 to 2**30, such as 32")
    if fmt.group_size * fmt.code_bits % 8:
        raise ValueError(
            f"group_size={fmt.group_size} is odd, but {fmt.name} packs two values to a byte; "
            f"use an even size such as {fmt.group_size + 1}"
        )
    if fmt.codec == "mx4" and (fmt.ebits, fmt.mbits) not in MX4_MAGNITUDES:
        raise NotImplementedError(
            f"mx4 has no variant with ebits={fmt.ebits}, mbits={fmt.mbits}; use (2, 1) or (3, 0)"
        )
    if fmt.codec == "hfp8":
        if not (1 <= fmt.ebits <= 7 and 0 <= fmt.mbits <= 7 - fmt.ebits):
            raise ValueError(
                f"ebits={fmt.ebits}, mbits={fmt.mbits} do not fit hfp8; "
                "use ebits from 1 to 7 and mbits from 0 to 7 - ebits"
            )
        # Rounding adds 2**23 steps to a value, which like the step must be a normal fp32 number.
        lowest, highest = 2**fmt.ebits - 104, 120
        if not lowest <= fmt.bias <= highest:
            raise ValueError(
                f"bias={fmt.bias} takes hfp8 with ebits={fmt.ebits} outside fp32's range; "
                f"use {lowest} to {highest}"
            )


def _define(name: str, **fields: Any) -> None:
    _NAMED[name] = Format(name=name, **fields)


_ROWWISE: dict[str, Any] = {
    "group_size": 32,
    "options": ("group_size",),
    "code_alignment": 4,
    "poison": b"\x00\x00\xc0\x7f\x00\x00\x00\x00",
}
_define("fp32", codec="cast", code_bits=32, dtype=torch.float32)
_define("fp16", codec="cast", code_bits=16, dtype=torch.float16, options=("clamp",))
_define("bf16", codec="cast", code_bits=16, dtype=torch.bfloat16, options=("clamp",))
_define("int8", codec="int8", pads_with_last=True, **_ROWWISE)
_define("fp8", codec="fp8", ebits=4, mbits=3, bias=15, **_ROWWISE)
_define("fp8_bwd", codec="fp8", ebits=5, mbits=2, bias=31, **_ROWWISE)
_define("hfp8", codec="hfp8", ebits=4, mbits=3, bias=15, options=("ebits", "mbits", "bias"))
_define(
    "mx4",
    codec="mx4",
    code_bits=4,
    group_size=32,
    ebits=2,
    mbits=1,
    poison=b"\xff",
    options=("group_size", "rounding", "stochastic_casting", "ebits", "mbits"),
)
_define("mxfp8", codec="mxfp8", group_size=32, ebits=4, mbits=3, bias=7, poison=b"\xff")
_define("int4", codec="int4", code_bits=4, group_size=32, poison=b"\xc0\x7f")

"""Scale records: how a group's scale, which follows its codes, is chosen and stored."""

import enum
from dataclasses import dataclass
from typing import Any

_NAN_FP32 = b"\x00\x00\xc0\x7f"
_NAN_E8M0 = b"\xff"


class RoundingMode(enum.IntEnum):
    """How MX4 rounds a group's largest magnitude to the power of two that scales the group."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


_ROUNDING_MODES = tuple(RoundingMode)  # torch 2.11's compiler cannot iterate over an enum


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


def rounding_offset(rounding: RoundingMode, mbits: int) -> int:
    """The offset that MX4 adds to the fp32 bits of a group's amax before taking the exponent.

    The exponent goes up if the sum carries out of the 23 mantissa bits. `floor` adds nothing, and
    `stochastic` adds noise in its place.
    """
    offsets = {
        RoundingMode.nearest: 0x4AFB0C,  # carries above sqrt(2), whose mantissa is 0x3504F3
        RoundingMode.even: 2 ** (22 - mbits) - 1,  # carries within half an element step of 2
        RoundingMode.ceil: 0x7FFFFF,  # carries for any mantissa but zero
    }
    return offsets.get(rounding, 0)


@dataclass(frozen=True, kw_only=True)
class Scale:
    poison: bytes  # the scale of a group that holds NaN or Inf; every scale is this long
    alignment: int = 1  # a group's codes are zero-padded to a multiple of this many bytes
    pads_with_last: bool = False  # a short group is filled with its last value, not with zeros
    keep_zeros: bool = False  # a zero always decodes to exactly zero


@dataclass(frozen=True, kw_only=True)
class StepAndMinimum(Scale):
    """An fp32 step and minimum that span the group's range. Zero padding would widen that range."""

    poison: bytes = _NAN_FP32 + bytes(4)
    alignment: int = 4
    pads_with_last: bool = True


@dataclass(frozen=True, kw_only=True)
class Multiplier(Scale):
    """The fp32 factor that maps the largest magnitude to the element's `top`, then 4 zero bytes."""

    poison: bytes = _NAN_FP32 + bytes(4)
    alignment: int = 4


@dataclass(frozen=True, kw_only=True)
class RoundedExponent(Scale):
    """One byte: a power of two, derived from the largest magnitude as `rounding` says."""

    poison: bytes = _NAN_E8M0
    rounding: RoundingMode = RoundingMode.even


@dataclass(frozen=True, kw_only=True)
class FittingExponent(Scale):
    """One byte: the least power of two that scales every value to within the element's `top`."""

    poison: bytes = _NAN_E8M0


@dataclass(frozen=True, kw_only=True)
class SignedPeak(Scale):
    """A bf16 step: 1/128 of the value of largest magnitude, with that value's sign."""

    poison: bytes = _NAN_FP32[2:]


@dataclass(frozen=True, kw_only=True)
class BlockSteps(Scale):
    """A 7-bit step for each of the group's eight blocks, and an exponent byte that they share."""

    poison: bytes = bytes(7) + _NAN_E8M0

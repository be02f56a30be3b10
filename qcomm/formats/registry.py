"""The named formats, and how a name and its options become a `Format`."""

import dataclasses
import functools
import numbers
from typing import Any

import torch

from qcomm.formats import elements, scales, tables
from qcomm.formats.format import Format, check_option
from qcomm.formats.rotations import Hadamard
from qcomm.formats.scales import RoundingMode, as_rounding_mode


def cast_to(name: str, dtype: torch.dtype, options: tuple[str, ...] = ()) -> Format:
    """The format whose payload is a tensor of `dtype`."""
    element = elements.Float(bits=8 * dtype.itemsize, dtype=dtype)
    return Format(name=name, codec="cast", element=element, options=options)


_FORMATS = (
    cast_to("fp32", torch.float32),
    cast_to("fp16", torch.float16, ("clamp",)),
    cast_to("bf16", torch.bfloat16, ("clamp",)),
    Format(
        name="int8",
        codec="int8",
        element=elements.Unsigned(),
        scale=scales.StepAndMinimum(),
        group_size=32,
        options=("group_size", "keep_zeros"),
    ),
    Format(
        name="fp8",
        codec="fp8",
        element=elements.Float8(ebits=4, mbits=3, bias=15),
        scale=scales.Multiplier(),
        group_size=32,
        options=("group_size",),
    ),
    Format(
        name="fp8_bwd",
        codec="fp8",
        element=elements.Float8(ebits=5, mbits=2, bias=31),
        scale=scales.Multiplier(),
        group_size=32,
        options=("group_size",),
    ),
    Format(
        name="hfp8",
        codec="hfp8",
        element=elements.Float8(ebits=4, mbits=3, bias=15),
        options=("ebits", "mbits", "bias"),
    ),
    Format(
        name="mx4",
        codec="mx4",
        element=elements.Float4(ebits=2, mbits=1),
        scale=scales.RoundedExponent(),
        group_size=32,
        options=("group_size", "rounding", "stochastic_casting", "ebits", "mbits"),
    ),
    Format(
        name="mxfp8",
        codec="mxfp8",
        element=elements.Float8(ebits=4, mbits=3, bias=7, uses_highest_exponent=True),
        scale=scales.FittingExponent(),
        group_size=32,
    ),
    Format(
        name="int4",
        codec="int4",
        element=elements.Codebook(
            bits=4, levels=tables.INT4_LEVELS, thresholds=tables.INT4_THRESHOLDS
        ),
        scale=scales.SignedPeak(),
        rotation=Hadamard(flips=tables.ROTATION_FLIPS),
        group_size=32,
        options=("keep_zeros",),
    ),
    *(
        Format(
            name=f"rot{bits}",
            codec="rot",
            element=elements.Companded(bits=bits, knee=knee, peak=peak),
            scale=scales.BlockSteps(),
            rotation=Hadamard(flips=tables.ROTATION_FLIPS),
            group_size=256,
            options=("keep_zeros",),
        )
        for bits, (knee, peak) in tables.ROT_SHAPES.items()
    ),
)
_NAMED = {fmt.name: fmt for fmt in _FORMATS}


def get_format(
    format: str | Format,
    *,
    group_size: int | None = None,
    rounding: RoundingMode | int | str | None = None,
    clamp: bool | None = None,
    stochastic_casting: bool | None = None,
    keep_zeros: bool | None = None,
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
        keep_zeros: make a zero decode to zero in int8, int4 and rot, as it does in all others.
        ebits, mbits: the element type of mx4, (2, 1) or (3, 0), or of hfp8.
        bias: hfp8's exponent bias.

    Returns:
        The frozen format.

    Raises:
        TypeError: `format` is not a string or `Format`, or an option has the wrong type.
        ValueError: the name is unknown, or an option is out of range or not the format's.
        NotImplementedError: mx4 has no element type of those `ebits` and `mbits`.
    """
    if not isinstance(format, (str, Format)):
        raise TypeError(
            f"format must be a name or a Format, not {format!r}; use one of {', '.join(_NAMED)}"
        )
    flags_unset = clamp is stochastic_casting is keep_zeros is None
    if flags_unset and group_size is rounding is ebits is mbits is bias is None:
        return format if isinstance(format, Format) else _NAMED.get(format) or format_with(format)
    given = {
        "group_size": group_size,
        "rounding": rounding,
        "clamp": clamp,
        "stochastic_casting": stochastic_casting,
        "keep_zeros": keep_zeros,
        "ebits": ebits,
        "mbits": mbits,
        "bias": bias,
    }
    return _build(format, **given)


def _build(format: str | Format, **options: Any) -> Format:
    base, changes = (format, {}) if isinstance(format, Format) else _parse(format)
    changes.update({key: value for key, value in options.items() if value is not None})
    if not changes:
        return base
    for key, value in changes.items():
        if (key, value) != ("group_size", base.group_size):  # restating a fixed size is fine
            check_option(base.name, base.options, key, value)
    return dataclasses.replace(base, **{key: _typed(key, value) for key, value in changes.items()})


cached_format = functools.lru_cache(maxsize=1024, typed=True)(_build)


def format_with(format: str, **options: Any) -> Format:
    """A cached `get_format`, for options that arrive with every call. It works when compiled."""
    find = _build if torch.compiler.is_compiling() else cached_format
    return find(format, **options)


def keeping_zeros(fmt: Format, keep: bool = True) -> Format:
    """Return `fmt` with `keep_zeros` set. A format without that option always keeps zeros."""
    return cached_format(fmt, keep_zeros=keep) if "keep_zeros" in fmt.options else fmt


def format_names() -> tuple[str, ...]:
    return tuple(_NAMED)


def _parse(format: str) -> tuple[Format, dict[str, Any]]:
    """The named format, and the options that follow its name."""
    name, *settings = format.lower().split(":")
    if name not in _NAMED:
        raise ValueError(f"unknown format {format!r}; use one of {', '.join(_NAMED)}")
    pairs = [setting.partition("=") for setting in settings]
    return _NAMED[name], {key: _read(text) for key, _, text in pairs}


def _typed(key: str, value: Any) -> Any:
    if key == "rounding":
        return as_rounding_mode(value)
    if key in ("clamp", "stochastic_casting", "keep_zeros"):
        if value not in (True, False):
            raise TypeError(f"{key} must be True or False, not {value!r}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{key} must be an integer, not {value!r}")
    return int(value)


def _read(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.removeprefix("-").isdecimal() else text

"""`quantize_mx` and `dequantize_mx`, as functions and as the ops of the same names."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import functional, ops
from qcomm.fbgemm import rows
from qcomm.formats import Format, RoundingMode, as_rounding_mode, format_with

_E2M1 = {"scale_bits": 8, "elem_ebits": 2, "elem_mbits": 3, "elem_max_norm": 6.0}
_BY_NAME = "to set the group size, pass mx_group_size= by name"
_DEFAULT_GROUPS = "qcomm_has_default_groups"  # set on payloads by `_watching_positions`

Arguments = ParamSpec("Arguments")


def _watching_positions(quantize: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Warn about `quantize_mx(x, 8)`, a valid call that reads as if it set the group size.

    The payload is also marked, so that `dequantize_mx` refuses any group size but 32.
    """

    @functools.wraps(quantize)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        payload = quantize(*args, **kwargs)
        # A third argument may be meant as the rounding mode: `even` is 2, a valid elem_ebits.
        if len(args) in (2, 3) and "mx_group_size" not in kwargs:
            setattr(payload, _DEFAULT_GROUPS, True)
            if not torch.compiler.is_compiling():  # where a warning would break the graph
                warnings.warn(
                    f"quantize_mx(input, 8) sets scale_bits, and keeps groups of 32; {_BY_NAME}",
                    stacklevel=2,
                )
        return payload

    return watched


@_watching_positions
def quantize_mx(
    input: Tensor,
    scale_bits: int = 8,
    elem_ebits: int = 2,
    elem_mbits: int = 3,
    elem_max_norm: float = 6.0,
    mx_group_size: int = 32,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
) -> Tensor:
    """Encode as MX4, each last-axis row zero-padded to n whole groups of G = `mx_group_size`.

    The four arguments after `input` spell the E2M1 element type (`elem_mbits` counts the sign and
    the implicit bit), and must keep their defaults. So give the group size by name:
    `quantize_mx(x, 8)` sets `scale_bits`, and warns.

    Returns:
        uint8 [..., n * (G/2 + 1)], from [..., K].

    Raises:
        TypeError: `input` is not a float tensor, or `mx_group_size` is not an integer.
        ValueError: `input` has no dimensions, G is odd or out of range, the rounding mode is
            unknown, or the element type is not E2M1.
    """
    checks.tensor("input", input)
    checks.count("mx_group_size", mx_group_size)
    mode = as_rounding_mode(rounding_mode, "rounding_mode").value
    return _quantize_op(
        input, scale_bits, elem_ebits, elem_mbits, elem_max_norm, mx_group_size, mode
    )


def dequantize_mx(input: Tensor, mx_group_size: int = 32) -> Tensor:
    """Decode what `quantize_mx` gave to float32 [..., n * G]: each row's padding stays.

    Raises:
        TypeError: `input` is not uint8.
        ValueError: a row is not a whole number of groups, or `input` came straight from
            `quantize_mx(x, 8)` and G is not 32.
    """
    checks.tensor("input", input)
    checks.count("mx_group_size", mx_group_size)
    if mx_group_size != 32 and hasattr(input, _DEFAULT_GROUPS):
        raise ValueError(
            f"mx_group_size={mx_group_size}, but input has groups of 32, since quantize_mx's "
            f"second argument is scale_bits; {_BY_NAME}"
        )
    return _dequantize_op(input, mx_group_size)


def _mx4(group_size: int, rounding_mode: int | None = None) -> Format:
    rounding = as_rounding_mode(rounding_mode, "rounding_mode")
    return format_with("mx4", group_size=group_size, rounding=rounding)


def _format_of_op(*args: Any) -> Format:
    """The format that the op's arguments after `input` describe."""
    for (name, needed), value in zip(_E2M1.items(), args, strict=False):
        if value != needed:
            raise ValueError(
                f"{name}={value} is not supported, as quantize_mx writes only E2M1; "
                f"pass {name}={needed}, and {_BY_NAME}"
            )
    return _mx4(*args[len(_E2M1) :])


_quantize_op = ops.register(
    "quantize_mx(Tensor input, int scale_bits, int elem_ebits, int elem_mbits, "
    "float elem_max_norm, int mx_group_size, int? rounding_mode=None) -> Tensor",
    lambda input, *args: rows.encode_rows(input, _format_of_op(*args), "input"),
    lambda input, *args: rows.empty_rows(
        functional.readable("input", input), _format_of_op(*args), "input"
    ),
    torch.Tag.nondeterministic_seeded,
)
_dequantize_op = ops.register(
    "dequantize_mx(Tensor input, int mx_group_size) -> Tensor",
    lambda input, size: rows.decode_rows(input, _mx4(size), torch.float32, "input"),
    lambda input, size: rows.empty_decoded_rows(input, _mx4(size), torch.float32, "input"),
)

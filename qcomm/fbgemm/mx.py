"""`quantize_mx` and `dequantize_mx`, as functions and as the ops of the same names."""

from typing import Any

import torch
from torch import Tensor

from qcomm import checks, functional, ops
from qcomm.fbgemm import rows
from qcomm.formats import Format, RoundingMode, as_rounding_mode, format_with

_E2M1 = {"scale_bits": 8, "elem_ebits": 2, "elem_mbits": 3, "elem_max_norm": 6.0}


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
    the implicit bit), and must keep their defaults. So give the group size by name.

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
        ValueError: a row is not a whole number of groups.
    """
    checks.tensor("input", input)
    checks.count("mx_group_size", mx_group_size)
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
                f"pass {name}={needed}"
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

"""FBGEMM's `SparseType`, with the members that its communication codec takes."""

import enum
from typing import Any

import torch

from qcomm.formats import get_format

MX4_OUTPUTS = ("FP32", "BF16")  # what MX4 decodes to: FP16 lacks the range

_AS_INT = {"fp32": 0, "fp16": 1, "int8": 2, "bf16": 5, "fp8": 6, "mx4": 7}
# FBGEMM writes 7 for MX4, but reads 8. Both are read here.
_FROM_INT = {number: value for value, number in _AS_INT.items()} | {8: "mx4"}
_FROM_DTYPE = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.uint8: "int8",
}


class SparseType(enum.Enum):
    """A precision. Each member equals FBGEMM's of the same name, as TorchRec compares the two."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum) and type(other).__name__ == "SparseType":
            return self.value == other.value
        return NotImplemented

    __hash__ = enum.Enum.__hash__

    def as_dtype(self) -> torch.dtype:
        """The dtype of a payload in this precision."""
        return get_format(self.value).dtype

    def as_int(self) -> int:
        """The number that stands for this precision in FBGEMM's operators."""
        return _AS_INT[self.value]

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        """Undo `as_int`. As in FBGEMM, 8 also gives MX4.

        Raises:
            ValueError: `ty` stands for no member.
        """
        if ty not in _FROM_INT:
            known = ", ".join(f"{number} ({value})" for number, value in _FROM_INT.items())
            raise ValueError(f"ty={ty!r} is no precision for communication; use one of {known}")
        return SparseType(_FROM_INT[ty])

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        """The precision that a dtype holds. Bytes are INT8, or MX4 if uint8 and `is_mx`.

        Raises:
            ValueError: `dtype` holds no member.
        """
        if is_mx and dtype is torch.uint8:
            return SparseType.MX4
        if dtype not in _FROM_DTYPE or (is_mx and dtype is torch.int8):
            raise ValueError(
                f"dtype={dtype} with is_mx={is_mx} is no precision for communication; "
                "use float32, float16, bfloat16 or uint8"
            )
        return SparseType(_FROM_DTYPE[dtype])

    def bit_rate(self) -> int:
        """The bits of one value, not counting scales."""
        return get_format(self.value).code_bits

    def align_size(self) -> int:
        """The number of values that fill four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        """Whether FBGEMM counts this a float type: all but INT8 and MX4."""
        return self not in (SparseType.INT8, SparseType.MX4)


def as_sparse_type(precision: enum.Enum, argument: str) -> SparseType:
    """Convert FBGEMM's `SparseType`, TorchRec's `CommType` or qcomm's own to `SparseType`."""
    if precision.name not in SparseType.__members__:
        raise ValueError(
            f"{argument}={precision!r} is not a precision for communication; "
            f"use one of {', '.join(SparseType.__members__)}"
        )
    return SparseType[precision.name]


def as_output_dtype(value: Any, allowed: tuple[str, ...], argument: str) -> torch.dtype:
    """Convert an `output_dtype`, a `SparseType` or a dtype, to a dtype. None means float32."""
    if value is None:
        return torch.float32
    for name in allowed:
        if value in (SparseType[name], SparseType[name].as_dtype()):
            return SparseType[name].as_dtype()
    raise ValueError(
        f"{argument}={value} is not a type that this format decodes to; "
        f"use {' or '.join(['SparseType.' + name for name in allowed])}"
    )

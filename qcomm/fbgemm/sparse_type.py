"""FBGEMM's `SparseType`, with the members that its communication codec takes."""

import enum
from typing import Any

import torch

from qcomm.formats import get_format

MX4_OUTPUTS = ("FP32", "BF16")  # what MX4 decodes to: FP16 lacks the range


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
        return {"fp32": 0, "fp16": 1, "int8": 2, "bf16": 5, "fp8": 6, "mx4": 7}[self.value]


def as_sparse_type(precision: enum.Enum, argument: str) -> SparseType:
    """Our member for one of FBGEMM's `SparseType`, of TorchRec's `CommType`, or of our own."""
    if precision.name not in SparseType.__members__:
        raise ValueError(
            f"{argument}={precision!r} is not a precision for communication; "
            f"use one of {', '.join(SparseType.__members__)}"
        )
    return SparseType[precision.name]


def as_output_dtype(value: Any, allowed: tuple[str, ...], argument: str) -> torch.dtype:
    """The dtype that a `SparseType` or a dtype asks decoding to give. None means float32."""
    if value is None:
        return torch.float32
    for name in allowed:
        if value in (SparseType[name], SparseType[name].as_dtype()):
            return SparseType[name].as_dtype()
    raise ValueError(
        f"{argument}={value} is not a type that this format decodes to; "
        f"use {' or '.join(['SparseType.' + name for name in allowed])}"
    )

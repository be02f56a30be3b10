"""The constants and the one helper that FBGEMM's modules offer beside the codec."""

import logging
from typing import TypeVar

import torch

from qcomm.formats import get_format

T = TypeVar("T")

ROW_DIM_DEFAULT = get_format("int8").group_size
MX_GROUP_SIZE_DEFAULT = get_format("mx4").group_size

# Unscaled FP8. Its largest magnitude has exponent code 2**ebits - 2, and every mantissa bit set.
ebits, mbits, bias = 4, 3, 15
max_pos = 2.0 ** (2**ebits - 2 - bias) * (2 - 2.0**-mbits)

TORCH_HALF_MAX = torch.finfo(torch.float16).max
TORCH_HALF_MIN = -TORCH_HALF_MAX
TORCH_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max
TORCH_BFLOAT16_MIN = -TORCH_BFLOAT16_MAX

logger = logging.getLogger("qcomm.quantize_comm")


def none_throws(optional: T | None, message: str = "Unexpected `None`") -> T:
    """Give `optional` back, for a type checker to see that it is not None.

    Raises:
        AssertionError: it is None.
    """
    if optional is None:
        raise AssertionError(message)
    return optional

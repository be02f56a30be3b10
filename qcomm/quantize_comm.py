"""The names of `fbgemm_gpu.quantize_comm`.

`__all__` leaves out the constants, or `import *` would replace a program's own `logger` or `bias`.
"""

# ruff: noqa: F401

from qcomm.fbgemm.codec import QuantizedCommCodec
from qcomm.fbgemm.constants import (
    MX_GROUP_SIZE_DEFAULT,
    ROW_DIM_DEFAULT,
    bias,
    ebits,
    logger,
    max_pos,
    mbits,
    none_throws,
)
from qcomm.fbgemm.functions import (
    bf16_to_fp32,
    fp16_to_fp32,
    fp32_to_bf16_with_clamp,
    fp32_to_fp16_with_clamp,
    fp32_to_hfp8_with_clamp,
    fp32_to_mx4,
    hfp8_to_fp32,
    mx4_to_float,
)
from qcomm.fbgemm.schemes import QuantizationContext
from qcomm.fbgemm.sparse_type import SparseType
from qcomm.formats import RoundingMode

__all__ = ["QuantizationContext", "QuantizedCommCodec", "none_throws"]

"""The names of `fbgemm_gpu.quantize_utils` and `fbgemm_gpu.triton`.

`__all__` leaves out the constants and aliases, so that `import *` replaces none of a program's own.
"""

# ruff: noqa: F401

from qcomm.fbgemm.constants import (
    TORCH_BFLOAT16_MAX,
    TORCH_BFLOAT16_MIN,
    TORCH_HALF_MAX,
    TORCH_HALF_MIN,
)
from qcomm.fbgemm.fp16_log import logger
from qcomm.fbgemm.functions import (
    bf16_to_fp32,
    dequantize_mx4,
    fp16_to_fp32,
    fp32_to_bf16_with_clamp,
    fp32_to_fp16_with_clamp,
    fp32_to_hfp8_with_clamp,
    fp32_to_mx4,
    hfp8_to_fp32,
    measure_fp16_quant_error,
    mx4_to_float,
    mx4_to_fp32,
    py_dequantize_mx4,
    py_quantize_mx4,
    quantize_mx4,
    triton_dequantize_mx4,
    triton_quantize_mx4,
)
from qcomm.fbgemm.sparse_type import SparseType
from qcomm.formats import RoundingMode

__all__ = [
    "RoundingMode",
    "bf16_to_fp32",
    "dequantize_mx4",
    "fp16_to_fp32",
    "fp32_to_bf16_with_clamp",
    "fp32_to_fp16_with_clamp",
    "fp32_to_hfp8_with_clamp",
    "fp32_to_mx4",
    "hfp8_to_fp32",
    "measure_fp16_quant_error",
    "mx4_to_float",
    "mx4_to_fp32",
    "py_dequantize_mx4",
    "py_quantize_mx4",
    "quantize_mx4",
]

"""`quantize_mx` and `dequantize_mx`, where FBGEMM defines them."""

from qcomm.fbgemm.functions import fp32_to_mx4, mx4_to_fp32  # noqa: F401
from qcomm.fbgemm.mx import dequantize_mx, quantize_mx
from qcomm.formats import RoundingMode  # noqa: F401

__all__ = ["dequantize_mx", "quantize_mx"]

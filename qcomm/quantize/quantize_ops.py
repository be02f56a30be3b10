"""`quantize_mx` and `dequantize_mx`, where FBGEMM defines them."""

from qcomm.mx import dequantize_mx, quantize_mx

__all__ = ["dequantize_mx", "quantize_mx"]

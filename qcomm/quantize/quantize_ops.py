"""`quantize_mx` and `dequantize_mx`, where FBGEMM defines them."""

from qcomm.fbgemm.mx import dequantize_mx, quantize_mx

__all__ = ["dequantize_mx", "quantize_mx"]

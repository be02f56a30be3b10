"""`quantize_mx` and `dequantize_mx`, where FBGEMM has them."""

from qcomm.quantize.quantize_ops import dequantize_mx, quantize_mx

__all__ = ["dequantize_mx", "quantize_mx"]

"""Compressed collectives for PyTorch."""

from qcomm.backends import use_backend
from qcomm.formats import Format, RoundingMode, get_format
from qcomm.functional import decode, encode, encoded_size
from qcomm.mx import dequantize_mx, quantize_mx

__version__ = "0.1.0"

__all__ = [
    "Format",
    "RoundingMode",
    "decode",
    "dequantize_mx",
    "encode",
    "encoded_size",
    "get_format",
    "quantize_mx",
    "use_backend",
]

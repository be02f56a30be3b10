"""Where released pickles look for these two. They are in `fbgemm/mx.py`."""

from qcomm.fbgemm.mx import dequantize_mx, quantize_mx  # noqa: F401

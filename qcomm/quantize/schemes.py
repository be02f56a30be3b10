"""Where released pickles look for a codec's parts. They are in `fbgemm/schemes.py`."""

from qcomm.fbgemm.schemes import Fp8, Int8, Mx4, QuantizationContext, Rowwise, Scheme  # noqa: F401

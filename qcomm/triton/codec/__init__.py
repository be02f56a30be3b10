"""The Triton codec kernels, whose contract heads `ops.py`."""

from qcomm.triton.codec.launch import decode as decode
from qcomm.triton.codec.launch import encode as encode
from qcomm.triton.codec.launch import recode as recode

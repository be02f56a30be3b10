"""The Triton codec kernels. The docstring of `qcomm/codec/ops.py` is their contract."""

from qcomm.triton.codec.launch import decode as decode
from qcomm.triton.codec.launch import encode as encode
from qcomm.triton.codec.launch import recode as recode

"""The CPU codec kernels. The docstring of `qcomm/codec/ops.py` is their contract."""

from qcomm.cpu.codec.launch import decode as decode
from qcomm.cpu.codec.launch import encode as encode
from qcomm.cpu.codec.launch import recode as recode

"""The CPU codec kernels, whose contract heads `ops.py`."""

from qcomm.cpu.codec.launch import decode as decode
from qcomm.cpu.codec.launch import encode as encode
from qcomm.cpu.codec.launch import recode as recode

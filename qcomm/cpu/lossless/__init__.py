"""The CPU kernels of the lossless code. The docstring of `codec/lossless.py` is their contract."""

from qcomm.cpu.lossless.launch import checksum as checksum
from qcomm.cpu.lossless.launch import decode as decode
from qcomm.cpu.lossless.launch import measure as measure
from qcomm.cpu.lossless.launch import write as write

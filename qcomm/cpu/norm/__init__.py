"""The CPU norm kernels, whose contract heads `ref/norm.py`."""

from qcomm.cpu.norm.launch import backward as backward
from qcomm.cpu.norm.launch import forward as forward

"""The Triton norm kernels, whose contract heads `ref/norm.py`."""

from qcomm.triton.norm.launch import backward as backward
from qcomm.triton.norm.launch import forward as forward

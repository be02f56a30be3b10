"""The lossless code in Triton. `qcomm/codec/lossless.py` has the kernels' contract.

32 threads share a group, and each holds 32 consecutive words of it. Every tensor in a kernel has
one element for each thread, so a group's own values, such as its entry, repeat 32 times. A program
is one warp: one group on NVIDIA's GPUs, two on 64-wide AMD warps, and many in the interpreter.
"""

from qcomm.triton.lossless.launch import checksum as checksum
from qcomm.triton.lossless.launch import decode as decode
from qcomm.triton.lossless.launch import measure as measure
from qcomm.triton.lossless.launch import write as write

"""The Triton norm kernels. The docstring of `ref/norm.py` is their contract."""

from qcomm.triton.norm.launch import backward as backward
from qcomm.triton.norm.launch import forward as forward
from qcomm.triton.norm.launch import plan_backward as plan_backward
from qcomm.triton.norm.launch import plan_forward as plan_forward
from qcomm.triton.norm.running import plan_gather as plan_gather
from qcomm.triton.norm.running import plan_track as plan_track

"""The CPU norm kernels. The docstring of `qcomm/ref/norm.py` is their contract."""

from qcomm.cpu.norm.launch import backward as backward
from qcomm.cpu.norm.launch import forward as forward
from qcomm.cpu.norm.launch import plan_backward as plan_backward
from qcomm.cpu.norm.launch import plan_forward as plan_forward
from qcomm.cpu.norm.launch import plan_gather as plan_gather
from qcomm.cpu.norm.launch import plan_track as plan_track

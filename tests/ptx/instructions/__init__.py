"""What each instruction does. To add one, give it a handler here and a worked example.

A handler takes the `Machine`, the parts of the opcode, and the operands.
"""

from tests.ptx.instructions import floats, integers, movement, warps
from tests.ptx.instructions.table import find

__all__ = ["find", "floats", "integers", "movement", "warps"]

"""A kernel for planted faults."""

import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out, 1.0)

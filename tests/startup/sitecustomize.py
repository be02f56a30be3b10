"""Python runs this first in every process that the tests start; see `programs.QUICK_START`.

Importing torch, its compiler and Numba makes half a million objects. By default the garbage
collector walks them over and over, which takes a third of a short program's time.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)

# Frozen objects escape the collections at exit. torchrun's ranks keep the usual exit, because the
# tests check that they end cleanly.
if "RANK" not in os.environ:
    atexit.register(gc.freeze)

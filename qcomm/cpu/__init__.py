"""The CPU backend: Numba kernels with explicit vectors, run on a thread pool."""

import numba


def device_types() -> tuple[str, ...]:
    """Return the device types that the kernels run on. Raises if Numba's JIT is disabled."""
    if numba.config.DISABLE_JIT:
        raise ImportError("NUMBA_DISABLE_JIT is set")
    return ("cpu",)

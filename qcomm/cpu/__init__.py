"""The CPU back end: Numba kernels with explicit vectors, run on a thread pool."""

import numba


def device_types() -> tuple[str, ...]:
    """The kinds of device that this back end serves. Raises if it cannot run at all."""
    if numba.config.DISABLE_JIT:
        raise ImportError("NUMBA_DISABLE_JIT is set")
    return ("cpu",)

"""Make a later call start afresh."""

import functools
import sys

from qcomm.norm import plans


def forget_launches():
    """Empty the caches of launches and plans: those of `functools`, and private dictionaries."""
    plans.kept.clear()
    for name, value in _globals("eager", "functional", "norm", "triton"):
        if isinstance(value, functools._lru_cache_wrapper):
            value.cache_clear()
        elif isinstance(value, dict) and name[0] == "_" and name[1:2].islower():
            value.clear()


def forget_kernels():
    """Triton must then load each kernel again, from its cache on disk."""
    from triton.runtime.jit import JITFunction

    forget_launches()
    for _, value in _globals("triton"):
        if isinstance(value, JITFunction):
            value.device_caches.clear()


def _globals(*places):
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"qcomm.{place}" for place in places)):
            yield from vars(module).items()

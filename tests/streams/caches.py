"""Empty qcomm's and Triton's caches, so that the next call behaves like a first call."""

import functools
import importlib
import sys


def forget_launches():
    """Empty the caches of launches and plans: those of `functools`, and private dictionaries."""
    for name, value in _globals("codec.launches", "codec.functional", "norm", "triton"):
        if isinstance(value, functools._lru_cache_wrapper):
            value.cache_clear()
        elif isinstance(value, dict) and name[0] == "_" and name[1:2].islower():
            value.clear()


def forget_kernels():
    """Make Triton load each kernel again, from its cache on disk."""
    from triton.runtime.jit import JITFunction

    forget_launches()
    for _, value in _globals("triton"):
        if isinstance(value, JITFunction):
            value.device_caches.clear()


def _globals(*places):
    """Yield (name, value) from these modules and packages of qcomm, which must exist."""
    prefixes = tuple(importlib.import_module(f"qcomm.{place}").__name__ for place in places)
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            yield from vars(module).items()

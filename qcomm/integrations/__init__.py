"""Adapters to wrappers and frameworks. A framework's loads on first use, as does the framework."""

import importlib
from types import ModuleType

_LAZY = ("accelerate", "deepspeed", "lightning", "torchrec", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {_LAZY}")
    return importlib.import_module(f"{__name__}.{name}")

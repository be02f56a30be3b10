"""Tell a profile which calls the DeepSpeed hook would compress. No region decides anything by it.

Those are the large sums and the gathers that go through DeepSpeed's own backend, if the hook could
serve the engine that ran last.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from qcomm.comm import scope
from qcomm.integrations import deepspeed_internals as internals
from qcomm.integrations.deepspeed import state_of
from qcomm.integrations.trainers import DEEPSPEED
from qcomm.interception import patches

_can_be_served: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_wrapper = ""  # of the calls that DeepSpeed makes now


def needed_patches() -> list[patches.Patch]:
    """There are none until the program has imported DeepSpeed."""
    forwards, collectives = internals.watched_methods()
    wrapped = [(each, _forward) for each in forwards] + [(each, _call) for each in collectives]
    return [(patches.wrap, *pair) for pair in wrapped]


def _forward(method: Callable[..., Any], engine: Any, /, *args: Any, **options: Any) -> Any:
    global _wrapper
    if not torch.compiler.is_compiling():
        if engine not in _can_be_served:
            try:
                internals.check(engine)
                _can_be_served[engine] = True
            except NotImplementedError:
                _can_be_served[engine] = False
        _wrapper = DEEPSPEED if _can_be_served[engine] and not state_of(engine) else ""
    return method(engine, *args, **options)


def _call(method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    now = None if torch.compiler.is_compiling() else scope.current()
    if now is None:
        return method(*args, **options)
    with scope.entered(now._replace(wrapper=_wrapper)):
        return method(*args, **options)

"""Changes to torch that last only while some region or profile needs them."""

import collections
import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from qcomm._torch.c10d import never_traced

Undo = Callable[[], object]
# A function that makes a change and returns what undoes it, and then its arguments.
Patch = tuple[Hashable, ...]

_lock = threading.RLock()
_users: collections.Counter[Patch] = collections.Counter()
_undo: dict[Patch, Undo] = {}


def apply(patches: Sequence[Any]) -> None:
    with _lock:
        for patch in patches:
            if patch not in _undo:
                _undo[patch] = patch[0](*patch[1:])
            _users[patch] += 1


def release(patches: Sequence[Patch]) -> None:
    with _lock:
        for patch in patches:
            _users[patch] -= 1
            if not _users[patch]:
                del _users[patch]
                _undo.pop(patch)()


@contextlib.contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    apply(patches)
    try:
        yield
    finally:
        release(patches)


def wrap(place: tuple[type, str], wrapper: Callable[..., Any]) -> Undo:
    """Have a class's method run `wrapper(method, *arguments)`."""
    kind, name = place
    stored = inspect.getattr_static(kind, name)
    setattr(kind, name, _wrapped(stored, getattr(kind, name), wrapper))
    return lambda: setattr(kind, name, stored)


def _wrapped(stored: object, method: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    never_traced(wrapper, callees=False)
    never_traced(call, callees=False)
    return staticmethod(call) if isinstance(stored, staticmethod) else call

"""Changes to torch that last only while some region or profile needs them."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qcomm._torch.c10d import never_traced

Undo = Callable[[], object]
# `(function, *arguments)`. The function makes a change and returns an `Undo`. Equal patches are
# made once, and undone when their last user releases them.
Patch = tuple[Any, ...]

_lock = threading.RLock()
_users: collections.Counter[Patch] = collections.Counter()
_undo: dict[Patch, Undo] = {}


def apply(patches: Sequence[Patch]) -> None:
    """Apply all of the patches or, if one raises, none."""
    with _lock:
        for index, patch in enumerate(patches):
            if patch not in _undo:
                try:
                    _undo[patch] = patch[0](*patch[1:])
                except BaseException:
                    release(patches[:index])
                    raise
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


def wrap(place: tuple[Any, str], wrapper: Callable[..., Any]) -> Undo:
    """Make a method run `wrapper(method, *arguments)`. `place` is its class or module, and name."""
    kind, name = place
    stored, method = vars(kind)[name], getattr(kind, name)

    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    never_traced(getattr(wrapper, "func", wrapper), callees=False)  # a partial has no code
    never_traced(call, callees=False)
    functools.update_wrapper(call, method)  # frameworks inspect their methods' signatures
    setattr(kind, name, staticmethod(call) if isinstance(stored, staticmethod) else call)
    return lambda: setattr(kind, name, stored)

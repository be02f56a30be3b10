"""The regions and profiles that a thread is in.

Autograd carries a scope to its own threads, as a future does to its callbacks. A lane's job runs
with no rules, so that what qcomm sends is never compressed again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from qcomm import _torch

_KEY = "qcomm"


class Errand(NamedTuple):
    """What a lane's job carries, as a profile shows it."""

    collective: str
    tensor: Tensor
    how: str  # such as "the DDP hook"


class Watcher(Protocol):
    def saw(self, call: Any, fate: str | Errand) -> None:
        """torch runs `call`: it is exact for the reason `fate`, or is that errand's payload."""

    def of_job(self, group: dist.ProcessGroup, errand: Errand | None) -> "Watcher":
        """What is to see the calls that one of qcomm's jobs makes."""


class Scope(NamedTuple):
    rules: tuple[Any, ...] = ()  # of `interception`, innermost first
    watchers: tuple[Watcher, ...] = ()

    def of_job(self, groups: Sequence[dist.ProcessGroup], errand: Errand | None) -> "Scope":
        return Scope((), tuple(each.of_job(groups[0], errand) for each in self.watchers))


current: Callable[[], Scope | None] = functools.partial(_torch.thread_value, _KEY)


def replace(scope: Scope | None) -> None:
    _torch.set_thread_value(_KEY, scope if scope and (scope.rules or scope.watchers) else None)


@contextlib.contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    outer = current()
    replace(scope)
    try:
        yield
    finally:
        replace(outer)

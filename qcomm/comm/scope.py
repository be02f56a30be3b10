"""The regions and profiles that a thread is in.

Autograd carries a scope to its own threads, as a future does to its callbacks. A lane's job runs
with no rules, so that what qcomm sends is never compressed again.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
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
    def saw(self, call: Any, verdict: Any) -> None:
        """torch runs `call`. The verdict of `interception.rules` says why no region did."""

    def of_job(self, group: dist.ProcessGroup, errand: Errand | None) -> "Watcher":
        """What is to see the calls that one of qcomm's jobs makes."""


class Scope(NamedTuple):
    rules: tuple[Any, ...] = ()  # of `interception`, innermost first
    watchers: tuple[Watcher, ...] = ()
    source: Any = None  # of the sums that start now, where a caller has said
    task: int = -1  # the backward pass in which it said so; a nested pass is not covered
    visits: tuple[Any, ...] = ()  # the calls of named layers that are running
    layers: Collection[Any] = ()  # the named layers whose activation the current call carries

    def of_job(self, groups: Sequence[dist.ProcessGroup], errand: Errand | None) -> "Scope":
        return Scope((), tuple(each.of_job(groups[0], errand) for each in self.watchers))


current: Callable[[], Scope | None] = functools.partial(_torch.autograd.thread_value, _KEY)


def replace(scope: Scope | None) -> None:
    is_needed = scope and (scope.rules or scope.watchers or scope.visits)
    _torch.autograd.set_thread_value(_KEY, scope if is_needed else None)


@contextlib.contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    outer = current()
    replace(scope)
    try:
        yield
    finally:
        replace(outer)

"""The regions and profiles that a thread is in.

Autograd carries a scope to its own threads, and a future carries it to its callbacks. A lane's job
runs outside all regions, so that what qcomm sends is never compressed again.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from qcomm import _torch

_KEY = "qcomm"


class JobLabel(NamedTuple):
    """How a profile describes one of a lane's jobs."""

    collective: str
    tensor: Tensor
    how: str  # such as "the DDP hook"


class Watcher(Protocol):
    def saw(self, call: Any, verdict: Any) -> None:
        """Note a call that torch runs itself. `verdict` says why no region compressed it."""

    def of_job(self, group: dist.ProcessGroup, label: JobLabel | None) -> "Watcher":
        """Return the watcher for the calls that one of qcomm's jobs makes."""


class Scope(NamedTuple):
    rules: tuple[Any, ...] = ()  # one for each open region, innermost first
    watchers: tuple[Watcher, ...] = ()  # one for each open profile
    source: Any = None  # what the sums that start now hold, if a caller has declared it
    task: int = -1  # the backward pass that `source` applies to; a nested pass is not covered
    visits: tuple[Any, ...] = ()  # the calls of named layers that are running
    layers: Collection[Any] = ()  # the named layers whose activation the current call carries
    wrapper: str = ""  # for a profile: the wrapper that makes the call, if its hook would instead

    def of_job(self, groups: Sequence[dist.ProcessGroup], label: JobLabel | None) -> "Scope":
        return Scope((), tuple(each.of_job(groups[0], label) for each in self.watchers))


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

"""Tell who starts a collective: a backward pass, or anything else.

Checkpointing repeats a forward pass during backward, and that is still a forward pass. Every kind
of checkpointing does so under `torch.enable_grad`. torch's own kinds also repeat it in the scope
that it first ran in, so that it is rounded alike both times.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qcomm import _torch
from qcomm.comm import scope
from qcomm.comm.scope import Scope
from qcomm.interception import layers, patches

BACKWARD, OTHER = "backward", "other"
COMPILED = "a compiled backward pass"  # which may repeat forward's sums; see `compiled.py`


def current(now: Scope) -> Any:
    """One of those three, or whatever else `named` was given."""
    task = _torch.autograd.backward_pass()
    if now.source is not None and now.task == task:
        return now.source
    if task == -1 or torch.is_grad_enabled():
        return OTHER
    return COMPILED if _torch.autograd.in_compiled_backward() else BACKWARD


def named(source: Any, now: Scope | None) -> contextlib.AbstractContextManager[None]:
    """Enter `now`, with `source` as the source of the calls."""
    return scope.entered(now and now._replace(source=source, task=_torch.autograd.backward_pass()))


@contextlib.contextmanager
def _resumed(source: Any, then: Scope | None) -> Iterator[None]:
    """Enter an earlier scope, whose regions may have ended since."""
    needed = [each for rule in (then.rules if then else ()) for each in rule.patches]
    with patches.applied(needed), named(source, then):
        if then and then.visits:
            with layers.following():
                yield
        else:
            yield


def _carried(source: Any, then: Scope | None, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_call_resumed, source, then, function)


@functools.partial(_torch.c10d.never_traced, callees=False)
def _call_resumed(source: Any, then: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    with _resumed(source, then):
        return function(*arguments, **options)


def _add_callback(method: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
    """A callback may run on the caller's thread on one rank, and on the back end's on another."""
    now = scope.current()
    return method(future, callback if now is None else _carried(current(now), now, callback))


def _checkpoint(method: Callable[..., Any], frame: Any, *arguments: Any, **options: Any) -> None:
    method(frame, *arguments, **options)
    now = scope.current()
    frame.recompute_fn = _carried(OTHER, now, frame.recompute_fn)
    for visit in now.visits if now else ():
        visit.has_checkpoint = True


def _reentrant_checkpoint(method: Callable[..., Any], context: Any, *arguments: Any) -> Any:
    outputs = method(context, *arguments)
    context.run_function = _carried(OTHER, scope.current(), context.run_function)
    return outputs


def _enable_grad(method: Callable[..., Any], manager: Any) -> None:
    now = scope.current()
    if now is not None and _torch.autograd.in_backward():
        manager.qcomm_source = {"source": now.source, "task": now.task}
        scope.replace(now._replace(source=OTHER, task=_torch.autograd.backward_pass()))
    method(manager)


def _restore_grad(method: Callable[..., Any], manager: Any, *exception: object) -> None:
    before, now = vars(manager).pop("qcomm_source", None), scope.current()
    if before and now:
        scope.replace(now._replace(**before))
    method(manager, *exception)


PATCHES = [
    *((patches.wrap, place, _add_callback) for place in _torch.c10d.CALLBACK_METHODS),
    (patches.wrap, _torch.autograd.CHECKPOINT, _checkpoint),
    (patches.wrap, _torch.autograd.REENTRANT_CHECKPOINT, _reentrant_checkpoint),
    (patches.wrap, (torch.enable_grad, "__enter__"), _enable_grad),
    (patches.wrap, (torch.enable_grad, "__exit__"), _restore_grad),
]

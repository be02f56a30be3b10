"""Track the source of a collective: a backward pass, FSDP2, or anything else.

Checkpointing repeats a forward pass during backward, and the repeat counts as forward. It is
recognized by `torch.enable_grad`, which every kind of checkpointing uses. With torch's own kinds,
the repeat also runs in the scope of the first pass, so that both are quantized alike.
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
# A compiled backward pass may repeat sums of forward's, so its sums need not be gradients.
COMPILED = "a compiled backward pass"


def current(now: Scope) -> Any:
    """The source of a call that starts now: one of the three above, or FSDP2's `Gradients`."""
    task = _torch.autograd.backward_pass()
    if now.source is not None and now.task == task:
        return now.source
    if task == -1 or torch.is_grad_enabled():
        return OTHER
    return COMPILED if _torch.autograd.in_compiled_backward() else BACKWARD


def entered(source: Any, now: Scope | None) -> contextlib.AbstractContextManager[None]:
    """Enter the scope `now`, and attribute its calls to `source`."""
    return scope.entered(now and now._replace(source=source, task=_torch.autograd.backward_pass()))


@contextlib.contextmanager
def _resumed(source: Any, then: Scope | None) -> Iterator[None]:
    """Enter an earlier scope, whose regions may have ended since."""
    needed = [each for rule in (then.rules if then else ()) for each in rule.patches]
    with patches.applied(needed), entered(source, then):
        if then and then.visits:
            with layers.tracking():
                yield
        else:
            yield


def _bound(source: Any, then: Scope | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run in the scope `then` on whichever thread calls it."""
    return functools.partial(_call_resumed, source, then, function)


@functools.partial(_torch.c10d.never_traced, callees=False)
def _call_resumed(source: Any, then: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    with _resumed(source, then):
        return function(*arguments, **options)


def _add_callback(method: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
    """Bind the scope, because the thread that runs a callback can differ between ranks."""
    now = scope.current()
    return method(future, callback if now is None else _bound(current(now), now, callback))


def _checkpoint(method: Callable[..., Any], frame: Any, *arguments: Any, **options: Any) -> None:
    method(frame, *arguments, **options)
    now = scope.current()
    frame.recompute_fn = _bound(OTHER, now, frame.recompute_fn)
    for visit in now.visits if now else ():
        visit.has_checkpoint = True


def _reentrant_checkpoint(method: Callable[..., Any], context: Any, *arguments: Any) -> Any:
    outputs = method(context, *arguments)
    context.run_function = _bound(OTHER, scope.current(), context.run_function)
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


def needed_patches() -> list[patches.Patch]:
    return [
        *((patches.wrap, place, _add_callback) for place in _torch.c10d.callback_methods()),
        (patches.wrap, _torch.autograd.checkpoint_method(), _checkpoint),
        (patches.wrap, _torch.autograd.reentrant_checkpoint_method(), _reentrant_checkpoint),
        (patches.wrap, (torch.enable_grad, "__enter__"), _enable_grad),
        (patches.wrap, (torch.enable_grad, "__exit__"), _restore_grad),
    ]

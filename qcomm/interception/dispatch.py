"""Take each `c10d::*` call to torch or to qcomm, and show it to any profile."""

import functools
from collections.abc import Callable
from typing import Any

from qcomm import _torch
from qcomm.comm import scope, topology
from qcomm.comm.scope import Scope
from qcomm.interception import compressed, gradients, patches, rules, sources, wrappers
from qcomm.interception.calls import OPS, Op

_NO_SCOPE = Scope()


@functools.cache
def install() -> list[patches.Patch]:
    """Put qcomm's kernels under torch's ops. Returns the patches that tell what a call holds."""
    _torch.c10d.watch_coalescing()
    for name, op in OPS.items():
        _torch.c10d.intercept(name, functools.partial(_kernel, op))
    return [*sources.PATCHES, *wrappers.needed(), (gradients.watch_modules,)]


def _kernel(op: Op, torchs: Callable[..., Any], below: Any) -> Callable[..., Any]:
    """Crossing into Python takes most of the 10 µs that a call may cost, so few are read whole."""
    is_barrier, current, unjoined = op.collective == "barrier", scope.current, compressed.unjoined

    def kernel(keys: Any, *arguments: Any) -> Any:
        now = current()
        is_plain = now is None or not (now.rules or now.watchers)
        if now and now.rules:
            topology.announce()  # the process group may have been made inside the region
            if not now.watchers and (reason := rules.at_a_glance(now.rules, op, arguments)):
                is_plain = True
                rules.note(now.rules, op.collective, reason)
        if is_plain and not (is_barrier or unjoined):
            return torchs(keys & below, *arguments)
        return _handle(op, now or _NO_SCOPE, functools.partial(torchs, keys & below), arguments)

    return kernel


def _handle(op: Op, now: Scope, torchs: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    call = op.read(op.collective, *arguments)
    rule, ours, theirs = rules.deciding(now.rules, call), [], []
    for piece in call.pieces if now.rules or now.watchers else ():
        verdict = rules.judge(now, rule, call, piece)
        if verdict.reason is None:
            ours.append((piece, verdict.gradients))
            continue
        theirs.append(piece)
        rules.note(now.rules, op.collective, verdict.reason)
        for watcher in now.watchers:
            watcher.saw(call._replace(pieces=[piece]), verdict)
    if not (rule and ours):
        return compressed.after_ours(call, torchs, arguments)

    for each in now.rules:
        each.is_excused = True
    rest = None
    if theirs and op.join:
        first = op.join(theirs)
        rest = _torch.c10d.unbox_work(torchs(*first, *arguments[len(first) :]))
    work = compressed.start(rule, call, ours, rest)
    return (arguments[0], work) if op.echoes else work

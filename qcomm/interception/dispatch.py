"""The kernel under each `c10d::*` op: it sends a call to torch or to qcomm, and tells profiles.

The kernels stay registered after the last region, because a later barrier, and on NCCL any later
synchronous call, must still wait for the compressed calls that are in flight.
"""

import functools
from collections.abc import Callable
from typing import Any

from qcomm import _torch
from qcomm.comm import scope, topology
from qcomm.comm.scope import Scope
from qcomm.interception import buckets, compressed, gradients, patches, rules, sources
from qcomm.interception.calls import OPS, Op

_NO_SCOPE = Scope()


@functools.cache
def install() -> list[patches.Patch]:
    """Register the kernels, and return the patches that a region or profile must apply."""
    for name, op in OPS.items():
        _torch.c10d.intercept(name, functools.partial(_make_kernel, op))
    return [
        (_torch.c10d.watch_coalescing,),
        (_torch.c10d.return_own_work,),
        (gradients.watch_modules,),
        (_torch.autograd.hide_hooks_from_export,),
        *sources.needed_patches(),
        *buckets.needed_patches(),
    ]


def _make_kernel(op: Op, original: Callable[..., Any], below: Any) -> Callable[..., Any]:
    """The kernel runs for every collective, so it passes most on without building a `Call`."""
    is_barrier, current, unjoined = op.collective == "barrier", scope.current, compressed.unjoined

    def kernel(keys: Any, *arguments: Any) -> Any:
        now = current()
        is_plain = now is None or not (now.rules or now.watchers)
        if now and now.rules:
            topology.announce()  # the process group may have been made inside the region
            if not now.watchers and (reason := rules.quick_reason(now.rules, op, arguments)):
                is_plain = True
                rules.record_reason(now.rules, op.collective, reason)
        if is_plain and not (is_barrier or unjoined):
            return original(keys & below, *arguments)
        return _handle(op, now or _NO_SCOPE, functools.partial(original, keys & below), arguments)

    return kernel


def _handle(op: Op, now: Scope, original: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    call = op.read(arguments)
    rule, to_compress, exact = rules.innermost(now.rules, call), [], []
    for piece in call.pieces if now.rules or now.watchers else ():
        decision = rules.decide(now, rule, call, piece)
        if decision.reason is None:
            to_compress.append((piece, decision))
            continue
        exact.append(piece)
        rules.record_reason(now.rules, op.collective, decision.reason)
        if now.rules and (tell := now.rules[-1].on_exact):
            tell(call._replace(pieces=[piece]))
        for watcher in now.watchers:
            watcher.saw(call._replace(pieces=[piece]), decision)
    if not (rule and to_compress):
        return compressed.run_exact(call, original, arguments)

    for each in now.rules:
        each.should_warn = False
    if rule.on_use:
        rule.on_use()
    exact_work = None
    if exact and op.join:
        first = op.join(exact)
        exact_work = _torch.c10d.unbox_work(original(*first, *arguments[len(first) :]))
    work = compressed.start(rule, call, to_compress, exact_work)
    return (arguments[0], work) if op.returns_outputs else work

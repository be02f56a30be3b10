"""Take each `c10d::*` call to torch or to qcomm, and show it to any profile."""

import functools
from collections.abc import Callable
from typing import Any

from qcomm import _torch_c10d
from qcomm.collectives import scope
from qcomm.collectives.scope import Scope
from qcomm.interception import compressed, messages, rules
from qcomm.interception.calls import OPS, Call, Op, Piece
from qcomm.interception.rules import Rule

_NO_SCOPE = Scope()


@functools.cache
def install() -> None:
    """Until this, torch's calls pass through nothing of qcomm's."""
    _torch_c10d.watch_coalescing()
    _torch_c10d.wrap_callbacks(_in_this_scope)
    for name, op in OPS.items():
        _torch_c10d.intercept(name, functools.partial(_kernel, op))


def _in_this_scope(callback: Callable[..., Any]) -> Callable[..., Any]:
    """A callback may run on the caller's thread on one rank, and on the back end's on another."""
    now = scope.current()
    return callback if now is None else scope.entered(now)(callback)


def _kernel(op: Op, torchs: Callable[..., Any], below: Any, group_at: int) -> Callable[..., Any]:
    """Crossing into Python takes most of the 10 µs that a call may cost, so few are read whole."""
    collective, numel, is_barrier = op.collective, op.numel, op.collective == "barrier"
    current, unjoined, unbox_group = scope.current, compressed.unjoined, _torch_c10d.unbox_group

    def kernel(keys: Any, *arguments: Any) -> Any:
        now = current()
        if now is None:
            is_plain = True
        elif now.watchers:
            is_plain = False
        else:
            least, reach = now.rules[0].least.get(collective), now.rules[0].reach
            is_plain = (
                least is None
                or (numel is not None and numel(arguments) < least)
                or (reach is not None and unbox_group(arguments[group_at]) not in reach)
            )
        if is_plain and not (is_barrier or unjoined):
            return torchs(keys & below, *arguments)
        return _handle(op, now or _NO_SCOPE, functools.partial(torchs, keys & below), arguments)

    return kernel


def _handle(op: Op, now: Scope, torchs: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    call = op.read(op.collective, *arguments)
    rule = rules.deciding(now.rules, call)
    ours: list[Piece] = []
    theirs: list[Piece] = []
    for piece in call.pieces:
        reason = rules.why_not(rule, call, piece) if rule else rules.NOT_ASKED
        (theirs if reason else ours).append(piece)
    if now.watchers and theirs:
        _show(now, rule, call._replace(pieces=theirs))

    if call.collective in rules.MESSAGES:
        return messages.post(now, call, rule if ours else None, torchs, arguments)
    if not (rule and ours):
        return compressed.after_ours(call, torchs, arguments)

    rest = None
    if theirs and op.join:
        first = op.join(theirs)
        rest = _torch_c10d.unbox_work(torchs(*first, *arguments[len(first) :]))
    work = compressed.start(rule, call, ours, rest)
    return (arguments[0], work) if op.echoes else work


def _show(now: Scope, rule: Rule | None, call: Call) -> None:
    reasons: dict[str, list[Piece]] = {}
    for piece in call.pieces:
        reasons.setdefault(_reason(rule, call, piece), []).append(piece)
    for watcher in now.watchers:
        for reason, pieces in reasons.items():
            watcher.saw(call._replace(pieces=pieces), reason)


def _reason(rule: Rule | None, call: Call, piece: Piece) -> str:
    """`NOT_ASKED` only if asking is all that it takes."""
    if call.collective not in (*rules.SUMS, *rules.OPTIONAL, "recv"):
        return "this collective is never compressed"
    if rule and (reason := rules.why_not(rule, call, piece)) != rules.NOT_ASKED:
        return str(reason)
    if call.collective in rules.MESSAGES and not call.whole(piece)[0].is_cpu:
        return "sends are compressed only on gloo"
    return (
        rules.obstacle(call, piece, rule.min_numel if rule else rules.MIN_NUMEL) or rules.NOT_ASKED
    )

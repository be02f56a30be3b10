"""`compress` and `exact`: regions that put a rule in the thread's scope."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from qcomm import checks
from qcomm._torch_c10d import never_traced
from qcomm.collectives import arguments, scope
from qcomm.collectives.arguments import Group
from qcomm.collectives.scope import Scope
from qcomm.formats import Format
from qcomm.interception import dispatch, messages, rules
from qcomm.interception.rules import Rule

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Region(contextlib.ContextDecorator):
    """It keeps nothing of an entry, so it can be entered again, nested, and shared by threads."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._is_used = rule, False

    @never_traced
    def __enter__(self) -> None:
        refuse_in_compiled_code()
        self._is_used, rule = True, self._rule._replace(region=id(self))
        if rule.fmt is not None:
            dispatch.install()
        if "send" in rule.collectives:
            rule = rule._replace(mailboxes=messages.open_mailboxes(rule))
        outer = scope.current() or Scope()
        rule = rule.inside(outer.rules[0] if outer.rules else None)
        scope.replace(Scope((rule, *outer.rules), outer.watchers))

    @never_traced
    def __exit__(self, *exception: object) -> None:
        inner = scope.current() or Scope()
        ours = next((rule for rule in inner.rules if rule.region == id(self)), None)
        scope.replace(Scope(tuple(r for r in inner.rules if r is not ours), inner.watchers))

    def __call__(self, function: _Function) -> _Function:
        self._is_used = True
        return super().__call__(function)

    def __del__(self) -> None:
        if not self._is_used and self._rule.fmt is not None:
            warnings.warn(
                "qcomm.compress(...) was never entered, so it compressed nothing; write "
                "`with qcomm.compress(...):` around the step",
                RuntimeWarning,
                stacklevel=2,
            )


def refuse_in_compiled_code() -> None:
    """The compiler would drop the region. Without `fullgraph`, it then runs that code eagerly."""
    if torch.compiler.is_compiling():
        raise RuntimeError(
            "a qcomm region cannot be entered inside compiled code; put it around the call"
        )


@never_traced
def compress(
    format: str | Format,
    group: Group = None,
    *,
    also: Iterable[str] = (),
    min_numel: int = rules.MIN_NUMEL,
) -> Region:
    """A region in which torch's own large float sums travel as `format`, whoever starts them.

    Enter it with `with`, on every rank and around forward and backward, or use it as a decorator.
    Regions nest, and the innermost that names a call's group decides.

    Args:
        group: a group, or a `DeviceMesh` for each of its groups. None is all groups.
        also: any of "all_gather", "all_to_all" and "send", to compress those too. It needs `group`.
            With "send", all the group's ranks enter the region together.
        min_numel: a tensor with fewer values stays exact, except in an all-to-all.

    Returns:
        The region, which can be entered any number of times.

    Raises:
        TypeError: `group` is not a group or mesh, or another argument has the wrong type.
        ValueError: the format hides NaN or Inf; `also` names something else, or has no `group`;
            `min_numel` is negative; or the ranks disagree.
        NotImplementedError: "send" is asked of a back end other than gloo, or anything of one that
            is not NCCL either.
        RuntimeError: it is entered inside compiled code, or `group` is given before there is a
            process group.
    """
    refuse_in_compiled_code()
    fmt = arguments.wire_format("format", format)
    checks.count("min_numel", min_numel)
    extra = _checked(also, group)
    groups = None if group is None else arguments.groups(group, most=getattr(group, "ndim", 1))
    if "send" in extra:
        messages.check_back_ends(groups or ())
        extra += ("recv",)
    node = None if groups and len(groups) == 1 else rules.node_among_several()
    return Region(Rule(None, fmt, groups, rules.SUMS + extra, int(min_numel), node))


@never_traced
def exact() -> Region:
    """A region in which no enclosing `compress` rounds anything. Every rank of a call is inside.

    qcomm's hooks and its own collectives still compress.

    Returns:
        The region, which can be entered any number of times.

    Raises:
        RuntimeError: it is entered inside compiled code.
    """
    refuse_in_compiled_code()
    return Region(Rule(None, None))


def _checked(also: Iterable[str], group: Group) -> tuple[str, ...]:
    if isinstance(also, str) or not isinstance(also, Iterable):
        raise TypeError(f"also must be a tuple of names, not {also!r}; pass also=({also!r},)")
    names = tuple(also)
    for name in names:
        if name not in rules.OPTIONAL:
            raise ValueError(
                f"also has {name!r}; use any of {rules.OPTIONAL}. Sums are always compressed, "
                "receives go with 'send', and nothing else can be"
            )
    if names and group is None:
        raise ValueError(
            f"also={names} needs a group, since on all groups it would round weights and "
            "checkpoints too; pass the group or mesh that carries them, or dist.group.WORLD"
        )
    return tuple(name for name in rules.OPTIONAL if name in names)

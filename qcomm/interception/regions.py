"""`compress` and `exact`: context managers that add a `Rule` to the thread's scope."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from qcomm import checks
from qcomm._torch.c10d import never_traced
from qcomm.collectives import arguments
from qcomm.collectives.arguments import Group
from qcomm.comm import scope, topology
from qcomm.comm.scope import Scope
from qcomm.formats import Format
from qcomm.interception import compiled, dispatch, lossless_jobs, patches, rules
from qcomm.interception import layers as named_layers
from qcomm.interception.rules import Rule

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ALSO = (*rules.COPIES, "send")


class Region(contextlib.ContextDecorator):
    """A context manager and decorator that can be entered again, nested, and shared by threads."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._is_used = rule, False

    @never_traced
    def __enter__(self) -> None:
        refuse_in_compiled_code()
        self._is_used, rule = True, self._rule
        if rule.fmt is not None:
            hooks = [(named_layers.hook, layer) for layer in rule.layers]
            rule.patches = [*dispatch.install(), (compiled.install,), *hooks]
            topology.announce(again=True)
        if rule.layers:
            compiled.expect_layers()
        patches.apply(rule.patches)
        outer = scope.current() or Scope()
        scope.replace(outer._replace(rules=(rule, *outer.rules)))

    @never_traced
    def __exit__(self, failure: object, *_: object) -> None:
        rule, inner = self._rule, scope.current() or Scope()
        while failure and inner.visits and inner.visits[-1].layer in rule.layers:
            named_layers.leave(inner)  # KeyboardInterrupt skips a layer's forward hooks
            inner = scope.current() or Scope()
        others = list(inner.rules)
        with contextlib.suppress(ValueError):
            others.remove(rule)
        scope.replace(inner._replace(rules=tuple(others)))
        patches.release(rule.patches)
        if not set(rule.collectives).isdisjoint(rules.COPIES):
            lossless_jobs.drop_resized()
        if rule.fmt is not None and rule.should_warn and not (failure or rule in others):
            rule.should_warn = False
            warnings.warn(_why_nothing(rule, rule.fmt), RuntimeWarning, stacklevel=2)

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


def enter_for_good(rule: Rule) -> None:
    """Put the rest of this thread's life under `rule`, outside any region that it is in.

    Compiled graphs stay as they are, since Inductor could not overlap a collective of qcomm's.
    """
    rule.patches = dispatch.install()
    patches.apply(rule.patches)
    outer = scope.current() or Scope()
    scope.replace(outer._replace(rules=(*outer.rules, rule)))


def _why_nothing(rule: Rule, fmt: Format) -> str:
    why = f"Its calls stayed exact: {'; '.join(sorted(rule.reasons))}."
    if not rule.reasons:
        why = "None of torch's own collectives ran in it; put it around forward and backward."
    if rules.UNKNOWN in rule.reasons:
        why += " Name the layers whose activations may be quantized with layers=, or hand a tensor"
        why += " to qcomm.all_reduce or its like."
    return f'qcomm.compress("{fmt.spec}") compressed nothing. {why}'


def refuse_in_compiled_code() -> None:
    """Raise while Dynamo traces, because the compiled code would leave the region out.

    Without `fullgraph`, Dynamo then runs the caller eagerly.
    """
    if torch.compiler.is_compiling():
        raise RuntimeError(
            "a qcomm region cannot be entered inside compiled code; put it around the call"
        )


@never_traced
def compress(
    format: str | Format,
    group: Group = None,
    *,
    layers: nn.Module | Iterable[nn.Module] = (),
    also: Iterable[str] = (),
    min_numel: int = rules.MIN_NUMEL,
) -> Region:
    """Return a region in which torch.distributed's sums of gradients travel as `format`.

    Enter it with `with`, on every rank and around forward and backward, or use it as a decorator.
    Only gradients and the activations of `layers` are quantized. Regions nest, and the innermost
    that covers a call's group decides. A region that compresses nothing warns, and says why.

    Args:
        group: the process group to cover, or a `DeviceMesh` for each of its groups. None covers
            all groups.
        layers: a module, or a list or dict of them. Inside each, sums of the tensors computed from
            its first floating-point argument are quantized too.
        also: any of "all_gather", "all_to_all", "broadcast", "gather" and "scatter". Those calls
            then travel losslessly, and one that refreshes a tensor in place sends only its change.
            The first two quantize activations. "send" is accepted, but sends are left to torch.
        min_numel: a tensor with fewer values is left to torch, except in some all-to-alls.

    Returns:
        The region, which can be entered any number of times.

    Raises:
        TypeError: `group` is not a group or mesh, or another argument has the wrong type.
        ValueError: the format hides NaN or Inf, or is stochastic and there are `layers`; `also`
            names something else; `min_numel` is negative; or the ranks disagree.
        NotImplementedError: a call's backend is neither gloo nor NCCL.
        RuntimeError: it is entered inside compiled code, or `group` is given before there is a
            process group.
    """
    refuse_in_compiled_code()
    fmt = arguments.wire_format("format", format)
    checks.count("min_numel", min_numel)
    collectives, named = rules.SUMS + _checked(also), named_layers.checked(layers)
    if named and fmt.is_stochastic:
        raise ValueError(
            f"format={fmt.spec!r} is stochastic, so a forward pass that backward repeats would "
            "give other activations; with layers=, use a deterministic format"
        )
    groups = None
    if group is not None:
        groups = set(map(topology.ranks_of, arguments.groups(group, getattr(group, "ndim", 1))))
    return Region(Rule(fmt, groups, named, collectives, int(min_numel)))


@never_traced
def exact() -> Region:
    """Return a region in which no enclosing `compress` quantizes anything.

    Enter it on every rank that takes part in a call. qcomm's hooks and its own collectives still
    compress.

    Returns:
        The region, which can be entered any number of times.

    Raises:
        RuntimeError: it is entered inside compiled code.
    """
    refuse_in_compiled_code()
    return Region(Rule(None))


def _checked(also: Iterable[str]) -> tuple[str, ...]:
    if isinstance(also, str) or not isinstance(also, Iterable):
        raise TypeError(f"also must be a tuple of names, not {also!r}; pass also=({also!r},)")
    names = tuple(also)
    for name in names:
        if name not in _ALSO:
            raise ValueError(f"also has {name!r}; use any of {_ALSO}. Sums need no naming")
    return tuple(name for name in rules.COPIES if name in names)

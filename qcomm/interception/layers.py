"""Track activations through the layers that a region names, in eager mode.

A layer's first floating-point argument is an activation, and so is each floating-point tensor that
an op computes from one, except the result of a reduction. A dispatch mode sees those ops, and
records the storage of their results. So weights, masks and counts are never activations, however
they were cast or copied. Backward tracks the gradients that reach the layer's nodes the same way.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qcomm import _torch
from qcomm._torch.c10d import never_traced
from qcomm.comm import scope
from qcomm.comm.scope import Scope
from qcomm.interception.patches import Undo

# Annotations on the nodes of a compiled graph, which `compiled.py` reads.
ENTERS, LEAVES = "enters a layer", "leaves a layer"

_aten = torch.ops.aten
# Ops that use only the shape, dtype and device of their input.
_FACTORIES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
    *(_aten.rand_like, _aten.randn_like, _aten.randint_like),
}
# The most common view ops. They make no new storage, so they take a shortcut.
_VIEWS = {_aten.view.default, _aten.t.default, _aten.transpose.int, _aten.detach.default}
_BATCH_STATISTICS = _aten.batch_norm_stats.default
_visited: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # tracked in some forward pass


class Visit:
    """One call of a named layer, and the storages that hold its activations."""

    has_checkpoint = False  # whether a checkpoint begins inside the layer

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.first_node = layer, _torch.autograd.next_node_number()
        self.activations: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @never_traced
    def before_node(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Track one node's gradients. Autograd resets the scope and the mode after the node."""
        now = None if torch.compiler.is_compiling() else scope.current()
        if now is not None and self not in now.visits:
            self.activations.update(storages_of(gradients))
            scope.replace(now._replace(visits=(*now.visits, self)))
            _torch.autograd.push_mode(_tracking_mode())


def checked(layers: object) -> frozenset[nn.Module]:
    """The modules in a region's `layers` argument: one module, or a list or dict of them."""
    if isinstance(layers, Mapping | nn.ModuleDict):
        layers = layers.values()
    elif isinstance(layers, nn.Module) and not isinstance(layers, nn.ModuleList | nn.Sequential):
        layers = [layers]
    found: set[nn.Module] = set()
    for each in layers if isinstance(layers, Iterable) else [layers]:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"layers must be a module or a list of modules, but has {each!r:.100}; pass the "
                "model's blocks, as in layers=model.layers"
            )
        is_list = isinstance(each, nn.ModuleList | nn.ModuleDict)
        found |= checked(each) if is_list else {_torch.modules.uncompiled(each)}
    return frozenset(found)


def hook(layer: nn.Module) -> Undo:
    return _torch.autograd.hook_around(layer, before_layer, after_layer)


# A model that is pickled inside a region names the next two functions, so do not move them.


@never_traced
def before_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    first = [index for index, each in enumerate(values) if _may_be_activation(each)][:1]
    if torch.compiler.is_compiling():
        values = _marked(values, first, ENTERS)
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
    now = scope.current()
    # A region around backward alone must not quantize a repeat of what forward left exact.
    may_track = layer in _visited or not _torch.autograd.in_backward()
    if now is not None and may_track and any(layer in rule.layers for rule in now.rules):
        _visited.add(layer)
        visit = Visit(layer)
        visit.activations.update(storages_of(values[index] for index in first))
        scope.replace(now._replace(visits=(*now.visits, visit)))
        _torch.autograd.push_mode(_tracking_mode())
    return None


@never_traced
def after_layer(layer: nn.Module, inputs: object, output: Any) -> Any:
    values, put_back = _torch.autograd.flatten(output)
    places = [index for index, each in enumerate(values) if _may_be_activation(each)]
    if torch.compiler.is_compiling():
        return put_back(_marked(values, places, LEAVES))
    now = scope.current()
    if now is not None and now.visits and now.visits[-1].layer is layer:
        visit = leave(now)
        for node in _torch.autograd.nodes_since(visit.first_node, [values[i] for i in places]):
            # A built-in node starts no collective, so it needs tracking only if it may copy a
            # checkpoint's offloaded inputs back.
            if visit.has_checkpoint or not _torch.autograd.is_built_in(node):
                node.register_prehook(visit.before_node)
    return None


def leave(now: Scope) -> Visit:
    """End the innermost visit."""
    _torch.autograd.pop_mode()
    scope.replace(now._replace(visits=now.visits[:-1]))
    return now.visits[-1]


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    """Track the activations of the current scope's visits, outside the hooks that began them."""
    _torch.autograd.push_mode(_tracking_mode())
    try:
        yield
    finally:
        _torch.autograd.pop_mode()


def storages_of(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    """The storages of the floating-point tensors in `values`, inside lists and DTensors too."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += storages_of(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            found += [each.untyped_storage() for each in _torch.tensors.dense_parts(value)]
    return found


@functools.cache
def _tracking_mode() -> Any:
    return _torch.autograd.dispatch_mode(_track)


@never_traced
def _track(
    mode: Any, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Run an op, and record whether its results are activations."""
    if any(map(_torch.tensors.wraps_tensors, types)):
        return NotImplemented  # a DTensor or the like sends the ops on its local tensor here
    now, kwargs = scope.current(), kwargs or {}
    if now is None or not now.visits or op in _VIEWS:
        return op(*args, **kwargs)
    if op.namespace == "c10d" or op in _torch.c10d.functional_collectives():
        return _collective(now, op, args, kwargs)
    # Outside inference mode, autograd splits composite ops before they get here. Left whole,
    # `weight.type_as(x)` would seem to be computed from `x`.
    if torch.is_inference_mode_enabled() and hasattr(op, "decompose"):
        with tracking():
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result

    result, kind = op(*args, **kwargs), getattr(op, "overloadpacket", op)
    # A rank with no tokens must decide as its peers do, so `x.new_zeros(0, d)` is an activation.
    if passes_values_on(op) or (kind in _FACTORIES and not result.numel()):
        read = args[1:2] if kind is _aten.copy_ else args
        _propagate(now, storages_of(read), storages_of([result]), overwrites=kind is _aten.copy_)
    return result


@functools.cache
def passes_values_on(op: Any) -> bool:
    """Whether an op's result is an activation if an input is. A reduction's result is not."""
    is_statistic = torch.Tag.reduction in getattr(op, "tags", ()) or op is _BATCH_STATISTICS
    return not is_statistic and getattr(op, "overloadpacket", None) not in _FACTORIES


def _collective(now: Scope, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a collective in a scope that lists the layers whose activations it carries."""
    is_functional = op.namespace != "c10d"
    # A `c10d` op takes its outputs first, and then its inputs unless it works in place.
    has_outputs = not is_functional and any(isinstance(x, Tensor | list) for x in args[1:2])
    read = storages_of([args[1 if has_outputs else 0]])
    layers = [each.layer for each in now.visits if all(map(each.activations.__contains__, read))]
    with scope.entered(now._replace(layers=layers)):
        result = op(*args, **kwargs)
    _propagate(now, read, storages_of([result if is_functional else args[0]]), overwrites=True)
    return result


def _propagate(now: Scope, read: list[Any], written: list[Any], overwrites: bool) -> None:
    for visit in now.visits:
        if any(map(visit.activations.__contains__, read)):
            visit.activations.update(written)
        elif overwrites:
            visit.activations.difference_update(written)


def _may_be_activation(value: object) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and not isinstance(value, nn.Parameter)


def _marked(values: list[Any], places: list[int], mark: str) -> list[Any]:
    """Multiply the values at `places` by 1, in nodes annotated with `mark`."""
    with torch.fx.traceback.annotate({"qcomm": mark}):
        return [each * 1 if index in places else each for index, each in enumerate(values)]

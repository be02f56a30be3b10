"""Follow the activations through a layer that a region names.

A layer's first floating-point argument is an activation, and so is each floating-point tensor that
an op computes from one, other than a statistic. A dispatch mode sees those ops, and notes the
memory of their results. So a weight is no activation, however it was cast or copied, and nor is a
mask or a count. In backward, the same goes for the gradients that reach the layer's nodes.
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

ENTERS, LEAVES = "enters a layer", "leaves a layer"  # marks in a compiled graph, under "qcomm"

_aten = torch.ops.aten
_TAKE_NO_VALUES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
    *(_aten.rand_like, _aten.randn_like, _aten.randint_like),
}
# The commonest ops that only show the same memory in another way, and so need no note.
_VIEWS = {_aten.view.default, _aten.t.default, _aten.transpose.int, _aten.detach.default}
_BATCH_STATISTICS = _aten.batch_norm_stats.default
_FUNCTIONAL = set(_torch.c10d.functional_collectives())
_visited: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # in a forward pass


class Visit:
    """One call of a named layer."""

    has_checkpoint = False  # that begins inside the layer

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.first_node = layer, _torch.autograd.next_node_number()
        self.activations: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @never_traced
    def before_node(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Autograd resets the thread's scope and modes once the node has run."""
        now = None if torch.compiler.is_compiling() else scope.current()
        if now is not None and self not in now.visits:
            self.activations.update(memory_of(gradients))
            scope.replace(now._replace(visits=(*now.visits, self)))
            _torch.autograd.push_mode(_FOLLOWER)


def checked(layers: object) -> frozenset[nn.Module]:
    """The modules that `layers` names: itself, or those that it lists."""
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


# A model that is pickled inside a region names these two hooks, so they must stay here.


@never_traced
def before_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    first = [index for index, each in enumerate(values) if _is_flowing(each)][:1]
    if torch.compiler.is_compiling():
        values = _marked(values, first, ENTERS)
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
    now = scope.current()
    # A region around backward alone must not round a repeat of what forward left exact.
    is_due = layer in _visited or not _torch.autograd.in_backward()
    if now is not None and is_due and any(layer in rule.layers for rule in now.rules):
        _visited.add(layer)
        visit = Visit(layer)
        visit.activations.update(memory_of(values[index] for index in first))
        scope.replace(now._replace(visits=(*now.visits, visit)))
        _torch.autograd.push_mode(_FOLLOWER)
    return None


@never_traced
def after_layer(layer: nn.Module, inputs: object, output: Any) -> Any:
    values, put_back = _torch.autograd.flatten(output)
    places = [index for index, each in enumerate(values) if _is_flowing(each)]
    if torch.compiler.is_compiling():
        return put_back(_marked(values, places, LEAVES))
    now = scope.current()
    if now is not None and now.visits and now.visits[-1].layer is layer:
        visit = leave(now)
        for node in _torch.autograd.nodes_since(visit.first_node, [values[i] for i in places]):
            # torch's own nodes gather nothing, but may fetch a checkpoint's inputs from the host.
            if visit.has_checkpoint or not _torch.autograd.is_built_in(node):
                node.register_prehook(visit.before_node)
    return None


def leave(now: Scope) -> Visit:
    """End the innermost visit."""
    _torch.autograd.pop_mode()
    scope.replace(now._replace(visits=now.visits[:-1]))
    return now.visits[-1]


@contextlib.contextmanager
def following() -> Iterator[None]:
    """Follow the activations of the scope's visits, on a thread that did not begin them."""
    _torch.autograd.push_mode(_FOLLOWER)
    try:
        yield
    finally:
        _torch.autograd.pop_mode()


def memory_of(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    """That of the floating-point tensors among some values, through lists and DTensors."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += memory_of(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            found += [each.untyped_storage() for each in _torch.tensors.dense_parts(value)]
    return found


class _Follower(_torch.autograd.DispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Code that is compiled inside a layer stays compiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @never_traced
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(
            map(_torch.tensors.wraps_tensors, types)
        ):  # such as DTensor, whose own ops come here next
            return NotImplemented
        now, kwargs = scope.current(), kwargs or {}
        if now is None or not now.visits or op in _VIEWS:
            return op(*args, **kwargs)
        if op in _FUNCTIONAL or op.namespace == "c10d":
            return _collective(now, op, args, kwargs)
        if torch.is_inference_mode_enabled() and hasattr(op, "decompose"):
            with following():  # autograd would have split `weight.type_as(x)` into plain ops
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result

        result, kind = op(*args, **kwargs), getattr(op, "overloadpacket", op)
        # A rank with no tokens must find the same as its peers, so its empty tensors count.
        if passes_values_on(op) or (kind in _TAKE_NO_VALUES and not result.numel()):
            read = args[1:2] if kind is _aten.copy_ else args
            _pass_on(now, memory_of(read), memory_of([result]), overwrites=kind is _aten.copy_)
        return result


@functools.cache
def passes_values_on(op: Any) -> bool:
    """Whether an op makes activations of activations. A sum or a mean makes a statistic."""
    is_statistic = torch.Tag.reduction in getattr(op, "tags", ()) or op is _BATCH_STATISTICS
    return not is_statistic and getattr(op, "overloadpacket", None) not in _TAKE_NO_VALUES


def _collective(now: Scope, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `c10d` op takes its outputs first, and then its inputs unless those are the same."""
    is_in_place = op in _FUNCTIONAL or not any(isinstance(x, Tensor | list) for x in args[1:2])
    read = memory_of([args[0 if is_in_place else 1]])
    layers = [each.layer for each in now.visits if all(map(each.activations.__contains__, read))]
    with scope.entered(now._replace(layers=layers)):
        result = op(*args, **kwargs)
    _pass_on(now, read, memory_of([result if op in _FUNCTIONAL else args[0]]), overwrites=True)
    return result


def _pass_on(now: Scope, read: list[Any], written: list[Any], overwrites: bool) -> None:
    for visit in now.visits:
        if any(map(visit.activations.__contains__, read)):
            visit.activations.update(written)
        elif overwrites:
            visit.activations.difference_update(written)


_FOLLOWER = _Follower()


def _is_flowing(value: object) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and not isinstance(value, nn.Parameter)


def _marked(values: list[Any], places: list[int], mark: str) -> list[Any]:
    """Multiply some of the values by a 1 that `compiled.py` can find."""
    with torch.fx.traceback.annotate({"qcomm": mark}):
        return [each * 1 if index in places else each for index, each in enumerate(values)]

"""Tell what each collective of a compiled graph carries.

Inductor's code hides its layers and its fused ops from qcomm, and its backward may repeat parts
of forward. So before Inductor splits a joint graph into the two passes, each collective is replaced
by a `qcomm::traced_*` op, whose arguments say whether its input is a gradient or an activation.
That op puts these facts in the scope, and runs the original collective.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from qcomm import _torch
from qcomm.comm import scope
from qcomm.interception import layers, patches, sources
from qcomm.interception.patches import Undo

_library = torch.library.Library("qcomm", "FRAGMENT")
_has_layers = False


@functools.cache
def _traced_ops() -> dict[Any, Any]:
    """Map each functional collective to the op that replaces it."""
    return {op: _define(op) for op in _torch.c10d.functional_collectives()}


def _define(op: Any) -> Any:
    name = f"traced_{op.overloadpacket.__name__}"
    facts = "bool is_gradient, bool is_in_layer, Tensor[] inputs"
    _library.define(f"{name}({facts}, {_torch.c10d.arguments_of(op)}) -> Tensor")
    _library.impl(name, functools.partial(_run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qcomm::{name}", lambda *args: op(*args[3:]), lib=_library)
    return getattr(torch.ops.qcomm, name).default


@_torch.c10d.never_traced
def _run(op: Any, is_gradient: bool, is_in_layer: bool, inputs: list[Tensor], *args: Any) -> Tensor:
    """Run the collective `op`, and wait for it.

    `is_in_layer` covers a named layer inside the graph. For a graph inside a named layer, `inputs`
    are the graph's inputs that the collective's values come from.
    """
    now = scope.current()
    if now is not None:
        read = layers.storages_of(inputs)
        named = [each.layer for each in now.visits if not each.activations.isdisjoint(read)]
        named += [layer for rule in now.rules if is_in_layer for layer in rule.layers]
        now = now._replace(layers=named, visits=())
    with sources.entered(sources.BACKWARD if is_gradient else sources.OTHER, now):
        return _torch.c10d.wait_op()(op(*args))


def install() -> Undo:
    _traced_ops()  # a graph from Inductor's cache needs them, though `_edit` never runs
    return _torch.autograd.edit_joint_graphs(_edit, lambda: f"{_digest()} {_has_layers}")


def expect_layers() -> None:
    """Make every graph from now on allow for named layers, since graphs outlast a region."""
    global _has_layers
    if not _has_layers:
        _has_layers = True
        patches.apply([(install,)])
        _torch.autograd.recompile_on_hooks()


@functools.cache
def _digest() -> str:
    """A hash of the code that edits graphs, for the keys of Inductor's caches."""
    code = b"".join(Path(each).read_bytes() for each in (__file__, layers.__file__))
    return hashlib.sha256(code).hexdigest()


def _edit(graph: fx.Graph) -> None:
    """Replace the collectives of a joint graph, and remove the marks at its layers' edges."""
    gradients = set(filter(_torch.autograd.is_incoming_gradient, graph.nodes))
    for node in graph.nodes:
        if not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
    flows = _flows(graph)
    roots: dict[fx.Node, frozenset[fx.Node]] = {}  # the graph's inputs that each value comes from
    for node, read in flows.items():
        own = frozenset([node] if node.op == "placeholder" else [])
        roots[node] = own.union(*map(roots.__getitem__, read))
    in_layers, has_marks = _in_layers(flows, gradients), any(map(_mark, flows))
    for node in flows:
        is_collective = node.target in _traced_ops() and isinstance(node.args[-1], str)
        if is_collective and (_has_layers or node in gradients):
            # Listing an input of forward for a gradient would keep it alive until backward.
            inputs = roots[node] & gradients if node in gradients else roots[node]
            listed = sorted(inputs) if _has_layers and not has_marks else []
            node.args = (node in gradients, node in in_layers, listed, *node.args)
            node.target = _traced_ops()[node.target]
            node.meta.pop("eager_input_vals", None)  # Inductor's record of the old arguments
            for user in list(node.users):
                if user.target is _torch.c10d.wait_op():  # the new op waits by itself
                    _bypass(user)
    # Inductor would remove a mark itself, but move its checkpoint tags to the node before it.
    for node in list(filter(_mark, graph.nodes)):
        if all(user.op != "output" for user in node.users):
            _bypass(node)


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)


def _flows(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Map each floating-point input, and each such value computed from one, to those it reads.

    The nodes are in the order in which they were traced: forward's, and then backward's.
    """
    flows: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        read = [each for each in node.all_input_nodes if each in flows]
        read = read if layers.passes_values_on(node.target) else []
        is_kept = read or node.op == "placeholder" or node.target in _traced_ops() or _mark(node)
        if is_kept and _is_floating(node):
            flows[node] = read
    return flows


def _in_layers(flows: dict[fx.Node, list[fx.Node]], gradients: set[fx.Node]) -> set[fx.Node]:
    """The activations and gradients between a layer's marks, which backward meets in reverse."""
    found: set[fx.Node] = set()
    entered: list[set[fx.Node]] = []  # the activations of each layer that forward has yet to leave
    for node, read in flows.items():
        mark = _mark(node)
        if node in gradients:
            if mark == layers.LEAVES or (
                not mark and not found.isdisjoint(gradients.intersection(read))
            ):
                found.add(node)
            continue
        holders = [each for each in entered if not each.isdisjoint(read)]
        for each in holders:
            each.add(node)
        if mark == layers.ENTERS:
            entered.append({node})
        elif mark == layers.LEAVES and holders:
            found |= holders[-1]
            entered.remove(holders[-1])
    return found


def _mark(node: fx.Node) -> str | None:
    """`layers.ENTERS` or `layers.LEAVES`, if a layer's hook has added this node."""
    is_product = node.target is torch.ops.aten.mul.Tensor
    return node.meta.get("custom", {}).get("qcomm") if is_product else None


def _is_floating(node: fx.Node) -> bool:
    values = _torch.autograd.flatten(node.meta.get("val"))[0]
    return any(isinstance(each, Tensor) and each.is_floating_point() for each in values)

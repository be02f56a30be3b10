"""A test for each name in qcomm/_torch/autograd.py. If one fails, torch has changed its API."""

import contextlib
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qcomm import _torch
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.autograd) if f"test_{name}" not in globals()]


def _leaf():
    return torch.ones(2, requires_grad=True)


def _backward_with(hook):
    """Run a backward pass that calls `hook(x)` before it gives `x` a gradient of 2."""
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: hook(x))
    (2 * x).backward()


def test_in_backward():
    seen = [_torch.autograd.in_backward()]
    _backward_with(lambda x: seen.append(_torch.autograd.in_backward()))
    assert seen == [False, True]


def test_backward_pass():
    seen = []
    for _ in range(2):
        _backward_with(lambda x: seen.append(_torch.autograd.backward_pass()))
    assert _torch.autograd.backward_pass() == -1 < seen[0] < seen[1]


def test_after_backward():
    seen = []
    _backward_with(lambda x: _torch.autograd.after_backward(lambda: seen.append(x.grad.item())))
    assert seen == [2]


def test_thread_value():
    def read(*_):
        seen.append(_torch.autograd.thread_value("test"))

    seen, y = [], _leaf().neg().neg()
    y.grad_fn.register_prehook(lambda _: _torch.autograd.set_thread_value("test", 8))
    y.grad_fn.register_hook(read)
    y.grad_fn.next_functions[0][0].register_hook(read)
    _torch.autograd.set_thread_value("test", 7)
    y.sum().backward()
    (other := threading.Thread(target=read)).start()
    other.join()
    _torch.autograd.set_thread_value("test", None)
    read()
    assert seen == [8, 7, None, None]


def test_set_thread_value():
    """torch holds one reference, though torch 2.11 does not take it by itself."""
    _torch.autograd.set_thread_value("test", value := threading.Event())
    box, control = torch._C._get_obj_in_tls("test"), []
    assert sys.getrefcount(box) == sys.getrefcount(control) + 1
    held = weakref.ref(value)
    del value, box
    assert held() is not None
    _torch.autograd.set_thread_value("test", None)
    assert held() is None


def _recording_mode():
    def record(mode, op, types, args=(), kwargs=None):
        ops.append(op)
        return op(*args, **kwargs or {})

    ops = []
    return _torch.autograd.dispatch_mode(record), ops


def test_push_mode():
    """A mode that is pushed before a node lasts for that node alone."""
    (mode, ops), y = _recording_mode(), _leaf().neg().neg().neg()
    y.grad_fn.register_prehook(lambda _: _torch.autograd.push_mode(mode))
    y.backward(torch.ones(2))
    assert ops == [torch.ops.aten.neg.default]


def test_pop_mode():
    (mode, ops), x = _recording_mode(), torch.ones(1)
    _torch.autograd.push_mode(mode)
    x.neg()
    _torch.autograd.pop_mode()
    x.neg()
    assert ops == [torch.ops.aten.neg.default]


test_dispatch_mode = test_pop_mode


def test_checkpoint_method():
    def replacing(frame, *args):
        method(frame, *args)
        function = frame.recompute_fn
        frame.recompute_fn = lambda *inputs: (seen.append(1), function(*inputs))

    place = _torch.autograd.checkpoint_method()
    method, seen = getattr(*place), []
    with mock.patch.object(*place, replacing):
        checkpoint(torch.sin, _leaf(), use_reentrant=False).sum().backward()
    assert seen == [1]


def test_reentrant_checkpoint_method():
    def replacing(context, *args):
        outputs = method(context, *args)
        context.run_function = lambda x: 7 * x
        return outputs

    place = _torch.autograd.reentrant_checkpoint_method()
    method, x = getattr(*place), _leaf()
    with mock.patch.object(*place, staticmethod(replacing)):
        checkpoint(torch.sin, x, use_reentrant=True).sum().backward()
    assert x.grad.tolist() == [7, 7]


def test_flatten():
    leaves, put_back = _torch.autograd.flatten((1, {"a": [2]}))
    assert (leaves, put_back([3, 4])) == ([1, 2], (3, {"a": [4]}))


def test_accumulating():
    x, seen = _leaf(), []
    for register in (x.register_post_accumulate_grad_hook, (y := x.sum()).register_hook):
        register(lambda _: seen.append(_torch.autograd.accumulating() is x))
    y.backward()
    assert seen == [False, True]


def test_in_compiled_backward():
    seen = []
    for function in (torch.sin, torch.compile(torch.sin, backend="aot_eager")):
        y = function(_leaf())
        y.grad_fn.register_prehook(lambda _: seen.append(_torch.autograd.in_compiled_backward()))
        y.sum().backward()
    assert seen == [False, True]


def test_is_built_in():
    outputs = _leaf().sin(), checkpoint(torch.sin, _leaf(), use_reentrant=True)
    assert [_torch.autograd.is_built_in(each.grad_fn) for each in outputs] == [True, False]


def test_nodes_since():
    x = _leaf().exp()
    first = _torch.autograd.next_node_number()
    nodes = _torch.autograd.nodes_since(first, [x.sin() * _leaf(), torch.ones(1)])
    assert sorted(node.name() for node in nodes) == ["MulBackward0", "SinBackward0"]


test_next_node_number = test_nodes_since


def test_hook_every_module():
    seen, layer = [], nn.Identity()
    remove = _torch.autograd.hook_every_module(lambda module, _: seen.append(module))
    layer(1)
    remove()
    layer(1)
    assert seen == [layer]


def test_hook_around():
    seen, layer = [], nn.Tanh()
    layer.register_forward_pre_hook(lambda *_: seen.append("its own"))
    layer.register_forward_hook(lambda *_: seen.append("its own"))
    remove = _torch.autograd.hook_around(
        layer, lambda _, args, kwargs: seen.append(list(kwargs)), lambda *_: seen.append("after")
    )
    layer(input=torch.ones(1))
    with pytest.raises(TypeError):
        layer(None)
    remove()
    layer(torch.ones(1))
    own = "its own"
    assert seen == [["input"], own, own, "after", [], own, "after", own, own]


def test_edit_joint_graphs():
    def edit(graph):
        seen.append(sum(map(_torch.autograd.is_incoming_gradient, graph.nodes)))
        raise KeyError  # saves compiling the rest

    seen, undo = [], _torch.autograd.edit_joint_graphs(edit, lambda: "never cached")
    with contextlib.suppress(Exception):
        torch.compile(lambda x: (x.sin(), x.cos()))(_leaf())
    installed = torch._inductor.config.joint_custom_pre_pass
    undo()
    assert seen == [2]
    assert torch._inductor.config.joint_custom_pre_pass is not installed


test_is_incoming_gradient = test_edit_joint_graphs


def test_recompile_on_hooks():
    layer = nn.Identity()
    run = torch.compile(lambda x: layer(x + 1), backend="eager")
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        run(torch.zeros(()))
        _torch.autograd.recompile_on_hooks()
        run(torch.zeros(()))
        layer.register_forward_hook(lambda _, inputs, output: output + 1)
        assert run(torch.zeros(())) == 2


def test_hide_hooks_from_export():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    undos = [_torch.autograd.hook_every_module(lambda *_: None, slot) for slot in range(2)]
    undos.append(_torch.autograd.hide_hooks_from_export())
    try:
        assert torch.equal(torch.export.export(model, (x,), strict=True).module()(x), model(x))
        assert len(torch.nn.modules.module._global_forward_pre_hooks) == 2
    finally:
        for undo in undos:
            undo()

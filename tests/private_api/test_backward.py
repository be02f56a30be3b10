"""Tests of the functions in qcomm/_torch/autograd.py that follow a backward pass."""

import threading
import weakref

import torch

from qcomm import _torch


def test_thread_value():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(_torch.autograd.thread_value("a test's")))
    _torch.autograd.set_thread_value("a test's", 7)
    x.sum().backward()
    other = threading.Thread(target=lambda: seen.append(_torch.autograd.thread_value("a test's")))
    other.start()
    other.join()
    _torch.autograd.set_thread_value("a test's", None)
    assert seen == [7, None]


def test_set_thread_value():
    for value in (None, 1, 2, None):
        _torch.autograd.set_thread_value("a test's", value)
        assert _torch.autograd.thread_value("a test's") == value
    _torch.autograd.set_thread_value("a test's", value := threading.Event())
    held = weakref.ref(value)
    del value
    assert held() is not None
    _torch.autograd.set_thread_value("a test's", None)
    assert held() is None


def backward_with(hook):
    x = torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: hook(x))
    y.backward()


def test_in_backward():
    seen = [_torch.autograd.in_backward()]
    backward_with(lambda x: seen.append(_torch.autograd.in_backward()))
    assert seen == [False, True]


def test_backward_pass():
    seen = []
    for _ in range(2):
        backward_with(lambda x: seen.append(_torch.autograd.backward_pass()))
    assert _torch.autograd.backward_pass() == -1 < seen[0] < seen[1]


def test_after_backward():
    seen = []
    backward_with(lambda x: _torch.autograd.after_backward(lambda: seen.append(x.grad.item())))
    assert seen == [2]

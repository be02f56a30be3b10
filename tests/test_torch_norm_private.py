"""A test for each name in qcomm/_torch_norm.py. If one fails, torch has changed there."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from qcomm import _torch_norm
from tests.test_torch_private import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch_norm) if f"test_{name}" not in globals()]


def test_is_intercepted():
    seen = []

    def note(x):
        seen.append(_torch_norm.is_intercepted())
        return x + 1

    x = torch.ones(2)
    note(x)
    with torch.profiler.profile():
        note(x)
    with FlopCounterMode(display=False):
        note(x)
    torch.jit.trace(note, x, check_trace=False)
    assert seen == [False, False, True, True]


def test_bare_apply():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    x = torch.ones((), requires_grad=True)
    out = _torch_norm.bare_apply(Scale)(x, 3)
    assert out.grad_fn.name() == "ScaleBackward"
    assert out == torch.autograd.grad(out, x)[0] == 3

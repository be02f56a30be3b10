"""A test for each name in qcomm/_torch/tensors.py. A failure means that torch has changed."""

import ctypes
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.flop_counter import FlopCounterMode

from qcomm import _torch
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.tensors) if f"test_{name}" not in globals()]


def test_under_transform():
    assert not _torch.tensors.under_transform()
    with forward_ad.dual_level():
        assert _torch.tensors.under_transform()
    assert torch.func.vmap(lambda x: x * _torch.tensors.under_transform())(torch.ones(1)) == 1


def test_is_wrapped():
    x, seen = torch.ones(2), []
    assert not _torch.tensors.is_wrapped(x)
    assert not _torch.tensors.is_wrapped(nn.Parameter(x))
    for transform in (torch.func.vmap, torch.func.functionalize):
        transform(lambda y: seen.append(_torch.tensors.is_wrapped(y)) or y)(x)
    with FakeTensorMode():
        seen.append(_torch.tensors.is_wrapped(x))
    seen += map(_torch.tensors.is_wrapped, (x.to("meta"), torch._efficientzerotensor(2)))
    assert seen == [True] * 5


def test_likeness():
    def new():
        return torch.ones(2, 3)

    first = new()
    alive, is_like = weakref.ref(first), _torch.tensors.likeness(first, new())
    del first
    x = new()
    assert alive() is None
    assert is_like(x, new())
    assert is_like(x, torch.ones(3, 3)[1:])
    others = [x, None, x.double(), x.to("meta"), x[:1], x[None], torch.ones(3, 2).t()]
    others += [nn.Parameter(x, False), new().requires_grad_(), x.to_sparse(), x._neg_view()]
    others += [torch._efficientzerotensor(2, 3), torch._to_functional_tensor(x)]
    assert not any(is_like(x, other) for other in others)

    y, seen = new(), []
    torch.func.vmap(lambda row: seen.append(is_like(x, row)) or row)(torch.ones(4, 2, 3))
    torch.jit.trace(lambda z: seen.append(is_like(x, y)) or z, y, check_trace=False)
    assert seen == [False] * 2


def test_version():
    x = torch.ones(2)
    before = _torch.tensors.version(x)
    x.data.zero_()
    assert _torch.tensors.version(x) == before != _torch.tensors.version(x.zero_())


def test_assert_on_device():
    _torch.tensors.assert_on_device(torch.tensor(1), "never shown")
    with pytest.raises(RuntimeError, match="shown"):
        _torch.tensors.assert_on_device(torch.tensor(0), "shown")


def test_wraps_tensors():
    kinds = torch.Tensor, nn.Parameter, AsyncCollectiveTensor
    assert list(map(_torch.tensors.wraps_tensors, kinds)) == [False, False, True]


def test_dense_parts():
    x = torch.ones(2)
    assert (
        _torch.tensors.dense_parts(x)[0]
        is _torch.tensors.dense_parts(AsyncCollectiveTensor(x))[0]
        is x
    )
    assert _torch.tensors.dense_parts(x.to_sparse()) == []
    assert not torch.func.vmap(lambda each: each * len(_torch.tensors.dense_parts(each)))(x).any()


def test_is_profiling():
    assert not _torch.tensors.is_profiling()
    with torch.profiler.profile():
        assert _torch.tensors.is_profiling()


def test_is_watched():
    for watcher in (torch.profiler.profile(), FakeTensorMode(), torch.device("cpu")):
        assert not _torch.tensors.is_watched()
        with watcher:
            assert _torch.tensors.is_watched()


def test_is_intercepted():
    seen = []

    def note(x):
        seen.append(_torch.tensors.is_intercepted())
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
    out = _torch.tensors.bare_apply(Scale)(x, 3)
    assert out.grad_fn.name() == "ScaleBackward"
    assert out == torch.autograd.grad(out, x)[0] == 3


def test_mark_written():
    x = torch.ones(2, requires_grad=True)
    squares = x * x
    with torch.inference_mode():
        unversioned = torch.ones(2)
    _torch.tensors.mark_written((x, unversioned))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()


def test_check_at_run_time():
    @torch.compile(fullgraph=True, backend="eager")
    def even_zeros(length):
        _torch.tensors.check_at_run_time((count := length.item()) % 2 == 0)
        return torch.zeros(count)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert len(even_zeros(torch.tensor(4))) == 4
        with pytest.raises(RuntimeError):
            even_zeros(torch.tensor(5))


def test_copy_each():
    x = torch.zeros(5)
    _torch.tensors.copy_each(
        [x[:2], x[2:2], x[3:]], [torch.ones(2), torch.ones(0), torch.full((2,), 3.0)]
    )
    assert x.tolist() == [1, 1, 0, 3, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernels use Python's threads")
def test_openmp_parallel():
    threads = set()
    callback = ctypes.CFUNCTYPE(None)(lambda: threads.add(threading.get_ident()))
    _torch.tensors.openmp_parallel()(callback, None, 3, 0)
    assert len(threads) == 3


def test_map_tensors():
    one = torch.ones(())
    assert _torch.tensors.map_tensors(torch.neg, (one, {"a": [one, 2]})) == (-1, {"a": [-1, 2]})


def test_has_mode():
    with torch.profiler.profile():
        assert not _torch.tensors.has_mode()
    for mode in (FakeTensorMode(), torch.device("cpu")):
        with mode:
            assert _torch.tensors.has_mode()

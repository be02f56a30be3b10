"""A test for each name in qcomm/_torch.py. If one fails, torch has changed its private API there.

Nothing else of qcomm's runs in them, so the fault lies in the function that the test is named for.
"""

import ast
import ctypes
import inspect
import os
import sys
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from qcomm import _torch

CPU = torch.device("cpu")


def public_names(module):
    names = {
        node.targets[0].id if isinstance(node, ast.Assign) else node.name
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef)
    }
    return {name for name in names if name[0] != "_"}


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch) if f"test_{name}" not in globals()]


def test_under_transform():
    assert not _torch.tensors.under_transform()
    with forward_ad.dual_level():
        assert _torch.tensors.under_transform()
    assert torch.func.vmap(lambda x: x * _torch.tensors.under_transform())(torch.ones(1)) == 1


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


def backward_with(hook):
    x = torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: hook(x))
    y.backward()


def test_version():
    x = torch.ones(2)
    before = _torch.tensors.version(x)
    x.data.zero_()
    assert _torch.tensors.version(x) == before != _torch.tensors.version(x.zero_())


def test_assert_on_device():
    _torch.tensors.assert_on_device(torch.tensor(1), "never shown")
    with pytest.raises(RuntimeError, match="shown"):
        _torch.tensors.assert_on_device(torch.tensor(0), "shown")


def test_in_backward():
    seen = [_torch.autograd.in_backward()]
    backward_with(lambda x: seen.append(_torch.autograd.in_backward()))
    assert seen == [False, True]


def test_backward_pass():
    seen = []
    for _ in range(2):
        backward_with(lambda x: seen.append(_torch.autograd.backward_pass()))
    assert _torch.autograd.backward_pass() == -1 < seen[0] < seen[1]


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


def test_after_backward():
    seen = []
    backward_with(lambda x: _torch.autograd.after_backward(lambda: seen.append(x.grad.item())))
    assert seen == [2]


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


def test_BatchNormBase():
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    assert all(issubclass(kind, _torch.modules.BatchNormBase) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, _torch.modules.BatchNormBase)


def test_uncompiled():
    model = nn.Linear(2, 2)
    assert (
        _torch.modules.uncompiled(torch.compile(model)) is _torch.modules.uncompiled(model) is model
    )


def test_named_parameters():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), torch.compile(nn.Linear(2, 2)))
    names = [name for name, _ in _torch.modules.named_parameters(torch.compile(model))]
    assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_without_wrappers():
    model = torch.compile(nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2, bias=False))))
    ((name, _),) = model.named_parameters()
    assert name != _torch.modules.without_wrappers(name) == "0.weight"


def test_every_child():
    shared = nn.Sequential(nn.ReLU())
    assert _torch.modules.every_child(nn.Sequential(shared, None, shared)) == [
        ("0", shared),
        ("2", shared),
    ]


def test_own_members():
    layer = nn.Linear(1, 1, bias=False)
    members = _torch.modules.own_members([nn.Sequential(layer), layer])
    assert list(map(id, members)) == list(map(id, (layer, layer.weight, None)))


def test_cast_own_tensors():
    module = nn.BatchNorm1d(2)
    module.child, weight = nn.Linear(2, 2), module.weight
    _torch.modules.cast_own_tensors(module, torch.float16)
    assert module.weight is weight
    assert weight.dtype is module.running_var.dtype is torch.float16
    assert module.num_batches_tracked.dtype is torch.int64
    assert module.child.weight.dtype is torch.float32


def test_has_pre_hook():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert [_torch.modules.has_pre_hook(module, hook) for hook in (print, repr)] == [True, False]


def test_map_tensors():
    one = torch.ones(())
    assert _torch.tensors.map_tensors(torch.neg, (one, {"a": [one, 2]})) == (-1, {"a": [-1, 2]})


def test_check_dimensions():
    _torch.modules.check_dimensions(nn.BatchNorm2d(2), torch.ones(1, 2, 3, 4))
    with pytest.raises(ValueError, match="expected 4D input"):
        _torch.modules.check_dimensions(nn.BatchNorm2d(2), torch.ones(1, 2, 3))


def _ddp_takes(rank, world):
    class Excused(nn.SyncBatchNorm):
        pass

    def takes(*kinds):
        try:
            DistributedDataParallel(nn.Sequential(*(kind(2) for kind in kinds)))
        except ValueError:
            return False
        return True

    before = takes(Excused)
    _torch.modules.let_ddp_take_on_cpu(Excused)
    return before, takes(Excused), takes(Excused, nn.SyncBatchNorm)


def test_let_ddp_take_on_cpu(ranks):
    assert ranks(1).run(_ddp_takes) == [(False, True, False)]


def test_premultiplier():
    assert _torch.groups.premultiplier(dist._make_nccl_premul_sum(0.25)) == 0.25
    assert _torch.groups.premultiplier(dist._make_nccl_premul_sum(torch.tensor([0.5]))) == 0.5


def _ranks_in_options(rank, world, level):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = level
    dist.set_debug_level_from_env()
    try:
        return _torch.groups.backend_options(dist.new_group([0, 1]), CPU).global_ranks_in_group
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
        del os.environ["TORCH_DISTRIBUTED_DEBUG"]


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_backend_options(ranks, level):
    assert ranks(2).run(_ranks_in_options, level) == [[0, 1]] * 2


def _timeouts(rank, world):
    group = dist.new_group(timeout=timedelta(seconds=77))
    options = _torch.groups.backend_options(group, CPU)
    before = _torch.groups.timeout_of(options)
    group.set_timeout(timedelta(seconds=33))
    return before.seconds, _torch.groups.timeout_of(options).seconds


def test_timeout_of(ranks):
    assert ranks(2).run(_timeouts) == [(77, 33)] * 2


def _sum_on_new_backend(rank, world, installed):
    parent = dist.group.WORLD
    store = dist.PrefixStore(f"test {installed}", parent.get_group_store())
    group = backend = _torch.groups.gloo_backend(
        _torch.groups.backend_options(parent, CPU), store, rank, [0, 1]
    )
    if installed:
        group = dist.ProcessGroup(store, rank, world)
        _torch.groups.install_backend(group, "gloo", CPU, backend)
    group.allreduce([x := torch.tensor([rank + 1.0])]).wait()
    dist.barrier()
    return x.item(), _torch.groups.timeout_of(backend.options).seconds


def test_gloo_backend(ranks):
    assert ranks(2).run(_sum_on_new_backend, False) == [(3, 120)] * 2


def test_install_backend(ranks):
    assert ranks(2).run(_sum_on_new_backend, True) == [(3, 120)] * 2


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL")
def test_nccl_backend():
    parent = dist.ProcessGroupNCCL.Options()
    parent._timeout, parent.config.max_ctas = timedelta(seconds=77), 5
    if not torch.cuda.is_available():  # the options were still made, and accepted
        with pytest.raises(ValueError, match="no GPUs found"):
            _torch.groups.nccl_backend(parent, dist.HashStore(), 0, [3])
        return
    options = _torch.groups.nccl_backend(parent, dist.HashStore(), 0, [3]).options
    assert (_torch.groups.timeout_of(options).seconds, options.config.max_ctas) == (77, 5)

"""A test for each name in qcomm/_torch.c10d.py. If one fails, torch has changed its private API.

Those that change torch for good run on ranks.
"""

import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.futures import Future

from qcomm import _torch
from tests.test_torch_private import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.c10d) if f"test_{name}" not in globals()]


class Handle(dist.Work):
    def __init__(self, error=None):
        super().__init__()
        self.future, self.error = Future(), error
        self.future.set_exception(error) if error else self.future.set_result([])

    def wait(self, timeout=None):
        raise KeyError("ours")

    def get_future(self):
        return self.future

    def is_success(self):
        return self.error is None


_answers = []  # what the op returns in place of torch's Work, if anything
_seen = []


def _intercepted(rank, world):
    def make_kernel(torchs, below):
        def kernel(keys, *arguments):
            _seen.append((arguments[1], arguments[2]))
            if _answers:
                return arguments[0], _answers.pop()()
            return torchs(keys & below, *arguments)

        return kernel

    if not _seen:
        _torch.c10d.intercept("allreduce_", make_kernel)
    dist.all_reduce(x := torch.tensor([rank + 1.0]), dist.ReduceOp.MAX)
    group, reduction = _seen[-1]
    is_world = _torch.c10d.unbox_group(group) is dist.group.WORLD
    return x.item(), is_world, _torch.c10d.unbox_reduction(reduction)


@pytest.fixture
def intercepted(ranks):
    return ranks(2).run(_intercepted)[0]


def test_intercept(intercepted):
    assert intercepted[0] == 2


def test_unbox_group(intercepted):
    assert intercepted[1]


def test_unbox_reduction(intercepted):
    assert intercepted[2] == dist.ReduceOp.MAX.value


def _boxed(rank, world):
    x, made, latest = torch.ones(1), [], {}

    def new():
        made.append(weakref.ref(work := Handle()))
        frames = [sys._getframe(2)]  # the kernel's caller, which a mock would keep
        with mock.patch.object(_torch.c10d, "caller", frames.pop):
            return _torch.c10d.box_work(work, latest)

    _answers.extend([_torch.c10d.finished_work, new, new])
    assert type(dist.all_reduce(x, async_op=True)) is Handle
    pending = functional.all_reduce(x, "sum", dist.group.WORLD)  # whose Work only C++ holds
    gc.collect()
    with pytest.raises(KeyError, match="ours"):
        pending.wait()
    assert made[0]() is not None
    latest.clear()
    assert made[0]() is None
    return dist.all_reduce(x, async_op=True).is_completed()


def test_box_work(ranks, intercepted):
    assert ranks(2).run(_boxed) == [True, True]


def test_finished_work():
    assert dist.Work.unbox(_torch.c10d.finished_work()).wait()


def test_unbox_work():
    work = Handle()
    assert _torch.c10d.unbox_work(work.boxed()) is work


def test_future_for_cpp():
    assert _torch.c10d.future_for_cpp(work := Handle()) is work.future
    with pytest.raises(RuntimeError, match="ours"):  # and not the KeyError that Python unwraps
        _torch.c10d.future_for_cpp(Handle(KeyError("ours"))).wait()


def test_caller():
    assert _torch.c10d.caller() is sys._getframe()


def test_never_traced():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return inner(x)

    def seen():
        torch._dynamo.reset_code(inner.__code__)
        skipped = torch.compiler.disable(lambda x: outer(x), recursive=False)
        return torch.compile(lambda x: skipped(x), backend="eager")(torch.zeros(())).item()

    _torch.c10d.never_traced(outer)
    assert seen() == 0
    torch._dynamo.reset_code(outer.__code__)
    assert seen() == 1


def _takes_a_turn(rank, world):
    group = dist.new_group()
    before = group._get_sequence_number_for_group()
    if rank == 0:  # alone, so it cannot have sent anything
        assert _torch.c10d.reduce_nothing(group, torch.device("cpu")).wait()
    dist.barrier()
    assert _torch.c10d.group_named(group.group_name) is group
    return group._get_sequence_number_for_group() - before


def test_reduce_nothing(ranks):
    assert ranks(2).run(_takes_a_turn) == [1, 0]


def test_group_named():
    with pytest.raises(RuntimeError, match="no such group"):
        _torch.c10d.group_named("no such group")


def test_keep_in_order():
    calls, library = [], torch.library.Library("qcomm_test", "FRAGMENT")
    library.define("note(Tensor x) -> Tensor")
    library.impl("note", lambda x: calls.append(x) or x.clone(), "CPU")
    library.impl("note", torch.empty_like, "Meta")
    _torch.c10d.keep_in_order(op := torch.ops.qcomm_test.note.default)
    torch.compile(lambda x: (op(x), x + 1)[1], backend="aot_eager", fullgraph=True)(torch.ones(1))
    assert len(calls) == 1


def test_CALLBACK_METHODS():
    for kind, name in _torch.c10d.CALLBACK_METHODS:
        with mock.patch.object(kind, name) as method:
            getattr(Future(), name)(print)
        method.assert_called_once_with(print)


def _functional(rank, world):
    name, x = dist.group.WORLD.group_name, torch.tensor([rank + 1.0, 5])
    options = ["sum"], ["sum", 2], [2], [[1, 1], [1, 1]]
    ops = _torch.c10d.functional_collectives()
    results = [op(x, *each, name) for op, each in zip(ops, options, strict=True)]
    return [_torch.c10d.waited(each).tolist() for each in results]


def test_functional_collectives(ranks):
    assert ranks(2).run(_functional)[0] == [[3, 10], [3], [1, 5, 2, 5], [1, 2]]


test_waited = test_functional_collectives


def test_arguments_of():
    listed = _torch.c10d.arguments_of(_torch.c10d.functional_collectives()[0])
    assert listed == "Tensor input, str reduce_op, str group_name"


def _watched(rank, world):
    """Only NCCL coalesces, and tests/streams has that."""
    methods = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing
    _torch.c10d.watch_coalescing()
    assert (dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing) != methods
    with pytest.raises(RuntimeError, match="oalescing"):
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
    return _torch.c10d.is_coalescing()


def test_watch_coalescing(ranks):
    assert ranks(1).run(_watched) == [False]


def test_is_coalescing():
    assert not _torch.c10d.is_coalescing()

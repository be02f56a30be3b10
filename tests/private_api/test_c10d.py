"""A test for each name in qcomm/_torch/c10d.py. If one fails, torch has changed its private API.

Tests that change torch for the rest of the process run on ranks.
"""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.futures import Future

from qcomm import _torch
from tests.private_api.names import public_names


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
    def make_kernel(original, below):
        def kernel(keys, *arguments):
            _seen.append((arguments[1], arguments[2]))
            if _answers:
                return arguments[0], _answers.pop()()
            return original(keys & below, *arguments)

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
    x, made = torch.ones(1), []

    def new():
        made.append(weakref.ref(work := Handle()))
        return _torch.c10d.box_work(work)

    _answers.extend([_torch.c10d.finished_work, new, new])
    holder = dist.all_reduce(x, async_op=True)
    assert type(holder) is dist.Work
    pending = functional.all_reduce(x, "sum", dist.group.WORLD)  # only C++ holds its Work
    gc.collect()
    for handle in (holder, pending):
        with pytest.raises(KeyError, match="ours"):
            handle.wait()
    del holder
    gc.collect()
    assert made[0]() is None
    return dist.all_reduce(x, async_op=True).is_completed()


def test_box_work(ranks, intercepted):
    assert ranks(2).run(_boxed) == [True, True]


def _own_work(rank, world):
    x, before, handles = torch.ones(1), dict(vars(dist.ProcessGroup)), [Handle(), Handle()]
    _answers.extend(lambda each=each: _torch.c10d.box_work(each) for each in reversed(handles))
    undo = _torch.c10d.return_own_work()
    try:
        assert dist.all_reduce(x, async_op=True) is handles[0]
        method = dist.group.WORLD.allreduce
        assert method([x]) is handles[1]
        torchs = method([x])
        assert type(torchs) is dist.Work
        torchs.wait()

        class Bare(dist.ProcessGroup):
            pass

        with pytest.raises(RuntimeError, match=r"[Bb]ackend"):  # and not a RecursionError
            Bare(0, 1).allreduce([x])
    finally:
        undo()
    assert dict(vars(dist.ProcessGroup)) == before

    with mock.patch.object(dist.ProcessGroup, "allreduce", theirs := lambda *_: "theirs"):
        undo = _torch.c10d.return_own_work()
        assert dist.group.WORLD.allreduce([x]) == "theirs"
        undo()
        assert vars(dist.ProcessGroup)["allreduce"] is theirs


def test_return_own_work(ranks, intercepted):
    ranks(2).run(_own_work)


def test_finished_work():
    assert dist.Work.unbox(_torch.c10d.finished_work()).wait()


def test_unbox_work():
    work = Handle()
    assert _torch.c10d.unbox_work(work.boxed()) is work


def test_future_for_cpp():
    assert _torch.c10d.future_for_cpp(work := Handle()) is work.future
    with pytest.raises(RuntimeError, match="ours"):  # and not the KeyError that Python unwraps
        _torch.c10d.future_for_cpp(Handle(KeyError("ours"))).wait()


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


def test_callback_methods():
    for kind, name in _torch.c10d.callback_methods():
        with mock.patch.object(kind, name) as method:
            getattr(Future(), name)(print)
        method.assert_called_once_with(print)


def _functional(rank, world):
    name, x = dist.group.WORLD.group_name, torch.tensor([rank + 1.0, 5])
    options = ["sum"], ["sum", 2], [2], [[1, 1], [1, 1]]
    ops = _torch.c10d.functional_collectives()
    results = [op(x, *each, name) for op, each in zip(ops, options, strict=True)]
    return [_torch.c10d.wait_op()(each).tolist() for each in results]


def test_functional_collectives(ranks):
    assert ranks(2).run(_functional)[0] == [[3, 10], [3], [1, 5, 2, 5], [1, 2]]


test_wait_op = test_functional_collectives


def test_arguments_of():
    listed = _torch.c10d.arguments_of(_torch.c10d.functional_collectives()[0])
    assert listed == "Tensor input, str reduce_op, str group_name"


def _watched(rank, world):
    before = dict(vars(dist.ProcessGroup))
    undo = _torch.c10d.watch_coalescing()
    assert dict(vars(dist.ProcessGroup)) != before
    with pytest.raises(RuntimeError, match="oalescing"):  # torch's own method has run, on gloo
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
    assert not _torch.c10d.is_coalescing()
    undo()
    assert dict(vars(dist.ProcessGroup)) == before


def test_watch_coalescing(ranks):
    ranks(1).run(_watched)


def _in_blocks(rank, world):
    """Gloo cannot coalesce, so both ends of a block are stubs. tests/streams has NCCL's."""

    def read(group=None):
        seen.append(_torch.c10d.is_coalescing(group))

    def block():
        return dist._coalescing_manager(device=torch.device("cpu"))

    stubs = dict.fromkeys(["_start_coalescing", "_end_coalescing"], lambda *_: mock.Mock())
    seen, other_group = [], dist.new_group()
    with mock.patch.multiple(dist.ProcessGroup, **stubs):
        undo = _torch.c10d.watch_coalescing()
        with block():
            read()
            (thread := threading.Thread(target=read)).start()
            thread.join()
        read()
        with block():  # it ends after the watch does
            undo()
        read()
        with block():  # it begins before the watch does
            undo = _torch.c10d.watch_coalescing()
            read(dist.group.WORLD)
            read(other_group)
        read(dist.group.WORLD)
        undo()
    return seen


def test_is_coalescing(ranks):
    assert ranks(1).run(_in_blocks) == [[True, False, False, False, True, False, False]]


def _closed(rank, world):
    class Subclass(dist.ProcessGroup):
        pass

    seen, groups = [], [dist.new_group() for _ in range(2)]
    with mock.patch.multiple(
        dist.ProcessGroup, **{name: vars(dist.ProcessGroup)[name] for name in ("shutdown", "abort")}
    ):
        _torch.c10d.before_closing(lambda *call: seen.append(call))
        Subclass(0, 1).shutdown()
        dist.destroy_process_group(groups[0])
        groups[1].abort()
    assert seen == [(groups[0], "shutdown"), (groups[1], "abort")]
    dist.destroy_process_group(groups[1])


def test_before_closing(ranks):
    ranks(2).run(_closed)

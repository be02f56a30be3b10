"""The private side of torch's collectives. tests/test_torch_c10d_private.py tests each name here.

`dist.*`, DDP's reducer, the functional collectives and compiled code all end in a `c10d::*` op. Its
group, its reduction and its `Work` are boxed, as script objects.
"""

import functools
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

_Function = TypeVar("_Function", bound=Callable[..., Any])

_C10D: Any = torch._C._distributed_c10d
_METHODS = {
    name
    for name in vars(dist.ProcessGroup)
    if name.lstrip("_").startswith(("all", "reduce_scatter", "recv", "barrier"))
}
_libraries: list[torch.library.Library] = []  # whose kernels last as long as they do


def intercept(name: str, make_kernel: Callable[[Callable[..., Any], Any], Any]) -> None:
    """From now on, `c10d::<name>` runs `make_kernel(torchs, below)(keys, *arguments)`.

    `torchs(keys & below, *arguments)` is torch's own kernel. The dispatch key that this takes
    serves every device, replaces no kernel, and is below tracing.
    """
    key, op = torch._C.DispatchKey.BackendSelect, getattr(torch.ops.c10d, name).default
    below = torch._C._dispatch_keyset_full_after(key)
    kernel = make_kernel(op._handle.redispatch_boxed, below)
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    _libraries[-1].impl(name, never_traced(kernel), key.name, with_keyset=True)


def never_traced(function: _Function, *, callees: bool = True) -> _Function:
    """Keep the compiler from starting in a function or its callees. It may still inline it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def functional_collectives() -> list[Any]:
    """The ops of the functional sums, gather and all-to-all. Each takes its input first."""
    names = "all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor", "all_to_all_single"
    return [getattr(torch.ops._c10d_functional, name).default for name in names]


def arguments_of(op: Any) -> str:
    """As its schema lists them, but with the group by name alone."""
    return str(op._schema).partition("(")[2].rpartition(") ->")[0].replace("Any ", "str ")


# Gives a functional collective's result, once it is ready.
waited = torch.ops._c10d_functional.wait_tensor.default


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return _C10D.ProcessGroup.unbox(boxed)


def unbox_reduction(boxed: Any) -> int:
    """The number of its member of `dist.ReduceOp`."""
    return boxed._get_method("op")()  # in half the time of `boxed.op()`


def unbox_work(boxed: Any) -> dist.Work | None:
    """NCCL has none for a synchronous call."""
    return _C10D.Work.unbox(boxed)


def box_work(work: Any, latest: dict[int, Any]) -> Any:
    """For an op to return. C++ alone would not keep a subclass's methods alive.

    Python code that calls a group's method gets `work` itself, which `latest` holds meanwhile, by
    thread. Any other caller gets a stand-in that owns it, and has its `wait` and `get_future`.
    """
    frame = caller()
    is_pythons = frame and not _METHODS.isdisjoint(frame.f_code.co_names)
    if is_pythons and not _C10D._allow_inflight_collective_as_graph_input():
        latest[threading.get_ident()] = work  # gloo's threads crash on freeing a thread-local one
        return work.boxed()
    _handing_over.work = _Forwarding(work)
    stand_in: Any = dist.ProcessGroup.barrier(_courier(), _C10D.BarrierOptions())
    return stand_in.boxed()


def future_for_cpp(work: Any) -> Future[Any]:
    """C++ sees an error in a future from Python only if a callback raises it."""
    future = work.get_future()
    return future if future.done() and work.is_success() else future.then(Future.value)


@functools.cache
def finished_work() -> Any:
    """A boxed `Work` with nothing to wait for."""
    future: Future[list[torch.Tensor]] = Future()
    future.set_result([])
    return _C10D._create_work_from_future(future).boxed()


def caller() -> FrameType | None:
    """The innermost frame outside qcomm and its dispatch mode. Autograd's threads may have none."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("qcomm.", "torch._ops")):
        frame = frame.f_back
    return frame


class _Forwarding(dist.Work):
    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work = work

    @never_traced
    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._work.wait(timeout)

    def get_future(self) -> Future[Any]:
        return future_for_cpp(self._work)


_handing_over = threading.local()


@functools.cache
def _courier() -> dist.ProcessGroup:
    """torch wraps what a Python process group returns in a `Work` that owns it."""

    class Courier(dist.ProcessGroup):
        def barrier(self, *_: Any, **__: Any) -> Any:
            return vars(_handing_over).pop("work")

    return Courier(0, 1)  # type: ignore[call-arg]


def reduce_nothing(group: dist.ProcessGroup, device: torch.device) -> dist.Work:
    """Start an all-reduce of no values, past the ops. It takes a turn, and sends nothing."""
    backend: Any = group._get_backend(device)
    return backend.allreduce([torch.empty(0, device=device)], _C10D.AllreduceOptions())


def group_named(name: str) -> dist.ProcessGroup:
    return _C10D._resolve_process_group(name)


def keep_in_order(op: Any) -> None:
    """Forbid the compiler to drop or reorder the calls of a custom op."""
    torch.library._register_effectful_op(op, torch._library.effects.EffectType.ORDERED)


CALLBACK_METHODS = (torch._C.Future, "then"), (torch._C.Future, "add_done_callback")


class _Coalescing(threading.local):
    depth = 0


_coalescing = _Coalescing()


def watch_coalescing() -> None:
    """Let `is_coalescing` know. Neither end of such a block is an op."""

    def counting(method: Callable[..., Any], step: int) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            _coalescing.depth = max(_coalescing.depth + step, 0)
            return result

        return call

    kind: Any = dist.ProcessGroup
    kind._start_coalescing = counting(kind._start_coalescing, 1)
    kind._end_coalescing = counting(kind._end_coalescing, -1)


def is_coalescing() -> bool:
    """Whether NCCL is holding this thread's calls back until the end of a block."""
    return _coalescing.depth > 0

"""torch's private API for collectives. tests/private_api/test_c10d.py tests each name here.

`dist.*`, DDP's reducer, the functional collectives and compiled code all end in a `c10d::*` op.
Such an op takes its group and reduction, and returns its `Work`, boxed as script objects.
"""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

_Function = TypeVar("_Function", bound=Callable[..., Any])

_libraries: list[torch.library.Library] = []  # a kernel is unregistered when its library is freed


def _bindings() -> Any:
    return torch._C._distributed_c10d


def intercept(name: str, make_kernel: Callable[[Callable[..., Any], Any], Any]) -> None:
    """Make `c10d::<name>` run `make_kernel(original, below)(keys, *arguments)` from now on.

    `original(keys & below, *arguments)` runs torch's own kernel. The new one is registered for
    BackendSelect, because that key serves every device, has no kernel yet, and is below tracing.
    """
    key, op = torch._C.DispatchKey.BackendSelect, getattr(torch.ops.c10d, name).default
    below = torch._C._dispatch_keyset_full_after(key)
    kernel = make_kernel(op._handle.redispatch_boxed, below)
    _skip_in_dynamo(kernel, callees=True)
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    _libraries[-1].impl(name, kernel, key.name, with_keyset=True)


def never_traced(function: _Function, *, callees: bool = True) -> _Function:
    """Keep Dynamo from starting a graph in a function or its callees. It may still inline them.

    As a decorator this runs at import, so it ignores a change in torch's API. `intercept` raises
    the error instead, when the first region or profile is entered.
    """
    with contextlib.suppress(AttributeError):
        _skip_in_dynamo(function, callees)
    return function


def _skip_in_dynamo(function: Callable[..., Any], callees: bool) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


def keep_in_order(op: Any) -> None:
    """Forbid the compiler to drop or reorder the calls of a custom op.

    Ops are defined at import, so a change in torch's API gives a warning here, and not an error.
    """
    try:
        torch.library._register_effectful_op(op, torch._library.effects.EffectType.ORDERED)
    except AttributeError as error:
        warnings.warn(
            f"torch {torch.__version__} may drop or reorder {op} in compiled code ({error}); "
            "call it in eager mode",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.cache
def functional_collectives() -> tuple[Any, ...]:
    """The functional all-reduce, reduce-scatter, all-gather and all-to-all ops.

    Each takes its input as its first argument.
    """
    names = "all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor", "all_to_all_single"
    return tuple(getattr(torch.ops._c10d_functional, name).default for name in names)


def wait_op() -> Any:
    """The op that waits for the result of a functional collective, and returns it."""
    return torch.ops._c10d_functional.wait_tensor.default


def arguments_of(op: Any) -> str:
    """The argument list in a functional collective's schema, with the group typed as its name."""
    return str(op._schema).partition("(")[2].rpartition(") ->")[0].replace("Any ", "str ")


def group_named(name: str) -> dist.ProcessGroup:
    return _bindings()._resolve_process_group(name)


def reduce_nothing(group: dist.ProcessGroup, device: torch.device) -> dist.Work:
    """Start an empty all-reduce directly on the group's backend, bypassing the ops.

    It sends nothing, but takes a place in the group's sequence of calls.
    """
    backend: Any = group._get_backend(device)
    return backend.allreduce([torch.empty(0, device=device)], _bindings().AllreduceOptions())


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return _bindings().ProcessGroup.unbox(boxed)


def unbox_reduction(boxed: Any) -> int:
    """The `value` of the `dist.ReduceOp` member that a boxed reduction stands for."""
    return boxed._get_method("op")()  # twice as fast as `boxed.op()`


def unbox_work(boxed: Any) -> dist.Work | None:
    """Return None for a synchronous call on NCCL, which has no `Work`."""
    return _bindings().Work.unbox(boxed)


@functools.cache
def finished_work() -> Any:
    """A boxed `Work` with nothing to wait for."""
    future: Future[list[torch.Tensor]] = Future()
    future.set_result([])
    return _bindings()._create_work_from_future(future).boxed()


def future_for_cpp(work: Any) -> Future[Any]:
    """The future of a Python `Work`, in a form whose error C++ can see.

    C++ takes an error that Python has set on a future for its value, unless a callback raises it.
    """
    future = work.get_future()
    return future if future.done() and work.is_success() else future.then(Future.value)


def box_work(work: Any) -> Any:
    """Box an instance of a Python subclass of `Work`, for an op to return.

    C++ does not keep the Python object alive, and once that is freed, `wait()` hangs. So the op
    returns torch's holder, which owns the object. The holder forwards only `wait` and `get_future`,
    so `return_own_work` gives a caller in Python `work` itself.
    """
    if _thread.returned is not None:
        _thread.returned.append(work)
    _thread.to_hold = _WorkForCpp(work)
    holder: Any = dist.ProcessGroup.barrier(_holding_group(), _bindings().BarrierOptions())
    return holder.boxed()


def return_own_work() -> Callable[[], None]:
    """Make `ProcessGroup`'s collectives return what `box_work` was given. Return the undo."""
    stored = vars(dist.ProcessGroup)  # read anew each time, since others may patch it too
    originals = {name: stored[name] for name in _collective_names()}
    for name, original in originals.items():
        if hasattr(original, "__get__"):
            setattr(dist.ProcessGroup, name, _GroupMethod(original, _call))

    def undo() -> None:
        for name, original in originals.items():
            setattr(dist.ProcessGroup, name, original)

    return undo


@functools.cache
def before_closing(callback: Callable[[dist.ProcessGroup, str], None]) -> None:
    """From now on, call `callback(group, name)` before any group's `shutdown` or `abort`.

    `destroy_process_group` and torch's abort end in those methods, which have no hooks.
    """

    def close(name: str, method: Any) -> None:
        callback(method.__self__, name)
        method()

    for name in ("shutdown", "abort"):
        wrapper = _GroupMethod(vars(dist.ProcessGroup)[name], functools.partial(close, name))
        setattr(dist.ProcessGroup, name, wrapper)


class _Thread(threading.local):
    returned: list[Any] | None = None  # set while Python is calling a collective method
    to_hold: Any = None


_thread = _Thread()


class _GroupMethod:
    """Makes a method of `ProcessGroup` run `around(method, *arguments)`, except on subclasses.

    On a subclass, C++ would take the wrapper for an override, and the two would call each other.
    """

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self._original, self._around = original, around

    @never_traced
    def __get__(self, group: Any, kind: type | None = None) -> Any:
        method = self._original.__get__(group, kind)
        is_plain = type(group) is dist.ProcessGroup
        return functools.partial(self._around, method) if is_plain else method


@never_traced
def _call(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    outer, returned = _thread.returned, list[Any]()
    _thread.returned = returned
    try:
        result = method(*arguments, **options)
    finally:
        _thread.returned = outer
    return returned[0] if returned else result


@functools.cache
def _collective_names() -> list[str]:
    starts = "all", "reduce_scatter", "broadcast", "gather", "scatter"
    return [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(starts)]


class _WorkForCpp(dist.Work):
    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work = work

    @never_traced
    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._work.wait(timeout)

    def get_future(self) -> Future[Any]:
        return future_for_cpp(self._work)


@functools.cache
def _holding_group() -> dist.ProcessGroup:
    """A group whose barrier returns `_thread.to_hold`.

    torch makes a holder only around a `Work` that a process group written in Python returns.
    """

    class Group(dist.ProcessGroup):
        def barrier(self, *_: Any, **__: Any) -> Any:
            work, _thread.to_hold = _thread.to_hold, None
            return work

    return Group(0, 1)  # type: ignore[call-arg]


def callback_methods() -> list[tuple[type, str]]:
    """The class and name of each method that adds a callback to a future."""
    return [(torch._C.Future, "then"), (torch._C.Future, "add_done_callback")]


_open_blocks: collections.Counter[int] = collections.Counter()  # coalescing blocks, by thread


def watch_coalescing() -> Callable[[], None]:
    """Count coalescing blocks for `is_coalescing`, and return a function that stops counting.

    Neither end of a block is an op, so this wraps two methods of `ProcessGroup`.
    """
    kind: Any = dist.ProcessGroup
    start, end = vars(kind)["_start_coalescing"], vars(kind)["_end_coalescing"]
    kind._start_coalescing, kind._end_coalescing = _counting(start, 1), _counting(end, -1)

    def undo() -> None:
        kind._start_coalescing, kind._end_coalescing = start, end
        _open_blocks.clear()

    return undo


def _counting(method: Callable[..., Any], step: int) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        result, thread = method(*arguments, **options), threading.get_ident()
        _open_blocks[thread] = max(_open_blocks[thread] + step, 0)
        return result

    return call


def is_coalescing(group: dist.ProcessGroup | None = None) -> bool:
    """Whether NCCL may hold this thread's calls back until the end of a coalescing block.

    A block that began before `watch_coalescing` is found only if it is torch.distributed's block
    for `group`.
    """
    is_counted = _open_blocks[threading.get_ident()] > 0
    return is_counted or group in dist.distributed_c10d._world.pg_coalesce_state

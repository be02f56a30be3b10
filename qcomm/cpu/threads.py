"""Share a kernel's work among as many threads as torch uses.

Kernels release the GIL. They run on torch's own OpenMP threads where they can, because those spin
for a while after each torch operation and would starve any other threads. The fallback is a pool of
Python threads, since Numba's `parallel=True` would load a second threading runtime.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from qcomm import _torch
from qcomm.cpu import jit
from qcomm.cpu.simd.flow import Pointer, call, when
from qcomm.cpu.simd.vector import I64, Vector

_VALUES_PER_THREAD = 1 << 19  # waking a thread costs about as much as converting this many
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat

_Callback = ctypes.CFUNCTYPE(None)


def run(task: Callable[[int, int], None], items: int, values: int) -> None:
    """Cover `range(items)` with calls to `task(start, stop)`, which touch `values` in all."""
    parts = values // _VALUES_PER_THREAD
    if parts > 1:
        parts = min(parts, items, torch.get_num_threads())
    if parts <= 1:
        task(0, items)
        return

    spans = iter([(items * part // parts, items * (part + 1) // parts) for part in range(parts)])
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for span in spans:
                task(*span)
        except BaseException as error:  # even on Ctrl-C, no thread may outlive its buffers
            errors.append(error)

    _team(os.getpid())(work, parts)
    if errors:
        raise errors[0]
    for span in spans:  # spans left by a thread that was interrupted as it began
        task(*span)


@functools.lru_cache(maxsize=1)
def _team(process: int) -> Callable[[Callable[[], None], int], None]:
    """Return `f(work, threads)`, cached by process id since threads do not survive a fork."""
    with contextlib.suppress(OSError, AttributeError):  # not Linux, or a torch without OpenMP
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:  # OpenMP would wait for the parent's threads
            parallel = _torch.tensors.openmp_parallel()
            parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            parallel.restype = None
            return functools.partial(_on_openmp, parallel, jit.callback("admit", _admit))
    return functools.partial(_on_pool, ThreadPoolExecutor(os.cpu_count(), "qcomm"))


def _on_openmp(parallel: Any, admit: int, work: Callable[[], None], count: int) -> None:
    # OpenMP destroys threads that a smaller team leaves out, so start all and let `count` work.
    callback = _Callback(work)
    # The ticket holds the number of places left, which `_admit` decrements, and the callback.
    ticket = (ctypes.c_int64 * 2)(count, ctypes.cast(callback, ctypes.c_void_p).value or 0)
    parallel(admit, ticket, torch.get_num_threads(), 0)


def _admit(address: Vector) -> None:
    ticket = Pointer(address, I64)
    with when(ticket.fetch_add(-1) > 0):
        call(ticket.load(1))


def _on_pool(pool: ThreadPoolExecutor, work: Callable[[], None], count: int) -> None:
    futures = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            for _ in range(count - 1):
                futures.append(pool.submit(work))
        work()
    finally:
        wait(futures)

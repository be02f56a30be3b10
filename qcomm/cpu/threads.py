"""Share a kernel's work among as many threads as torch uses.

Numba's `parallel=True` would bring a second threading runtime into torch's process, so kernels
release the GIL and run on plain Python threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

_VALUES_PER_THREAD = 1 << 19  # waking a thread costs about as much as converting this many


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="qcomm")  # starts them on demand


_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # a child has none of its parent's threads


def run(task: Callable[[int, int], None], items: int, values: int) -> None:
    """Cover `range(items)` with calls to `task(start, stop)`, which touch `values` in all."""
    parts = values // _VALUES_PER_THREAD
    if parts > 1:
        parts = min(parts, items, torch.get_num_threads())
    if parts <= 1:
        task(0, items)
        return
    futures: list[Future[None]] = []
    try:
        for part in range(1, parts):
            span = (items * part // parts, items * (part + 1) // parts)
            try:
                futures.append(_pool.submit(task, *span))
            except RuntimeError:  # the interpreter is shutting down
                task(*span)
        task(0, items // parts)
        for future in futures:
            future.result()
    except BaseException:
        wait(futures)  # even on Ctrl-C, no thread may outlive the buffers that it writes
        raise

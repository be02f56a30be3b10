"""Real gloo processes for tests. They stay up between tests, since starting one takes seconds.

def _total(rank, world, value):         # at module level, so that the ranks can import it
    x = torch.tensor([value])
    dist.all_reduce(x)
    return x

def test_total(ranks):
    assert ranks(3).run(_total, 1.0) == [3, 3, 3]
"""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
import warnings

import torch
import torch.distributed as dist

from qcomm.collectives import private_groups

DEAD = "this rank died"

# Ranks are forked from a clean server that has already imported torch.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "numba", "qcomm"])


def _register_native():
    """Gloo under another name, so that qcomm drives it as it does NCCL: with the back end's own
    collectives, on the caller's thread, in payloads of 16 bytes."""
    dist.Backend.register_backend("native", dist.ProcessGroupGloo, devices=["cpu"])
    private_groups.BUILDERS["native"] = private_groups.BUILDERS["gloo"]


def _serve(rank, world, store, timeout, pipe, node, backend):
    os.environ["QCOMM_NODE"] = node
    if backend == "native":
        _register_native()
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "qcomm cannot load")
    dist.init_process_group(
        backend,
        init_method=f"file://{store}",
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=timeout),
    )
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = pickle.loads(message)
            torch.manual_seed(rank)
            reply = pickle.dumps((True, function(rank, world, *args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """Processes that share a default process group.

    `layout` is their number, all on one node, or a letter for each one's node, as in "aabb".
    """

    def __init__(self, layout, backend="gloo", timeout=120):
        nodes = layout if isinstance(layout, str) else "a" * layout
        world = len(nodes)
        self.usable = True
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            args = (
                rank,
                world,
                f"{self._folder.name}/store",
                timeout,
                theirs,
                nodes[rank],
                backend,
            )
            process = _context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, *args, timeout=240, may_die=False):
        """The result of `function(rank, world, *args)` on each rank. A hang fails the test."""
        self.usable = False
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        waiting, results = list(self._pipes), {}
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                raise AssertionError(f"ranks {[self._pipes.index(p) for p in waiting]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    passed, results[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    passed, results[pipe] = may_die, DEAD
                if not passed:
                    raise AssertionError(f"rank {self._pipes.index(pipe)}: {results[pipe]}")
        self.usable = not may_die
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()

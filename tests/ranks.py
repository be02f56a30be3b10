"""Real processes for tests. They stay up between tests, since starting one takes time.

def _total(rank, world, value):         # at module level, so that the ranks can import it
    x = torch.tensor([value], device=device())
    dist.all_reduce(x)
    return x

def test_total(ranks):
    assert ranks(3).run(_total, 1.0) == [3, 3, 3]

Ranks use gloo and the CPU, but those of an `on_device` test use any GPUs, and share them if there
are too few. There, tensors among the arguments arrive on the rank's GPU, and all come back on the
CPU. A call fails if it gives a qcomm kernel a CPU tensor, or puts nothing on the GPU.
"""

import contextlib
import datetime
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import qcomm
import tests.properties  # noqa: F401
from qcomm.cli import launch
from qcomm.comm import private_groups

DEAD = "this rank died"
HAS_GPU = torch.cuda.is_available()
_ROOM = 2**30  # bytes of a GPU for one rank: its context, NCCL's buffers and a test's tensors

# Ranks are forked from a clean server. They could not use CUDA if an import there had started it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"] if HAS_GPU else ["torch", "tests.preloaded"])

_device = torch.device("cpu")


def device():
    """Where this rank's tensors belong. Outside the ranks, the CPU."""
    return _device


@contextlib.contextmanager
def checking_every_call():
    """On the CPU qcomm always checks that ranks agree, but on a GPU only if it is asked to."""
    with mock.patch.dict(os.environ, {} if _device.type == "cpu" else {"QCOMM_CHECK": "1"}):
        yield


def _register_native():
    """Gloo under another name, so that qcomm drives it as it does NCCL: with the back end's own
    collectives, on the caller's thread, in payloads of 16 bytes."""
    dist.Backend.register_backend("native", dist.ProcessGroupGloo, devices=["cpu"])
    private_groups.BUILDERS["native"] = private_groups.BUILDERS["gloo"]


def _place(world, backend, on_gpu):
    if not on_gpu:
        return launch.Placement(backend or "gloo", ["cpu"] * world)
    placement = launch.place(world, "cuda")
    return placement._replace(backend="gloo") if backend == "gloo" else placement


class _ThroughTheCpu(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _dumps(value):
    _ThroughTheCpu(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _moved(value):
    if type(value) in (list, tuple):
        return type(value)(map(_moved, value))
    if type(value) is dict:
        return {key: _moved(each) for key, each in value.items()}
    return value.to(_device) if isinstance(value, torch.Tensor) else value


def _on_the_gpu(function, *args):
    def allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    before = allocations()
    with qcomm.use_backend("triton"):  # which refuses CPU tensors
        result = function(*_moved(args))
    torch.cuda.synchronize()
    return result, allocations() > before


def _serve(rank, placement, store, timeout, pipe, node):
    global _device
    world = len(placement.devices)
    os.environ["QCOMM_NODE"] = node
    if placement.devices[rank] != "cpu":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # some containers turn TF32 on
        os.environ.pop("TRITON_INTERPRET", None)
    if placement.backend == "native":
        _register_native()
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "qcomm cannot load")
    _device = launch.join(
        placement,
        rank,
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
            if _device.type == "cpu":
                outcome = function(rank, world, *args), True
            else:
                outcome = _on_the_gpu(function, rank, world, *args)
            reply = _dumps((True, *outcome))
        except BaseException:
            reply = _dumps((False, traceback.format_exc(), False))
        pipe.send_bytes(reply)


class Ranks:
    """Processes that share a default process group.

    `layout` is their number, all on one node, or a letter for each one's node, as in "aabb".

    | `backend` | On the CPU                      | On a GPU                  |
    | None      | gloo                            | NCCL if it can, else gloo |
    | "gloo"    | gloo                            | gloo                      |
    | "native"  | gloo, driven as if it were NCCL | NCCL if it can, else gloo |
    """

    def __init__(self, layout, backend=None, timeout=120, on_gpu=False):
        nodes = _nodes(layout)
        self.placement, self.usable = _place(len(nodes), backend, on_gpu), True
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank, node in enumerate(nodes):
            ours, theirs = _context.Pipe()
            args = (rank, self.placement, f"{self._folder.name}/store", timeout, theirs, node)
            process = _context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, *args, timeout=240, may_die=False):
        """The result of `function(rank, world, *args)` on each rank. A hang fails the test."""
        self.usable = False
        for pipe in self._pipes:
            pipe.send_bytes(_dumps((function, args)))
        waiting, results = list(self._pipes), {}
        used_device = False
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                raise AssertionError(f"ranks {[self._pipes.index(p) for p in waiting]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    passed, results[pipe], used = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    passed, results[pipe], used = may_die, DEAD, True
                if not passed:
                    raise AssertionError(f"rank {self._pipes.index(pipe)}: {results[pipe]}")
                used_device |= used
        self.usable = not may_die
        if not used_device:
            raise AssertionError(f"{function.__name__} put nothing on the GPU; see `device()`")
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()


class Pools:
    """Gives `Ranks`, and keeps them for the next test. A failure replaces them."""

    def __init__(self):
        self.on_gpu = False  # for the test that is running
        self._pools = {}

    def __call__(self, layout, backend=None):
        if backend == ("native" if self.on_gpu else "gloo"):
            backend = None
        key = (_nodes(layout), backend, self.on_gpu)
        for failed in [each for each, pool in self._pools.items() if not pool.usable]:
            self._pools.pop(failed).close()
        if key not in self._pools:
            if self.on_gpu:
                self._make_room(len(key[0]) * _ROOM)
            self._pools[key] = Ranks(layout, backend, on_gpu=self.on_gpu)
        return self._pools[key]

    def close(self):
        for pool in self._pools.values():
            pool.close()

    def _make_room(self, nbytes):
        """End the oldest ranks until the first GPU, which all pools use, has so much free."""
        for key in [key for key in self._pools if key[-1]]:
            if torch.cuda.mem_get_info(0)[0] < nbytes:
                self._pools.pop(key).close()


def _nodes(layout):
    return layout if isinstance(layout, str) else "a" * layout

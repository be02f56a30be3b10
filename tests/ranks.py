"""Ranks for tests, on `qcomm.cli.pool`. They stay up between the tests of a file.

Each file gets new ranks, so that what its tests leave behind cannot reach another file's.

    def _total(rank, world, value):         # at module level, so that the ranks can import it
        x = torch.tensor([value], device=device())
        dist.all_reduce(x)
        return x

    def test_total(ranks):
        assert ranks(3).run(_total, 1.0) == [3, 3, 3]

Ranks use gloo and the CPU. Those of an `on_device` test use any GPUs, and share them if there are
too few. On a GPU, tensor arguments arrive on the rank's device and results come back on the CPU,
and a call fails if it gives a qcomm kernel a CPU tensor or allocates nothing on the GPU.
"""

import contextlib
import datetime
import functools
import io
import multiprocessing
import os
import pickle
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import qcomm
import tests.properties  # noqa: F401
from qcomm.cli import launch
from qcomm.cli.pool import Pool, RanksFailed
from qcomm.comm import private_groups

DEAD = "this rank died"
HAS_GPU = torch.cuda.is_available()
_GPU_BYTES_PER_RANK = 2**30  # for its CUDA context, NCCL's buffers and a test's tensors
_GROUP_TIMEOUT = datetime.timedelta(seconds=120)

# Ranks are forked from a clean server. They could not use CUDA if an import there had started it.
multiprocessing.set_forkserver_preload(["torch"] if HAS_GPU else ["torch", "tests.preloaded"])

_device = torch.device("cpu")


def device():
    """Return the device for this rank's tensors. Outside a rank, that is the CPU."""
    return _device


@contextlib.contextmanager
def checking_every_call():
    """On the CPU qcomm always checks that ranks agree, but on a GPU only if it is asked to."""
    with mock.patch.dict(os.environ, {} if _device.type == "cpu" else {"QCOMM_CHECK": "1"}):
        yield


class Ranks:
    """Processes that share a default process group. After a failure, new ones replace them.

    `layout` is their number, all on one node, or a letter for each one's node, as in "aabb".

    | `backend` | On the CPU                      | On a GPU                  |
    | None      | gloo                            | NCCL if it can, else gloo |
    | "gloo"    | gloo                            | gloo                      |
    | "native"  | gloo, driven as if it were NCCL | NCCL if it can, else gloo |
    """

    def __init__(self, layout, backend=None, on_gpu=False):
        nodes = _nodes(layout)
        self.placement = _place(len(nodes), backend, on_gpu)
        self.pool = Pool(self.placement, functools.partial(_join, nodes), "forkserver")

    def run(self, function, *args, timeout=240, may_die=False):
        """Return each rank's `function(rank, world, *args)`, or `DEAD` for one that may die."""
        call = functools.partial(_call, _dumps((function, args)))
        try:
            replies = self.pool.run(call, timeout, may_die=may_die)
        except RanksFailed as error:
            raise AssertionError(error) from None
        results, used_device = zip(
            *((DEAD, True) if reply is None else pickle.loads(reply) for reply in replies),
            strict=True,
        )
        assert any(used_device), f"{function.__name__} put nothing on the GPU; see `device()`"
        return list(results)

    def close(self):
        """End the processes. The next `run` starts new ones."""
        self.pool.kill()


class Pools:
    """The `ranks` fixture: call it to get `Ranks`, which are kept for the next test."""

    def __init__(self):
        self.on_gpu = False  # whether the running test's ranks belong on a GPU
        self._ranks = {}

    def __call__(self, layout, backend=None):
        if backend == ("native" if self.on_gpu else "gloo"):
            backend = None
        key = (_nodes(layout), backend, self.on_gpu)
        if key not in self._ranks:
            self._ranks[key] = Ranks(*key)
        if self.on_gpu and not self._ranks[key].pool.is_running:
            self._make_room(len(key[0]) * _GPU_BYTES_PER_RANK)
        return self._ranks[key]

    def close(self):
        for ranks in self._ranks.values():
            ranks.close()

    def _make_room(self, nbytes):
        """End the oldest ranks until the first GPU, which all pools use, has `nbytes` free."""
        for (_, _, on_gpu), ranks in self._ranks.items():
            if on_gpu and torch.cuda.mem_get_info(0)[0] < nbytes:
                ranks.close()


def _nodes(layout):
    return layout if isinstance(layout, str) else "a" * layout


def _place(world, backend, on_gpu):
    if not on_gpu:
        return launch.Placement(backend or "gloo", ["cpu"] * world)
    placement = launch.place(world, "cuda")
    return placement._replace(backend="gloo") if backend == "gloo" else placement


# The functions below run in the ranks.


def _join(nodes, placement, rank, store):
    global _device
    os.environ["QCOMM_NODE"] = nodes[rank]
    if placement.devices[rank] != "cpu":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # some containers turn TF32 on
        os.environ.pop("TRITON_INTERPRET", None)
    if placement.backend == "native":
        _register_native()
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "qcomm cannot load")
    _device = launch.join(
        placement, rank, init_method=store, rank=rank, world_size=len(nodes), timeout=_GROUP_TIMEOUT
    )
    return _device


def _register_native():
    """Register gloo under another name, so that qcomm drives it as it does NCCL: with the
    backend's own collectives, on the caller's thread, in payloads of 16 bytes."""
    dist.Backend.register_backend("native", dist.ProcessGroupGloo, devices=["cpu"])
    private_groups.BUILDERS["native"] = private_groups.BUILDERS["gloo"]


def _call(message, device):
    """Run a pickled (function, args), and return a pickled (result, whether it used `device`)."""
    rank, world = dist.get_rank(), dist.get_world_size()
    try:
        function, args = pickle.loads(message)
        torch.manual_seed(rank)
        if device.type == "cpu":
            return _dumps((function(rank, world, *args), True))
        return _dumps(_on_the_gpu(function, rank, world, *args))
    except BaseException:  # pytest's failures do not derive from Exception
        raise RuntimeError(traceback.format_exc()) from None


def _on_the_gpu(function, *args):
    def allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    before = allocations()
    with qcomm.use_backend("triton"):  # this backend refuses CPU tensors
        result = function(*_moved(args))
    torch.cuda.synchronize()
    return result, allocations() > before


def _moved(value):
    if type(value) in (list, tuple):
        return type(value)(map(_moved, value))
    if type(value) is dict:
        return {key: _moved(each) for key, each in value.items()}
    return value.to(_device) if isinstance(value, torch.Tensor) else value


class _ThroughTheCpu(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _dumps(value):
    """Pickle by value, where a pipe's own pickler would put tensors in shared memory."""
    _ThroughTheCpu(file := io.BytesIO()).dump(value)
    return file.getvalue()

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import qcomm
import tests.properties
from devtools.gpu_compiler import Compiler
from qcomm.cli.launch import use_loopback
from tests.programs import QUICK_START, freeze_imports
from tests.ranks import HAS_GPU, Pools

TESTS = Path(__file__).parent

# The folders in which a test that has ranks is `on_device`, unless it is marked `on_cpu`.
ON_DEVICE = [TESTS / name for name in ("collectives", "integrations", "interception")]

# These hold the slowest files. They run first, so that parallel workers end together.
SLOW = [TESTS / name for name in ("cli", "cpu", "norm", "ptx", "test_docs.py", "triton_backend")]

use_loopback()

# Gloo's thread spins for a lock, so with few cores it must not preempt the thread that holds it.
# Under SCHED_BATCH a waking thread preempts no other. Threads and processes inherit the policy.
with contextlib.suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# These three reach the processes that this one starts, pytest-xdist's workers included.
# Idle OpenMP threads would spin, on cores that other workers and ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Without huge pages, page faults take two thirds of the time that ref spends on large tensors.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
# The folder's sitecustomize.py puts off garbage collection.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(QUICK_START)])
)

# Triton reads this when a kernel is defined, so it must be set before the backend loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    with contextlib.suppress(ImportError):
        import tests.interpreter  # noqa: F401

# Keep Inductor from starting helper processes, each of which would import torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


class Backend(NamedTuple):
    name: str
    device: str


def _use(name):
    on_gpu = name == "triton" and torch.cuda.is_available()
    with qcomm.use_backend(name):
        yield Backend(name, "cuda" if on_gpu else "cpu")


@pytest.fixture(params=["ref", "cpu", "triton"])
def backend(request):
    """Run the test on each backend. Put its tensors on `backend.device`."""
    yield from _use(request.param)


@pytest.fixture(params=["cpu", "triton"])
def compiled_backend(request):
    """Run the test on each backend but ref, which the test compares with."""
    yield from _use(request.param)


@pytest.fixture(scope="session")
def compiler():
    """A process in which Triton compiles kernels for a GPU; see devtools/gpu_compiler.py."""
    with Compiler() as process:
        process.call(torch.set_num_threads, 1)
        yield process


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skip as a failure")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("fail_on_skip"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path not in SLOW and item.path.parent not in SLOW)
    for item in items:
        has_ranks = item.path.parent in ON_DEVICE and "ranks" in item.fixturenames
        if has_ranks and not item.get_closest_marker("on_cpu"):
            item.add_marker("on_device")


def pytest_collection_finish():
    freeze_imports()


@pytest.fixture(scope="module")
def ranks():
    """`ranks(n)` gives n processes, and `ranks("aabb")` two nodes of two; see tests/ranks.py."""
    with contextlib.closing(Pools()) as pools:
        yield pools


@pytest.fixture(autouse=True)
def _place_ranks(request):
    if "ranks" in request.fixturenames:
        on_device = request.node.get_closest_marker("on_device") is not None
        request.getfixturevalue("ranks").on_gpu = on_device and HAS_GPU

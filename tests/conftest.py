import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import qcomm
import tests.properties
from qcomm.cli.launch import use_loopback
from tests.ranks import HAS_GPU, Pools

# The folders in which a test that has ranks is `on_device`, unless it is marked `on_cpu`.
ON_DEVICE = [
    Path(__file__).parent / name for name in ("collectives", "integrations", "interception")
]

use_loopback()

# Gloo's thread spins for a lock, so with few cores it must not displace the thread that holds it.
# Threads and processes inherit this policy, under which one that wakes waits its turn.
with contextlib.suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Triton reads this when a kernel is defined, so it must be set before the back end loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    with contextlib.suppress(ImportError):
        import tests.interpreter  # noqa: F401

# Otherwise each process that uses Inductor starts several more, and each of those imports torch.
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
    """Run the test on each back end. Put its tensors on `backend.device`."""
    yield from _use(request.param)


@pytest.fixture(params=["cpu", "triton"])
def compiled_backend(request):
    """Likewise, for tests that compare with ref."""
    yield from _use(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    # The files beside this one are short, so with them last, parallel workers end together.
    items.sort(key=lambda item: item.path.parent == Path(__file__).parent)
    for item in items:
        has_ranks = item.path.parent in ON_DEVICE and "ranks" in item.fixturenames
        if has_ranks and not item.get_closest_marker("on_cpu"):
            item.add_marker("on_device")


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

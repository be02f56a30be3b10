import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import qcomm
from qcomm.harness.launch import use_loopback
from tests.ranks import Ranks

use_loopback()

# Triton reads this when a kernel is defined, so it must be set before the back end loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # `make gpu-report` runs without it, and skips the property tests
    sys.modules["hypothesis"] = absent = mock.MagicMock()
    absent.given.return_value = pytest.mark.skip(reason="needs hypothesis")
    absent.settings.return_value = absent.example.return_value = lambda test: test
    HealthCheck, settings = absent.HealthCheck, absent.settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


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


@pytest.fixture(scope="module")
def ranks():
    """`ranks(n)` gives n gloo processes, and `ranks("aabb")` two nodes of two; see tests/ranks.py.

    A failure replaces them.
    """
    pools = {}

    def get(layout, backend="gloo"):
        key = (layout, backend)
        if key in pools and not pools[key].usable:
            pools.pop(key).close()
        if key not in pools:
            pools[key] = Ranks(layout, backend)
        return pools[key]

    yield get
    for pool in pools.values():
        pool.close()

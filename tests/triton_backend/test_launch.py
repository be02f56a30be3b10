"""Loading and launching, with stand-ins for the GPU."""

from unittest import mock

import pytest
import torch
import triton

import qcomm.triton
from qcomm.triton import runtime


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(qcomm.triton, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "INTERPRETED", False)


@pytest.mark.usefixtures("compiled")
def test_without_a_gpu_the_backend_loads_and_refuses_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert qcomm.triton.device_types() == ("cuda",)


@pytest.mark.usefixtures("compiled")
def test_a_gpu_that_triton_cannot_drive_fails_the_load(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    failure = mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(type(triton.runtime.driver), "active", failure)
    with pytest.raises(RuntimeError, match="C compiler"):
        qcomm.triton.device_types()


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("index", [0, 1])
def test_a_kernel_starts_on_its_tensors_device(monkeypatch, index):
    current = [0]
    guard = mock.MagicMock(side_effect=lambda device: current.append(device) or mock.DEFAULT)
    guard.return_value.__exit__.side_effect = lambda *exception: current.pop() and None
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", guard)
    seen = []
    kernel = mock.Mock(run=lambda *args, **options: seen.append(current[-1]))
    runtime._run(kernel, (1,), index, (), {})
    assert (seen, current) == ([index], [0])

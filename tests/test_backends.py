"""Choosing a backend, and what happens around loading one."""

import logging
import threading

import pytest
import torch

import qcomm
from tests.programs import python


@pytest.fixture
def used(monkeypatch, caplog):
    """Encodes something, and gives the line that was logged for it."""
    monkeypatch.setenv("QCOMM_LOG", "1")
    monkeypatch.delenv("QCOMM_BACKEND", raising=False)

    def encode(x=None):
        with caplog.at_level(logging.INFO):
            qcomm.encode(torch.ones(2, 32) if x is None else x, "mx4")
        return caplog.messages[-1]

    return encode


def test_the_log_names_op_backend_dtype_shape_and_layout(used):
    assert used(torch.ones(2, 32).bfloat16().t()) == (
        "qcomm encode mx4: backend=cpu dtype=bfloat16 shape=(32, 2) layout=strided device=cpu"
    )


def test_use_backend_beats_the_variable_which_beats_the_device(used, monkeypatch):
    monkeypatch.setenv("QCOMM_BACKEND", "REF")
    assert "backend=ref" in used()
    with qcomm.use_backend("cpu"):
        with pytest.raises(KeyError), qcomm.use_backend("torch"):  # noqa: PT012
            assert "backend=ref" in used()
            raise KeyError
        assert "backend=cpu" in used()
    assert "backend=ref" in used()


def test_the_choice_reaches_other_threads(used):
    lines = []
    with qcomm.use_backend("ref"):
        thread = threading.Thread(target=lambda: lines.append(used()))
        thread.start()
        thread.join()
    assert "backend=ref" in lines[0]


def test_unknown_backends(used, monkeypatch):
    with pytest.raises(ValueError, match="name='cuda' is not a backend; use one of ref, cpu"):
        qcomm.use_backend("cuda")
    monkeypatch.setenv("QCOMM_BACKEND", "fast")
    with pytest.raises(ValueError, match="QCOMM_BACKEND='fast'"):
        used()


def test_importing_is_light_and_the_log_needs_no_set_up():
    script = """
import sys, torch, qcomm
heavy = {"numba", "triton", "torch._dynamo", "matplotlib", "fbgemm_gpu", "torchrec"}
print(heavy & set(sys.modules))
qcomm.encode(torch.ones(3), "int8")
try:
    with qcomm.use_backend("triton"):
        qcomm.encode(torch.ones(3), "int8")
except ValueError as error:
    print(error)
"""
    out, err = python("-c", script, QCOMM_LOG="1")
    assert out.startswith("set()\nthe triton backend cannot run on a cpu tensor")
    assert err.count("qcomm encode int8: backend=cpu") == 1


def test_ref_stands_in_for_a_backend_that_cannot_load():
    script = """
import sys, torch, qcomm
sys.modules["numba"] = sys.modules["triton"] = None
for name in (None, "cpu", "triton", "triton"):
    with qcomm.use_backend(name):
        print(qcomm.decode(qcomm.encode(torch.ones(2), "mx4"), "mx4", 2).tolist())
"""
    out, err = python("-W", "always", "-c", script)
    assert out == "[1.0, 1.0]\n" * 4
    for name, library in (("cpu", "numba"), ("triton", "triton")):
        (line,) = (line for line in err.splitlines() if f"load its {name} back" in line)
        assert f"import of {library} halted" in line

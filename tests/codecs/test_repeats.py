"""A call that repeats a kept launch gives what a new one would, and makes the same checks."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from qcomm.codec import backends, launches
from tests.codecs.samples import assert_same_values, on_ref

LAYOUTS = {
    "flat": lambda x: x[:96],
    "shifted": lambda x: x[1:97],
    "matrix": lambda x: x[:96].view(8, 12),
    "transposed": lambda x: x[:96].view(12, 8).t(),
    "every other": lambda x: x[::2],
    "negated": lambda x: x[:96]._neg_view(),
}

calls = st.tuples(
    st.sampled_from(["int8", "mx4", "mx4:rounding=floor"]),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([torch.float16, torch.bfloat16]),
    st.sampled_from([0, 1]),
)


@pytest.fixture
def planned(monkeypatch):
    """A list with an entry for each call that was checked and planned."""
    seen, find = [], backends.kernels
    monkeypatch.setattr(launches, "_launches", {})
    monkeypatch.setattr(backends, "kernels", lambda *args: seen.append(args[1]) or find(*args))
    return seen


@settings(max_examples=8)
@given(st.lists(calls, min_size=2, max_size=4))
def test_calls_of_one_size_that_differ_in_one_thing_or_none(compiled_backend, some):
    device = compiled_backend.device
    for format, layout, dtype, shift in some * 2:
        x, out = (LAYOUTS[layout](torch.randn(192).to(device, dtype)) for _ in range(2))
        expected = on_ref(qcomm.encode, x.cpu(), format)
        payload = torch.zeros(len(expected) + shift, dtype=torch.uint8, device=device)[shift:]
        assert_same_values(qcomm.encode(x, format, out=payload), expected)
        assert_same_values(qcomm.encode(x, format), expected)
        values = on_ref(qcomm.decode, expected, format, dtype=dtype)
        assert_same_values(qcomm.decode(payload, format, out=out).flatten(), values)
        assert_same_values(qcomm.decode(payload, format, dtype=dtype), values)


def test_a_call_is_planned_once(compiled_backend, planned):
    for _ in range(3):
        x = torch.randn(64, device=compiled_backend.device)
        payload = qcomm.encode(x, "int8")
        qcomm.encode(x, "int8", out=payload)
        qcomm.decode(payload, "int8", out=qcomm.decode(payload, "int8"))
    assert planned == ["encode int8"] * 2 + ["decode int8"] * 2


def test_tensors_are_not_kept_and_launches_are_bounded(planned):
    x = torch.randn(64)
    alive = [weakref.ref(x), weakref.ref(qcomm.encode(x, "int8"))]
    del x
    gc.collect()
    assert [each() for each in alive] == [None, None]
    for numel in range(1, 2 * launches._MOST_KEYS):
        qcomm.encode(torch.ones(numel), "int8")
    assert 0 < len(launches._launches) <= launches._MOST_KEYS


def test_a_repeat_refuses_what_a_first_call_would():
    memory = torch.ones(256)
    x, bytes = memory[:64], memory.view(torch.uint8)
    qcomm.encode(x, "int8", out=bytes[256:336])
    qcomm.decode(bytes[256:336], "int8", out=x)
    with pytest.raises(ValueError, match="overlaps"):
        qcomm.encode(x, "int8", out=bytes[240:320])
    with pytest.raises(ValueError, match="overlaps"):
        qcomm.decode(bytes[256:336], "int8", out=memory[80:144])
    with pytest.raises(ValueError, match="96 bytes"):
        qcomm.encode(x, "int8", out=bytes[256:352])
    with pytest.raises(TypeError, match="out must be a tensor"):
        qcomm.encode(x, "int8", out=[0] * 80)

    qcomm.decode(bytes[256:336], "int8", 64)
    with pytest.raises(TypeError, match="numel must be an integer"):
        qcomm.decode(bytes[256:336], "int8", 64.0)

    leaf = torch.ones(64, requires_grad=True)
    with torch.no_grad():
        qcomm.decode(bytes[256:336], "int8", out=leaf)
    with pytest.raises(ValueError, match="requires grad"):
        qcomm.decode(bytes[256:336], "int8", out=leaf)


def test_autograd_hears_of_a_repeated_write():
    payload, saved = qcomm.encode(torch.randn(64), "int8"), torch.ones(64)
    qcomm.decode(payload, "int8", out=saved)
    product = torch.ones(64, requires_grad=True) * saved
    qcomm.decode(payload, "int8", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_modes_and_the_profiler_see_a_call_that_could_be_repeated():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    x, seen = torch.randn(64), []
    payload = qcomm.encode(x, "int8")
    with Spy():
        qcomm.encode(x, "int8", out=payload)
    with torch.profiler.profile() as profile:
        qcomm.encode(x, "int8", out=payload)
    assert seen == [torch.ops.qcomm.encode.default]
    assert "qcomm::encode" in [event.name for event in profile.events()]

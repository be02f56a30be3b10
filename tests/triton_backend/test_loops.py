"""Addressing, in the tiles that a GPU is given. The parity tests use the interpreter's own."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

import qcomm
from qcomm.ref import codec as ref
from qcomm.triton import INTERPRETED
from qcomm.triton.codec import launch as codec
from qcomm.triton.codec.strides import divider
from qcomm.triton.runtime import launch
from tests.codecs.samples import assert_same_bytes, assert_same_values

FORMATS = [
    "fp32",
    "bf16",
    "hfp8",
    "int8",
    "mxfp8",
    "int4",
    "mx4:rounding=stochastic:stochastic_casting=true",
    "mx4:group_size=6",
    "fp8:group_size=1",
    "int8:group_size=35",
    "int8:group_size=96",
    "int8:group_size=2049",
    "mx4:group_size=4128",
]


def addresses(tensor):
    """The address of each byte."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    offsets = torch.arange(reach + 1).as_strided(tensor.shape, tensor.stride()).flatten().numpy()
    size = tensor.element_size()
    return (tensor.data_ptr() + offsets[:, None] * size + np.arange(size)).ravel()


@pytest.fixture
def watched(monkeypatch):
    """Use a GPU's tiles in short launches, and check every access against the arguments."""
    allowed = []

    def watch(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, pointers, *args):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            used = pointers.data[args[mask_at].data]
            assert not (used % size).any(), "a GPU faults on a misaligned access"
            first = np.searchsorted(allowed[-1], used.astype(np.int64))
            found = np.searchsorted(allowed[-1], used.astype(np.int64) + size) - first
            assert (found == size).all(), "out of bounds"
            return access(builder, pointers, *args)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    def launch_watched(kernel, grid, device, *args, **options):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        allowed.append(np.unique(np.concatenate([addresses(tensor) for tensor in tensors])))
        launch(kernel, grid, device, *args, **options)

    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    monkeypatch.setattr(codec, "launch", launch_watched)
    monkeypatch.setattr(codec, "INTERPRETED", False)
    monkeypatch.setattr(codec, "MAX_PROGRAMS", 2)


def payload_buffer(k, nbytes, offset, device):
    return torch.full((k, nbytes + offset), 0xA5, dtype=torch.uint8, device=device)[:, offset:]


LAYOUTS = {
    "flat": (lambda new: new(2500), 2500),
    "padded-rows": (lambda new: new(3, 700), 700),
    "column-slice": (lambda new: new(2, 1200)[:, 48:1104], 1056),
    "rows-across-strides": (lambda new: new(15, 7, 20).permute(2, 0, 1)[:, 1:], 140),
}


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    ("format", "layout"),
    [(format, "flat") for format in FORMATS]
    + [(format, "padded-rows") for format in FORMATS[1::2]]
    + [(format, "column-slice") for format in FORMATS[::3]]
    + [(format, "rows-across-strides") for format in FORMATS[2:10:2]],
)
def test_encode_and_decode_stay_within_their_tensors(device, format, layout):
    fmt, (make, length) = qcomm.get_format(format), LAYOUTS[layout]
    x = make(lambda *shape: torch.randn(shape, device=device) + 3)
    rows = x.numel() // length
    seed = torch.tensor(7, device=device)
    results = []
    for kernels in (codec, ref):
        residual = torch.ones(rows, length + 3, device=device)[:, :length]
        payload = payload_buffer(1, rows * fmt.nbytes(length), list(LAYOUTS).index(layout), device)
        kernels.encode(x, payload[0], fmt, length, 1.0, residual, None, seed)
        out = torch.empty_strided(x.shape, x.stride(), device=device)
        kernels.decode(payload.expand(2, -1), out, fmt, length, 1.0)
        results.append((payload, residual, out))
    for actual, expected in zip(*results, strict=True):
        assert_same_values(actual, expected)


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    ("format", "out_format"),
    [(format, FORMATS[i - 3]) for i, format in enumerate(FORMATS)]
    + [("int4", f"int8:group_size={size}") for size in (14, 35, 96)]
    + [("int8", "int8"), ("mx4:group_size=4128", "bf16"), ("fp16", "int8:group_size=35")],
)
def test_recode_stays_within_its_tensors(device, format, out_format):
    fmt, out_fmt, numel = qcomm.get_format(format), qcomm.get_format(out_format), 2101
    seed = torch.tensor(7, device=device)
    payloads = payload_buffer(2, fmt.nbytes(numel), 4, device)
    for payload in payloads:
        ref.encode(torch.randn(numel, device=device), payload, fmt, numel, 1.0, None, None, seed)
    outs = payload_buffer(2, out_fmt.nbytes(numel), 0, device)
    for kernels, out in zip((codec, ref), outs, strict=True):
        kernels.recode(payloads, out, fmt, out_fmt, numel, 3.0, None, None, seed)
    assert_same_bytes(outs[0], outs[1], out_format)


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    "format",
    ["mx4", "mxfp8", "int4", "int8", "mx4:group_size=24", "fp8:group_size=8", "int8:group_size=20"],
)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(groups=st.integers(1, 4) | st.integers(63, 131), offset=st.integers(0, 15))
@example(groups=129, offset=8)  # a whole tile with two ragged ends, and then one group
@example(groups=1, offset=2)  # no aligned chunk at all
def test_a_payload_at_any_address_leaves_its_neighbours_alone(device, format, groups, offset):
    fmt = qcomm.get_format(format)
    numel = groups * fmt.group_size
    x = torch.randn(numel, generator=torch.Generator().manual_seed(groups)).to(device)
    results = []
    for kernels in (codec, ref):
        buffer = torch.full((2, fmt.nbytes(numel) + 32), 0xA5, dtype=torch.uint8, device=device)
        payload, again = buffer[:, offset : offset - 32]
        kernels.encode(x, payload, fmt, numel, 1.0, None, None, None)
        kernels.recode(payload, again, fmt, fmt, numel, 3.0, None, None, None)
        out = torch.empty_like(x)
        kernels.decode(buffer[:, offset : offset - 32], out, fmt, numel, 1.0)
        results.append((buffer, out))
    for actual, expected in zip(*results, strict=True):
        assert_same_values(actual, expected)


def unbacked(count, dtype):
    """A tensor that takes memory only where it is touched."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=dtype)


@pytest.mark.skipif(not INTERPRETED, reason="a GPU would need the memory")
@pytest.mark.parametrize("format", ["fp16", "int8", "int4"])
def test_the_last_program_finds_its_values_past_2_to_the_32(monkeypatch, format):
    def launch_last(kernel, programs, device, *args):
        launch(kernel, (1,), device, programs - 1, *args)

    monkeypatch.setattr(codec, "_launch", launch_last)
    fmt, tail = qcomm.get_format(format), torch.randn(61).half()
    numel = 2**33 + len(tail)
    x, y = unbacked(numel, torch.float16), unbacked(numel, torch.float16)
    payload, again = (unbacked(fmt.nbytes(numel), torch.uint8) for _ in range(2))
    x[2**33 :] = tail
    codec.encode(x, payload, fmt, numel, 1.0, None, None, None)
    codec.decode(payload, y, fmt, numel, 1.0)
    codec.recode(payload, again, fmt, fmt, numel, 1.0, None, None, None)

    with qcomm.use_backend("ref"):
        expected = qcomm.encode(tail, fmt)
        decoded = qcomm.decode(expected, fmt, len(tail))
        assert torch.equal(payload[-len(expected) :], expected)
        assert torch.equal(y[2**33 :], decoded.half())
        assert torch.equal(again[-len(expected) :], qcomm.encode(decoded, fmt))


@given(st.integers(1, 2**53) | st.integers(1, 5000), st.integers(1, 2**54 - 1))
def test_a_divider_is_exact_on_both_sides_of_a_multiple(divisor, limit):
    magic = divider(divisor)
    assert 2**63 < magic < 2**64
    multiple = max(limit // divisor, 1) * divisor
    for index in (0, multiple - 1, multiple):
        assert (2 * index * magic >> 64) >> (magic >> 1 & 63) == index // divisor

"""The paths that only particular sizes reach in each backend, and what the kernels compile to."""

import functools
import mmap
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from qcomm import norm
from qcomm.codec import launches
from qcomm.norm import views
from tests.norm.truth import KINDS, apply, channels_last, check, name, parameters, run


class Recorder(TorchDispatchMode):
    """The (op, input dtypes, output dtype) of each torch operation that does not make a view."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            inputs = [a.dtype for a in args if isinstance(a, torch.Tensor)]
            self.steps.append((op.overloadpacket.__name__, inputs, out.dtype))
        return out


@pytest.mark.parametrize("kind", ["batch", "group", "layer", "rms"])
def test_the_reference_promotes_computes_and_narrows_once(kind):
    from qcomm.ref import norm as ref

    x = torch.randn(2, 2, 4).half()
    weight, bias, *_ = parameters(kind, x)
    view = view_of(kind, x)
    with Recorder() as graph:
        ref.normalize(x, view, weight, bias, 1e-5, ref.moments(x, view, torch.float32))
    promote = ("_to_copy", [torch.float16], torch.float32)
    assert graph.steps[0] == promote
    assert graph.steps[-1] == ("_to_copy", [torch.float32], torch.float16)
    for step in graph.steps[:-1]:
        assert step == promote or {*step[1], step[2]} <= {torch.float32, torch.bool}, step


def view_of(kind, x):
    if kind in ("layer", "rms"):
        return views.of_rows(x, None, None, x.shape[-1:], kind == "layer")
    return views.of_channels(x, 2 if kind == "group" else None)


@pytest.mark.parametrize(
    ("kind", "shape", "last", "dtype"),
    [
        pytest.param("batch", (8, 32, 4112), False, torch.bfloat16, id="batch-planes"),
        pytest.param("group", (8, 32, 4112), False, torch.bfloat16, id="group-planes"),
        pytest.param("batch", (3, 96, 3701), True, torch.bfloat16, id="batch-streamed-in-bands"),
        pytest.param("batch", (3, 96, 3701), True, torch.float32, id="batch-streamed-in-order"),
        pytest.param("inference", (3, 48, 7301), True, torch.bfloat16, id="inference-slabs"),
        pytest.param("group", (3, 38, 14001), True, torch.bfloat16, id="group-shared-samples"),
        pytest.param("group", (70, 304, 50), True, torch.bfloat16, id="group-whole-samples"),
        pytest.param("layer", (1031, 1040), False, torch.bfloat16, id="layer-slabs"),
        pytest.param("rms", (130, 9001), False, torch.bfloat16, id="rms-long-rows"),
    ],
)
def test_cpu_threads_and_streamed_stores_change_no_bit(kind, shape, last, dtype, monkeypatch):
    from qcomm.cpu.norm import launch as cpu

    x = (torch.randn(shape) + 3 * torch.randn(*shape[:-1], 1)).to(dtype)
    x = channels_last(x) if last else x
    grad, tensors = torch.randn_like(x), parameters(kind, x)
    with qcomm.use_backend("cpu"):
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
        alone = check(kind, x, tensors, grad)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
        monkeypatch.setattr(cpu, "_STREAMED_BYTES", 0)
        monkeypatch.setattr(launches, "_launches", {})
        shared = run(functools.partial(apply, norm, kind), x, grad, tensors)
    for one, other in zip(alone, shared, strict=True):
        assert one is other or torch.equal(one, other)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 3, 4, 7, 15, 16, 17, 32, 33])
def test_cpu_kernels_stay_inside_their_tensors(kind, size):
    """NaNs lie on both sides of each input, and a marker on both sides of each output."""
    from qcomm.cpu import norm as cpu

    def fenced(tensor, filler):
        memory = tensor.new_full((tensor.numel() + 128,), filler)
        inside = memory.as_strided(tensor.shape, tensor.stride(), 64)
        return memory, inside.copy_(tensor)

    for x in (torch.randn(3, 2, size), channels_last(torch.randn(3, 2 * size, 5))):
        x = x.contiguous() if kind in ("layer", "rms") else x
        view = view_of(kind, x)
        x, weight = (fenced(t, torch.nan)[1] for t in (x.bfloat16(), torch.randn(view.channels)))
        outputs = [fenced(t, 77.0) for t in (x, x, weight, weight, torch.ones(3, view.sets))]
        out, grad_input, grad_weight, grad_bias, statistics = (inside for _, inside in outputs)
        cpu.forward(x, view, weight, weight, 1e-5, statistics, kind != "inference", out)
        cpu.backward(
            x, x, view, weight, 1e-5, statistics, None, grad_input, (grad_weight, grad_bias)
        )
        for memory, inside in outputs:
            assert inside.isfinite().all()
            assert (torch.cat((memory[:64], memory[-64:])) == 77).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped only on use")
@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_rows_at_a_stride_of_2_to_the_30(backend, kind):
    if backend.device == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, 2 * (2**31 + 64)), dtype=torch.bfloat16)
    else:
        memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=backend.device)
    shape, strides = ((3, 64), (2**30, 1)) if kind == "layer" else ((3, 2, 32), (2**30, 32, 1))
    x = memory.as_strided(shape, strides).copy_(torch.randn(shape))
    check(kind, x)


@pytest.mark.parametrize(
    ("kind", "shape", "last"),
    [
        pytest.param("batch", (5, 2, 1032), False, id="samples-share-a-slab"),
        pytest.param("batch", (2, 2, 4200), False, id="slabs-share-a-sample"),
        pytest.param("group", (2, 2, 4200), True, id="group-slabs"),
        pytest.param("group", (1, 132, 3), True, id="channels-beyond-a-tile"),
        pytest.param("group", (2, 18, 8), False, id="groups-across-tiles"),
        pytest.param("layer", (2, 8200), False, id="wide-rows"),
        pytest.param("rms", (2, 8193), False, id="wide-unaligned-rows"),
        pytest.param("layer", (23, 1000), False, id="tiles-share-a-slab"),
    ],
)
def test_triton_tilings(kind, shape, last, monkeypatch):
    from qcomm.triton.norm import launch as triton_norm

    monkeypatch.setattr(triton_norm, "_ROW_SLABS", (2, 2))
    monkeypatch.setattr(launches, "_launches", {})
    x = torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu") + 5
    with qcomm.use_backend("triton"):
        check(kind, channels_last(x) if last else x)


def launch(kind, shape, last=False, dtype=torch.bfloat16):
    from qcomm.triton import norm as kernels

    x = torch.empty(shape, dtype=dtype, device="meta")
    x = channels_last(x) if last else x
    view = view_of(kind, x)
    weight = x.new_empty(view.channels, dtype=torch.float32)
    statistics = weight.new_empty(3, view.sets)
    kernels.forward(x, view, weight, weight, 1e-5, statistics, True, x)
    kernels.backward(x, x, view, weight, 1e-5, statistics, None, x, (weight, weight))


IMAGES = (32, 64, 56, 56)


@pytest.mark.parametrize(
    ("target", "kind", "shape", "last"),
    [
        ("sm_90", "layer", (4096, 1024), False),
        ("sm_90", "batch", IMAGES, False),
        ("sm_90", "group", IMAGES, True),
        ("sm_80", "layer", (64, 8192), False),
        ("sm_100", "rms", (64, 20000), False),
        ("gfx942", "layer", (4096, 1024), False),
        ("gfx942", "group", IMAGES, True),
    ],
    ids=name,
)
def test_triton_kernels_move_128_bits_and_do_not_spill(compiler, target, kind, shape, last):
    for kernel in compiler.compile(target, launch, kind, shape, last):
        assert kernel.spill_bytes == 0, kernel.name
        assert "fma.rn.f32" not in kernel.assembly, "threads would disagree on a sum"
        if kernel.name in ("forward", "backward", "add_up", "apply"):
            assert 128 in kernel.load_bits, kernel.name
            assert 16 not in kernel.load_bits + kernel.store_bits, kernel.name


@pytest.mark.parametrize(
    ("kind", "shapes", "last"),
    [
        ("layer", [(1, 768), (2**23, 1024)], False),
        ("batch", [(1, 48, 4, 2), (2**14, 64, 64, 64)], False),
        ("group", [(3, 48, 1, 1), (1, 64, 2**13, 2**13)], True),
    ],
    ids=["layer", "batch", "group"],
)
def test_triton_kernels_serve_every_size_up_to_64_bit_ones(compiler, kind, shapes, last):
    launches = [compiler.compile("sm_90", launch, kind, shape, last) for shape in shapes]
    assert len({tuple(kernel.key for kernel in kernels) for kernels in launches}) == 1
    for kernel in launches[-1]:
        assert len(kernel.grid) == 1
        assert 0 < kernel.grid[0] < 2**31

import pytest
import torch
import triton
import triton.language as tl

from devtools.gpu_compiler import TARGETS
from qcomm.triton.floats import narrow, widen
from qcomm.triton.runtime import launch

BLOCK = 1024


@triton.jit
def _convert(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, narrow(widen(tl.load(source + at)), target.dtype.element_ty))


def convert(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    launch(_convert, (len(x) // BLOCK,), x.get_device(), x, out, BLOCK)
    return out


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widen_is_exact_for_every_code(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    assert_same_values(convert(x, torch.float32), x.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_narrow_rounds_as_torch_does_on_and_around_ties(device, dtype):
    high = torch.arange(-(2**15), 2**15, 127, dtype=torch.int32)[:500]
    edges = torch.tensor([0, 1, 0x7F7F, 0x7F80, 0x7FFF, 0x477F, -1, -128, -129, -(2**15), 2, 3])
    low = torch.tensor([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000], dtype=torch.int32)
    x = (torch.cat([high, edges.int()])[:, None] << 16 | low).view(torch.float32).flatten()
    assert_same_values(convert(x.to(device), dtype).cpu(), x.to(dtype))


def launch_conversion():
    convert(torch.empty(BLOCK), torch.bfloat16)


@pytest.mark.parametrize("target", TARGETS)
def test_the_compile_tool_reads_a_kernel_of_known_shape(compiler, target):
    (kernel,) = compiler.compile(target, launch_conversion)
    values = BLOCK // kernel.threads
    assert (kernel.name, kernel.grid, kernel.spill_bytes) == ("_convert", (1,), 0)
    assert kernel.load_bits == [128] * (values // 4)
    assert sum(kernel.store_bits) == 16 * values
    assert 4 <= kernel.registers <= 32

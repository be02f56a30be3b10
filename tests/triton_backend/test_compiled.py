"""What can be read from the machine code, on a machine with no GPU."""

import re

import pytest
import torch

from qcomm.formats import format_names, get_format
from qcomm.harness import gpu_launches as launches
from qcomm.harness.gpu_compiler import TARGETS
from qcomm.harness.gpu_launches import NUMEL
from qcomm.segment_table import FILL_IDLE, MARK, PAD, UNPAD

NAMES = list(format_names())
SCALED = [name for name in NAMES if get_format(name).poison]
ONE_FOR_EACH_CODEC = list({get_format(name).codec: name for name in NAMES}.values())
STOCHASTIC = "mx4:rounding=stochastic:stochastic_casting=true:ebits=3:mbits=0"
ODD = NUMEL - 3


@pytest.fixture
def build(compiler):
    """Compile one launch, which must neither spill nor stray from IEEE arithmetic."""

    def build(launcher, *args, target="sm_90", **kwargs):
        (kernel,) = compiler.compile(target, launcher, *args, **kwargs)
        assert kernel.spill_bytes == 0
        if target == "gfx942":
            assert ".amdhsa_float_denorm_mode_32 3" in kernel.assembly  # subnormals are kept
            assert kernel.count("v_rcp_f32") == kernel.count("v_div_fixup_f32")
        else:
            # ptxas may fuse a multiplication and an addition that do not name their rounding.
            loose = r"\.ftz|\.approx|div\.full|\b(?:add|sub|mul)\.f32"
            assert not re.findall(loose, kernel.assembly)
        return kernel

    return build


def values_per_thread(kernel):
    return NUMEL // (kernel.grid[0] * kernel.threads)


def fused(kernel):
    """Fused multiply-adds, leaving out those inside AMD's divisions."""
    if kernel.target == "gfx942":
        return kernel.count(r"v_(pk_)?fmac?_f32") - 5 * kernel.count("v_div_fixup_f32")
    return kernel.assembly.count("fma.rn.f32")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", ONE_FOR_EACH_CODEC)
def test_every_codec_compiles_in_both_directions(build, format, target):
    kernel = build(launches.recode, format, feedback=True, target=target)
    if format != "int4":  # whose butterflies multiply by 1 or -1
        assert (fused(kernel) > 0) == (format == "int8")


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_with_every_option(build, target):
    rows = {"numel": 60 * 4095, "rows": 60, "layout": "permuted", "offset": 1, "target": target}
    feedback = {"scale": 0.3, "feedback": True, "loss_scale": True, "numbered": True}
    assert fused(build(launches.encode, STOCHASTIC, torch.float16, **rows, **feedback)) == 0
    assert fused(build(launches.decode, "mxfp8", torch.float64, k=3, divisor=3, **rows)) == 0
    build(launches.recode, "mx4:group_size=6", "fp16:clamp=true", numel=ODD, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_segment_kernel_compiles_for_every_job(compiler, target):
    for job in [
        (PAD, torch.bfloat16),
        (UNPAD, torch.float32),
        (MARK, torch.bfloat16, False),
        (MARK, torch.float64, False),
        (FILL_IDLE, torch.float32),
        (FILL_IDLE, torch.float16, False),
    ]:
        (kernel,) = compiler.compile(target, launches.segment_job, *job)
        assert kernel.spill_bytes == 0
        assert ".ftz" not in kernel.assembly  # or a subnormal would leave its row idle


@pytest.mark.parametrize("format", NAMES)
def test_encode_reads_each_value_once_in_128_bit_loads(build, format):
    kernel = build(launches.encode, format)
    assert kernel.load_bits == [128] * (values_per_thread(kernel) // 4)
    assert kernel.registers <= 96


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mx4_encode_takes_at_most_30_instructions_a_value(build, dtype):
    kernel = build(launches.encode, "mx4", dtype)
    assert len(kernel.instructions) <= 30 * values_per_thread(kernel)
    assert set(kernel.load_bits) == {128}


@pytest.mark.parametrize("format", NAMES)
def test_decode_writes_in_128_bit_stores(build, format):
    kernel = build(launches.decode, format)
    assert kernel.store_bits == [128] * (values_per_thread(kernel) // 4)
    assert kernel.registers <= 64


@pytest.mark.parametrize("format", SCALED)
def test_neighbouring_threads_store_neighbouring_codes(build, format):
    kernel = build(launches.encode, format)
    ((units, name),) = re.findall(r"tt\.store .*<\d+x(16|32)x!tt\.ptr<i8>, (#\w+)>", kernel.ttgir)
    layout = rf"{name} = .*sizePerThread = \[1, (\d+)\], threadsPerWarp = \[\d+, (\d+)\].*\[1, 0\]"
    own, threads = map(int, re.search(layout, kernel.ttgir).groups())
    assert own * threads == int(units)  # one instruction covers all of a group's codes
    assert 8 * own in kernel.store_bits


@pytest.mark.parametrize(("format", "bits"), [("bf16", 128), ("int8", 64)])
def test_aligned_payloads_move_in_wide_words(build, format, bits):
    kernel = build(launches.recode, format)
    assert set(kernel.load_bits + kernel.store_bits) == {bits}


@pytest.mark.parametrize("format", ["bf16", "mx4"])
def test_a_short_last_group_leaves_the_others_their_wide_accesses(build, format):
    assert 128 in build(launches.encode, format, numel=ODD).load_bits
    assert 128 in build(launches.decode, format, numel=ODD).store_bits


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"rows": 8, "layout": "columns"}, id="column-slice"),
        pytest.param({"rows": 64, "numel": 64 * 4080}, id="padded-rows"),
    ],
)
def test_aligned_rows_keep_wide_accesses(build, shape):
    assert set(build(launches.encode, "mx4", feedback=True, **shape).load_bits) == {128}
    assert set(build(launches.decode, "mx4", **shape).store_bits) == {128}


def test_unusual_shapes_compile(build):
    build(launches.encode, "int8", rows=64, numel=64 * 63, layout="gapped", feedback=True)
    build(launches.decode, "int8", rows=64, numel=64 * 63)
    build(launches.encode, "int8:group_size=100000", numel=300_000)
    build(launches.decode, "mx4:group_size=100002", numel=300_006)
    build(launches.encode, "fp8:group_size=1")
    build(launches.recode, "int4", "int8:group_size=128")
    build(launches.recode, "int4", "mx4:group_size=16")


def test_new_sizes_need_no_new_kernel(build):
    def count(launcher, *calls):
        return len({build(launcher, "mx4", **call).key for call in calls})

    sizes = [32, 512, 32 * 1001, 2**31 + 32, 2**33]
    assert count(launches.encode, *({"numel": n, "offset": n % 5} for n in sizes)) == 1
    assert count(launches.encode, *({"numel": n} for n in (1, 16, 31, ODD, 2**33 + 1))) == 1
    assert count(launches.decode, *({"numel": n, "k": k} for n in sizes for k in (1, 3, 16))) == 1
    assert count(launches.recode, *({"k": k, "divisor": k} for k in (2, 8, 16))) == 1
    slices = [{"rows": r, "numel": r * n, "layout": "columns"} for r, n in [(2, 64), (16, 4128)]]
    assert count(launches.decode, *slices) == 1


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_huge_tensor_is_cut_into_grids_that_the_gpu_accepts(compiler, target):
    (small,) = compiler.compile(target, launches.decode, "bf16")
    kernels = compiler.compile(target, launches.decode, "bf16", numel=2**36)
    assert sum(kernel.grid[0] for kernel in kernels) == small.grid[0] * 2**36 // NUMEL
    assert max(kernel.grid[0] * kernel.threads for kernel in kernels) < 2**32

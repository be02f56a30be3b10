"""What can be read from the machine code, on a machine with no GPU."""

import random
import re
from unittest import mock

import pytest
import torch

from devtools import gpu_compiler
from devtools import gpu_launches as launches
from devtools.gpu_compiler import TARGETS
from devtools.gpu_launches import NUMEL
from qcomm.formats import format_names, get_format
from qcomm.ref.segment_table import LEND, PAD, REPAY, UNPAD
from qcomm.triton import codec

ROT = [name for name in format_names() if name.startswith("rot")]
NAMES = [name for name in format_names() if name not in ROT]
SCALED = [name for name in NAMES if get_format(name).poison]
ONE_FOR_EACH_CODEC = list({get_format(name).codec: name for name in [*NAMES, "rot7"]}.values())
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
    if not get_format(format).rotation:  # whose butterflies multiply by 1 or -1
        assert (fused(kernel) > 0) == (format == "int8")


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_with_every_option(build, target):
    rows = {"numel": 60 * 4095, "rows": 60, "layout": "permuted", "offset": 1, "target": target}
    feedback = {"scale": 0.3, "feedback": True, "loss_scale": True, "numbered": True}
    assert fused(build(launches.encode, STOCHASTIC, torch.float16, **rows, **feedback)) == 0
    assert fused(build(launches.decode, "mxfp8", torch.float64, k=3, divisor=3, **rows)) == 0
    build(launches.recode, "mx4:group_size=6", "fp16:clamp=true", numel=ODD, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_that_pad_and_balance_compile(compiler, target):
    kernels = compiler.compile(target, launches.measure, torch.bfloat16)
    for job in [
        (PAD, torch.bfloat16),
        (UNPAD, torch.float64, False),
        (LEND, torch.float16),
        (REPAY, torch.float32),
    ]:
        kernels += compiler.compile(target, launches.segment_job, *job)
    assert [kernel.spill_bytes for kernel in kernels] == [0] * 7
    assert not any(".ftz" in kernel.assembly for kernel in kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_the_default_format_compiles_keeping_zeros(build, target):
    build(launches.recode, "rot5:keep_zeros=true", target=target)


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


@pytest.mark.parametrize("format", NAMES)
def test_payloads_are_stored_in_128_bits_but_for_the_end_of_a_tile(build, format):
    kernel = build(launches.encode, format)
    code_bits = get_format(format).code_bits * values_per_thread(kernel)
    wide, narrow = kernel.store_bits.count(128), [b for b in kernel.store_bits if b < 128]
    assert 128 * wide == code_bits
    assert sum(narrow) == 8 * len(get_format(format).poison)  # a thread's share is one scale
    assert len(narrow) <= 2


@pytest.mark.parametrize("format", NAMES)
def test_payloads_are_loaded_in_128_bits_but_for_a_ragged_end(build, format):
    kernel = build(launches.decode, format)
    narrow = [bits for bits in kernel.load_bits if bits < 128]
    assert narrow == [8] * (format in SCALED)
    assert 128 in kernel.load_bits


@pytest.mark.parametrize("launcher", [launches.encode, launches.decode, launches.recode])
@pytest.mark.parametrize("format", ROT)
def test_rot_takes_no_more_instructions_than_int4_and_moves_its_values_in_128_bits(
    build, format, launcher
):
    ours, theirs = build(launcher, format), build(launcher, "int4")
    costs = [len(kernel.instructions) / values_per_thread(kernel) for kernel in (ours, theirs)]
    assert costs[0] <= costs[1]
    assert ours.registers <= 128
    assert 128 in ours.load_bits
    if launcher is launches.encode:
        assert ours.load_bits == [128] * (values_per_thread(ours) // 4)
    if launcher is launches.decode:
        assert ours.store_bits == [128] * (values_per_thread(ours) // 4)
    else:  # two bits for each of a thread's 32 values are only 64
        assert max(ours.store_bits) == (64 if format == "rot2" else 128)


def test_recode_keeps_the_values_of_a_group_on_few_threads(build):
    # With each value on another thread, finding a scale would take five shuffles a value.
    kernel = build(launches.recode, "mx4")
    assert kernel.count("SHFL") <= values_per_thread(kernel) // 4
    assert len(kernel.instructions) <= 35 * values_per_thread(kernel)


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
    build(launches.recode, "rot6", "int8:group_size=20")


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


def kernels_for_ragged_splits(splits):
    """The kernels that each split needs, cut from one tensor and into one payload."""
    fmt, draw = get_format("mx4"), random.Random(0)
    x, payload = launches.empty(2**36), launches.empty(2**36, dtype=torch.uint8)

    def split():
        numel, start, at = (draw.randrange(1, 2 ** draw.randint(1, 34)) for _ in range(3))
        values, out = x[start : start + numel], payload[at : at + fmt.nbytes(numel)]
        codec.encode(values, out, fmt, numel, 1.0, None, None, None)
        codec.decode(out, values, fmt, numel, 1.0)

    with mock.patch.object(gpu_compiler, "_describe", lambda compiled, *_: compiled.hash):
        return [set(gpu_compiler.compile_launches("sm_90", split)) for _ in range(splits)]


def test_ragged_splits_need_four_kernels_each_way(compiler):
    # Whether the last group is short, and whether the tensor's address is a multiple of 16.
    assert len(set().union(*compiler.call(kernels_for_ragged_splits, 500))) <= 2 * 4


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_huge_tensor_is_cut_into_grids_that_the_gpu_accepts(compiler, target):
    (small,) = compiler.compile(target, launches.decode, "bf16")
    kernels = compiler.compile(target, launches.decode, "bf16", numel=2**36)
    assert sum(kernel.grid[0] for kernel in kernels) == small.grid[0] * 2**36 // NUMEL
    assert max(kernel.grid[0] * kernel.threads for kernel in kernels) < 2**32

"""The compiled kernels of the lossless code against ref, and what their machine code shows.

Both are in one file so that each kernel is compiled once, however files are shared among workers.
"""

import pytest
import torch

from devtools.gpu_compiler import TARGETS
from devtools.gpu_launches import lossless_kernel
from qcomm.formats.lossless import GROUP
from qcomm.triton import lossless
from tests.ptx.launch import executing
from tests.triton_backend import lossless_checks as checks

KERNELS = ("measure", "write", "decode", "checksum")
BF16, FP32 = torch.bfloat16, torch.float32
NBYTES = 8 * GROUP * 2


def execute(check, *args, edit=str, **options):
    with executing(edit):
        check(*args, device="cpu", **options)


@pytest.mark.parametrize(
    ("dtype", "has_base", "offset"), [(BF16, True, 0), (BF16, False, 1), (FP32, True, 0)]
)
def test_encoding(compiling, dtype, has_base, offset):
    compiling(execute, checks.encodes_like_ref, *checks.sample(dtype, has_base), offset=offset)


@pytest.mark.parametrize(
    ("dtype", "has_base", "in_place"),
    [(BF16, True, True), (BF16, False, False), (FP32, True, True)],
)
def test_decoding(compiling, dtype, has_base, in_place):
    x, base, words = checks.sample(dtype, has_base)
    rows = (each if each is None else torch.stack([each, each.roll(404)]) for each in (x, base))
    compiling(execute, checks.decodes, *rows, words, in_place=in_place)


@pytest.mark.parametrize("check", [checks.decode_stays_inside, checks.write_stays_inside])
def test_bad_input_causes_no_stray_access_and_no_race(compiling, check):
    compiling(execute, check, BF16)


def test_checksums(compiling):
    compiling(execute, checks.sums_like_ref, (2, 2**14 + 3))


def write_without_its_barrier():
    def edit(ptx):
        head, atomic, tail = ptx.partition("atom.")
        before, _, after = head.rpartition("bar.sync")
        return f"{before}//{after}{atomic}{tail}" if atomic else ptx

    execute(checks.encodes_like_ref, *checks.sample(BF16), edit=edit)


def test_a_race_between_zeroing_and_writing_is_caught(compiling):
    with pytest.raises(RuntimeError, match="race in global memory between a store and an atomic"):
        compiling(write_without_its_barrier)


def traffic(dtype, offset):
    """Return each access to 8 groups of words as (requests, bytes in their sectors)."""
    x, base, words = checks.sample(dtype)
    x, base = (each[2 * GROUP : 10 * GROUP] for each in (x, base))
    x, base, out = (checks.Guarded(each, "cpu", 8 + offset).tensor for each in (x, base, x))
    table, body = checks.ref_message(x, base, words)
    with executing() as launches:
        lossless.measure(x, base, table, words)
        lossless.write(x, base, table, body, words)
        lossless.checksum(x[None])
        lossless.decode(torch.cat([table, body])[None], base[None], out[None], words)
    measure, write, checksum, decode = (each.memory_of for each in launches)
    loads = [measure(x), measure(base), write(x), write(base), checksum(x), decode(base)]
    return [(way.requests, way.touched) for way in [*(m.loads for m in loads), decode(out).stores]]


def test_aligned_words_move_once_in_coalesced_accesses_of_128_bits(compiling):
    assert compiling(traffic, BF16, 0) == [(NBYTES // (32 * 16), NBYTES)] * 7


@pytest.mark.parametrize(("dtype", "offset"), [(BF16, 1), (FP32, 0)])
def test_other_words_still_move_in_coalesced_accesses(compiling, dtype, offset):
    """A warp's 32 words straddle 3 sectors in bf16, and are half of 4 sectors in fp32."""
    assert max(touched for _, touched in compiling(traffic, dtype, offset)) <= 2 * NBYTES


@pytest.mark.parametrize(
    ("target", "dtype"), [*zip(TARGETS, [torch.float16, BF16, torch.float64, BF16], strict=True)]
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_it_compiles_with_no_spill(compiler, kernel, target, dtype):
    (compiled,) = compiler.compile(target, lossless_kernel, kernel, dtype)
    assert compiled.spill_bytes == 0
    assert kernel == "checksum" or compiled.count("POPC|v_bcnt") > 0
    assert (kernel, dtype) == ("decode", torch.float64) or 128 in compiled.load_bits


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_size_and_address_takes_one_launch_of_one_kernel(compiler, kernel):
    shapes = [(1, 1, 0, True), (16, 700, 1, False), (2**32 + 1, 1, 3, True), (5, 70_000, 0, True)]
    calls = [compiler.compile("sm_90", lossless_kernel, kernel, BF16, *each) for each in shapes]
    assert [len(kernels) for kernels in calls] == [1] * 4
    assert len({kernels[0].key for kernels in calls}) == 1

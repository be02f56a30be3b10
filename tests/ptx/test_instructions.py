"""The executor on examples that are worked out from the PTX ISA's definitions."""

import pytest
import torch

from tests.ptx.instructions.table import HANDLERS, find
from tests.ptx.parsing import parse
from tests.ptx.snippets import each_r, run

ONE, TWO, THREE, NAN = "0f3F800000", "0f40000000", "0f40400000", "0fFFC00001"
GPU_NAN = 0x7FFFFFFF
LANES = range(32)

# Each leaves the same bits in every thread's h, r or d (of 16, 32 and 64 bits), or in p.
WORKED = {
    "add.s32 r, 0x7FFFFFFF, 1": 0x80000000,
    "mad.lo.s16 h, 0x4001, 4, -5": 0xFFFF,
    "div.s32 r, -7, 2": -3,
    "rem.s32 r, -7, 2": -1,
    "div.u32 r, -7, 2": 0x7FFFFFFC,
    "min.s32 r, -1, 1": -1,
    "min.u32 r, -1, 1": 1,
    "not.b16 h, 0x00FF": 0xFF00,
    "mul.wide.s32 d, -2, 0x40000000": -(2**31),
    "mad.wide.u32 d, -1, 2, 3": 2**33 + 1,
    "mul.hi.s32 r, -2, 3": -1,
    "mul.hi.u64 d, -1, 16": 15,
    "shl.b32 r, 1, 32": 0,
    "shr.s32 r, -8, 40": -1,
    "shr.u16 h, 0x8000, 15": 1,
    "shf.l.wrap.b32 r, 0xAABBCCDD, 0x11223344, 40": 0x223344AA,
    "shf.r.wrap.b32 r, 0xAABBCCDD, 0x11223344, 8": 0x44AABBCC,
    "shf.r.clamp.b32 r, 0xAABBCCDD, 0x11223344, 40": 0x11223344,
    "bfe.u32 r, 0xABCD, 4, 8": 0xBC,
    "bfe.s32 r, 0xABCD, 4, 8": 0xFFFFFFBC,
    "bfe.s32 r, 0x80000000, 28, 8": -8,
    "popc.b32 r, 0x8000F001": 6,
    "popc.b64 r, -2": 63,
    "prmt.b32 r, 0x33221100, 0x77665544, 0x7531U": 0x77553311,
    "prmt.b32 r, 0x33228100, 0x77665544, 0x49A1U": 0x44FF0081,  # 8 + n spreads byte n's sign
    "add.s16x2 r, 0x0001FFFF, 0x00020001": 0x00030000,  # no carry between the halves
    "max.s16x2 r, 0xFFFF0005, 0x00010003": 0x00010005,
    "cvt.s32.s8 r, 0x0180": -128,
    "cvt.rzi.s32.f32 r, 0fC0300000": -2,  # of -2.75
    "cvt.rzi.s32.f32 r, 0f7F800000": 0x7FFFFFFF,
    f"cvt.rzi.s32.f32 r, {NAN}": 0,
    "cvt.u64.u32 d, -1": 2**32 - 1,
    "mov.b32 r, {0x1122, 0x3344}": 0x33441122,
    "mov.b32 {_, h}, 0x33441122": 0x3344,
    "setp.lt.u32 q, -1, 1; selp.b32 r, 5, 6, q": 6,
    "setp.lt.s32 q, -1, 1; mov.b32 r, 5; @!q mov.b32 r, 6": 5,
    f"setp.ne.f32 p, {NAN}, {ONE}": False,
    f"setp.neu.f32 p, {NAN}, {ONE}": True,
    f"setp.num.f32 p, {ONE}, {NAN}": False,
    "setp.gt.bf16 p, 0x3F80, 0xC000": True,
    f"add.rn.f32 r, {ONE}, 0f33800000": 0x3F800000,  # 1 + 2^-24 is a tie, and 1 is even
    "mul.rn.f32 r, 0f00000003, 0f3F000000": 2,  # half of three subnormal steps
    f"div.rn.f32 r, {ONE}, {THREE}": 0x3EAAAAAB,
    f"div.full.f32 r, {ONE}, {THREE}": 0x3EAAAAAA,
    f"sqrt.rn.f32 r, {TWO}": 0x3FB504F3,
    f"mul.rn.f32 r, {NAN}, {ONE}": GPU_NAN,
    # 4097^2 is a tie between two floats, which an addend of 2^-60 breaks if it is rounded once.
    "fma.rn.f32 r, 0f45800800, 0f45800800, 0f21800000": 0x4B801001,
    "fma.rn.f32 r, 0f45800800, 0f45800800, 0fA1800000": 0x4B801000,
    # (1 + 2^-52)^2 - (1 + 2^-51) = 2^-104
    "fma.rn.f64 d, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002": 919 << 52,
    f"max.f32 r, {NAN}, {ONE}": 0x3F800000,
    f"max.NaN.f32 r, {ONE}, {NAN}": GPU_NAN,
    "min.f32 r, 0f00000000, 0f80000000": 0x80000000,
    f"min.xorsign.abs.f32 r, 0fC0400000, {TWO}": 0xC0000000,
    "abs.bf16x2 r, 0xBF80C000": 0x3F804000,
    "cvt.rn.f32.s32 r, 16777219": 0x4B800002,
    "cvt.rn.bf16.f32 h, 0f3F818000": 0x3F82,
    "cvt.rn.f16.f32 h, 0f477FF000": 0x7C00,  # 65520 overflows
    "cvt.f32.f16 r, 0x0001": 0x33800000,
    "cvt.f64.bf16 d, 0x3FC0": 0x3FF8000000000000,  # 1.5
    f"cvt.rn.bf16x2.f32 r, {ONE}, {TWO}": 0x3F804000,
    f"cvt.rn.f16x2.f32 r, {ONE}, {NAN}": 0x3C007FFF,
    "st.shared.v2.b16 [shared_word], {0x8001, 2}; ld.shared.s8 r, [shared_word+1]": -128,
}

# In a warp whose threads start with their own number. Each gives r as a function of that.
ACROSS_A_WARP = {
    "shfl.sync.bfly.b32 r, thread, 5, 31, -1": lambda lane: lane ^ 5,
    "shfl.sync.up.b32 r, thread, 3, 0, -1": lambda lane: lane - 3 if lane >= 3 else lane,
    "shfl.sync.down.b32 r, thread, 3, 31, -1": lambda lane: lane + 3 if lane < 29 else lane,
    "shfl.sync.idx.b32 r, thread, 39, 31, -1": lambda lane: 7,
    "shfl.sync.idx.b32 r, thread, 2, 0x181F, -1": lambda lane: lane // 8 * 8 + 2,  # in eights
    "redux.sync.add.s32 r, thread, -1": lambda lane: 31 * 32 // 2,
    """st.shared.b32 [shared_word], thread; bar.warp.sync -1; xor.b32 r0, shared_word, 4;
       ld.shared.b32 r, [r0]""": lambda lane: lane ^ 1,
    """mov.b32 r, 0; mov.b32 r0, thread;
       again: add.s32 r, r, r0; sub.s32 r0, r0, 1; setp.gt.s32 p, r0, 0; @p bra again;
       shfl.sync.bfly.b32 r, r, 1, 31, -1""": lambda lane: sum(range((lane ^ 1) + 1)),
}

ATOMIC_OR, ATOMIC_ADD = "atom.global.cta.relaxed.or.b32", "atom.global.gpu.relaxed.add.u64"

# An 8 x 8 matrix of 16-bit numbers fills a warp's shared memory, and r0 points to row lane % 8.
ROWS = "and.b32 r0, thread, 7; mad.lo.u32 r0, r0, 16, global_smem;"
MATRIX = "sync.aligned.m8n8.x1{}.shared.b16"


@pytest.mark.parametrize("lines", WORKED)
def test_a_worked_example(lines):
    target = next(name for name in "phrd" if f" {name}," in lines or f" {name}}}" in lines)
    bits = {"p": 1, "h": 16, "r": 32, "d": 64}[target]
    widen = "selp.b64 d, 1, 0, p" if target == "p" else f"cvt.u64.u{bits} d, {target}"
    out, _ = run(f"{lines}; {widen}; st.global.b64 [buffer], d;", torch.tensor([77]))
    assert hex(out.item() % 2**64) == hex(WORKED[lines] % 2**bits)


@pytest.mark.parametrize("lines", ACROSS_A_WARP, ids=lambda lines: lines[:36])
def test_a_worked_example_across_a_warp(lines):
    assert each_r(f"{lines};") == [ACROSS_A_WARP[lines](lane) for lane in LANES]


@pytest.mark.parametrize("modifier", ["", ".trans"])
@pytest.mark.parametrize("loading", [True, False])
def test_a_matrix_moves_between_shared_memory_and_pairs_in_registers(loading, modifier):
    opcode, matrix = MATRIX.format(modifier), torch.arange(64).short().view(8, 8)
    first, second = (
        ("st.shared.b32 [shared_word], r;", f"ldmatrix.{opcode} {{r}}, [r0];")
        if loading
        else (f"stmatrix.{opcode} [r0], {{r}};", "ld.shared.b32 r, [shared_word];")
    )
    body = f"{ROWS} ld.global.b32 r, [word]; {first} bar.sync 0; {second} st.global.b32 [word], r;"
    out, _ = run(body, matrix.clone())
    assert torch.equal(out, matrix.t() if modifier else matrix)


def test_an_atomic_or_keeps_every_threads_bit():
    body = f"shl.b32 r, 2, thread; setp.lt.u32 p, thread, 9; @p {ATOMIC_OR} r, [buffer], r;"
    out, _ = run(body, torch.tensor([0x1001], dtype=torch.int32))
    assert out.item() == 0x13FF


def test_an_atomic_add_carries_and_shows_each_thread_another_sum():
    body = f"""{ATOMIC_ADD} d, [buffer], 1; mad.wide.u32 word, r, 4, word;
               st.global.b64 [word+8], d;"""
    out, _ = run(body, torch.full((1 + 64,), 2**32 - 5), blocks=2)
    assert out[0] == 2**32 + 59
    assert sorted(out[1:].tolist()) == list(range(2**32 - 5, 2**32 + 59))


def test_every_handler_has_a_worked_example():
    lines = [*WORKED, *ACROSS_A_WARP, "ld.param.b32", ATOMIC_OR, f"ldmatrix.{MATRIX.format('')}"]
    code = parse(f".entry examples() {{ {';'.join(lines)}; }}").code
    assert {find(each.opcode).function for each in code} == {each[1] for each in HANDLERS}


def test_registers_and_shared_memory_start_as_garbage():
    assert 0 not in each_r("mov.b32 r, r3;") + each_r("ld.shared.b32 r, [shared_word];")


def test_every_block_of_a_large_grid_runs_with_shared_memory_of_its_own():
    body = """st.shared.b32 [shared_word], block; bar.sync 0; xor.b32 r0, shared_word, 128;
              ld.shared.b32 r, [r0];"""
    assert each_r(body, threads=64, blocks=300) == [n // 64 for n in range(64 * 300)]


@pytest.mark.parametrize(
    ("access", "requests", "touched"),
    [
        ("ld.global.b32 r, [word];", 2, 2 * 128),
        ("ld.global.b32 r, [word+4];", 2, 2 * 160),
        ("ld.global.b8 h, [word]; ld.global.b8 h, [word+1];", 4, 4 * 128),
        ("ld.global.b32 r, [buffer]; ld.global.b32 r0, [buffer];", 2, 2 * 32),
        ("setp.lt.u32 p, thread, 9; @p ld.global.b32 r, [word];", 1, 64),
    ],
    ids=["coalesced", "shifted", "byte by byte", "repeated", "masked"],
)
def test_traffic_counts_the_sectors_of_each_request(access, requests, touched):
    _, memory = run(access, torch.zeros(65, dtype=torch.int32), threads=64)
    assert (memory.loads.requests, memory.loads.touched) == (requests, touched)
    assert memory.stores.requests == memory.stores.touched == 0

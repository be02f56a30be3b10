"""The executor catches planted faults: in a few lines of PTX, and in qcomm's own kernels."""

import re

import pytest
import torch

from tests.ptx import machine
from tests.ptx.codec_calls import encode, like_ref
from tests.ptx.launch import execute
from tests.ptx.memory import Fault
from tests.ptx.norm_calls import like_float64
from tests.ptx.snippets import each_r, run

STORE, LOAD = "st.shared.b32 [shared_word], thread;", "ld.shared.b32 r, [r0];"
NEIGHBOUR, OTHER_WARP = (f"xor.b32 r0, shared_word, {bit};" for bit in (4, 128))
FIRST, SECOND = (f"setp.eq.u32 {name}, thread, {n};" for n, name in enumerate("pq"))
READ_FIRST = "ld.global.b32 r, [buffer];"
ATOMIC = "atom.global.{}.relaxed.or.b32 r, [buffer], 1;"

# Each runs in two blocks of two warps.
FAULTS = {
    "a store past the end": ("st.global.b32 [word+4], r;", "bounds by thread 63 of block 1"),
    "a load before the start": ("ld.global.b32 r, [word+-4];", "bounds by thread 0 of block 0"),
    "a null pointer": ("mov.b64 d, 0; ld.global.b32 r, [d];", "global access out of bounds"),
    "an unset pointer": ("ld.global.b8 h, [d];", "global access out of bounds"),
    "the next block's shared memory": ("ld.shared.b32 r, [shared_word+4];", "63 of block 0"),
    "a misaligned word": ("ld.global.b32 r, [buffer+2];", "misaligned global access of 4"),
    "a misaligned vector": ("st.shared.v2.b32 [shared_word], {r, r};", "misaligned shared"),
    "a misaligned matrix": (
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [shared_word];",
        "misaligned row",
    ),
    "a load after a store": (NEIGHBOUR + STORE + LOAD, "between a store and a load"),
    "a store after a load": (NEIGHBOUR + LOAD + STORE, "between a load and a store"),
    "a store after a store": (
        f"{NEIGHBOUR} {STORE} st.shared.b32 [r0], thread;",
        "between a store and a store",
    ),
    "one store of many values": ("st.global.b32 [buffer], thread;", "the same store"),
    "a warp's barrier between warps": (f"{OTHER_WARP} {STORE} bar.warp.sync -1; {LOAD}", "race"),
    "a block's barrier between blocks": (
        f"st.global.b32 [word], r; bar.sync 0; {READ_FIRST}",
        "race in global memory .* block 1",
    ),
    "a load between the storing thread's own": (
        f"""{FIRST} {SECOND} mov.b32 r0, global_smem; @p {LOAD} @q {LOAD} @p {LOAD} @p {STORE}""",
        "between a load and a store",
    ),
    "an atomic after a store": (
        "st.global.b32 [word], 0;" + ATOMIC.format("gpu"),
        "between a store and an atomic",
    ),
    "an atomic after a load": (READ_FIRST + ATOMIC.format("gpu"), "between a load and an atomic"),
    "a load after an atomic": (ATOMIC.format("gpu") + READ_FIRST, "between an atomic and a load"),
    "a store after an atomic": (
        ATOMIC.format("gpu") + "st.global.b32 [word], 0;",
        "between an atomic and a store",
    ),
    "a block's atomic between blocks": (ATOMIC.format("cta"), "another block's atomic"),
    "an atomic past the end": ("atom.global.gpu.relaxed.or.b32 r, [word+4], 1;", "out of bounds"),
    "two barriers": (f"{FIRST} @p bra other; bar.sync 0; ret; other: bar.sync 0;", "deadlock"),
    "a shuffle of one lane": (f"{FIRST} @p shfl.sync.idx.b32 r, r, 0, 31, -1;", "part of a warp"),
    "an unknown instruction": ("sin.approx.f32 r, r;", "unknown instruction sin.approx.f32"),
    "an unknown modifier": ("add.rn.ftz.f32 r, r, r;", "unknown instruction add.rn.ftz.f32"),
    "an unknown source": ("mov.u32 r, %clock;", "unknown operand %clock"),
    "an unknown target": ("setp.eq.u32 p|q, r, r;", r"unknown operand p\|q"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(body, message):
    with pytest.raises(Fault, match=message):
        run(body, threads=64, blocks=2)


def test_a_fault_names_its_thread_instruction_and_kernel():
    expected = (
        "a global access out of bounds by thread 31 of block 0, at `st.global.b8 [word+4], h`"
    )
    with pytest.raises(Fault, match=re.escape(f"{expected} in snippet")):
        run("st.global.b8 [word+4], h;")


def test_the_gaps_in_a_strided_tensor_are_out_of_bounds():
    with pytest.raises(Fault, match="out of bounds by thread 15"):
        run("ld.global.b32 r, [word];", torch.zeros(3, 16, dtype=torch.int32)[:, :15])


def test_blocks_race_however_far_apart_they_run():
    body = f"""setp.eq.u32 p, block, 0; @p st.global.b32 [word], r;
               setp.eq.u32 q, block, 999; @q {READ_FIRST}"""
    with pytest.raises(Fault, match=r"race .* block 999"):
        run(body, blocks=1000)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(machine, "MOST_STEPS", 100)
    with pytest.raises(Fault, match="has not ended"):
        run("again: bra.uni again;")


def test_arguments_must_fit_the_parameters():
    with pytest.raises(Fault, match="do not fit"):
        execute(".entry wide(.param .u64 n) { ret; }", [("i32", 1)], (1,), 32, 0)


def test_what_barriers_order_is_no_race():
    twice = f"{OTHER_WARP} {STORE} bar.sync 0; {LOAD} bar.sync 0; st.shared.b32 [shared_word], r;"
    assert each_r(twice, threads=64) == [thread ^ 32 for thread in range(64)]


def test_setting_one_flag_together_is_no_race():
    flag, _ = run("st.global.b32 [buffer], 1;" * 2, torch.zeros(1, dtype=torch.int32), blocks=2)
    assert flag.item() == 1


def encode_with(pattern, replacement):
    like_ref(encode, "int8", 4096 + 7, edit=lambda ptx: re.sub(pattern, replacement, ptx))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"@%p\d+ st\.global", "st.global", "Fault: a global access out of bounds"),
        (r"(ld\.global.*\+ )0", r"\g<1>2", "Fault: a misaligned global access"),
        (r"%ctaid\.x", "0", "AssertionError"),
        (r"mul\.rn", "mul.rz", "Fault: unknown instruction"),
        (r"sub\.rn\.f32", "add.rn.f32", "AssertionError"),
        (r"div\.rn", "div.full", "AssertionError"),
    ],
    ids=["no mask", "misaligned", "one tile", "unknown", "wrong sign", "inexact division"],
)
def test_a_fault_in_a_codec_is_caught(compiling, pattern, replacement, message):
    with pytest.raises(RuntimeError, match=message):
        compiling(encode_with, pattern, replacement)


def norm_without_barriers():
    like_float64("rms", (2, 4096), torch.bfloat16, edit=lambda ptx: re.sub(r"bar\.sync.*", "", ptx))


def test_a_race_in_a_norm_is_caught(compiling):
    with pytest.raises(RuntimeError, match="Fault: a race in shared memory"):
        compiling(norm_without_barriers)

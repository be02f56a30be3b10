import pytest

import qcomm
from qcomm.cli import main
from qcomm.cli.check import kernels
from qcomm.codec import backends
from qcomm.formats import format_names
from tests.programs import on_two_nodes, python
from tests.ranks import HAS_GPU


def check(capsys, device, *parts):
    status = main(["check", "--device", device, "--only", *parts])
    lines = capsys.readouterr().out.splitlines()
    return status, lines, [line for line in lines if line.startswith("FAIL")]


def test_sound_kernels_pass(compiled_backend, capsys, monkeypatch):
    names = format_names()
    if compiled_backend == ("triton", "cpu"):
        # The interpreter takes a second for each format. tests/codecs gives it all of them.
        names = ["bf16", "mx4", "rot7"]
        monkeypatch.setattr(kernels, "format_names", lambda: names)
    status, lines, failed = check(capsys, compiled_backend.device, "formats", "norms")
    assert (status, failed) == (0, [])
    assert lines[0].startswith(f"qcomm {qcomm.__version__}, Python")
    assert lines[2].startswith(f"pass  backend {compiled_backend.name}")
    assert {f"pass  format {name}" for name in names} <= set(lines)
    assert sum(line.startswith("pass  norm") for line in lines) == 6


def test_a_kernel_that_is_one_bit_wrong_is_caught(monkeypatch, capsys):
    codec = pytest.importorskip("qcomm.cpu.codec")

    def encode(input, out, fmt, *args, sound=codec.encode):
        sound(input, out, fmt, *args)
        out[1000] ^= fmt.name == "int4"

    monkeypatch.setattr(codec, "encode", encode)
    status, lines, (failure, _) = check(capsys, "cpu", "formats")
    assert status == 1
    assert failure.startswith("FAIL  format int4: 2 of")
    assert lines[-1].endswith(" passed, 2 failed, 0 skipped")


def test_norm_kernels_that_crash_or_are_slightly_wrong_are_caught(monkeypatch, capsys):
    sound = qcomm.norm.layer_norm
    monkeypatch.setattr(qcomm.norm, "layer_norm", lambda x, *args: sound(x, *args) * _skew(x))
    monkeypatch.setattr(qcomm.norm, "rms_norm", lambda x, *args: x.no_such_thing)
    status, _, failed = check(capsys, "cpu", "norms")
    assert status == 1
    assert "layer_norm" in failed[0]
    assert "outputs are wrong" in failed[0]
    assert failed[1].startswith("FAIL  norm rms_norm: AttributeError")


def _skew(x):
    return 1 if backends.requested() == "ref" else 1.02


def test_a_backend_that_cannot_load_fails():
    command = ["-m", "qcomm", "check", "--device=cpu", "--only", "formats"]
    output, _ = python(*command, status=1, NUMBA_DISABLE_JIT="1")
    assert "skip  format int8: ref would be compared with itself" in output
    assert "FAIL  backend ref: qcomm cannot load its cpu backend" in output


def test_an_unknown_device(capsys):
    assert main(["check", "--device", "abacus"]) == 2
    assert "cannot use --device 'abacus'" in capsys.readouterr().err


def test_alone_it_starts_two_ranks_and_says_what_it_could_not_check(capsys):
    status, lines, failed = check(capsys, "cpu", "collectives", "hooks", "graphs", "sanitizer")
    assert (status, failed) == (0, [])
    assert "2 ranks, gloo on cpu" in lines
    for layout in ("one node", "each rank its own node"):
        assert f"pass  collective all_reduce, {layout}" in lines
        assert f"pass  FSDP2 hook with error feedback, {layout}" in lines
    assert "skip  CUDA graph of all_reduce: it needs a GPU" in lines
    assert "skip  stream sanitizer on the DDP hook: it needs a GPU" in lines
    assert lines[-2].startswith("No GPU was checked: ")
    assert lines[-1] == "22 passed, 0 failed, 17 skipped"


def test_under_torchrun_on_two_nodes_it_checks_both_levels(tmp_path):
    output, _ = on_two_nodes(tmp_path, "check", "--only", "collectives")
    assert "4 ranks on 2 nodes, " in output
    assert output.count("pass  collective all_reduce") == 3
    assert output.endswith("19 passed, 0 failed, 0 skipped\n")


def test_compiled_kernels_pass(capsys):
    status, lines, _ = check(capsys, "cuda" if HAS_GPU else "cpu", "compile")
    assert (status, lines[-1]) == (0, "8 passed, 0 failed, 0 skipped")

"""`qcomm report`."""

import io
import json
import math
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from qcomm.cli import main
from qcomm.metrics.compare import compare_formats
from tests.metrics.truth import NeedsCode, decoded, snr, statistics
from tests.programs import ROOT, python

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

WEIGHT = torch.randn(64, 48, generator=torch.Generator().manual_seed(0))
TENSORS = {"weight": WEIGHT, "steps": torch.arange(3)}
ARRAYS = {name: tensor.numpy() for name, tensor in TENSORS.items()}
ODD_NAME = "$\\frac{a$ <b>%s\x1b[2J\n权"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def _save_safetensors(path):
    pytest.importorskip("safetensors.torch").save_file(TENSORS, path)


WRITERS = {
    "a.pt": lambda path: torch.save(TENSORS, path),
    "old.pth": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
    "misnamed.safetensors": lambda path: torch.save(TENSORS, path),
    "a.safetensors": _save_safetensors,
    "a.npz": lambda path: np.savez(path, **ARRAYS),
    "compressed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "weight.npy": lambda path: np.save(path, ARRAYS["weight"]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_is_measured(report, name):
    WRITERS[name](name)
    result = json.loads(report(name, "--json", "--min-snr", "40").out)
    assert result["tensors"]["weight"]["mx4"]["snr_db"] == snr(WEIGHT, "mx4")
    assert result["skipped"] == ({} if name.endswith(".npy") else {"steps": "int64"})
    assert (result["file"], result["recommended"]) == (name, "rot8")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("length", [0, 1, 9, 60, 5000, -1])
def test_a_truncated_file_gets_one_line(refusal, name, length):
    WRITERS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    assert refusal(name).startswith(f"qcomm report: {name} is truncated or damaged (")


UNDER_A_CAP = """
import resource, sys
import safetensors
from qcomm.cli import main

pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**25,) * 2)
assert all(main(["report", name]) == 2 for name in sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_sound_file_that_does_not_fit_in_memory_is_not_called_damaged(monkeypatch):
    monkeypatch.setitem(TENSORS, "weight", torch.zeros(2**24))  # twice the room under the cap
    monkeypatch.setitem(ARRAYS, "weight", TENSORS["weight"].numpy())
    for name, write in WRITERS.items():
        write(name)
    _, err = python("-c", UNDER_A_CAP, *WRITERS, cwd=Path.cwd())
    for name, line in zip(WRITERS, err.splitlines(), strict=True):
        assert line.startswith(f"qcomm report: there is not enough memory to read {name}; raise")
        Path(name).unlink()


HALF = torch.ones(1).expand(2**32 + 2)  # two of these are just over the limit


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": torch.ones(1).expand(510_000, 510_000)}, "such as x, with 260,099,999,999 more"),
        ({"x": torch.ones(2**12).as_strided([2**10] * 4, [1] * 4)}, "such as x, with"),
        ({"a": HALF, "b": HALF}, "such as b, with 8,589,934,594 more"),
        ({HALF.expand(2, -1): None}, "such as unnamed.0, with"),
    ],
    ids=["expanded", "overlapping", "added-up", "unnamed"],
)
def test_far_more_values_than_a_file_stores_are_refused(refusal, saved, message, is_zip):
    torch.save(saved, "a.pt", _use_new_zipfile_serialization=is_zip)
    assert message in refusal("a.pt")


def test_an_expanded_buffer_is_measured_and_a_skipped_one_has_no_limit(measures):
    buffer = WEIGHT[0].expand(99, -1)
    torch.save({"buffer": buffer, "ids": torch.arange(9).expand(2**40, -1)}, "a.pt")
    assert measures({"buffer": buffer}, "a.pt")["skipped"] == {"ids": "int64"}


@pytest.mark.parametrize("dtype", [">f4", "<f2", ">f8", np.longdouble])
def test_numpy_layouts_are_read_in_row_major_order(report, dtype):
    values = WEIGHT.half()
    np.save("x.npy", np.asfortranarray(values.numpy().astype(dtype)))
    result = json.loads(report("x.npy", "--json", "--formats", "mx4").out)
    assert result["totals"]["mx4"]["snr_db"] == snr(values, "mx4")


def test_odd_arrays_are_measured_or_skipped(report):
    odd = {"objects": np.array([{}]), "text": np.array(["a"]), "complex": np.ones(2, complex)}
    np.savez("a.npz", scalar=1.5, empty=np.empty((0, 2)), **odd)
    result = json.loads(report("a.npz", "--json").out)
    assert list(result["tensors"]) == ["scalar", "empty"]
    assert result["skipped"] == {
        "objects": "pickled objects",
        "text": "str32",
        "complex": "complex128",
    }


def test_an_array_named_like_anothers_member_is_not_mistaken_for_it(measures):
    tensors = {"w": WEIGHT, "w.npy": WEIGHT[:3]}  # stored as w.npy and w.npy.npy
    np.savez("a.npz", **tensors)
    measures(tensors, "a.npz")


def test_a_training_checkpoint_gets_tables_notes_and_advice(report):
    moments = {0: {"exp_avg_sq": WEIGHT.square() * 1e-12}}
    torch.save({"model": TENSORS, "optimizer": {"state": moments}, "epoch": 3}, "run.ckpt")
    out, err = report("run.ckpt", "--formats", "bf16", "fp16", "--min-snr", "50")
    formats, tensors, notes, advice = (part.splitlines() for part in out.split("\n\n"))
    assert formats[0] == "run.ckpt: 2 tensors, 6,144 values"
    name, bits, total, lowest, _, underflow, overflow = formats[2].split()
    assert (name, bits, lowest, underflow, overflow) == ("fp16", "16.00", "0.0", "50%", "0%")
    assert total == f"{statistics(WEIGHT, WEIGHT.half())['snr_db']:.1f}"
    names = {line.split()[-1] for line in tensors[2:]}
    assert names == {"model.weight", "optimizer.state.0.exp_avg_sq"}
    assert notes == ["Skipped: model.steps (int64), epoch (int)"]
    assert advice[0].startswith("Recommended: fp16 ")  # fp16 loses only the optimizer's state
    assert advice[0].endswith("every parameter at least 50 dB")
    assert err.startswith("measuring 1/4: model.weight")


def test_json_is_strict(report):
    torch.save({"exact": torch.ones(2), "lost": torch.tensor(1e9), "no": torch.ones(0)}, "a.pt")
    result = json.loads(report("a.pt", "--json").out, parse_constant=pytest.fail)
    snrs = [reports["fp16"]["snr_db"] for reports in result["tensors"].values()]
    assert snrs == ["Infinity", "-Infinity", "NaN"]


def test_progress_on_a_terminal_is_wiped(report, monkeypatch):
    torch.save(WEIGHT, "a.pt")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = report("a.pt").err
    assert progress.startswith("\r\x1b[Kmeasuring 1/1: tensor as ")
    assert progress.endswith("\r\x1b[K")


def test_names_stay_text_in_tables_whatever_the_encoding(monkeypatch):
    torch.save({ODD_NAME: WEIGHT, "b": WEIGHT}, "a.pt")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", "a.pt"]) == 0
    assert rb"  $\frac{a$ <b>%s\x1b[2J\n\u6743" + b"\n" in sys.stdout.buffer.getvalue()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "odd",
    [{ODD_NAME: WEIGHT, "$x^$" * 99: WEIGHT * 1e9, "nan": WEIGHT * math.nan}, WEIGHT * math.nan],
    ids=["mixed", "nothing-to-draw"],
)
def test_a_plot_is_written_whatever_the_names_and_values(report, odd):
    image = pytest.importorskip("matplotlib.image")
    torch.save(odd, "$_$.pt")
    report("$_$.pt", "--plot", "out.png")
    assert image.imread("out.png").std() > 0


def test_a_plot_that_cannot_be_written_gets_one_line_after_the_report(capsys):
    pytest.importorskip("matplotlib")
    torch.save(WEIGHT, "a.pt")
    Path("out.png").symlink_to("/dev/full")  # it opens, like a file on a full disk
    assert main(["report", "a.pt", "--formats", "mx4,int8", "--plot", "out.png"]) == 2
    out, err = capsys.readouterr()
    assert "Recommended: int8" in out
    assert err.splitlines()[-1].startswith("qcomm report: cannot write out.png: ")


def test_the_plot_shows_the_figures():
    pytest.importorskip("matplotlib")
    from qcomm.metrics.plot import draw

    tensors = {"easy": WEIGHT.sign() + WEIGHT / 99, "hard": WEIGHT}
    left, right = draw(compare_formats(tensors, 10, formats=["mx4", "fp32"]), "title").axes
    marks = {line.get_label(): line.get_xydata()[0].tolist() for line in left.lines}
    assert marks["mx4 (recommended for gradients)"] == [4.25, snr(WEIGHT, "mx4")]
    assert left.lines[0].get_ydata()[1] == snr(torch.cat([*tensors.values()]), "mx4")
    top = left.get_yticklabels()[-1]
    assert (top.get_text(), marks["fp32"]) == ("exact", [32, top.get_position()[1]])
    assert [label.get_text() for label in right.get_yticklabels()] == ["hard", "easy"]
    assert list(right.lines[0].get_xdata()) == [snr(tensors[n], "mx4") for n in ("hard", "easy")]


def _zip_of_text(path, member="notes.txt"):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, "hello")


def _flip_a_bit(path):
    np.savez(path, weight=ARRAYS["weight"])
    data = bytearray(path.read_bytes())
    data[9000] ^= 1
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("missing\n.pt", lambda path: None, r"cannot read missing\n.pt: No such file"),
        ("folder", Path.mkdir, "folder has no file of tensors"),
        ("a.pt", lambda path: path.write_text("some other text"), "qcomm reads .pt, "),
        ("a.pt", lambda path: path.write_text(LFS_POINTER), "run git lfs pull"),
        ("a.pt", lambda path: path.write_bytes(bytes(999)), "damaged (it starts with zeros"),
        ("a.npz", _zip_of_text, "qcomm reads .pt, "),
        ("a.npz", lambda path: _zip_of_text(path, "w.npy"), "damaged (w.npy is not an array"),
        ("a.npz", _flip_a_bit, "damaged (Bad CRC"),
        ("a.pt", lambda path: torch.save({"x": NeedsCode()}, path), "only x (touch)"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps(NeedsCode())), "did not write"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps([1], 2)), "torch.save did not write"),
        ("a.pt", lambda path: torch.jit.script(torch.nn.ReLU()).save(path), "TorchScript"),
        ("a.npy", lambda path: np.save(path, np.array([NeedsCode()])), "need code"),
        (
            "a.npy",
            lambda path: np.save(path, np.arange(3)),
            "no float tensor to measure, only a (in",
        ),
        ("a.pt", lambda path: torch.save({}, path), "no float tensor"),
    ],
)
def test_a_file_that_cannot_be_measured_gets_one_line(refusal, name, write, message):
    write(Path(name))
    assert message in refusal(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formats", "mx5"], "unknown format 'mx5'"),
        (["--min-snr", "nan"], "--min-snr is NaN"),
        (["--plot", "a.pt"], "end it in .png"),
        (["--plot", "nowhere/a.png"], "there is no folder nowhere"),
    ],
)
def test_bad_options_are_refused_before_measuring(refusal, options, message):
    torch.save(WEIGHT, "a.pt")
    assert message in refusal("a.pt", *options)


def test_a_missing_extra_gets_an_install_hint(refusal, monkeypatch):
    _save_safetensors("a.safetensors")
    monkeypatch.delitem(sys.modules, "qcomm.metrics.plot", raising=False)
    for extra in ("matplotlib", "safetensors"):
        monkeypatch.setitem(sys.modules, extra, None)
    assert "pip install safetensors" in refusal("a.safetensors")
    assert "pip install matplotlib" in refusal("a.safetensors", "--plot", "a.png")


def _advice(out):
    return out.split("\n\n")[-1].splitlines()


def test_the_advice_and_the_plot_are_the_guides(report):
    matplotlib = pytest.importorskip("matplotlib")
    from qcomm.metrics.plot import draw

    guide = (ROOT / "docs/choosing-a-format.md").read_text()
    first, second = re.search(r"starts from `(\w+)`, and then offers `(\w+)`", guide).groups()
    torch.save(WEIGHT, "a.pt")
    assert json.loads(report("a.pt", "--json").out)["recommended"] == first
    recommended, next_step, warning = _advice(report("a.pt").out)
    assert recommended.startswith(f"Recommended: {first} ")
    lowest = statistics(WEIGHT, decoded(WEIGHT, second))["snr_db"]
    assert next_step.endswith(f"limit: {second} (4.25 bits), with at least {lowest:.1f} dB")
    assert re.search("not weights or activations.*warm-up", warning)

    left, _ = draw(compare_formats(WEIGHT, 31), "title").axes
    marks = {line.get_label(): line for line in left.lines if " (" in line.get_label()}
    assert list(marks) == [
        f"{second} (for gradients, if the network is still the limit)",
        f"{first} (recommended)",
        "hfp8 (collectives refuse it)",
    ]
    alphas = [matplotlib.colors.to_rgba(line.get_markerfacecolor())[3] for line in marks.values()]
    assert alphas == [1, 1, 0]


@pytest.mark.parametrize(
    ("options", "format", "remarks"),
    [
        (["--min-snr", "20"], "rot4", ["Start with rot6", "So few bits"]),
        (["--formats", "mx4", "--min-snr", "15"], "mx4", ["Start with", "Unless", "So few bits"]),
        (["--formats", "mx4,int4"], "int4", ["Start with rot6", "So few bits"]),
        (["--formats", "mx4,int8"], "int8", []),
    ],
)
def test_few_bits_come_with_the_guides_conditions(report, options, format, remarks):
    torch.save(WEIGHT, "a.pt")
    lines = _advice(report("a.pt", *options).out)
    for line, start in zip(lines, [f"Recommended: {format} ", *remarks], strict=True):
        assert line.startswith(start)


def test_a_total_above_the_target_does_not_put_a_mark_there():
    pytest.importorskip("matplotlib")
    from qcomm.metrics.plot import draw

    comparison = compare_formats({"norm": torch.ones(4096), "weight": WEIGHT.repeat(2, 1) / 99}, 41)
    assert comparison.totals["mx4"].snr_db > 41
    left, _ = draw(comparison, "title").axes
    marks = [(*line.get_xydata()[0], line.get_label()) for line in left.lines[1::2]]
    assert min(mark for mark in marks if mark[1] >= 41)[2] == "rot8 (recommended)"


def test_rot4_is_not_the_next_step_where_it_is_too_noisy(report):
    torch.save({"w": WEIGHT, "tiny": WEIGHT[:8] * 1e-41}, "a.pt")
    assert _advice(report("a.pt").out)[1:] == [
        "  overrides={'*.tiny': 'fp32'}",
        "rot4 (4.41 bits) would give tiny only 0.0 dB",
    ]

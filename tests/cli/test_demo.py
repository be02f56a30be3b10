import re

import pytest
import torch

from qcomm.cli import language_model, main
from tests.programs import on_two_nodes, python


def rows(output):
    lines = output.partition("gradient SNR\n")[2].partition("\n\n")[0].splitlines()
    return {name: cells for name, *cells in (re.split(r" {3,}", line) for line in lines)}


def number(cell):
    return float(cell.split()[0].replace(",", ""))


def exponent_bits():
    """For each value of the model: a byte for each row and each column."""
    shapes = [torch.atleast_2d(each).shape for each in language_model.Transformer().parameters()]
    return 8 * sum(map(sum, shapes)) / sum(shape.numel() for shape in shapes)


def test_the_demo_learns_alike_with_fewer_bytes():
    output, _ = python("-m", "qcomm", "demo", "--steps", 20)
    table = rows(output)
    assert list(table) == ["plain DDP", "default", "rot4"]
    losses, traffic = ([number(cells[column]) for cells in table.values()] for column in (0, 1))
    assert losses[0] < 3.5  # guessing costs ln(256) = 5.5
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    assert losses[0] != losses[2] == pytest.approx(losses[0], rel=0.05)
    bits = [32 * sent / traffic[0] for sent in traffic]
    assert bits == pytest.approx(
        [32, 5.25 + exponent_bits(), 4.25 + exponent_bits()], rel=0.01
    )  # padding
    snrs = [number(table[name][3]) for name in ("default", "rot4")]
    assert snrs == pytest.approx([45.5 - 3, 21.5 - 3], abs=0.5)  # two roundings, in step 0
    assert "step 20/20" in output
    assert "loopback is no bottleneck" in output


def test_on_two_nodes_with_a_text_of_ones_own(tmp_path):
    text = tmp_path / "short.txt"
    text.write_bytes(language_model.python_manual()[: language_model.SHORTEST_TEXT])
    options = ["--steps=3", f"--text={text}", "--formats", "BF16,int4", "--error-feedback"]
    output, _ = on_two_nodes(tmp_path, "demo", *options)
    table = rows(output)
    assert list(table) == ["plain DDP", "bf16", "int4"]
    assert output.count("1,300 bytes of text: 3 steps, 4 ranks on 2 nodes") == 1
    size = sum(parameter.numel() for parameter in language_model.Transformer().parameters())
    bits = [8 * number(cells[1]) / size for cells in table.values()]
    assert bits == pytest.approx([32, 16, 4.5 + exponent_bits()], rel=0.001)
    assert "(2.0x fewer; 1.0x against bf16)" in table["bf16"][1]


def test_with_no_format_plain_ddp_trains_alone():
    output, _ = python("-m", "qcomm", "demo", "--steps=1", "--formats", ",")
    table = rows(output)
    assert list(table) == ["plain DDP"]
    size = sum(parameter.numel() for parameter in language_model.Transformer().parameters())
    assert number(table["plain DDP"][1]) == 4 * size  # a ring of two sends half, twice


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formats", "int8,int3"], "unknown format 'int3'; use one of"),
        (["--formats", "hfp8"], "use 'fp8'"),
        (["--steps", "0"], "--steps 0"),
        (["--text", "missing.txt"], "cannot read --text 'missing.txt'"),
        (["--text", "tiny.txt"], "has 5 bytes; give at least"),
    ],
)
def test_bad_options_get_one_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.txt").write_text("hello")
    assert main(["demo", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

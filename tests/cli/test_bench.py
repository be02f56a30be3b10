"""`qcomm bench`. No test here depends on how long a call takes."""

import argparse
import contextlib
import functools
import io
import json
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist

import qcomm
from qcomm.cli import bench, main, options
from qcomm.cli.bench import sweep, text, truth
from qcomm.cli.bench.collectives import COLLECTIVES
from qcomm.cli.bench.timing import take_turns
from tests.programs import python

CPU = torch.device("cpu")
ROT5 = qcomm.get_format("rot5")
NODES = "aab"  # nodes of unequal size, and a number of ranks that divides no power of two


def _command(rank, world, *words):
    """Return the status, usage error and output of one rank. `words` has each rank's options."""
    bench.add_arguments(parser := argparse.ArgumentParser())
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status, fault = bench._as_a_rank(CPU, parser.parse_args(words[rank].split()))
    return status, fault, out.getvalue()


def test_alone_it_starts_two_ranks_and_says_that_they_show_no_network(tmp_path):
    words = "--collectives all_reduce -b 4K -e 16K -f 4 --json out.json --plot out.svg"
    out, err = python("-m", "qcomm", "bench", *words.split(), cwd=tmp_path)
    assert "2 ranks on 1 node" in out
    assert "One node shows nothing about the network" in out
    assert "sizes" not in err  # the progress bar stays out of a log
    rows = json.loads((tmp_path / "out.json").read_text())["collectives"]["all_reduce"]["sizes"]
    assert [row["bytes"] for row in rows] == [4096, 16384]
    lines = [line.split() for line in out.splitlines() if line.endswith(" ok")]
    for cells, row in zip(lines, rows, strict=True):
        shown = [float(cells[column].replace(",", "")) for column in (2, 7)]
        times = [each["seconds"] * 1e6 for each in (row["torch"], row["qcomm"]["rot5"])]
        assert shown == pytest.approx(times, abs=0.5)
    assert "speed-up over torch in bf16" in (tmp_path / "out.svg").read_text()


def test_on_two_nodes_json_has_the_figures_of_nccl_tests_and_the_formats_error(ranks):
    words = "-b 20K -e 1M -f 8 --max-seconds 1e-9 --json"
    (status, fault, out), *others = ranks(NODES).run(_command, *[words] * 3)
    assert [(status, fault), *others] == [(0, ""), (0, "", ""), (0, "", "")]
    report = json.loads(out)
    assert (report["ranks"], report["nodes"], report["passed"]) == (3, 2, True)
    assert report["link_gbits"] > 0
    assert list(report["collectives"]) == list(COLLECTIVES)
    for name, result in report["collectives"].items():
        (row,) = result["sizes"]
        assert row["bytes"] == 24 * 1024  # the next multiple of 3 ranks' 1,024 values
        assert "Stopped before 162 KiB" in result["stopped"]
        theirs, ours, passes = row["torch"], row["qcomm"]["rot5"], 1 + (name == "all_reduce")
        assert ours["speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
        assert ours["algbw"] == pytest.approx(row["bytes"] / ours["seconds"] / 1e9)
        assert ours["busbw"] == pytest.approx(ours["algbw"] * passes * 2 / 3)
        # docs/formats.md gives 27.4 dB, and the worst window is a few deviations of 4% above it.
        assert ours["error"] == pytest.approx(math.sqrt(passes) * 10 ** (-27.4 / 20), rel=0.2)
        assert (theirs["error"] == 0) == (name in ("all_gather", "all_to_all"))
    # A ring of 3 sends 4/3 of the tensor from a node, where 1/2 would do.
    assert "2.67 times the bytes" in report["collectives"]["reduce_scatter"]["caveat"]


@pytest.mark.parametrize(
    ("format", "snr_db"), [("rot2", 8.9), ("rot8", 45.5), ("int8", 46.7), ("fp8", 32.5)]
)
def test_the_limit_follows_the_documented_snr(format, snr_db):
    limit = truth.error_limit(COLLECTIVES["all_gather"], qcomm.get_format(format), 64)
    expected = 1.5 * math.hypot(10 ** (-snr_db / 20), 2**-8 / math.sqrt(3))
    assert limit == pytest.approx(expected, rel=0.03)  # the SNR is rounded, and this is a sample


def _then(spoil, name, output, input, format):
    COLLECTIVES[name].ours(output, input, format=format)
    if dist.get_rank() == 2:
        spoil(output)


def _narrower(name, output, input, format):
    COLLECTIVES[name].ours(output, input, format="rot4")


def _nothing(name, output, input, format=None):
    pass


def _one_nan(output):
    output[-1] = math.nan


def _one_bit(output):
    output.view(torch.int16)[-1] ^= 1


def _swap_shares(output):
    output.copy_(output.roll(len(output) // 3))


def _check(rank, world, name, ours):
    collective, inputs = COLLECTIVES[name], truth.Truth(CPU)
    # An output this long is compared in several parts.
    lengths = collective.lengths(300 * truth.WINDOW, world)
    output, input = map(inputs.input, lengths)
    ours(name, output, input, ROT5)
    return inputs.check(collective, output, ROT5).check


@pytest.mark.parametrize(
    ("name", "ours", "expected"),
    [
        *(
            pytest.param(name, functools.partial(_then, len), "ok", id=f"{name}-unspoiled")
            for name in COLLECTIVES
        ),
        *(pytest.param(name, _narrower, "WRONG", id=f"{name}-a-bit-less") for name in COLLECTIVES),
        ("reduce_scatter", functools.partial(_then, _one_nan), "WRONG"),
        ("all_to_all", functools.partial(_then, _swap_shares), "WRONG"),
        ("all_reduce", functools.partial(_then, _swap_shares), "WRONG"),
        ("all_reduce", functools.partial(_then, _one_bit), "RANKS DIFFER"),
        ("all_gather", functools.partial(_then, _one_bit), "RANKS DIFFER"),
    ],
)
def test_every_rank_sees_a_fault_on_any(ranks, name, ours, expected):
    assert ranks(NODES).run(_check, name, ours) == [expected] * 3


def _with_an_idle_rival(rank, world, side, path):
    broken = COLLECTIVES["all_gather"]._replace(**{side: functools.partial(_nothing, "")})
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status, _ = bench.measure(CPU, sweep.Plan([broken], [ROT5], [1, 1 << 50]), path)
    return status, out.getvalue()


@pytest.mark.parametrize(("side", "name"), [("ours", "rot5"), ("theirs", "torch")])
def test_a_call_that_does_nothing_fails_on_all_ranks_and_never_pays(ranks, tmp_path, side, name):
    path = tmp_path / "out.json"
    statuses, (out, *_) = zip(*ranks(NODES).run(_with_an_idle_rival, side, path), strict=True)
    assert statuses == (1, 1, 1)
    assert f"all_gather, {name} at 6 KiB: WRONG" in out
    assert "pay" not in out
    assert "might not fit" in out  # the second size
    report = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert not report["passed"]
    assert report["collectives"]["all_gather"]["pays_from"] == {"rot5": None}


def _turns(rank, world):
    log = []
    calls = {name: functools.partial(log.append, name) for name in "ab"}
    times = take_turns(calls, CPU, 9, 0, functools.partial(log.append, " "))
    return "".join(log).split(), times


def test_ranks_share_their_times_and_leave_out_the_warm_up(ranks):
    (log, times), *others = ranks(NODES).run(_turns)
    assert others == [(log, times)] * 2
    assert [sorted(log[start : start + 2]) for start in range(0, len(log), 2)] == [["a", "b"]] * 4
    assert list(map(len, times.values())) == [3, 3]


@pytest.mark.parametrize(
    ("speedups", "verdict"),
    [
        pytest.param([0.5, 1.05, 3], "pays from 2 KiB: 3.00 times", id="at-the-threshold"),
        pytest.param([2, 1.049, 3], "pays from 4 KiB: 3.00 times", id="after-a-dip"),
        pytest.param([2, 2, 2], "pays from 1 KiB, the smallest size tried", id="always"),
        pytest.param([2, 2, 1.049], "does not pay here: 1.04 times", id="not-at-the-largest"),
        pytest.param([], "was not measured", id="no-size-fits"),
    ],
)
def test_a_format_pays_from_the_size_after_which_it_keeps_paying(speedups, verdict):
    rows = [{"bytes": 1024 << k, "qcomm": {"rot5": {"speedup": s}}} for k, s in enumerate(speedups)]
    assert text._verdict(rows, "rot5", sweep.pays_from(rows, "rot5")).startswith(verdict)


def _bar_on_a_terminal(rank, world):
    reader, writer = os.openpty()
    pytest.importorskip("termios").tcsetwinsize(writer, (24, 80))
    with open(writer, "w") as terminal, contextlib.redirect_stderr(terminal):
        _command(rank, world, *["--collectives all_gather -b 6K -e 6K"] * world)
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(reader, 1 << 16)
    os.close(reader)
    return "all_gather 6 KiB" in shown.decode()


def test_rank_0_draws_a_progress_bar_on_a_terminal(ranks):
    assert ranks(NODES).run(_bar_on_a_terminal) == [True, False, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param(["--plot /no/folder/a.png"] * 3, "cannot write --plot", id="only-0-looks"),
        pytest.param(["", "", "-b 1X"], "--min-bytes '1X'", id="one-node-is-wrong"),
        pytest.param(["", "", "--formats int8"], "['int8'] on rank 2", id="nodes-differ"),
        pytest.param(["-b 9000G -e 9000G"] * 3, "--min-bytes 9000 GiB might not fit", id="huge"),
    ],
)
def test_all_ranks_refuse_what_one_rank_finds(ranks, words, message):
    for status, fault, out in ranks(NODES).run(_command, *words):
        assert (status, out) == (2, "")
        assert message in fault


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--formats int8,int3", "--formats: unknown format 'int3'; use one of"),
        ("--formats hfp8", "use 'fp8'"),
        ("--formats ,", "--formats ',' is empty"),
        ("--collectives all_reduce,scan", "--collectives 'scan' is unknown; use any of"),
        ("-b 0", "--min-bytes '0' is not a size"),
        ("-e 1T", "--max-bytes '1T' is not a size"),
        ("-b 2M -e 1M", "--max-bytes 1M is below --min-bytes 2M"),
        ("-f 1", "--factor 1"),
        ("--max-seconds nan", "--max-seconds nan"),
        ("--json .", "cannot write --json '.'"),
        ("--plot a.txt", "--plot 'a.txt' is no image's name"),
        ("--json new.json --plot old.png", "--plot needs matplotlib: pip install"),
    ],
)
def test_bad_options_get_one_line_and_change_no_file(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "old.png").write_text("old")
    assert main(["bench", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_sizes_are_in_powers_of_1024():
    sizes = [options.size("-b", word) for word in ("8", "64k", "1.5M", "2GiB", "3KB")]
    assert sizes == [8, 65_536, 1_572_864, 2_147_483_648, 3072]

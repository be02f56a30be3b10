import json
from types import SimpleNamespace

import pytest
import torch

from qcomm.cli import main
from tests.metrics.truth import assert_describes, decoded


@pytest.fixture(autouse=True)
def _one_thread():
    """Use one thread, because torch's threads spin-wait and so stall on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists(), "a file's code ran"


@pytest.fixture
def report(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["report", *words]) == 0
        return capsys.readouterr()

    return run


@pytest.fixture
def measures(report):
    """Check that a report on `paths` covers just the `expected` tensors, and return its JSON."""

    def run(expected, *paths):
        result = json.loads(report(*paths, "--json", "--formats", "mx4").out)
        assert sorted(result["tensors"]) == sorted(expected)
        for name, x in expected.items():
            fields = {
                k: float(v) for k, v in result["tensors"][name]["mx4"].items() if k != "format"
            }
            assert_describes(SimpleNamespace(**fields), x, decoded(x.detach().float(), "mx4"))
        return result

    return run


@pytest.fixture
def refusal(capsys):
    """Run a report that must fail, and return the one line that it prints."""

    def run(*words):
        capsys.readouterr()
        assert main(["report", *words]) == 2
        out, err = capsys.readouterr()
        (line,) = err.splitlines()
        assert not out
        return line

    return run

"""Run each check in `checks/` over the stubs of CUDA and NCCL, all in one child process."""

import importlib
import multiprocessing
import subprocess
import sys

import pytest

from devtools import stub_cuda
from tests.programs import ROOT

if reason := stub_cuda.obstacle():
    pytest.skip(reason, allow_module_level=True)


def checks():
    topics = "tracer", "ordering", "stages", "repeats", "compiling", "capture", "regions", "weights"
    for topic in (
        *topics,
        "communicators",
        "sanitizer",
    ):  # which is last, since it slows the process for good
        module = importlib.import_module(f"tests.streams.checks.{topic}")
        for name, check in vars(module).items():
            if name.startswith("check_"):
                for case in getattr(check, "cases", [None]):
                    label = "-".join(filter(None, [topic, name.removeprefix("check_"), case]))
                    yield pytest.param(module.__name__, name, case, id=label)


class Child:
    """It starts on demand, and again after an error, which may have left torch in mid-capture."""

    def __init__(self, variables):
        self._variables, self._process = variables, None

    def run(self, *check):
        """The traceback, if the check fails."""
        if self._process is None:
            self._pipe, theirs = multiprocessing.Pipe()
            command = [sys.executable, "-m", "tests.streams.child", str(theirs.fileno())]
            with theirs:
                self._process = subprocess.Popen(
                    command, env=self._variables, cwd=ROOT, pass_fds=[theirs.fileno()]
                )
        usable = False
        try:
            self._pipe.send(check)
            failure, usable = self._pipe.recv()
        finally:
            if not usable:
                self.close()
        return failure

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._process = None


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    with stub_cuda.environment() as variables:
        variables = {k: v for k, v in variables.items() if not k.startswith("QCOMM_")}
        # Its kernels have no machine code, so no other process may find them.
        variables["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
        child = Child(variables)
        yield child
        child.close()


@pytest.mark.parametrize(("module", "name", "case"), list(checks()))
def test_over_the_stubs(child, module, name, case):
    if failure := child.run(module, name, case):
        pytest.fail(failure, pytrace=False)

"""A pytest plugin that shares tests among processes, and keeps a record that outlives them.

Every process collects the same tests, and claims each batch by making a file in one folder.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_report.jobs import AGAIN


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="the folder")
    parser.addoption("--batch", type=int, help="tests to a claim; by default, a file's")
    parser.addoption("--one-in", type=int, default=1, help="run only one test in so many")


def pytest_configure(config):
    config.pluginmanager.register(_Worker(config.option.claims))


class _Worker:
    def __init__(self, folder):
        self._folder, self._failed = folder, False

    def _record(self, test, outcome, note=""):
        with open(self._folder / f"{os.getpid()}.jsonl", "a") as file:
            print(json.dumps([test, outcome, note]), file=file)

    def _report(self, report):
        if report.failed:
            self._failed = True
            crash = getattr(report.longrepr, "reprcrash", None)
            lines = (crash.message if crash else str(report.longrepr)).strip().splitlines() or [""]
            # The error of a rank, or of an import, is the last line of a traceback.
            note = lines[-1 if crash is None or "Traceback" in lines[0] else 0]
            self._record(report.nodeid, "failed", note[:200])
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}", flush=True)
        elif report.skipped:
            reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "expected"
            self._record(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.when == "call":
            self._record(report.nodeid, "passed")

    def pytest_collectreport(self, report):
        self._report(report)

    def pytest_runtest_logreport(self, report):
        self._report(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return report.outcome if report.when == "call" else "", "", ""  # no dots

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        options = session.config.option
        items = session.items[:: options.one_in]
        (self._folder / f"{os.getpid()}.count").write_text(str(len(items)))
        if options.batch:
            batches = [items[at : at + options.batch] for at in range(0, len(items), options.batch)]
        else:
            batches = [list(same) for _, same in itertools.groupby(items, lambda item: item.path)]
        for number, batch in enumerate(batches):
            try:
                (self._folder / f"{number}.claim").touch(exist_ok=False)
            except FileExistsError:
                continue
            for item, following in zip(batch, [*batch[1:], None], strict=True):
                self._failed = False
                self._record(item.nodeid, "unfinished")
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                if self._failed and _gpu_is_lost():
                    pytest.exit("an error on the GPU would fail every later test here", AGAIN)
        (self._folder / "all claimed").touch()
        return True


def _gpu_is_lost():
    torch = sys.modules["torch"]
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

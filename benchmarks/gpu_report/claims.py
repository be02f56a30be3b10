"""A pytest plugin that shares tests among processes, and keeps a record that outlives them.

Every process collects the same tests, and claims each batch by making a file beside its record.
It leaves out the tests that have a result in any record there.
"""

import faulthandler
import functools
import itertools
import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_report import tasks

_HUNG = 150  # seconds for a test, after which its process ends. pytest-timeout, if any, acts first


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="this process's file of results")
    parser.addoption("--batch", type=int, help="tests to a claim; by default, a file's")
    parser.addoption("--one-in", type=int, default=1, help="run only one test in so many")


def pytest_configure(config):
    config.pluginmanager.register(_Worker(config.option.record))


class _Worker:
    def __init__(self, record):
        self._folder, self._failed = record.parent, False
        self._record = functools.partial(tasks.append, record)
        self._stderr = os.dup(2)  # which pytest captures during a test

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
        items, ended = session.items[:: options.one_in], tasks.results_in(self._folder)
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
            left = [item for item in batch if item.nodeid not in ended]
            for item, following in itertools.pairwise([*left, None]):
                self._run(item, following)
        (self._folder / "all.claim").touch()
        return True

    def _run(self, item, following):
        self._failed = False
        self._record(item.nodeid, tasks.STARTED)
        faulthandler.dump_traceback_later(_HUNG, exit=True, file=self._stderr)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        faulthandler.cancel_dump_traceback_later()
        if self._failed and _gpu_is_lost():
            pytest.exit("an error on the GPU would fail every later test here", tasks.GPU_LOST)


def _gpu_is_lost():
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

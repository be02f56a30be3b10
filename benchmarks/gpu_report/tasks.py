"""The things that a report runs. Each keeps its results in a folder, for the parts that follow."""

import collections
import json
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.gpu_report.jobs import Job

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "FAILED", "skipped", "not run"
STARTED = "started"  # in a suite's records, before each test
GPU_LOST = 75  # the exit status of a test process whose later tests would all fail

_PYTEST = [
    *(sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_report.claims"),
    *("-p", "no:cacheprovider", "-qq", "--no-summary", "--tb=short"),
    *("--continue-on-collection-errors", "-o", "timeout=120"),
]


class Outcome(NamedTuple):
    status: str
    words: str
    is_finished: bool  # a task can have failed already, and still have work left
    notes: Sequence[str] = ()  # lines that start with "FAIL", "not run" or "skip"
    tables: Sequence[str] = ()


_NOT_REACHED = Outcome(NOT_RUN, "not reached", is_finished=False)


class Skipped(NamedTuple):
    """What cannot run on this machine."""

    name: str
    why: str

    def jobs(self, folder, cores):
        return []

    def outcome(self, folder):
        return Outcome(SKIPPED, self.why, is_finished=True)


class Command(NamedTuple):
    """One process, which starts over if the end of a part stops it."""

    name: str
    command: Sequence[str]
    cores: int = 1
    patience: float = 300  # seconds of silence. A part is longer, so that a hang is found out
    environment: Mapping[str, str] = {}
    unsupported: str = ""  # what it prints on a machine that it cannot run on
    is_all_table: bool = False  # the summary repeats all its lines, and not just Markdown tables

    def jobs(self, folder, cores):
        def save(job):
            draft = folder / "draft"  # so that the result is whole, even if the report is killed
            draft.write_text(json.dumps([job.status, job.hangs, job.seconds, job.lines]))
            draft.replace(folder / "result.json")

        return [
            Job(self.name, self.command, self.cores, self.patience, self.environment, ended=save)
        ]

    def outcome(self, folder):
        if not (folder / "result.json").exists():
            return _NOT_REACHED
        status, hangs, seconds, lines = json.loads((folder / "result.json").read_text())
        if self.unsupported and any(self.unsupported in line for line in lines):
            return Outcome(SKIPPED, self.unsupported, is_finished=True)
        notes = [line for line in lines if line.startswith(("FAIL  ", "not run  ", "skip  "))]
        tables = ["\n".join(lines)] if self.is_all_table else _tables(lines)
        has_failures = any(note.startswith("FAIL") for note in notes)
        if status is None and not hangs:
            cases = sum(line.startswith(("pass  ", "FAIL  ")) for line in lines)
            words = f"stopped after {seconds:.0f} s" + f" and {cases} of its cases" * bool(cases)
            return Outcome(FAILED if has_failures else NOT_RUN, words, False, notes, tables)

        fault = f"silent for {self.patience:g} s" if status is None else f"exit status {status}"
        if status != 0 and not has_failures:
            last = next(filter(str.strip, reversed(lines)), "nothing")
            notes.append(f"FAIL  {self.name} last said: {last}")
        totals = (" passed, ", " met, ", "ERROR SUMMARY")
        words = [line.strip("= ") for line in lines if any(each in line for each in totals)]
        words = "; ".join([*[fault] * (status != 0), *words, f"{seconds:.0f} s"])
        return Outcome(PASSED if status == 0 else FAILED, words, True, notes, tables)


def _tables(lines):
    """Each Markdown table, without its padding."""
    rows = (" ".join(line.split()) if line.startswith("|") else "" for line in lines)
    return [table.strip() for table in "\n".join(rows).split("\n\n") if table.strip()]


class Suite(NamedTuple):
    """Tests, which `claims.py` shares among processes. A later part runs those that are left."""

    name: str
    arguments: Sequence[str]
    cores: int = 1  # for each process

    def jobs(self, folder, cores):
        """A process starts only if some tests are still unclaimed."""
        for claim in folder.glob("*.claim"):
            claim.unlink()
        return [self._job(folder) for _ in range(max(1, min(cores, 16) // self.cores))]

    def _job(self, folder):
        record = folder / f"{uuid.uuid4().hex}.jsonl"

        def ended(job):
            """A test whose process died has failed. One that the report stopped has not run."""
            if job.status is None:
                return False
            test, outcome, _ = [["", "", ""], *_read(record)][-1]
            note = f"its process ended with status {job.status}"
            if outcome == STARTED:
                append(record, test, "failed", note)
            elif not any(folder.glob("*.count")):
                append(record, self.name, "failed", f"{note}, before it had collected any test")
            return outcome == STARTED or job.status == GPU_LOST

        command = [*_PYTEST, f"--record={record}", *self.arguments]
        all_claimed = folder / "all.claim"
        return Job(
            self.name, command, self.cores, wanted=lambda: not all_claimed.exists(), ended=ended
        )

    def outcome(self, folder):
        results = results_in(folder)
        lists = [path.read_text() for path in folder.glob("*.count")]
        if not (results or any(lists)):
            return _NOT_REACHED
        total = max((int(each or 0) for each in lists), default=0)
        left = max(0, total - sum("::" in test for test in results))  # the others are files
        counts = collections.Counter(outcome for outcome, _ in results.values())
        words = "{passed} passed, {failed} failed, {skipped} skipped".format_map(counts)

        alike = collections.defaultdict(list)
        for test, result in sorted(results.items()):
            alike[result].append(test)
        notes = []
        for (outcome, note), tests in alike.items():
            if outcome == "skipped":
                notes.append(f"skip  {len(tests)} of the {self.name}: {note}")
            elif outcome == "failed":
                more = f" and {len(tests) - 1} more" * (len(tests) > 1)
                notes.append(f"FAIL  {tests[0]}{more}: {note}")
        has_failed = counts["failed"] or not (left or counts["passed"])
        status = FAILED if has_failed else NOT_RUN if left else PASSED
        return Outcome(status, f"{words}, {left} not run", not left, notes)


def append(record, test, outcome, note=""):
    with open(record, "a") as file:
        print(json.dumps([test, outcome, note]), file=file)


def results_in(folder):
    """Return the outcome and note of each test that has ended. A failure in teardown counts."""
    results = {}
    for record in folder.glob("*.jsonl"):
        for test, outcome, note in _read(record):
            if outcome != STARTED and results.get(test, [""])[0] != "failed":
                results[test] = outcome, note
    return results


def _read(record):
    lines = record.read_text().split("\n") if record.exists() else []
    return [json.loads(line) for line in lines[:-1]]  # the last may be half written

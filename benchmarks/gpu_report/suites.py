"""A selection of the tests, as jobs that `claims.py` shares it among, and what came of them."""

import collections
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_report.jobs import Job

_PYTEST = [
    *(
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "benchmarks.gpu_report.claims",
        "-p",
        "no:cacheprovider",
    ),
    *("-qq", "--no-summary", "--tb=short", "--continue-on-collection-errors"),
    *("-o", "faulthandler_timeout=90", "-o", "timeout=120"),
]


class Suite:
    def __init__(self, name, arguments, cores):
        self.name, self._arguments, self._cores = name, arguments, cores
        self._keep = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = Path(self._keep.name)

    def job(self):
        """One more process, which starts only if some tests are still unclaimed."""
        command = [*_PYTEST, f"--claims={self._folder}", *self._arguments]
        done = self._folder / "all claimed"
        return Job(self.name, command, self._cores, wanted=lambda: not done.exists())

    def summary(self):
        """Whether all ran and none failed, the counts, and a line for each thing to know."""
        results = {}
        for path in self._folder.glob("*.jsonl"):
            for line in path.read_text().split("\n")[:-1]:  # the last may be half written
                test, outcome, note = json.loads(line)
                if results.get(test, [""])[0] != "failed":
                    results[test] = outcome, note
        total = max((int(p.read_text() or 0) for p in self._folder.glob("*.count")), default=0)
        counts = collections.Counter(outcome for outcome, _ in results.values())
        not_run = total - sum("::" in test for test in results)  # the others are files
        tally = "{passed} passed, {failed} failed, {skipped} skipped, {unfinished} unfinished"
        tally = f"{tally.format_map(counts)}, {not_run} not run" if total else "none was collected"

        alike = collections.defaultdict(list)
        for test, result in sorted(results.items()):
            alike[result].append(test)
        lines = []
        for (outcome, note), tests in alike.items():
            if outcome == "skipped":
                lines.append(f"skip  {len(tests)} of the {self.name}: {note}")
            elif outcome == "unfinished":
                lines += [f"FAIL  {test}: it did not finish" for test in tests]
            elif outcome == "failed":
                more = f" and {len(tests) - 1} more" * (len(tests) > 1)
                lines.append(f"FAIL  {tests[0]}{more}: {note}")
        sound = counts["passed"] and not (counts["failed"] or counts["unfinished"] or not_run)
        return bool(sound), tally, lines

"""Run steps in order until a part's time is up, and sum up this part and those before it."""

import itertools
import shutil
import signal
import time

from benchmarks.gpu_report import jobs
from benchmarks.gpu_report.tasks import FAILED

UNFINISHED = 3  # the exit status if nothing has failed, and some things have not run

_MOST_NOTES, _NOTE_WIDTH = 20, 220  # in the summary, which should fit the tail of a log


class Report:
    """`stages` run in turn. Each maps the names of steps to tasks, which all run side by side."""

    def __init__(self, stages, folder):
        self._stages = [
            [(task, folder / step / task.name) for step, tasks in stage.items() for task in tasks]
            for stage in stages
        ]
        self._tasks = [pair for stage in self._stages for pair in stage]

    @property
    def has_begun(self):
        return any(folder.exists() for _, folder in self._tasks)

    def start_over(self):
        for _, folder in self._tasks:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

    def run(self, cores, deadline):
        """Run what no earlier part has finished. Ctrl-C or SIGTERM ends the part early."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for stage in self._stages:
                left = [(task, path) for task, path in stage if not task.outcome(path).is_finished]
                if left and time.monotonic() < deadline:
                    _run_side_by_side(left, cores, deadline)
        except KeyboardInterrupt:
            print("\nInterrupted.")

    def summarise(self, heading, to_go_on):
        """Print every table, failure and task, and return the exit status."""
        outcomes = [(task.name, task.outcome(folder)) for task, folder in self._tasks]
        print("\n## Summary\n", *heading, sep="\n")
        for _, outcome in outcomes:
            for table in outcome.tables:
                print(f"\n{table}")
        notes = list(dict.fromkeys(note for _, each in outcomes for note in each.notes))
        notes.sort(key=lambda note: note[0])  # FAIL, then not run, then skip
        print("", *(note[:_NOTE_WIDTH] for note in notes[:_MOST_NOTES]), sep="\n")
        if len(notes) > _MOST_NOTES:
            print(f"and {len(notes) - _MOST_NOTES} more such lines")
        print("", *(f"{each.status:<9}{name}: {each.words}" for name, each in outcomes), sep="\n")
        is_finished = all(each.is_finished for _, each in outcomes)
        if not is_finished:
            print(f"\nTo go on from here: {to_go_on}")
        if any(each.status == FAILED for _, each in outcomes):
            return 1
        return 0 if is_finished else UNFINISHED


def _run_side_by_side(tasks, cores, deadline):
    def progress():
        begun = ((task.name, task.outcome(folder).words) for task, folder in tasks)
        counts = "".join(f"; {name}: {words}" for name, words in begun if " passed, " in words)
        print(f"[{deadline - time.monotonic():.0f} s left{counts}]", flush=True)

    print(f"\n## {', '.join(task.name for task, _ in tasks)}\n", flush=True)
    for _, folder in tasks:
        folder.mkdir(parents=True, exist_ok=True)
    # Each task gets its first process before any gets a second.
    turns = itertools.zip_longest(*(task.jobs(folder, cores) for task, folder in tasks))
    jobs.run([job for turn in turns for job in turn if job], cores, deadline, progress)

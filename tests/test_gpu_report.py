"""`make gpu-report` goes on from part to part. Toy steps stand in for those that need a GPU."""

import os
import signal

from tests.programs import finish, python, start

# A step notes each of its starts. "gate" hangs until the file "open" exists.
REPORT = """
import sys, time
from pathlib import Path
from benchmarks.gpu_report.report import Report
from benchmarks.gpu_report.tasks import Command, Skipped, Suite

def step(name, code, **options):
    note = f"import os, time; print({name!r}, file=open('starts', 'a'), flush=True); "
    return Command(name, [sys.executable, "-S", "-c", note + code], **options)

gate = "print('pass  one\\\\nwaiting'); os.path.exists('open') or time.sleep(1000)"
tasks = [
    step("sound", "print('| a  | table |')"),
    step("gate", gate),
    step("late", "pass"),
    step("broken", "print('FAIL  planted'); raise SystemExit(1)"),
    step("hung", "time.sleep(1000)", patience=0.1),
    Skipped("absent", "it needs a GPU"),
    Suite("tests", ["test_toy.py"]),
]
seconds, *names = sys.argv[1:]
report = Report([{task.name: [task]} for task in tasks if task.name in names], Path("results"))
report.run(1, time.monotonic() + float(seconds))
sys.exit(report.summarise([], "the next part"))
"""

TESTS = """
import os, time

def note(name):
    with open("starts", "a") as file:
        print(name, file=file)

def test_sound():
    note("sound")

def test_gate(capsys):
    note("gate")
    with capsys.disabled():
        print("waiting", flush=True)
    os.path.exists("open") or time.sleep(1000)

def test_wrong():
    assert 1 == 2

def test_crash():
    os._exit(9)
"""

GO_ON = "To go on from here: the next part"


def part(folder, *steps, status, seconds=200, stop=False):
    """Run a part and return its summary's lines. With `stop`, end it once it waits at the gate."""
    options = {"cwd": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = start("-c", REPORT, seconds, *steps, **options)
    if stop:
        next(line for line in process.stdout if line.strip() == "waiting")
        os.kill(process.pid, signal.SIGTERM)
    return finish(process, status)[0].partition("## Summary")[2].splitlines()


def statuses(lines):
    found = (line.partition(":")[0] for line in lines)
    return [each for each in found if each.startswith(("passed", "FAILED", "skipped", "not run"))]


def test_a_later_part_runs_only_what_is_left(tmp_path):
    steps = "sound", "gate", "late", "absent"
    lines = part(tmp_path, *steps, status=3, stop=True)
    assert statuses(lines) == [
        "passed   sound",
        "not run  gate",
        "not run  late",
        "skipped  absent",
    ]
    assert lines[-1] == GO_ON

    (tmp_path / "open").touch()
    lines = part(tmp_path, *steps, status=0)
    assert statuses(lines) == [
        "passed   sound",
        "passed   gate",
        "passed   late",
        "skipped  absent",
    ]
    assert "| a | table |" in lines
    assert GO_ON not in lines
    assert (tmp_path / "starts").read_text().split() == ["sound", "gate", "gate", "late"]


def test_the_end_of_a_part_fails_nothing(tmp_path):
    lines = part(tmp_path, "gate", "broken", "tests", status=3, seconds=0.2)
    assert statuses(lines) == ["not run  gate", "not run  broken", "not run  tests"]


def test_a_failure_or_a_hang_fails_this_part_and_the_next(tmp_path):
    for _ in range(2):
        lines = part(tmp_path, "broken", "hung", status=1)
        assert statuses(lines) == ["FAILED   broken", "FAILED   hung"]
        assert "FAIL  planted" in lines
        assert GO_ON not in lines
    assert (tmp_path / "starts").read_text().count("broken") == 1


def test_a_stopped_test_has_not_run_and_a_crashed_one_has_failed(tmp_path):
    (tmp_path / "test_toy.py").write_text(TESTS)
    lines = part(tmp_path, "tests", status=3, stop=True)
    assert "not run  tests: 1 passed, 0 failed, 0 skipped, 3 not run" in lines

    (tmp_path / "open").touch()
    lines = part(tmp_path, "tests", status=1)
    assert "FAILED   tests: 2 passed, 2 failed, 0 skipped, 0 not run" in lines
    assert "FAIL  test_toy.py::test_crash: its process ended with status 9" in lines
    assert (tmp_path / "starts").read_text().split() == ["sound", "gate", "gate"]


def test_with_no_time_the_real_steps_are_listed_in_order(tmp_path):
    options = "--device=cpu", "--minutes=1e-9", f"--folder={tmp_path}"
    lines = python("-m", "benchmarks.gpu_report", *options, status=3)[0].splitlines()
    assert statuses(lines)[0] == "not run  check hooks"
    assert statuses(lines)[-1] == "not run  kernel-tests"
    assert lines[-1].endswith(f"'ARGS=--resume {' '.join(options)}'")

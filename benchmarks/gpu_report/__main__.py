"""Time and check qcomm on this machine's GPU, in under 8 minutes: `make gpu-report`.

    make gpu-report ARGS="--only kernels host"
    make gpu-report ARGS=--device=cpu

It needs only torch, Triton and pytest. The two benchmarks have the machine to themselves, and then
all the rest runs side by side. A step that runs out of time is stopped, and counts as a failure.
The summary at the end repeats every table and failure.
"""

import argparse
import os
import shutil
import signal
import sys
import time

from benchmarks.gpu_report import jobs
from benchmarks.gpu_report.jobs import Job
from benchmarks.gpu_report.suites import Suite

STEPS = ("kernels", "host", "check", "memcheck", "kernel-tests", "rank-tests")
# The most of the time that each benchmark may take, and of the first's that compiling may.
SHARES, COMPILING = {"kernels": 0.33, "host": 0.13}, 0.65
# The parts of `qcomm check`, the longest first, with their cores.
CHECKS = {
    "formats": 1,
    "hooks": 2,
    "graphs": 2,
    "compile": 1,
    "sanitizer": 2,
    "collectives": 2,
    "norms": 1,
}
_MOST_NOTES, _NOTE_WIDTH = 20, 220  # in the summary, which should fit the tail of a log


def python(*words):
    return [sys.executable, "-m", *words]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="cpu tries the report itself out")
    parser.add_argument("--minutes", type=float, default=7.6)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error(f"--minutes {args.minutes:g} is no time; use a positive number")
    return args


def choose_gpu(device):
    """Make `device` the only GPU that the steps see, if it names one. Returns their device."""
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda") or (index and not (kind == "cuda" and index.isdecimal())):
        sys.exit(f"cannot use --device {device!r}; use cuda, cuda:1 or cpu")
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif index:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[int(index) :][:1] if visible else [index]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return kind


def describe_machine(device, needs_ranks):
    """The lines that head the report. Ranks are tried on a shared GPU here, once for all steps."""
    import torch  # only now, since it reads CUDA_VISIBLE_DEVICES once

    from qcomm.cli import launch

    if device == "cpu":
        return ["No GPU is checked: --device=cpu only tries the report out, on one test in 10."]
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; `make gpu-report ARGS=--device=cpu` tries the report")
    lines = [
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    ]
    if needs_ranks:
        print("Trying two ranks...", flush=True)
        placement = launch.place(2)
        lines.append(f"Two ranks use {placement}")
        if placement.shares_a_gpu:
            os.environ[launch.SHARED_GPU] = placement.backend
    return lines


def benchmark(name, device, seconds):
    options = []
    if name == "kernels":
        options = [f"--compile-seconds={COMPILING * seconds:.0f}"]
        options += ["--mib=1", "--compiler=aot_eager"] * (device == "cpu")
    return Job(name, python(f"benchmarks.{name}", f"--device={device}", *options))


def check(device, *parts):
    return python("qcomm", "check", f"--device={device}", "--timeout=90", "--only", *parts)


def memcheck(device):
    """A job, or why there is none. Without torch's cache, each tensor has bounds of its own."""
    if device == "cpu":
        return "it needs a GPU"
    if not (tool := shutil.which("compute-sanitizer")):
        return "compute-sanitizer is not on PATH"
    options = ["--tool=memcheck", "--error-exitcode=1", "--print-limit=5", "--padding=256"]
    options += ["--report-api-errors=no", "--target-processes=application-only"]
    command = [tool, *(word for option in options for word in option.split("="))]
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Job("memcheck", command + check(device, "norms", "formats"), environment=uncached)


def suites(device):
    sample = ["--one-in=10"] * (device == "cpu")
    lossless = ["tests/triton_backend/test_lossless.py", "tests/lossless/test_payloads.py"]
    kernels = [
        "tests/codecs",
        *lossless,
        "tests/norm",
        "-k",
        "cpu" if device == "cpu" else "triton",
    ]
    folders = ("collectives", "integrations", "interception", "metrics")
    ranks = [*(f"tests/{folder}" for folder in folders), "-m", "on_device"]
    return [
        Suite("kernel-tests", [*kernels, "--batch=4", *sample], cores=1),
        Suite("rank-tests", [*ranks, *sample], cores=2),
    ]


def outcome(job):
    """Its status, name, a few words, and its lines of failures and skips."""
    notes = [line for line in job.lines if line.startswith(("FAIL  ", "skip  "))]
    if job.name == "memcheck" and any("Device not supported" in line for line in job.lines):
        return "skipped", job.name, "compute-sanitizer does not support this device", []
    totals = [
        line.strip("= ")
        for line in job.lines
        if any(words in line for words in (" passed, ", " met, ", "ERROR SUMMARY"))
    ]
    if job.fault and not any(note.startswith("FAIL") for note in notes):
        last = next(filter(str.strip, reversed(job.lines)), "nothing")
        notes.append(f"FAIL  {job.name} last said: {last}")
    words = [job.fault, *totals, f"{job.seconds or 0:.0f} s"]
    return "FAILED" if job.fault else "done", job.name, "; ".join(filter(None, words)), notes


def summarise(heading, timed, outcomes):
    print("\n## Summary\n", *heading, sep="\n")
    for job in timed:
        previous = ""
        for line in job.lines:
            if line.startswith("|"):
                print("\n" * (not previous.startswith("|")) + " ".join(line.split()))
            previous = line
    notes = sorted((n for *_, some in outcomes for n in some), key=lambda n: n.startswith("skip"))
    print("", *(note[:_NOTE_WIDTH] for note in notes[:_MOST_NOTES]), sep="\n")
    if len(notes) > _MOST_NOTES:
        print(f"and {len(notes) - _MOST_NOTES} more such lines above")
    print("", *(f"{status:<8}{name}: {words}" for status, name, words, _ in outcomes), sep="\n")


def main():
    start, args = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended
    device, cores = choose_gpu(args.device), os.cpu_count() or 1
    deadline = start + 60 * args.minutes
    heading = describe_machine(device, bool({"check", "rank-tests"} & set(args.only)))
    print(*heading, sep="\n", flush=True)

    # With fewer steps, each benchmark has more of the time.
    shares = {name: share for name, share in SHARES.items() if name in args.only}
    whole = sum(shares.values()) + (1 - sum(SHARES.values())) * bool(set(args.only) - set(SHARES))
    seconds = {name: 60 * args.minutes * share / whole for name, share in shares.items()}
    timed = [benchmark(name, device, limit) for name, limit in seconds.items()]
    others, skipped = [], []
    if "check" in args.only:
        others += [Job(f"check {part}", check(device, part), n) for part, n in CHECKS.items()]
    if "memcheck" in args.only:
        job = memcheck(device)
        others += [job] if isinstance(job, Job) else []
        skipped += [] if isinstance(job, Job) else [("skipped", "memcheck", job, [])]
    tests = [suite for suite in suites(device) if suite.name in args.only]
    workers = [suite.job() for _ in range(min(cores, 16)) for suite in tests]

    def progress():
        counts = (f"; {suite.name}: {suite.summary()[1]}" for suite in tests)
        print(f"[{time.monotonic() - start:.0f} s{''.join(counts)}]", flush=True)

    try:
        for job in timed:
            print(f"\n## Benchmark: {job.name}\n", flush=True)
            jobs.run([job], cores, min(deadline, time.monotonic() + seconds[job.name]))
        print("\n## Checks and tests\n" * bool(others or workers), flush=True)
        jobs.run(others + workers, cores, deadline, progress)
    except KeyboardInterrupt:
        print("\nInterrupted.")

    outcomes = [*map(outcome, timed + others), *skipped]
    for suite in tests:
        sound, tally, notes = suite.summary()
        outcomes.append(("done" if sound else "FAILED", suite.name, tally, notes))
    summarise(heading, timed, outcomes)
    print(f"\n{time.monotonic() - start:.0f} seconds in all")
    sys.exit(any(status == "FAILED" for status, *_ in outcomes))


if __name__ == "__main__":
    main()

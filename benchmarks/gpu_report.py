"""Check and time the kernels on this machine's GPU, in under 8 minutes: `make gpu-report`.

It needs only torch, Triton and pytest. Compiling takes most of the time, so the tests are shared
among processes. A step that runs out of time is stopped, and counts as a failure.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

TESTS = ["tests/codecs", "tests/norm", "--ignore=tests/codecs/test_arguments.py"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings"]


def run(title, commands, deadline):
    """Run commands side by side, show their output, and say whether all ended well."""
    print(f"\n## {title}\n", flush=True)
    logs = [tempfile.TemporaryFile("w+") for _ in commands]  # noqa: SIM115
    processes = [
        subprocess.Popen(command, stdout=log, stderr=log)
        for command, log in zip(commands, logs, strict=True)
    ]
    for process, log in zip(processes, logs, strict=True):
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            log.write("\nStopped: out of time.\n")
        with log:
            log.seek(0)
            print(log.read(), flush=True)
    return not any(process.returncode for process in processes)


def test_commands(backend, folder):
    listed = subprocess.run(
        [*PYTEST, *TESTS, "-k", backend, "--co"], capture_output=True, text=True
    )
    tests = [line for line in listed.stdout.splitlines() if "::" in line]
    if listed.returncode:
        return [listed.args]  # to fail again, in view
    count = min(12, os.cpu_count() or 1, len(tests))
    for part in range(count):
        Path(folder, str(part)).write_text("\n".join(tests[part::count]))
    return [[*PYTEST, f"@{Path(folder, str(part))}"] for part in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="cpu tries the report itself out")
    parser.add_argument("--minutes", type=float, default=7.75)
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; `make test` checks the kernels without one")

    start, device = time.monotonic(), f"--device={args.device}"

    def step(title, commands, fraction):
        """A step may last until this fraction of the time is gone."""
        return title, run(title, commands, start + fraction * 60 * args.minutes)

    def module(*words):
        return [[sys.executable, "-u", "-m", *words, device]]

    # A GPU needs a large tensor, to outgrow its cache and the cost of a launch.
    codecs = module("benchmarks.codec", "--only=bandwidth", f"--mib={1024 if on_gpu else 25}")
    results = [
        step("qcomm check", module("qcomm", "check"), 0.25),
        step("Codec kernels", codecs, 0.45),
        step("Norm kernels", module("benchmarks.norm", "--no-compile"), 0.6),
    ]
    with tempfile.TemporaryDirectory() as folder:
        results.append(step("Tests", test_commands("triton" if on_gpu else "cpu", folder), 1))
    for title, passed in results:
        print(f"{'done' if passed else 'FAILED'}  {title}")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()

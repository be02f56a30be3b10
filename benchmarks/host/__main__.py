"""The host's time in qcomm's calls, beside torch's in the same run.

    python -m benchmarks.host [--device cpu|cuda] [--only WORD ...]

With no GPU, `cuda` runs over stubs of CUDA and NCCL, which leave out the driver's own time. With
one, only NCCL is a stub, so that a single GPU can be rank 0 of eight.
"""

import argparse
import subprocess
import sys

import torch

from benchmarks.host import kernels
from benchmarks.host.clock import report
from devtools import stub_cuda


def on_cuda(module: str, real_gpu: bool, words: list[str]) -> bool:
    """Run a module of this package over the stubs, and say whether that worked."""
    if reason := stub_cuda.obstacle(real_gpu=real_gpu):
        print(f"Not measured on CUDA: {reason}.", file=sys.stderr)
        return False
    with stub_cuda.environment(real_gpu=real_gpu) as variables:
        command = [sys.executable, "-m", f"benchmarks.host.{module}", *words]
        return subprocess.run(command, env=variables).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, both")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="rows with any of these in their name"
    )
    options = parser.parse_args()
    worked = []
    if options.device != "cuda":
        torch.set_num_threads(1)
        print(f"Small CPU tensors, on one thread, with torch {torch.__version__}\n")
        report(kernels.rows("cpu"), "cpu", options.only)
        if not options.only or "region" in options.only:
            command = [sys.executable, "-m", "benchmarks.host.regions"]
            worked.append(subprocess.run(command).returncode == 0)
    if options.device != "cpu":
        if options.only != ["Monitor"]:
            worked.append(on_cuda("cuda", torch.cuda.is_available(), options.only))
        if not options.only or "Monitor" in options.only:
            worked.append(on_cuda("monitor", False, []))
    return 0 if all(worked) else 1


if __name__ == "__main__":
    sys.exit(main())

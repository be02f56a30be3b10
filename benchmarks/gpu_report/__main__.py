"""Check and time qcomm on this machine's GPU, in parts of under 10 minutes: `make gpu-report`.

    make gpu-report                              # the first part
    make gpu-report ARGS=--resume                # the next
    make gpu-report ARGS="--only speed host"     # these steps, from their start
    make gpu-report ARGS=--device=cpu

It needs only torch, Triton and pytest. `steps.py` lists the steps, the most important first. The
summary repeats the tables and failures of all parts so far, and lists the rest as "not run".
"""

import argparse
import os
import shlex
import sys
import time
from pathlib import Path

from benchmarks.gpu_report import steps
from benchmarks.gpu_report.jobs import usable_cores
from benchmarks.gpu_report.report import Report


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--device", default="cuda", help="cpu tries the report itself out")
    parser.add_argument("--minutes", type=float, default=9.5, help="for this part")
    parser.add_argument("--only", nargs="+", choices=steps.STEPS, default=steps.STEPS)
    parser.add_argument("--resume", action="store_true", help="keep the earlier parts' results")
    parser.add_argument("--folder", type=Path, default="build/gpu-report", help="for the results")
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


def describe_machine(device):
    """Return the number of GPUs, and the line that heads the report."""
    import torch  # only now, since it reads CUDA_VISIBLE_DEVICES once

    if device == "cpu":
        return 0, "No GPU is checked: --device=cpu only tries the report out, on one test in 10."
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; `make gpu-report ARGS=--device=cpu` tries the report")
    gpus = torch.cuda.device_count()
    return gpus, f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}"


def try_sharing():
    """Find out how ranks can share a GPU, once for all steps. Returns a line that says so."""
    from qcomm.cli import launch

    print("Trying ranks...", flush=True)
    placement = launch.place(4)
    if placement.shares_a_gpu:
        os.environ[launch.SHARED_GPU] = placement.backend
    return f"Four ranks use {placement}"


def main():
    start, args = time.monotonic(), parse_arguments()
    device = choose_gpu(args.device)
    gpus, *heading = describe_machine(device)
    report = Report(steps.stages(args.only, device, gpus), args.folder / device)
    if not args.resume:
        report.start_over()
    elif not report.has_begun:
        sys.exit(
            f"--resume finds no earlier part in {args.folder / device}; leave it out, and name the "
            "steps that are left with --only"
        )
    if gpus and {"default", "check", "rank-tests"} & set(args.only):
        heading.append(try_sharing())
    print(*heading, sep="\n", flush=True)

    report.run(usable_cores(), start + 60 * args.minutes)
    options = shlex.join(["--resume", *(word for word in sys.argv[1:] if word != "--resume")])
    make = shlex.join(["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={options}"])
    sys.exit(
        report.summarise([*heading, f"This part took {time.monotonic() - start:.0f} s."], make)
    )


if __name__ == "__main__":
    main()

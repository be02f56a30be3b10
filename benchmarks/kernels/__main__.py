"""Time every kernel beside a copy, torch's cast and `torch.compile`, with CUDA events.

    python -m benchmarks.kernels [--device cpu] [--only mx4 lossless "layer 1024"] [--mib 512]

"Of copy" is the bytes that a kernel must move in a second, as a share of `Tensor.copy_`'s. A norm
must pass over its input twice going forward, and three times going backward. "x" columns give the
rival's time over qcomm's, so above 1 qcomm is quicker. The cast is to or from bf16, and for recode
a sum of two bf16 tensors. Codecs are set beside their compiled reference, and norms beside torch's.
The lossless code runs on bf16 weights after a step at two learning rates, and with no base.
"hook" times the kernels that balance a bucket of bf16 gradients, and then all six that a default
all-reduce runs. Its GB/s is that of bf16 values, to set beside a link's.
"""

import argparse
import math
import shlex
import sys

import torch

from benchmarks.gpu_report.jobs import usable_cores
from benchmarks.kernels import workers
from benchmarks.kernels.rivals import CODEC_KERNELS, HOOK, LOSSLESS, NORMS, Codec, Norm, Setting
from benchmarks.timing import Timing, verdict
from qcomm.codec import backends
from qcomm.formats import format_names

LEAST_BANDWIDTH = 0.9  # of a copy's, for a codec
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ROOM = 12  # a worker's peak memory, in fp32 tensors, with the compiled reference's intermediates


def print_row(name, *cells):
    """Rows appear as they are measured, so the widths are fixed."""
    print(f"| {name:<24} |", *(f"{cell:>8} |" for cell in cells), flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def cells(timings, copies, rivals):
    """The microseconds, the share of a copy's bandwidth, and each rival's ratio."""
    ours = timings["qcomm"].seconds
    share = copies * timings["copy"].seconds / ours
    ratios = [f"{timings[name].seconds / ours:.2f}" if name in timings else "-" for name in rivals]
    return share, [f"{ours * 1e6:.0f}", f"{share:.0%}", *ratios]


def codec_rows(task, timings, setting):
    share, row = cells(timings, task.copies(setting.numel), ("cast", "compiled"))
    yield str(task), row, share >= LEAST_BANDWIDTH, ("qcomm", "copy"), timings


def bf16_rows(task, timings, setting):
    """The hook and the lossless code have no target for their speed."""
    rate = 2 * setting.numel / timings["qcomm"].seconds / 1e9
    yield str(task), [*cells(timings, task.copies, ())[1], f"{rate:.1f}"], None, (), timings


def norm_rows(task, timings, setting):
    """Backward's time is that of both passes, less forward's."""
    backward = {"copy": timings["copy"]}
    for name in timings.keys() & {"qcomm", "eager", "compiled"}:
        first, both = timings[name], timings[f"{name}+"]
        seconds = both.seconds - first.seconds if both.seconds > first.seconds else math.nan
        backward[name] = Timing(seconds, both.includes_host or first.includes_host)
    for direction, taken, copies in (("forward", timings, 1), ("backward", backward, 1.5)):
        met = "compiled" in taken and taken["qcomm"].seconds <= taken["compiled"].seconds
        row = cells(taken, copies, ("eager", "compiled"))[1]
        yield f"{task} {direction}", row, met, ("qcomm", "compiled"), taken


def show(results, rows_of, columns, setting):
    """Print the rows, and return their verdicts and a line for what went wrong or was not run."""
    verdicts, faults = [], []
    for task, timings, fault in results:
        if fault in (workers.OUT_OF_TIME, workers.LOST):
            again = f"python -m benchmarks.kernels --only {shlex.quote(task[0])}"
            faults.append(f"not run  torch.compile's rival, since {fault}: {again}")
        elif fault:
            faults.append(f"FAIL  {task}: {fault}")
        if timings is None:
            print_row(str(task), *"-" * len(columns), "FAILED")
            verdicts.append("-")
            continue
        for name, row, met, compared, taken in rows_of(task, timings, setting):
            # A time that includes the host's, as every one on a CPU does, judges no GPU kernel.
            sound = all(each in taken and not taken[each].includes_host for each in compared)
            slowed = setting.device != "cpu" and any(t.includes_host for t in taken.values())
            verdicts.append(verdict(met) if sound and met is not None else "-")
            print_row(name + " *" * slowed, *row, verdicts[-1])
    return verdicts, faults


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*format_names(), "hook", "lossless", *NORMS]
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--mib", type=int, default=512, help="of a codec's fp32 input")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of a norm's input")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend, or none")
    parser.add_argument("--compile-seconds", type=float, default=600, help="for all of it")
    args = parser.parse_args()
    if args.mib < 1:
        parser.error(f"--mib {args.mib} holds no values; use 1 or more")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device {args.device}: torch sees no GPU; --device cpu tries this out")
    return args


def main():
    args = parse_arguments()
    setting = Setting(args.device, args.mib * 2**18, args.compiler, DTYPES[args.dtype])
    backend = backends.resolve(torch.empty(0, device=args.device))
    if backend == "ref":
        sys.exit(f"only the ref backend runs on {args.device} here; `qcomm check` says why")
    formats = [name for name in args.only if name in format_names()]
    codecs = [Codec(format, kernel) for format in formats for kernel in CODEC_KERNELS]
    hook = HOOK if "hook" in args.only else []
    lossless = LOSSLESS if "lossless" in args.only else []
    norms = [Norm(name) for name in args.only if name in NORMS]
    # The slowest to compile go first: the norms, then the reference of the last formats.
    order = norms + sorted(codecs, key=lambda task: task.is_compiled)[::-1] + hook + lossless
    count = min(usable_cores(), len(order))
    if args.device != "cpu":
        free = torch.cuda.mem_get_info(args.device)[0]
        count = max(1, min(count, free // (_ROOM * 4 * setting.numel)))
    print(
        f"{args.mib} MiB of fp32, and half as many {args.dtype} values for norms, on {args.device} "
        f"with the {backend} backend. Compiling with {args.compiler} in {count} processes.",
        flush=True,
    )
    outcomes = workers.prepare_all(order, setting, count, args.compile_seconds)

    totals, faults = [], []
    bandwidth = f"{LEAST_BANDWIDTH:.0%} of a copy's bandwidth"
    for tasks, rows_of, title, own, target in (
        (codecs, codec_rows, "Codec", ("x cast", "x compiled"), bandwidth),
        (hook, bf16_rows, "Hook", ("GB/s",), None),
        (lossless, bf16_rows, "Lossless", ("GB/s",), None),
        (norms, norm_rows, "Norm", ("x eager", "x compiled"), "no slower than torch.compile"),
    ):
        if not tasks:
            continue
        columns = ("us", "Of copy", *own)
        print_header(title, *columns, "Target")
        results = workers.measure_all(tasks, outcomes, setting)
        verdicts, some = show(results, rows_of, columns, setting)
        faults += some
        if target:
            met, missed = (verdicts.count(verdict(each)) for each in (True, False))
            totals.append(
                f"{title}s, {target}: {met} met, {missed} missed, {verdicts.count('-')} not judged"
            )
    print("\n* The GPU waited for the host in one of the row's times." * (args.device != "cpu"))
    print(*dict.fromkeys(faults), *totals, sep="\n")
    sys.exit(any(fault.startswith("FAIL") for fault in faults))


if __name__ == "__main__":
    main()

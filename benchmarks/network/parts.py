"""The measurements of time and memory. Every rank runs each part, and rank 0 prints."""

import functools
import json
import statistics
import sys

import torch
import torch.distributed as dist

import qcomm
from benchmarks.network import rivals
from benchmarks.timing import print_table, verdict
from devtools.memory import peak_bytes, resident_bytes
from qcomm.cli import language_model, launch
from qcomm.cli.bench.collectives import COLLECTIVES
from qcomm.cli.bench.sweep import Plan, run_sweep
from qcomm.cli.bench.timing import take_turns

MIB = 2**18  # fp32 values


def show(title, header, rows):
    if dist.get_rank() == 0:
        print(f"{title}\n")
        print_table(header, rows)


def targets(device, args):
    """Each workload at 25 MiB, and how near the link's limit our formats come."""
    rows = []
    for workload in args.workloads:
        calls, reset = rivals.calls(workload, 25 * MIB, args.formats, device)
        times = take_turns(calls, device, 40, args.budget, reset)
        seconds = {name: min(taken) for name, taken in times.items()}
        row = [workload, *(f"{seconds[name] * 1e3:.1f}" for name in rivals.TORCH)]
        shares = []
        for name in args.formats:
            row.append(f"{seconds[name] * 1e3:.1f} ({seconds[rivals.FP32] / seconds[name]:.1f}x")
            if args.link and workload in COLLECTIVES:
                bits = 8 * rivals.encoded_bytes(workload, 25 * MIB, name, args.node_size)
                shares.append(bits / seconds[name] / (args.link * 1e9))
                row[-1] += f", {shares[-1]:.0%}"
            row[-1] += ")"
        judged = shares and args.link == args.node_size == 1
        rows.append([*row, verdict(min(shares) >= 0.93) if judged else ""])
    title = "25 MiB: ms (speed-up over fp32, share of line rate for the encoded bytes)"
    show(title, ["", *rivals.TORCH, *args.formats, "At least 93%"], rows)


def small(device, args):
    """All-reduces so small that their time is latency and Python."""
    rows = []
    for kib in (4, 64):
        calls, reset = rivals.calls("all_reduce", kib * 256, args.formats, device)
        times = take_turns(calls, device, 500, args.budget, reset)
        rows += _beside(f"{kib} KiB", times, rivals.FP32, args.formats, 1.5)
    show(
        "Small all-reduces: ms (times torch's)",
        ["", *rivals.TORCH, *args.formats, "At most 1.5"],
        rows,
    )


def transformer(device, args):
    """A DDP step of the demo's model, widened to 10 million parameters, under AdamW."""
    adamw, rows = functools.partial(torch.optim.AdamW, fused=True), []
    names = (rivals.SILENT, rivals.FP32, rivals.BF16, *args.formats)
    judged = [name for name in args.formats if qcomm.get_format(name).bits_per_value < 5]
    for batch in args.batches:
        tokens, steps = torch.randint(256, (batch, language_model.CONTEXT + 1), device=device), {}
        for name in names:
            module = language_model.Transformer(width=368, layers=6, heads=4).to(device)
            steps[name] = rivals.ddp_step(module, tokens, name, adamw)[0]
        times = take_turns(steps, device, 40, 4 * args.budget)
        label = f"{batch * language_model.CONTEXT} tokens"
        rows += _beside(label, times, rivals.SILENT, judged if args.link == 1 else [], 1.15)
    size = sum(parameter.numel() for parameter in module.parameters())
    title = f"A step of {size:,} parameters: ms (times a step with no communication)"
    show(title, ["On each rank", *names, "4 bits: at most 1.15"], rows)


def _beside(label, times, base, judged, most):
    """A row of best times and a row of medians, each with its ratio to the `base` rival's."""
    for kind, pick in (("best", min), ("median", statistics.median)):
        ratios = {name: pick(taken) / pick(times[base]) for name, taken in times.items()}
        cells = [f"{pick(taken) * 1e3:.3g} ({ratios[name]:.2f})" for name, taken in times.items()]
        met = verdict(all(ratios[name] <= most for name in judged)) if judged else ""
        yield [f"{label}, {kind}", *cells, met]


def sweep(device, args):
    """The sweep of `qcomm bench`. Its report is appended to `args.reports`, for the plot."""
    collectives = [COLLECTIVES[name] for name in args.workloads if name in COLLECTIVES]
    formats, sizes = map(qcomm.get_format, args.formats), sorted(1024 * kib for kib in args.kib)
    report = run_sweep(device, Plan(collectives, list(formats), sizes, 5), launch.say)
    launch.say("")
    if args.reports and dist.get_rank() == 0:
        with args.reports.open("a") as file:
            print(json.dumps(report), file=file)
    if not report["passed"]:
        sys.exit(1)


def memory(device, args):
    """The peak of a first all-reduce, then growth over many training steps."""
    x, rows = torch.randn(25 * MIB, device=device), []
    for name in args.formats:
        qcomm.all_reduce(x, dist.ReduceOp.AVG, format=name)  # loads the kernels
        group = dist.new_group()  # with a lane that has no scratch yet
        qcomm.all_reduce(x[:MIB], dist.ReduceOp.AVG, group, format=name)
        reduce = functools.partial(qcomm.all_reduce, x, dist.ReduceOp.AVG, group, format=name)
        peaks = [peak_bytes(reduce, device, warm) for warm in (False, True)]
        sizes = [peak / qcomm.encoded_size(x.numel(), name) for peak in peaks]
        # Summing inside a node takes up to twice the fp32 tensor more.
        most = 3 + 2 * (args.node_size > 1) * 32 / qcomm.get_format(name).bits_per_value
        rows.append(
            [name, *(f"{size:.2f}" for size in sizes), f"{most:.1f} {verdict(max(sizes) <= most)}"]
        )
    show("Scratch for 25 MiB, in encoded sizes", ["", "First call", "Later", "At most"], rows)

    step, _ = rivals.training(MIB, args.formats[0], device, error_feedback=True)
    in_use = torch.cuda.memory_allocated if device.type == "cuda" else resident_bytes
    marks = []
    for _ in range(5):
        for _ in range(250):
            step()
        marks.append(in_use())
    growth = [(mark - marks[0]) // 1024 for mark in marks[1:]]
    show("Growth with error feedback, KiB", ["Steps", 250, 500, 750, 1000], [["", *growth]])

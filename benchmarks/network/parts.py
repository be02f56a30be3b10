"""The measurements. Every rank runs each part, and rank 0 prints."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import qcomm
from benchmarks.memory import peak_bytes, resident_bytes
from benchmarks.network import rivals
from benchmarks.timing import print_table, verdict
from qcomm.collectives import scratch

MIB = 2**18  # fp32 values


def slowest_ranks_best(calls, device, rounds=40, budget=2.0):
    """Seconds for each rival: they take turns, and a round lasts until the last rank is done."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    reset = calls.pop("reset", lambda: None)
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(times[name]) < 3 or sum(times[name]) < budget:
                reset()
                finish()
                dist.barrier()
                start = time.perf_counter()
                call()
                finish()
                taken = torch.tensor(time.perf_counter() - start, device=device)
                dist.all_reduce(taken, dist.ReduceOp.MAX)
                times[name].append(taken.item())
    return {name: min(taken) for name, taken in times.items()}


def show(title, header, rows):
    if dist.get_rank() == 0:
        print(f"{title}\n")
        print_table(header, rows)


def targets(device, args):
    """Each workload at 25 MiB, and how near the link's limit our formats come."""
    rows = []
    for workload in args.workloads:
        calls = rivals.calls(workload, 25 * MIB, args.formats, device)
        seconds = slowest_ranks_best(calls, device, budget=args.budget)
        row = [workload, *(f"{seconds[name] * 1e3:.1f}" for name in (rivals.FP32, rivals.FP16))]
        shares = []
        for name in args.formats:
            row.append(f"{seconds[name] * 1e3:.1f} ({seconds[rivals.FP32] / seconds[name]:.1f}x")
            if args.link and workload in rivals.COLLECTIVES:
                bits = 8 * rivals.encoded_bytes(workload, 25 * MIB, name)
                shares.append(bits / seconds[name] / (args.link * 1e9))
                row[-1] += f", {shares[-1]:.0%}"
            row[-1] += ")"
        target = 0.85 if workload == "all_reduce" else 0.8
        judged = shares and args.link == 1
        rows.append([*row, f"{target:.0%} {verdict(min(shares) >= target)}" if judged else ""])
    title = "25 MiB: ms (speed-up over fp32, share of line rate for the encoded bytes)"
    show(title, ["", rivals.FP32, rivals.FP16, *args.formats, "Target"], rows)


def sweep(device, args):
    """Each workload at every size. The figures are merged into the file `--save`."""
    for workload in args.workloads:
        found = {}
        for kib in args.kib:
            calls = rivals.calls(workload, kib * 256, args.formats, device)
            seconds = slowest_ranks_best(calls, device, rounds=25, budget=args.budget / 3)
            found[str(kib)] = {name: float(f"{s * 1e3:.3g}") for name, s in seconds.items()}
        rows = [[kib, *times.values()] for kib, times in found.items()]
        show(f"{workload}: ms", ["KiB", rivals.FP32, rivals.FP16, *args.formats], rows)
        if args.save and dist.get_rank() == 0:
            saved = json.loads(args.save.read_text()) if args.save.exists() else {}
            saved.setdefault(f"{args.link:g}", {}).setdefault(workload, {}).update(found)
            args.save.write_text(json.dumps(saved) + "\n")


def counters(device, args):
    """`bytes_sent` beside what the interface in GLOO_SOCKET_IFNAME says that it sent."""
    counter = Path(
        "/sys/class/net", os.environ.get("GLOO_SOCKET_IFNAME", "?"), "statistics/tx_bytes"
    )
    rows = []
    for name in args.formats if counter.exists() else []:
        step, state = rivals.training(25 * MIB, name, device)
        dist.barrier()
        before = (state.bytes_sent, int(counter.read_text()))
        for _ in range(5):
            step()
        dist.barrier()
        ours, seen = state.bytes_sent - before[0], int(counter.read_text()) - before[1]
        rows.append(
            [name, ours, seen, f"{seen / ours - 1:+.1%}", verdict(abs(seen / ours - 1) < 0.1)]
        )
    show("Five DDP steps", ["", "bytes_sent", "Interface", "Difference", "Within 10%"], rows)


def memory(device, args):
    """The peak of a first all-reduce, then growth over many training steps."""
    x, rows = torch.randn(25 * MIB, device=device), []
    for name in args.formats:

        def reduce(name=name):
            qcomm.all_reduce(x, dist.ReduceOp.AVG, format=name)

        reduce()
        scratch._free.clear()
        peaks = [peak_bytes(reduce, device, warm) for warm in (False, True)]
        sizes = [peak / qcomm.encoded_size(x.numel(), name) for peak in peaks]
        rows.append([name, *(f"{size:.2f}" for size in sizes), verdict(max(sizes) <= 3)])
    show("Scratch for 25 MiB, in encoded sizes", ["", "First call", "Later", "At most 3"], rows)

    step, _ = rivals.training(MIB, args.formats[0], device, error_feedback=True)
    in_use = torch.cuda.memory_allocated if device.type == "cuda" else resident_bytes
    marks = []
    for _ in range(5):
        for _ in range(250):
            step()
        marks.append(in_use())
    growth = [(mark - marks[0]) // 1024 for mark in marks[1:]]
    show("Growth with error feedback, KiB", ["Steps", 250, 500, 750, 1000], [["", *growth]])


PARTS = {part.__name__: part for part in (targets, counters, memory, sweep)}

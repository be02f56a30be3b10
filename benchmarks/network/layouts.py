"""A whole step in each parallel layout: its bytes between nodes, and what a profile foresees."""

import contextlib
import functools
import statistics

import torch
import torch.distributed as dist

import qcomm
from benchmarks.network import rivals
from benchmarks.network.parts import show
from benchmarks.network.traffic import REPEATS, interface_counter, repeat
from benchmarks.timing import verdict
from devtools.layouts import LAYOUTS, Job, Size
from qcomm.cli import language_model
from qcomm.comm.traffic import least_share


def _hook(compress, **options):
    def turn_on(job):
        compress(job.model, "rot5", **options)  # the default, once its warm-up is over
        return contextlib.nullcontext()

    return turn_on


def _region(job):
    return qcomm.compress("rot8", layers=job.layers, also=("all_gather",))


SENDS_ACTIVATIONS = ["Tensor parallel", "Sequence parallel"]
# A row's name: its layout, and the line that the README gives for it.
LINES = {
    "DDP": ("DDP", _hook(qcomm.compress_ddp)),
    "ZeRO": ("ZeRO", _hook(qcomm.compress_ddp)),
    "HSDP": ("HSDP", _hook(qcomm.compress_fsdp)),
    # These steps leave the weights as they were, so `sharded_steps` measures the copy.
    "FSDP2 with no copy": ("FSDP2", _hook(qcomm.compress_fsdp, weight_copy=None)),
    "FSDP1": ("FSDP1", lambda job: qcomm.compress("rot5")),
    "DDP in a region": ("DDP", lambda job: qcomm.compress("rot5")),
    **{name: (name, _region) for name in SENDS_ACTIVATIONS},
}


def _profiled(step, steps, gbits=1):
    dist.barrier()
    with qcomm.profile(show=False, gbits=gbits) as traffic:
        for _ in range(steps):
            step()
    return traffic


def _bytes(step, counter):
    """What leaves the busiest node in a step: by its interface, and by a profile."""
    measured = torch.tensor(repeat(step, counter).interface / REPEATS)
    dist.all_reduce(measured, dist.ReduceOp.MAX)
    return measured.item(), _profiled(step, 1)


def _beyond_the_fewest(plain, compressed):
    """What gloo sent beyond the fewest bytes of bf16, in the calls that were then compressed."""
    kinds = {row.collective for row in compressed._results()[0].rows if row.status == "compressed"}
    nodes, ranks = len(plain._results()), dist.get_world_size()
    here = ranks // nodes

    def fewest(row):
        if row.status == "could":
            return 2 * row.link_values
        return 2 * row.values * here * least_share(row.collective, nodes, here, ranks)

    rows = [row for row in plain._results()[0].rows if row.collective in kinds and row.link_bytes]
    return sum(row.bytes_between_nodes - fewest(row) for row in rows if row.dtype == "bfloat16")


def layouts(device, args):
    """The bytes of a step in bf16, with and without the line."""
    counter, rows = interface_counter(), []
    if device.type != "cpu" or counter is None:
        return
    for name, (layout, turn_on) in LINES.items():
        # What is not sent is kept small, since some processors multiply bf16 very slowly.
        shape = (256, 1024) if layout in SENDS_ACTIVATIONS else (1024, 2)
        job = LAYOUTS[layout](Size(*shape, torch.bfloat16))
        job.step()
        plain, report = _bytes(job.step, counter)
        with turn_on(job):
            compressed, later = _bytes(job.step, counter)
        best = plain - _beyond_the_fewest(report, later)
        errors = [
            each.to_dict()["bytes_between_nodes"] / measured - 1
            for each, measured in ((report, plain), (later, compressed))
        ]
        sizes = [f"{each / 1e6:.2f}" for each in (plain, best, compressed)]
        counted = [*(f"{error:+.1%}" for error in errors), verdict(max(map(abs, errors)) <= 0.05)]
        rows.append([name, *sizes, f"{best / compressed:.2f}", *counted])
    header = [
        "",
        "gloo",
        "bf16 at best",
        "qcomm",
        "Times fewer",
        "Profile: gloo",
        "qcomm",
        "Within 5%",
    ]
    show("MB that leave a node in a step", header, rows)


def _transformer(batch, _):
    """Backward hides much of its traffic."""
    tokens = torch.randint(256, (batch, language_model.CONTEXT + 1))
    module = language_model.Transformer(width=368, layers=6, heads=4)
    return Job(rivals.ddp_step(module, tokens, rivals.FP32, torch.optim.SGD)[0], module)


def estimates(device, args):
    """The step's time that a profile foresees for a region, beside the time that it then takes."""
    if device.type != "cpu":
        return
    jobs = {name: LAYOUTS[name] for name in ("DDP", "ZeRO", "FSDP1", "HSDP", "Tensor parallel")}
    jobs |= {f"Transformer, batch {n}": functools.partial(_transformer, n) for n in (2, 8)}
    rows, steps, rounds = [], 2, 11
    for name, make in jobs.items():
        job = make(Size(256, 4096) if name in SENDS_ACTIVATIONS else Size(1024, 64))
        before, found = [], {format: [] for format in args.formats}
        link = _profiled(job.step, steps, gbits=None).estimate()
        for _ in range(rounds):  # a machine's speed drifts, so each estimate is tried at once
            traffic = _profiled(job.step, steps)
            before.append(traffic.to_dict()["seconds"])
            for format, pairs in found.items():
                with qcomm.compress(format):
                    taken = _profiled(job.step, steps).to_dict()["seconds"]
                guess = traffic.estimate(format, link.gbits, intranode_gbits=link.intranode_gbits)
                pairs.append((taken, guess.seconds_after / taken - 1))
        medians = [
            list(map(statistics.median, zip(*pairs, strict=True))) for pairs in found.values()
        ]
        cells = [f"{taken / steps * 1e3:.0f} ({error:+.0%})" for taken, error in medians]
        met = verdict(all(abs(error) <= 0.25 for _, error in medians))
        profiled = f"{statistics.median(before) / steps * 1e3:.0f}"
        rows.append([name, f"{link.gbits:.3g}", profiled, *cells, met])
    title = "A step in fp32: median ms (the error of the profile's estimate)"
    show(title, ["", "Gbit/s measured", "Profiled", *args.formats, "Within 25%"], rows)

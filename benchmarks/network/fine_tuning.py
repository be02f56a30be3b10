"""Fine-tune DistilGPT2 on English text, with the default line and with torch's bf16 hook."""

import contextlib
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qcomm
from benchmarks.accuracy.training import validation_loss
from benchmarks.accuracy.workloads import DistilGPT2
from benchmarks.network import rivals
from benchmarks.network.parts import show
from benchmarks.network.traffic import Meter, interface_counter
from qcomm.cli.language_model import python_manual
from qcomm.metrics.advice import DEFAULT_SCHEDULE

STEPS, MICROBATCHES = 40, 2


def _train(workload, counter, compressed):
    """The held-out loss before and after, and each step's seconds and bytes from this node."""
    module = workload.model().train()
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    if compressed:
        qcomm.compress_ddp(model)
    else:
        model.register_comm_hook(None, rivals.HOOKS[rivals.BF16])
    optimizer, generator = workload.optimizer(model), torch.Generator().manual_seed(dist.get_rank())
    before, steps = validation_loss(workload, module), []
    for _ in range(STEPS):
        with (meter := Meter(counter)).counting():
            start = time.perf_counter()
            optimizer.zero_grad()
            for left in reversed(range(MICROBATCHES)):
                with model.no_sync() if left else contextlib.nullcontext():
                    (model(workload.batch(generator)) / MICROBATCHES).backward()
            optimizer.step()
            seconds = time.perf_counter() - start
        steps.append((seconds, meter.interface))
    return before, validation_loss(workload, module), steps


def fine_tuning(device, args):
    counter = interface_counter()
    if device.type != "cpu" or counter is None:
        return
    text, warm_up, rows = python_manual().decode(), max(DEFAULT_SCHEDULE), []
    workload = DistilGPT2((text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]))
    for name, compressed in ((rivals.BF16, False), ("qcomm's default", True)):
        before, after, steps = _train(workload, counter, compressed)
        row = [name, f"{before:.4f}", f"{after:.4f}"]
        for phase in (steps[:warm_up], steps[warm_up:]):
            seconds, nbytes = map(statistics.median, zip(*phase, strict=True))
            row += [f"{nbytes / 1e6:.1f}", f"{seconds:.2f}"]
        rows.append(row)
    header = ["", "Loss before", "After", "Warm-up: MB", "Seconds", "Later: MB", "Seconds"]
    show(
        f"DistilGPT2, {STEPS} steps of {MICROBATCHES} microbatches: medians of a step", header, rows
    )

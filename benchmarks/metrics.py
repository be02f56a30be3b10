"""What measuring the error costs: `measure_error` beside FBGEMM's, and a monitor in the demo.

    python -m benchmarks.metrics [speed] [memory] [monitor] [growth] [--device cuda]
    python -m benchmarks.metrics --save-gradients FILE

The targets: faster than FBGEMM's `measure_fp16_quant_error` at 25 MiB; under 64 MiB of extra
memory; and a monitor that adds under 2% to the demo's steps, with memory that does not grow.
"""

import argparse
import collections
import functools
import importlib
import statistics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qcomm
from benchmarks.timing import best_seconds, print_table, verdict
from devtools.memory import peak_bytes, resident_bytes
from qcomm.cli import language_model, launch
from qcomm.metrics.measure import measure_error

MIB = 2**20
PARTS = ("speed", "memory", "monitor", "growth")


def fbgemm_measure():
    try:
        return importlib.import_module("fbgemm_gpu.quantize_utils").measure_fp16_quant_error
    except (ImportError, OSError) as error:
        print(f"FBGEMM does not run here: {str(error).splitlines()[0]}\n")
        return None


def speed(device):
    x = torch.randn(25 * MIB // 4, device=device)
    formats = ("fp16:clamp=true", "int8", "mx4", "int4")
    rivals = {format: functools.partial(measure_error, x, format) for format in formats}
    if peer := fbgemm_measure():
        rivals["peer"] = functools.partial(peer, x)
    seconds = best_seconds(rivals, device, rounds=10, budget=2.0)
    rows = []
    for format in formats:
        cells = ["-", "-", "no peer"]
        if peer:
            gain = seconds["peer"] / seconds[format]
            cells = [f"{seconds['peer'] * 1e3:.0f}", f"{gain:.2f}", verdict(gain > 1)]
        rows.append([format, f"{seconds[format] * 1e3:.0f}", *cells])
    print_table(["25 MiB, ms", "measure_error", "FBGEMM's, for fp16", "Speed-up", "Faster"], rows)


def memory(device):
    large = torch.randn(16384, 8192, device=device)
    small = large[:800]
    cases = [
        ("25 MiB", small, None),
        ("512 MiB", large, None),
        ("128 MiB, transposed", large[:4096].t(), None),
        ("128 MiB of float64", large[:2048].double(), None),
        ("25 MiB of float64, ref backend", small[:400].double(), "ref"),
    ]
    rows = []
    for label, x, backend in cases:
        with qcomm.use_backend(backend):
            measure_error(x[:2], "mx4")
            peak = peak_bytes(functools.partial(measure_error, x, "mx4"), device, warm=False)
        rows.append([label, f"{peak / MIB:.1f}", verdict(peak < 64 * MIB)])
    if peer := fbgemm_measure():
        peak = peak_bytes(functools.partial(peer, small), device)
        rows.append(["25 MiB, FBGEMM's", f"{peak / MIB:.1f}", "-"])
    print_table(["Tensor", "Extra memory, MiB", "Under 64"], rows)


def demo_run(device, steps, monitor, **options):
    """The seconds that each step of the demo's training takes."""
    torch.manual_seed(0)
    model = DistributedDataParallel(language_model.Transformer().to(device))
    qcomm.compress_ddp(model, "mx4", monitor=monitor)
    corpus = language_model.Corpus(language_model.python_manual(), device)
    return (seconds for _, seconds in language_model.train(model, corpus, steps, **options))


def monitor_cost(device, steps=150):
    """Two per cent is less than a machine drifts, so three runs take turns, a step each.

    One has no monitor, one's never samples and one's always does. The last two are then weighted
    as the default interval weights them.
    """
    interval = qcomm.Monitor()._every
    monitors = [None, qcomm.Monitor(every=steps), qcomm.Monitor(every=1, min_snr_db=None)]
    runs = [demo_run(device, steps, monitor) for monitor in monitors]
    rounds = []
    for step in range(steps):
        turn = step % 3  # no run always goes first
        seconds = {run: next(run) for run in runs[turn:] + runs[:turn]}
        rounds.append([seconds[run] for run in runs])
    plain = statistics.median(each[0] for each in rounds)
    idle, sampled = (statistics.median(each[i] - each[0] for each in rounds) for i in (1, 2))
    mean = (idle * (interval - 1) + sampled) / interval
    if dist.get_rank() == 0:
        rows = [
            ["A step without a monitor", f"{plain * 1e3:.2f} ms", ""],
            ["Added to a step that is not sampled", f"{idle * 1e3:.2f} ms", ""],
            ["Added to a sampled step", f"{sampled * 1e3:.2f} ms", ""],
            [f"Added to the mean step, with every={interval}", f"{mean * 1e3:.2f} ms", ""],
            ["The same, of a step", f"{mean / plain:.2%}", verdict(mean / plain < 0.02)],
        ]
        print_table(["The demo, 2 ranks, mx4", "Cost", "Target"], rows)


def monitor_growth(device, steps=600):
    """How much the process grows in a run without a monitor, then in one that samples each step.

    A process's first run grows by a few MiB, with a monitor or without.
    """
    growth = []
    for monitor in (None, qcomm.Monitor(every=1, min_snr_db=None)):
        run = enumerate(demo_run(device, steps, monitor, batch=1), 1)
        first, last = (resident_bytes() for step, _ in run if step in (steps // 3, steps))
        growth.append((last - first) / MIB)
    if dist.get_rank() == 0:
        rows = [
            ["The first, without a monitor", f"{growth[0]:.2f}", ""],
            ["The second, with every=1", f"{growth[1]:.2f}", verdict(growth[1] < 1)],
        ]
        print_table(["Run", f"Growth in {steps - steps // 3} steps, MiB", "Under 1"], rows)


def save_gradients(device, path):
    """The gradients of the last of the demo's 200 steps, without compression."""
    torch.manual_seed(0)
    model = language_model.Transformer().to(device)
    corpus = language_model.Corpus(language_model.python_manual(), device)
    collections.deque(language_model.train(model, corpus, 200), maxlen=0)
    torch.save({name: parameter.grad for name, parameter in model.named_parameters()}, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="cpu", help="for speed and memory")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--save-gradients", metavar="FILE", help="for the plot in the docs")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; use any of {', '.join(PARTS)}")
    torch.set_num_threads(args.threads)
    if args.save_gradients:
        launch.start_ranks(1, save_gradients, args.save_gradients)
        return
    parts = args.parts or PARTS
    if "speed" in parts:
        speed(args.device)
    if "memory" in parts:
        memory(args.device)
    if "monitor" in parts:
        launch.start_ranks(2, monitor_cost)
    if "growth" in parts:
        launch.start_ranks(2, monitor_growth)


if __name__ == "__main__":
    main()

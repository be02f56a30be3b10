"""Train a small language model with plain DDP and with compressed gradients, and compare."""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from qcomm.cli import language_model, launch, options
from qcomm.cli.errors import UsageError
from qcomm.collectives.arguments import wire_format
from qcomm.integrations import one_node
from qcomm.integrations.ddp import compress_ddp
from qcomm.metrics.advice import DEFAULT_SCHEDULE, NARROW_FORMAT
from qcomm.metrics.monitor import Monitor
from qcomm.metrics.text import table
from qcomm.training.policy import Formats


class Result(NamedTuple):
    """One training run, which is one row of the table."""

    name: str
    loss: float
    bytes_per_step: float
    seconds_per_step: float
    snr_db: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--formats",
        nargs="+",
        metavar="FORMAT",
        help=f"separated by spaces or commas (default: the hooks' default, and {NARROW_FORMAT})",
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="the text to train on (default: Python's own manual)",
    )
    parser.add_argument(
        "--steps", type=int, default=200, help="the steps in each run (default: 200)"
    )
    parser.add_argument(
        "--error-feedback",
        action="store_true",
        help="add each step's quantization error to the next",
    )


def run(args: argparse.Namespace) -> int:
    formats: dict[str, Formats] = {} if args.formats else {"default": DEFAULT_SCHEDULE}
    for fmt in options.formats(
        args.formats or [NARROW_FORMAT], lambda name: wire_format("format", name)
    ):
        formats[str(fmt)] = fmt
    if args.steps < 1:
        raise UsageError(f"--steps {args.steps} trains nothing; use 1 or more")
    job = (_read(args.text), formats, args.steps, args.error_feedback)
    if launch.under_torchrun():
        launch.join_torchrun(_compare, *job)
    else:
        launch.start_ranks(2, _compare, *job)
    return 0


def _read(path: Path | None) -> bytes:
    if path is None:
        return language_model.python_manual()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read --text {str(path)!r}: {error.strerror}") from None
    if len(text) < language_model.SHORTEST_TEXT:
        raise UsageError(
            f"--text {str(path)!r} has {len(text)} bytes; "
            f"give at least {language_model.SHORTEST_TEXT}"
        )
    return text


def _compare(
    device: torch.device, text: bytes, formats: Mapping[str, Formats], steps: int, feedback: bool
) -> None:
    one_node.silence()  # the table's last lines say so
    corpus, one_machine = language_model.Corpus(text, device), launch.on_one_machine()
    size = sum(parameter.numel() for parameter in language_model.Transformer().parameters())
    nodes = launch.nodes()
    launch.say(
        f"Training {size:,} parameters on {len(text):,} bytes of text: {steps} steps, "
        f"{launch.describe_ranks(nodes)}, {dist.get_backend()} on {device.type}."
    )
    if unused := launch.unused_gpus(device):
        launch.say(unused)
    senders = len(nodes) if len(nodes) > 1 else dist.get_world_size()
    runs = {"plain DDP": None, **formats}.items()
    results = [_train(device, corpus, name, fmt, steps, feedback, senders) for name, fmt in runs]
    launch.say(f"\n{_table(results)}\n")
    sender = "node sends to the others" if len(nodes) > 1 else "rank sends"
    launch.say("Every run has the same initial weights and batches. Step times are medians.")
    launch.say(
        f"Bytes are what each {sender} in the last step; plain DDP's are the fewest in fp32."
    )
    launch.say("The SNR counts both quantizations, and is the median of steps 0, 20, 40 and so on.")
    launch.say(f"The hooks' default is {DEFAULT_SCHEDULE}: each format with its first step.")
    if one_machine:
        launch.say(
            "These ranks share one machine, and loopback is no bottleneck, so fewer bytes save no"
        )
        launch.say("time here. To see the gain, run this command under torchrun across machines.")


def _train(
    device: torch.device,
    corpus: language_model.Corpus,
    name: str,
    fmt: Formats | None,
    steps: int,
    feedback: bool,
    senders: int,
) -> Result:
    torch.manual_seed(0)
    module = language_model.Transformer().to(device)
    model, world = DistributedDataParallel(module), dist.get_world_size()
    snrs = list[float]()
    if fmt:
        monitor = Monitor(
            lambda sample: snrs.append(sample.combined_snr_db), every=20, min_snr_db=None
        )
        state = compress_ddp(model, fmt, error_feedback=feedback, monitor=monitor)

    times, totals = [], [0]
    for step, (loss, seconds) in enumerate(language_model.train(model, corpus, steps), 1):
        times.append(seconds)
        totals.append(state.bytes_sent if fmt else 0)
        _progress(f"{name:<10} step {step}/{steps}  training loss {loss:.3f}", step, steps)

    if fmt:  # count the last step, because step 2 also moves residuals to DDP's rebuilt buckets
        dist.all_reduce(total := torch.tensor(totals[-1] - totals[-2], device=device))
        sent = total.item() / senders
    else:  # the lower bound for any all-reduce algorithm
        nbytes = sum(parameter.nbytes for parameter in module.parameters())
        sent = 2 * (senders - 1) / senders * nbytes
    return Result(
        name,
        language_model.validation_loss(module, corpus),
        sent,
        statistics.median(times),
        statistics.median(snrs) if fmt and world > 1 else math.inf,
    )


def _table(results: Sequence[Result]) -> str:
    plain = results[0]
    rows = [["gradients", "validation loss", "bytes on the wire", "time per step", "gradient SNR"]]
    for result in results:
        loss, traffic = f"{result.loss:.4f}", f"{result.bytes_per_step:,.0f} a step"
        if result is not plain:
            loss += f" ({result.loss / plain.loss - 1:+.2%})"
            if result.bytes_per_step:
                fewer = plain.bytes_per_step / result.bytes_per_step
                traffic += f" ({fewer:.1f}x fewer; {fewer / 2:.1f}x against bf16)"
        snr = "exact" if result.snr_db == math.inf else f"{result.snr_db:.1f} dB"
        rows.append([result.name, loss, traffic, f"{result.seconds_per_step * 1e3:.1f} ms", snr])
    return "\n".join(table(rows, between="   "))


def _progress(line: str, step: int, steps: int) -> None:
    """Rewrite one line on a terminal; in a log, write four."""
    if sys.stdout.isatty():
        launch.say(f"\r{line} ", end="\n" if step == steps else "")
    elif step * 4 // steps > (step - 1) * 4 // steps:
        launch.say(line)

"""Show what each format would do to the tensors in saved files or checkpoint folders."""

import argparse
import dataclasses
import math
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from qcomm.cli import options
from qcomm.cli.checkpoints import Checkpoint
from qcomm.cli.errors import UsageError
from qcomm.formats import Format
from qcomm.metrics.advice import SAFE_SNR_DB
from qcomm.metrics.compare import MIN_SNR_DB, NothingToMeasure, compare
from qcomm.metrics.text import plain, some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a .pt, .ckpt, .safetensors, .npy or .npz file, an index of shards, "
        "or a checkpoint's folder",
    )
    parser.add_argument(
        "--min-snr",
        type=float,
        metavar="DB",
        help="the SNR that the recommended format must give every tensor "
        f"(default: {SAFE_SNR_DB:g}, or {MIN_SNR_DB:g} if none of --formats gives that)",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        default=[],
        metavar="FORMAT",
        help="such as mx4 int8:group_size=128 (default: each named format)",
    )
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="OUT.png",
        help="draw SNR against bits and by tensor (.png, .svg or .pdf)",
    )


def run(args: argparse.Namespace) -> int:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads do not help on short slices, and stall on a busy machine
    try:
        _report(args)
    except UsageError as error:  # escape any path or file contents that the message quotes
        raise UsageError(plain(str(error))) from None
    finally:
        torch.set_num_threads(threads)
    return 0


def _report(args: argparse.Namespace) -> None:
    target = SAFE_SNR_DB if args.min_snr is None else args.min_snr
    if math.isnan(target):
        raise UsageError("--min-snr is NaN; pass a number of decibels, such as 20")
    formats = options.formats(args.formats)
    if args.plot:
        options.check_plot(args.plot)
    checkpoint, title = Checkpoint(args.paths), some(list(map(str, args.paths)))
    if len(checkpoint.files) > len(args.paths):
        title += f" ({len(checkpoint.files):,} files)"
    not_read = _not_read(checkpoint.not_read)
    progress = _Progress(checkpoint.positions)
    try:
        comparison = compare(checkpoint, target, formats or None, progress.show)
    except NothingToMeasure as error:
        raise UsageError(f"{title}: {error}{not_read and '. '}{not_read}") from None
    finally:
        progress.clear()
    if args.min_snr is None and not comparison.recipe:
        comparison = dataclasses.replace(comparison, min_snr_db=MIN_SNR_DB)

    if args.json:
        sources = {
            "file": str(args.paths[0]),
            "files": list(map(str, checkpoint.files)),
            "not_read": {str(path): why for path, why in checkpoint.not_read.items()},
        }
        text = options.as_json(sources | comparison.to_dict())
    else:
        figures, _, advice = str(comparison).rpartition("\n\n")
        text = "\n\n".join(filter(None, [f"{title}: {figures}", not_read, advice]))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if args.plot:
        from qcomm.metrics import plot  # it needs matplotlib

        try:
            plot.save(comparison, some([path.absolute().name for path in args.paths]), args.plot)
        except OSError as error:
            raise UsageError(f"cannot write {args.plot}: {error.strerror}") from None


def _not_read(reasons: Mapping[Path, str]) -> str:
    """List unread files on one line per reason, so that config files cannot crowd out a shard."""
    names = {why: [p.name for p in reasons if reasons[p] == why] for why in reasons.values()}
    return "\n".join(f"Not read ({why}): {some(each)}" for why, each in names.items())


class _Progress:
    """Shows progress on stderr: one rewritten line on a terminal, or a line every 5 s in a log."""

    def __init__(self, positions: Mapping[str, int]) -> None:
        self._positions = positions
        self._on_terminal = sys.stderr.isatty()
        self._next = -math.inf

    def show(self, name: str, fmt: Format) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + (0.1 if self._on_terminal else 5)
        line = f"measuring {self._positions[name]}/{len(self._positions)}: {plain(name)} as {fmt}"
        if self._on_terminal:
            self._rewrite(line[: shutil.get_terminal_size().columns - 1])
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._on_terminal:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

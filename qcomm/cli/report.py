"""Show what each format would do to the tensors in a saved file."""

import argparse
import json
import math
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from qcomm.cli import options
from qcomm.cli.errors import UsageError
from qcomm.cli.tensor_files import TensorFile
from qcomm.formats import Format
from qcomm.metrics.compare import MIN_SNR_DB, Comparison, NothingToMeasure, compare
from qcomm.metrics.text import plain

_IMAGES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=".pt, .safetensors, .npy or .npz")
    parser.add_argument(
        "--min-snr",
        type=float,
        default=MIN_SNR_DB,
        metavar="DB",
        help="the SNR that the recommended format must give every tensor (default: %(default)g)",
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
    torch.set_num_threads(1)  # more gain nothing on slices this short, and crawl on a busy machine
    try:
        _report(args)
    except UsageError as error:  # it may quote a path, or text from the file
        raise UsageError(plain(str(error))) from None
    finally:
        torch.set_num_threads(threads)
    return 0


def _report(args: argparse.Namespace) -> None:
    if math.isnan(args.min_snr):
        raise UsageError("--min-snr is NaN; pass a number of decibels, such as 20")
    formats = options.formats(args.formats)
    save_plot = _plotter(args.plot) if args.plot else None
    file = TensorFile(args.file)
    progress = _Progress(file.names)
    try:
        comparison = compare(file, args.min_snr, formats or None, progress.show)
    except NothingToMeasure as error:
        raise UsageError(f"{args.file}: {error}") from None
    finally:
        progress.clear()

    if args.json:
        text = json.dumps(_strict({"file": str(args.file), **comparison.to_dict()}), indent=2)
    else:
        text = f"{plain(str(args.file))}: {comparison}"
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if save_plot:
        try:
            save_plot(comparison, args.file.name, args.plot)
        except OSError as error:
            raise UsageError(f"cannot write {args.plot}: {error.strerror}") from None


def _plotter(path: Path) -> Callable[[Comparison, str, Path], None]:
    """Find what would stop the plot now, and not after measuring."""
    if path.suffix.lower() not in _IMAGES:
        raise UsageError(f"--plot {path} is no image's name; end it in {', '.join(_IMAGES)}")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    try:
        import qcomm.metrics.plot
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib") from None
    return qcomm.metrics.plot.save


def _strict(value: Any) -> Any:
    """JSON has no Inf or NaN, so they become the strings "Infinity", "-Infinity" and "NaN"."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


class _Progress:
    """On stderr: one line that a terminal rewrites, or a line every few seconds in a log."""

    def __init__(self, names: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(names, 1)}
        self._on_terminal = sys.stderr.isatty()
        self._next = -math.inf

    def show(self, name: str, fmt: Format) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + (0.1 if self._on_terminal else 5)
        line = f"measuring {self._numbers[name]}/{len(self._numbers)}: {plain(name)} as {fmt}"
        if self._on_terminal:
            self._rewrite(line[: shutil.get_terminal_size().columns - 1])
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._on_terminal:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

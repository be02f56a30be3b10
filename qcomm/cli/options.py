"""Options that several subcommands share."""

import importlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from qcomm.cli.errors import UsageError
from qcomm.formats import Format, get_format

_IMAGES = (".png", ".svg", ".pdf")


def formats(words: Sequence[str], find: Callable[[str], Format] = get_format) -> list[Format]:
    """Parse `--formats`, whose names are separated by spaces or commas."""
    try:
        return [find(name) for word in words for name in word.split(",") if name]
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"--formats: {error}") from None


def size(option: str, text: str) -> int:
    """Parse a number of bytes. K, M and G are powers of 1,024, and may be followed by B or iB."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)(?:([kmg])i?)?b?", text.lower())
    nbytes = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if nbytes < 1:
        raise UsageError(f"{option} {text!r} is not a size; use bytes, such as 4096, 64K, 8M or 1G")
    return nbytes


def as_json(value: object) -> str:
    """JSON has no Inf or NaN, so they become the strings "Infinity", "-Infinity" and "NaN"."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=2)


def check_writable(option: str, path: Path) -> None:
    """Refuse a file that cannot be written. An existing file keeps its contents."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {option} {str(path)!r}: there is no folder {path.parent}")
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise UsageError(
            f"cannot write {option} {str(path)!r}: {error.strerror}; choose another path"
        ) from None
    if not existed:
        path.unlink()


def check_plot(path: Path) -> None:
    """Refuse a `--plot` that could not be drawn, so that it fails before the work is done."""
    if path.suffix.lower() not in _IMAGES:
        raise UsageError(f"--plot {str(path)!r} is no image's name; end it in {', '.join(_IMAGES)}")
    check_writable("--plot", path)
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib") from None

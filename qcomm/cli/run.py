"""Run a command with qcomm on in every Python process that it starts."""

import argparse
import os
import secrets
import signal
import tempfile
from pathlib import Path

from qcomm import launcher
from qcomm.cli.errors import UsageError
from qcomm.collectives.arguments import wire_format

_STARTUP = str(Path(launcher.__file__).with_name("startup"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qcomm run [--format F] [--profile] COMMAND..."
    parser.add_argument(
        "--format",
        metavar="F",
        help="the format of all gradients (default: rot5 after a warm-up in rot8 under DDP, FSDP2 "
        "and DeepSpeed, and rot8 elsewhere)",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="compress nothing, but profile a few steps and say whether compression would pay",
    )
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the command, such as: torchrun --nproc-per-node 8 train.py",
    )


def run(args: argparse.Namespace) -> int:
    """The command replaces this process, so it gets the signals and gives the exit status."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not words[0]:
        raise UsageError("COMMAND is missing; try: qcomm run torchrun --nproc-per-node 8 train.py")
    try:
        format = "" if args.format is None else wire_format("format", args.format).spec
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"--format: {error}") from None

    marker = Path(tempfile.gettempdir(), f"qcomm-run-{secrets.token_hex(8)}")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        # DeepSpeed's launcher takes variables that start with PYTHON to the other nodes.
        "PYTHON_QCOMM_RUN": "profile" if args.profile else "compress",
        "PYTHON_QCOMM_FORMAT": format,
        "QCOMM_RUN_MARKER": f"{os.getpid()} {marker}",
    }
    # Python ignores these two, and so would the command.
    ignored = {
        each: signal.signal(each, signal.SIG_DFL) for each in (signal.SIGPIPE, signal.SIGXFSZ)
    }
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        remedy = "check its name, and that its environment is active"
        if words[0].endswith(".py"):
            remedy = "put torchrun or python before a script"
        raise UsageError(f"cannot run {words[0]!r}: {error.strerror}; {remedy}") from None

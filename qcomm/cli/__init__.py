"""The `qcomm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import qcomm
from qcomm.cli import bench, check, demo, report, run
from qcomm.cli.errors import UsageError

_COMMANDS = {"run": run, "bench": bench, "demo": demo, "report": report, "check": check}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qcomm", description=qcomm.__doc__)
    parser.add_argument("--version", action="version", version=f"qcomm {qcomm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args)
    except UsageError as error:
        print(f"qcomm {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

"""The exception with which a subcommand rejects its input."""


class UsageError(Exception):
    """The command prints this as one line, with no traceback, and exits with status 2."""

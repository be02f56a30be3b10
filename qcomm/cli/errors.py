"""How a subcommand refuses its input."""


class UsageError(Exception):
    """Shown as one line, with no traceback, before a non-zero exit."""

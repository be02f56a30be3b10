"""Options that several subcommands share."""

from collections.abc import Callable, Sequence

from qcomm.cli.errors import UsageError
from qcomm.formats import Format, get_format


def formats(words: Sequence[str], find: Callable[[str], Format] = get_format) -> list[Format]:
    """Parse `--formats`, whose names are separated by spaces or commas."""
    try:
        return [find(name) for word in words for name in word.split(",") if name]
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"--formats: {error}") from None

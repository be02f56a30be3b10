"""Options that several subcommands share."""

from collections.abc import Callable, Sequence

from qcomm.cli.errors import UsageError
from qcomm.formats import Format, get_format


def formats(words: Sequence[str], find: Callable[[str], Format] = get_format) -> list[Format]:
    """The formats of `--formats`, which spaces or commas separate."""
    try:
        return [find(name) for word in words for name in word.split(",") if name]
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"--formats: {error}") from None

"""Format figures, names and tables as plain text."""

from collections.abc import Container, Sequence

SHOWN = 5  # the most names that a list shows


def plain(name: str) -> str:
    """Escape line breaks, terminal codes and other unprintable characters in `name`."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def percent(ratio: float) -> str:
    """Format a ratio, so that only zero shows as 0%."""
    return f"{100 * ratio:.3g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(nbytes: float) -> str:
    """Format a number of bytes to three figures, in powers of 1,000."""
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if abs(nbytes) < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def some(items: Sequence[str]) -> str:
    """List the first few items, and say how many more there are."""
    more = len(items) - SHOWN
    return ", ".join(map(plain, items[:SHOWN])) + (f" and {more:,} more" if more > 0 else "")


def table(
    rows: Sequence[Sequence[str]], figures: Container[int] = (), between: str = "  "
) -> list[str]:
    """Return aligned lines. Columns whose index is in `figures` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        between.join(
            cell.rjust(width) if index in figures else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]

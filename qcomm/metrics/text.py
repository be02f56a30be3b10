"""Put figures and users' names into plain text."""

from collections.abc import Container, Sequence

SHOWN = 5  # names in a list


def plain(name: str) -> str:
    """`name` with line breaks, terminal codes and other invisible characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def percent(ratio: float) -> str:
    """A ratio, which shows as 0% only if it is zero."""
    return f"{100 * ratio:.3g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(items) - SHOWN
    return ", ".join(map(plain, items[:SHOWN])) + (f" and {more:,} more" if more > 0 else "")


def table(
    rows: Sequence[Sequence[str]], figures: Container[int] = (), between: str = "  "
) -> list[str]:
    """Lines whose columns are aligned: those numbered in `figures` right, and the others left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        between.join(
            cell.rjust(width) if index in figures else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]

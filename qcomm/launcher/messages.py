"""The lines that rank 0 prints."""

import multiprocessing.util
import sys
from collections.abc import Callable


class Messages:
    """Remembers its rank, because the last line comes after the process group has gone."""

    def __init__(self, rank: int) -> None:
        self._is_first, self._said = rank == 0, set[str]()

    def say(self, text: str) -> None:
        """Print a line, unless it has been printed before. It stays out of the job's stdout."""
        if self._is_first and text not in self._said:
            self._said.add(text)
            print(f"qcomm: {text}", file=sys.stderr, flush=True)

    def at_exit(self, function: Callable[[], None]) -> None:
        """Unlike `atexit`, this also runs in a forked rank, and not in a rank's own children."""
        multiprocessing.util.Finalize(None, function, exitpriority=0)

"""Read the tensors of saved files and folders one at a time, without running code from them."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qcomm.cli.checkpoints.files import open_file
from qcomm.cli.checkpoints.folders import Selection
from qcomm.cli.checkpoints.reading import explain_errors
from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import skip_reason, unique_name
from qcomm.metrics.text import some

# The pages of a memory-mapped file stay resident until it is closed. Reopening it for every small
# tensor would be slow, so it is reopened after this many bytes.
_REOPEN_BYTES = 32 << 20


class Checkpoint:
    """An iterable of the (name, value) entries under `paths`. A bad file raises UsageError.

    The constructor opens every file once, so a missing or truncated one fails before measuring.

    Attributes:
        files, not_read: as in `Selection`.
        positions: each entry's position in the iteration, counted from 1.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        selection = Selection(paths)
        self.files, self.not_read = selection.files, selection.not_read
        self._stamps: dict[Path, tuple[int, int]] = {}  # size and modification time
        keys = {path: self._keys(path) for path in self.files}
        for path, (index, expected) in selection.indexed.items():
            if missing := sorted(expected.difference(keys[path])):
                raise UsageError(
                    f"{path} lacks {some(missing)}, which {index} puts there; "
                    "copy the index and its shards from one save"
                )
        counts = Counter(key for each in keys.values() for key in each)
        self.positions: dict[str, int] = {}
        self._names: dict[Path, dict[str, str]] = {path: {} for path in keys}
        for path, names in self._names.items():
            for key in keys[path]:
                name = unique_name(f"{path}:{key}" if counts[key] > 1 else key, self.positions)
                names[key], self.positions[name] = name, len(self.positions) + 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for path, names in self._names.items():
            contents, resident = None, 0
            for key, name in names.items():
                with explain_errors(path):
                    self._check_unchanged(path)
                    contents = contents or open_file(path)
                    value = contents.loaders[key]()
                resident += 0 if skip_reason(value) else value.nbytes
                yield name, value
                del value
                if resident > _REOPEN_BYTES and contents.is_mapped:
                    contents, resident = None, 0
                    self._release(path)
            contents = None
            self._release(path)

    def _keys(self, path: Path) -> list[str]:
        with explain_errors(path):
            self._check_unchanged(path)
            keys = list(open_file(path, verify=True).loaders)
        self._release(path)
        return keys

    def _release(self, path: Path) -> None:
        """Free a large file's tensors, which reference cycles from unpickling keep alive."""
        size, _ = self._stamps[path]
        if size > _REOPEN_BYTES:
            gc.collect()

    def _check_unchanged(self, path: Path) -> None:
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise UsageError(f"{path} changed while it was read; report on a copy")

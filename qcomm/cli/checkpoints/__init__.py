"""Read the tensors of saved files and folders one at a time, and never run code from them."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qcomm.cli.checkpoints.files import contents
from qcomm.cli.checkpoints.folders import Selection
from qcomm.cli.checkpoints.reading import reading
from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import distinct, unmeasurable
from qcomm.metrics.text import some

_HELD_BYTES = 32 << 20  # of tensors already measured; opening a file for each small one is slow


class Checkpoint:
    """Iterates over (name, value). Whatever is wrong with a file raises UsageError.

    Every file is opened once here, so that a missing or truncated one is refused at once.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        selection = Selection(paths)
        self.files, self.not_read = selection.files, selection.not_read
        self._stamps: dict[Path, tuple[int, int]] = {}
        keys = {path: self._keys(path) for path in self.files}
        for path, (index, promised) in selection.promised.items():
            if missing := sorted(promised.difference(keys[path])):
                raise UsageError(
                    f"{path} lacks {some(missing)}, which {index} puts there; "
                    "copy the index and its shards from one save"
                )
        holders = Counter(key for each in keys.values() for key in each)
        self.names: dict[str, int] = {}  # each with its place, from 1
        self._names: dict[Path, dict[str, str]] = {path: {} for path in keys}
        for path, names in self._names.items():
            for key in keys[path]:
                names[key] = distinct(f"{path}:{key}" if holders[key] > 1 else key, self.names)
                self.names[names[key]] = len(self.names) + 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for path, names in self._names.items():
            opened, held = None, 0
            for key, name in names.items():
                with reading(path):
                    self._check_unchanged(path)
                    opened = opened or contents(path)
                    value = opened.loaders[key]()
                held += 0 if unmeasurable(value) else value.nbytes
                yield name, value
                del value
                if held > _HELD_BYTES and opened.is_mapped:  # pages stay until it is closed
                    opened, held = None, 0
                    gc.collect()  # what is unpickled has cycles
            opened = None
            self._free(path)

    def _keys(self, path: Path) -> list[str]:
        with reading(path):
            self._check_unchanged(path)
            keys = list(contents(path, verify=True).loaders)
        self._free(path)
        return keys

    def _free(self, path: Path) -> None:
        size, _ = self._stamps[path]
        if size > _HELD_BYTES:
            gc.collect()

    def _check_unchanged(self, path: Path) -> None:
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise UsageError(f"{path} changed while it was read; report on a copy")

"""Expand folders and shard indexes into the files to read, and say why others are not read."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from qcomm.cli.checkpoints.files import has_known_magic, open_file
from qcomm.cli.checkpoints.reading import SUPPORTED, BadFile, explain_errors
from qcomm.cli.errors import UsageError
from qcomm.metrics.text import some

# In a folder, a file with one of these suffixes must open. Other files are read only if they do.
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz")
_INDEX = re.compile(r"[^.].*\.index(\.\w+)?\.json")  # a variant, such as fp16, follows "index"
_METADATA = re.compile(r"(__\d+)?\.metadata")  # without collectives, each rank writes its own
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\..*)")
_MODEL_FILE = re.compile(
    r"(?:pytorch_)?(.*?)(?:-\d{5}-of-\d{5})?\.(bin|safetensors)(\.index\.json)?"
)


class Selection:
    """The files that the command's paths expand to.

    Attributes:
        files: the files to read, each once. A distributed checkpoint appears as its metadata file.
        not_read: the reason for each file left out of a folder or of a set of shards.
        indexed: for each shard, its index and the tensor names that the index lists for it.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.indexed: dict[Path, tuple[Path, set[str]]] = {}
        self._read: dict[Path, Path] = {}  # this and the next two are keyed by `_canonical`
        self._skipped: dict[Path, tuple[Path, str]] = {}
        self._covered: set[Path] = set()  # indexes, and the data files of distributed checkpoints
        for path in paths:
            with explain_errors(path):
                self._argument(path)
        for path in paths:
            if (
                path.suffix == ".distcp"
                and path.is_file()
                and _canonical(path) not in self._covered
            ):
                raise UsageError(
                    f"{path} is only part of a distributed checkpoint; "
                    f"pass its folder, {path.absolute().parent}"
                )
        self.files = list(self._read.values())
        self.not_read = {
            path: why
            for key, (path, why) in self._skipped.items()
            if key not in self._read and key not in self._covered
        }
        if not self.files:
            held = some([f"{path.name} ({why})" for path, why in self.not_read.items()])
            raise UsageError(
                f"{paths[0]} has no file of tensors{held and ', only '}{held}; {SUPPORTED}"
            )

    def _argument(self, path: Path) -> None:
        if path.is_dir():
            self._folder(path)
        elif _INDEX.fullmatch(path.name):
            self._index(path)
        elif _METADATA.fullmatch(path.name) and path.exists():
            self._distributed(_metadata_in(path.parent))
        elif path.suffix != ".distcp" or not path.exists():
            self._add(path)
            for shard in _shard_set(path):
                why = "another shard; pass the folder" if shard.exists() else "a missing shard"
                self._skip(shard, why)

    def _folder(self, folder: Path) -> None:
        paths = sorted(folder.iterdir())
        duplicates = _duplicate_bins(paths)
        indexes = [path for path in paths if _INDEX.fullmatch(path.name) and path not in duplicates]
        for path in indexes:
            self._index(path)
        if metadata := _metadata_in(folder):
            self._distributed(metadata)
        for path in paths:
            if _canonical(path) in self._read or _canonical(path) in self._covered:
                continue
            if path.is_dir():
                self._skip(path, "a folder; name it to read it")
            elif path in duplicates:
                self._skip(path, "the same model is here as safetensors")
            elif path.suffix == ".distcp" and not metadata:
                raise BadFile(
                    f"has {path.name} but no .metadata; the save did not finish, "
                    "or a copy left that hidden file out"
                )
            elif path.suffix == ".distcp":
                self._skip(path, "the metadata does not name it")
            elif _SHARD.fullmatch(path.name) and path.suffix in _index_suffixes(indexes):
                self._skip(path, "the index does not name it")
            elif path.suffix in _SUFFIXES and not path.name.startswith("."):
                if missing := [each.name for each in _shard_set(path) if not each.exists()]:
                    raise BadFile(f"has {path.name} but lacks {some(missing)}; copy every shard")
                self._add(path)
            elif why := _probe(path):
                self._skip(path, why)
            else:
                self._add(path)

    def _index(self, index: Path) -> None:
        with explain_errors(index):
            text = json.loads(index.read_bytes())
            shards = text.get("weight_map") if isinstance(text, dict) else None
            if not isinstance(shards, dict) or not shards:
                raise BadFile('has no "weight_map" from tensors to shards; name the shards instead')
            paths = {shard: index.parent / shard for shard in sorted(set(shards.values()))}
            if missing := [shard for shard, path in paths.items() if not path.exists()]:
                raise BadFile(f"names {some(missing)}, missing from its folder; copy every shard")
        self._covered.add(_canonical(index))
        paths = {shard: self._add(path) for shard, path in paths.items()}
        for name, shard in shards.items():
            self.indexed.setdefault(paths[shard], (index, set()))[1].add(name)
        for path in sorted(index.parent.iterdir()):
            if _SHARD.fullmatch(path.name) and path.suffix in _index_suffixes([index]):
                self._skip(path, "the index does not name it")

    def _distributed(self, metadata: list[Path]) -> None:
        from qcomm.cli.checkpoints import distributed  # slow to import

        self._covered.update(map(_canonical, distributed.data_files(metadata)))
        for path in metadata:
            self._add(path)

    def _add(self, path: Path) -> Path:
        """Select a file, and return the path under which it was first selected."""
        return self._read.setdefault(_canonical(path), path)

    def _skip(self, path: Path, why: str) -> None:
        self._skipped.setdefault(_canonical(path), (path, why))


def _canonical(path: Path) -> Path:
    """Resolve only the folder, because Hugging Face's cache links identical files to one blob."""
    return path.parent.resolve() / path.name


def _metadata_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if _METADATA.fullmatch(p.name) and p.is_file())


def _shard_set(path: Path) -> list[Path]:
    """Return all the shards of the set that a name like "model-00001-of-00002.bin" implies."""
    if not (match := _SHARD.fullmatch(path.name)):
        return []
    start, _, end, count = match.groups()
    first = 0 if path.with_name(f"{start}00000{end}").exists() else 1
    return [path.with_name(f"{start}{n:05}{end}") for n in range(first, first + int(count))]


def _index_suffixes(indexes: list[Path]) -> set[str]:
    """Return the suffixes of the indexes' shards: ".bin" for "pytorch_model.bin.index.json"."""
    return {Path(index.name.rpartition(".index")[0]).suffix for index in indexes}


def _duplicate_bins(paths: list[Path]) -> set[Path]:
    """Return .bin files of models that exist as safetensors, which transformers prefers."""
    matches = {path: match for path in paths if (match := _MODEL_FILE.fullmatch(path.name))}
    safe = {match[1] for match in matches.values() if match[2] == "safetensors"}
    return {path for path, match in matches.items() if match[2] == "bin" and match[1] in safe}


def _probe(path: Path) -> str:
    """Try a file whose suffix is unknown. Return why it cannot be read, or "" if it can."""
    try:
        with explain_errors(path):
            if not has_known_magic(path):
                return "no checkpoint"
            open_file(path)
    except UsageError:
        return "unreadable; name it to see why"
    return ""

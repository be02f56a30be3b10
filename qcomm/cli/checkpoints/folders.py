"""Decide which files some paths stand for, and say why each other file is not read."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from qcomm.cli.checkpoints.files import contents, is_known
from qcomm.cli.checkpoints.reading import KINDS, Refusal, reading
from qcomm.cli.errors import UsageError
from qcomm.metrics.text import some

# In a folder, a file of such a name must be readable. Any other is read if it turns out to be.
_TENSORS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz")
_INDEX = re.compile(r"[^.].*\.index(\.\w+)?\.json")  # a variant, such as fp16, follows "index"
_METADATA = re.compile(r"(__\d+)?\.metadata")  # without collectives, each rank writes its own
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\..*)")
_TWIN = re.compile(r"(?:pytorch_)?(.*?)(?:-\d{5}-of-\d{5})?\.(bin|safetensors)(\.index\.json)?")


class Selection:
    """The files that some paths stand for.

    Attributes:
        files: those to read, each once. Its metadata file stands for a distributed checkpoint.
        not_read: why each other file of a folder, or of a shard's set, is not.
        promised: for each shard of an index, that index and the names that it puts there.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.promised: dict[Path, tuple[Path, set[str]]] = {}
        self._read: dict[Path, Path] = {}  # these three are keyed by `_place`
        self._passed: dict[Path, tuple[Path, str]] = {}
        self._covered: set[Path] = set()  # indexes, and the data files of distributed checkpoints
        for path in paths:
            with reading(path):
                self._given(path)
        for path in paths:
            if path.suffix == ".distcp" and path.is_file() and _place(path) not in self._covered:
                raise UsageError(
                    f"{path} is only part of a distributed checkpoint; "
                    f"pass its folder, {path.absolute().parent}"
                )
        self.files = list(self._read.values())
        self.not_read = {
            path: why
            for place, (path, why) in self._passed.items()
            if place not in self._read and place not in self._covered
        }
        if not self.files:
            held = some([f"{path.name} ({why})" for path, why in self.not_read.items()])
            raise UsageError(
                f"{paths[0]} has no file of tensors{held and ', only '}{held}; {KINDS}"
            )

    def _given(self, path: Path) -> None:
        if path.is_dir():
            self._folder(path)
        elif _INDEX.fullmatch(path.name):
            self._index(path)
        elif _METADATA.fullmatch(path.name) and path.exists():
            self._distributed(_metadata_in(path.parent))
        elif path.suffix != ".distcp" or not path.exists():
            self._add(path)
            for shard in _fellow_shards(path):
                why = "another shard; pass the folder" if shard.exists() else "a missing shard"
                self._pass(shard, why)

    def _folder(self, folder: Path) -> None:
        paths = sorted(folder.iterdir())
        twins = _twins(paths)
        indexes = [path for path in paths if _INDEX.fullmatch(path.name) and path not in twins]
        for path in indexes:
            self._index(path)
        if metadata := _metadata_in(folder):
            self._distributed(metadata)
        for path in paths:
            if _place(path) in self._read or _place(path) in self._covered:
                continue
            if path.is_dir():
                self._pass(path, "a folder; name it to read it")
            elif path in twins:
                self._pass(path, "the same model is here as safetensors")
            elif path.suffix == ".distcp" and not metadata:
                raise Refusal(
                    f"has {path.name} but no .metadata; the save did not finish, "
                    "or a copy left that hidden file out"
                )
            elif path.suffix == ".distcp":
                self._pass(path, "the metadata does not name it")
            elif _SHARD.fullmatch(path.name) and path.suffix in _index_suffixes(indexes):
                self._pass(path, "the index does not name it")
            elif path.suffix in _TENSORS and not path.name.startswith("."):
                if missing := [each.name for each in _fellow_shards(path) if not each.exists()]:
                    raise Refusal(f"has {path.name} but lacks {some(missing)}; copy every shard")
                self._add(path)
            elif why := _why_not(path):
                self._pass(path, why)
            else:
                self._add(path)

    def _index(self, index: Path) -> None:
        with reading(index):
            text = json.loads(index.read_bytes())
            shards = text.get("weight_map") if isinstance(text, dict) else None
            if not isinstance(shards, dict) or not shards:
                raise Refusal('has no "weight_map" from tensors to shards; name the shards instead')
            paths = {shard: index.parent / shard for shard in sorted(set(shards.values()))}
            if missing := [shard for shard, path in paths.items() if not path.exists()]:
                raise Refusal(f"names {some(missing)}, missing from its folder; copy every shard")
        self._covered.add(_place(index))
        paths = {shard: self._add(path) for shard, path in paths.items()}
        for name, shard in shards.items():
            self.promised.setdefault(paths[shard], (index, set()))[1].add(name)
        for path in sorted(index.parent.iterdir()):
            if _SHARD.fullmatch(path.name) and path.suffix in _index_suffixes([index]):
                self._pass(path, "the index does not name it")

    def _distributed(self, metadata: list[Path]) -> None:
        from qcomm.cli.checkpoints import distributed  # torch's part of it is slow to import

        self._covered.update(map(_place, distributed.data_files(metadata)))
        for path in metadata:
            self._add(path)

    def _add(self, path: Path) -> Path:
        """Returns the path under which the file first came."""
        return self._read.setdefault(_place(path), path)

    def _pass(self, path: Path, why: str) -> None:
        self._passed.setdefault(_place(path), (path, why))


def _place(path: Path) -> Path:
    """One spelling for each file. Hugging Face's cache links files of equal bytes to one blob."""
    return path.parent.resolve() / path.name


def _metadata_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if _METADATA.fullmatch(p.name) and p.is_file())


def _fellow_shards(path: Path) -> list[Path]:
    """For "model-00001-of-00002.bin", that and "model-00002-of-00002.bin"."""
    if not (match := _SHARD.fullmatch(path.name)):
        return []
    start, _, end, count = match.groups()
    first = 0 if path.with_name(f"{start}00000{end}").exists() else 1
    return [path.with_name(f"{start}{n:05}{end}") for n in range(first, first + int(count))]


def _index_suffixes(indexes: list[Path]) -> set[str]:
    """Those of their shards: ".bin" for "pytorch_model.bin.index.json"."""
    return {Path(index.name.rpartition(".index")[0]).suffix for index in indexes}


def _twins(paths: list[Path]) -> set[Path]:
    """The .bin files of each model that is also there as safetensors, as transformers prefers."""
    matches = {path: match for path in paths if (match := _TWIN.fullmatch(path.name))}
    safe = {match[1] for match in matches.values() if match[2] == "safetensors"}
    return {path for path, match in matches.items() if match[2] == "bin" and match[1] in safe}


def _why_not(path: Path) -> str:
    """Why a file whose name promises no tensors is not read, unless it can be."""
    try:
        with reading(path):
            if not is_known(path):
                return "no checkpoint"
            contents(path)
    except UsageError:
        return "unreadable; name it to see why"
    return ""

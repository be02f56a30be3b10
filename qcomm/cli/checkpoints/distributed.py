"""Read a `torch.distributed.checkpoint`, given its metadata file.

torch's `FileSystemReader` reads the data. Its `read_metadata` and the default planner's
`load_bytes` would run code from a pickle, so `pickles.py` replaces both.
"""

import functools
import io
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from qcomm.cli.checkpoints.pickles import torch_load, unpickle
from qcomm.cli.checkpoints.reading import BadFile, Contents, Loaders, explain_errors
from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import Skipped, join_name, torch_name, unique_name
from qcomm.metrics.measure import is_measurable
from qcomm.metrics.text import some

_Chunk = dcp.ChunkStorageMetadata
_GATHER = "gather every rank's files in one folder"


def data_files(paths: list[Path]) -> set[Path]:
    """Return the files that a folder's metadata files name, and check that no chunk is absent."""
    files, numels = set(), {}
    saved: defaultdict[str, dict[Size, int]] = defaultdict(dict)  # each chunk's numel, by offsets
    for path in paths:
        with explain_errors(path):
            entries, locations = _read_metadata(path)
            files |= {path.parent / location.relative_path for location in locations.values()}
            for name, tensor in entries.items():
                if tensor:
                    numels[name] = math.prod(tensor["size"])
                    saved[name] |= {c.offsets: math.prod(c.sizes) for c in _chunks(tensor)}
    if partial := [name for name, numel in numels.items() if sum(saved[name].values()) < numel]:
        raise UsageError(f"{paths[0].parent} has only part of {some(partial)}; {_GATHER}")
    return files


def open_metadata(path: Path) -> Contents:
    entries, locations = _read_metadata(path)
    for location in locations.values():
        file = path.parent / location.relative_path
        if not file.exists():
            raise BadFile(f"names {file}, which is missing; {_GATHER}")
        with explain_errors(file):
            if (size := file.stat().st_size) < location.offset + location.length:
                raise EOFError(f"it ends at byte {size:,}, inside an entry")
    reader = _Reader(path.parent, locations)
    loaders: Loaders = {}
    for name, tensor in entries.items():
        for key, load in (reader.tensor(name, tensor) if tensor else reader.pickled(name)).items():
            loaders[unique_name(key, loaders)] = load
    return Contents(loaders)


def _read_metadata(path: Path) -> tuple[dict[str, Any], dict[MetadataIndex, SimpleNamespace]]:
    """Return the fields of each entry's metadata (None unless a tensor), and each chunk's file."""
    with path.open("rb") as file:
        metadata = unpickle(file)
    if type(metadata).__name__ != "Metadata":
        raise BadFile("is not the metadata of a torch.distributed.checkpoint; save it again")
    locations = {
        MetadataIndex(index.state["fqn"], index.state.get("offset")): SimpleNamespace(
            **{"transform_descriptors": None} | location.state
        )
        for index, location in metadata.state["storage_data"].items()
    }
    return {name: e.state for name, e in metadata.state["state_dict_metadata"].items()}, locations


def _chunks(tensor: dict[str, Any]) -> list[_Chunk]:
    """Return the tensor's chunks that are not empty."""
    chunks = [_Chunk(chunk.state["offsets"], chunk.state["sizes"]) for chunk in tensor["chunks"]]
    return [chunk for chunk in chunks if math.prod(chunk.sizes)]


class _Planner(dcp.DefaultLoadPlanner):
    """Receives one entry in `value`: a tensor to fill, or bytes that are not yet unpickled."""

    value: Any = None

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.value

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.value = value


class _Reader:
    """Makes loaders that each read one entry, so that only one is in memory at a time."""

    def __init__(self, folder: Path, locations: dict[MetadataIndex, SimpleNamespace]) -> None:
        self._folder, self._locations = folder, locations
        self._latest: dict[str, Loaders] = {}  # the last entry that was unpickled
        self._storage = dcp.FileSystemReader(folder)
        self._storage.set_up_storage_reader(dcp.Metadata({}, storage_data=locations), True)

    def tensor(self, name: str, fields: dict[str, Any]) -> Loaders:
        """Return a loader for the tensor, or for each chunk if this metadata has only some."""
        dtype, layout = fields["properties"].state[:2]
        if layout != str(torch.strided) or not is_measurable(dtype):
            kind = dtype if layout == str(torch.strided) else layout
            return {name: functools.partial(Skipped, torch_name(kind))}
        size, chunks = fields["size"], _chunks(fields)

        def load(wanted: _Chunk, saved: list[_Chunk]) -> Tensor:
            metadata = dcp.TensorStorageMetadata(TensorProperties(dtype), size, saved)
            items = create_read_items_for_chunk_list(name, metadata, [wanted])
            return self._read(items, torch.empty(wanted.sizes, dtype=dtype))

        if sum(math.prod(chunk.sizes) for chunk in chunks) == math.prod(size):
            return {name: functools.partial(load, _Chunk(Size([0] * len(size)), size), chunks)}
        return {f"{name}{list(c.offsets)}": functools.partial(load, c, [c]) for c in chunks}

    def pickled(self, name: str) -> Loaders:
        """Return loaders for the contents of an entry that is not a tensor, such as a tuple."""

        def load(key: str) -> Any:
            return self._unpickle(name)[key]()

        keys = list(self._unpickle(name))
        return {
            join_name(name, None if keys == ["tensor"] else key): functools.partial(load, key)
            for key in keys
        }

    def _unpickle(self, name: str) -> Loaders:
        if name not in self._latest:
            index, zero = MetadataIndex(name), Size([0])
            data = self._read([dcp.ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)])
            with explain_errors(self._file(index)):
                self._latest = {name: torch_load(data)}
        return self._latest[name]

    def _read(self, items: Iterable[dcp.ReadItem], out: Tensor | None = None) -> Any:
        planner = _Planner()
        planner.value = out
        for item in items:  # one at a time, so that an error names its file
            with explain_errors(self._file(item.storage_index)):
                self._storage.read_data(dcp.LoadPlan([item]), planner).wait()
        return planner.value

    def _file(self, index: MetadataIndex) -> Path:
        return self._folder / self._locations[index].relative_path

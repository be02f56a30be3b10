"""Read a checkpoint of `torch.distributed.checkpoint`, given its metadata file.

torch's `FileSystemReader` reads the data. Its `read_metadata` and its default planner would run
code from the metadata and from entries that are no tensors, so neither is used.
"""

import functools
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, Metadata, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from qcomm.cli.checkpoints.pickles import torch_load, unpickle
from qcomm.cli.checkpoints.reading import Contents, Loader, Refusal, reading
from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import Unreadable, joined, torch_name
from qcomm.metrics.measure import is_measurable
from qcomm.metrics.text import some


def data_files(paths: list[Path]) -> set[Path]:
    """Those that a folder's metadata files name, which must cover each tensor between them."""
    files, sizes = set(), {}
    chunks: defaultdict[str, dict[Size, int]] = defaultdict(dict)
    for path in paths:
        with reading(path):
            described, places = _metadata(path)
            files |= {path.parent / place.relative_path for place in places.values()}
            for name, what in described.items():
                if what.state:
                    sizes[name] = math.prod(what.state["size"])
                    chunks[name] |= {at: math.prod(n) for at, n in _boxes(what.state["chunks"])}
    if partial := [name for name, size in sizes.items() if sum(chunks[name].values()) < size]:
        raise UsageError(
            f"{paths[0].parent} has only part of {some(partial)}; "
            "gather every rank's files in one folder"
        )
    return files


def contents(path: Path) -> Contents:
    described, places = _metadata(path)
    for place in places.values():
        file = path.parent / place.relative_path
        if not file.exists():
            raise Refusal(
                f"names {file}, which is missing; gather every rank's files in one folder"
            )
        with reading(file):
            if (size := file.stat().st_size) < place.offset + place.length:
                raise EOFError(f"it ends at byte {size:,}, inside an entry")
    reader = _Reader(path.parent, places)
    return Contents.of(
        entry
        for name, what in described.items()
        for entry in (reader.tensors(name, **what.state) if what.state else reader.objects(name))
    )


def _metadata(path: Path) -> tuple[dict[str, Any], dict[MetadataIndex, SimpleNamespace]]:
    """What each entry is, and where each chunk of one lies."""
    with path.open("rb") as file:
        metadata = unpickle(file)
    if type(metadata).__name__ != "Metadata":
        raise Refusal("is not the metadata of a torch.distributed.checkpoint; save it again")
    places = {
        MetadataIndex(index.state["fqn"], index.state.get("offset")): SimpleNamespace(
            **{"transform_descriptors": None} | place.state
        )
        for index, place in metadata.state["storage_data"].items()
    }
    return metadata.state["state_dict_metadata"], places


def _boxes(chunks: list[Any]) -> list[tuple[Size, Size]]:
    """The offsets and sizes of those that are not empty."""
    boxes = [(each.state["offsets"], each.state["sizes"]) for each in chunks]
    return [(offsets, sizes) for offsets, sizes in boxes if math.prod(sizes)]


class _Reader:
    def __init__(self, folder: Path, places: dict[MetadataIndex, SimpleNamespace]) -> None:
        self._folder, self._places = folder, places
        self._latest: dict[str, dict[str, Loader]] = {}  # the last entry that was unpickled
        self._storage = FileSystemReader(folder)
        self._storage.set_up_storage_reader(Metadata({}, storage_data=places), True)

    def tensors(
        self, name: str, properties: Any, size: Size, chunks: list[Any], **_: Any
    ) -> Iterator[tuple[str, Loader]]:
        """The whole tensor, or each chunk if they do not fill it, as one rank's own do not."""
        dtype, layout = properties.state[:2]
        boxes = _boxes(chunks)
        if layout != str(torch.strided) or not is_measurable(dtype):
            kind = dtype if layout == str(torch.strided) else layout
            yield name, functools.partial(Unreadable, torch_name(kind))
        elif sum(math.prod(sizes) for _, sizes in boxes) == math.prod(size):
            yield name, functools.partial(self._whole, name, dtype, size, boxes)
        else:
            for offsets, sizes in boxes:
                load = functools.partial(self._chunk, name, dtype, offsets, sizes)
                yield f"{name}{list(offsets)}", load

    def objects(self, name: str) -> Iterator[tuple[str, Loader]]:
        """What is inside an entry that is no tensor, such as a tuple of them."""

        def load(key: str) -> Any:
            return self._pickled(name)[key]()

        keys = list(self._pickled(name))
        for key in keys:
            yield joined(name, None if keys == ["tensor"] else key), functools.partial(load, key)

    def _pickled(self, name: str) -> dict[str, Loader]:
        if name not in self._latest:
            target, index = _Target(None), MetadataIndex(name)
            with reading(self._file(index)):
                self._read(LoadItemType.BYTE_IO, index, Size([0]), target)
                self._latest = {name: Contents.of(torch_load(target.value)).loaders}
        return self._latest[name]

    def _whole(
        self, name: str, dtype: torch.dtype, size: Size, boxes: list[tuple[Size, Size]]
    ) -> Tensor:
        whole = torch.empty(size, dtype=dtype)
        for offsets, sizes in boxes:
            box = tuple(slice(start, start + n) for start, n in zip(offsets, sizes, strict=True))
            self._fill(whole[box], name, offsets)
        return whole

    def _chunk(self, name: str, dtype: torch.dtype, offsets: Size, sizes: Size) -> Tensor:
        return self._fill(torch.empty(sizes, dtype=dtype), name, offsets)

    def _fill(self, out: Tensor, name: str, offsets: Size) -> Tensor:
        index = MetadataIndex(name, offsets)
        with reading(self._file(index)):
            self._read(LoadItemType.TENSOR, index, out.shape, _Target(out))
        return out

    def _file(self, index: MetadataIndex) -> Path:
        return self._folder / self._places[index].relative_path

    def _read(self, kind: LoadItemType, index: MetadataIndex, size: Size, target: Any) -> None:
        origin = Size([0] * len(size))
        item = ReadItem(kind, index, origin, index, origin, size)
        self._storage.read_data(LoadPlan([item]), target).wait()


class _Target:
    """The part of a `LoadPlanner` that `read_data` calls: it holds one tensor, or gets bytes."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def load_bytes(self, item: ReadItem, value: io.BytesIO) -> None:
        self.value = value

    def resolve_tensor(self, item: ReadItem) -> Tensor:
        return self.value

    def commit_tensor(self, item: ReadItem, tensor: Tensor) -> None:
        pass

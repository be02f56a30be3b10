"""Open one file. Its first bytes say what it is, so .pth, .bin and .ckpt work as well as .pt."""

import functools
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qcomm.cli.checkpoints.pickles import TORCHSCRIPT, torch_load, unpickle
from qcomm.cli.checkpoints.reading import KINDS, Contents, Loader, Refusal, from_numpy
from qcomm.metrics.entries import Unreadable
from qcomm.metrics.text import counted

_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"
_SAFETENSORS = b"\0{"  # at byte 7: the end of the header's length, and the start of its JSON
_SEVERAL = "holds several saves end to end; save them in one call, or to a file each"


def contents(path: Path, verify: bool = False) -> Contents:
    """`verify` first reads a zip through, since torch does not look at its checksums."""
    read = _reader(path)
    if verify and read is _torch:
        _verify(path)
    return read(path)


def is_known(path: Path) -> bool:
    """Whether it starts as some kind of saved tensors does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((_NPY, _ZIP, _PICKLE)) or start[7:] == _SAFETENSORS


def _reader(path: Path) -> Callable[[Path], Contents]:
    if path.name.endswith(".metadata"):
        from qcomm.cli.checkpoints import distributed  # torch's part of it is slow to import

        return distributed.contents
    if path.exists() and not path.is_file():
        raise Refusal("is a pipe or a device, which cannot be read twice; save it to a file")
    with path.open("rb") as file:
        start = file.read(40)
    if len(start) < 9:
        raise EOFError(f"it has {counted(len(start), 'byte')}")
    if start.startswith(_NPY):
        return _npy
    if start[7:9] == _SAFETENSORS:
        return _safetensors
    if start.startswith(_PICKLE) and not tarfile.is_tarfile(path):  # torch would unpack a tar
        return _old_torch
    if start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            members, first = archive.namelist(), archive.infolist()[:1]
        if first and first[0].header_offset:  # zipfile and torch would each see just one
            raise Refusal(_SEVERAL)
        if any(member.endswith("/constants.pkl") for member in members):
            raise Refusal(TORCHSCRIPT)
        if any(member.endswith("/data.pkl") for member in members):
            return _torch
        if all(member.endswith(".npy") for member in members):
            return _npz
    if start.startswith(b"version https://git-lfs.github.com"):
        raise Refusal("is only a Git LFS pointer; run git lfs pull")
    if not any(start):
        raise EOFError("it starts with zeros")
    raise Refusal(f"is no kind of file that qcomm knows; {KINDS}")


def _torch(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:  # torch would map compressed bytes as they are
        is_compressed = any(member.compress_type for member in archive.infolist())
    # Given a name that ends in .safetensors, torch would not look at what the file is.
    if is_compressed or path.suffix == ".safetensors":
        with path.open("rb") as file:
            return Contents.of(torch_load(file))
    return Contents.of(torch_load(path, mmap=True), is_mapped=True)


def _verify(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch can be told to write none
                with archive.open(member) as file:
                    while file.read(1 << 20):
                        pass


def _old_torch(path: Path) -> Contents:
    with path.open("rb") as file:
        if unpickle(file) != torch.serialization.MAGIC_NUMBER:
            raise Refusal(f"is a pickle that torch.save did not write; {KINDS}")
        file.seek(0)
        loaded = Contents.of(torch_load(file))
        if file.read(1):
            raise Refusal(_SEVERAL)
    return loaded


def _safetensors(path: Path) -> Contents:
    try:
        from safetensors import safe_open
    except ImportError:
        raise Refusal("needs safetensors: pip install safetensors") from None

    def load(name: str) -> Any:
        dtype = file.get_slice(name).get_dtype()
        return Unreadable(dtype) if dtype.startswith("F6") else file.get_tensor(name)  # not torch's

    file = safe_open(path, framework="pt")
    loaders: dict[str, Loader] = {name: functools.partial(load, name) for name in list(file.keys())}
    # `save_model` keeps one of each set of tied tensors, and notes the others' names.
    ties = {
        name: functools.partial(Unreadable, f"tied: {kept}")
        for name, kept in sorted((file.metadata() or {}).items())
        if kept in loaders and name not in loaders
    }
    return Contents(loaders | ties, is_mapped=True)


def _npy(path: Path) -> Contents:
    with path.open("rb") as file:
        if _dtype(file).hasobject:
            raise Refusal("holds pickled objects, which need code; save an array of floats")
        start = file.tell()
    array = np.load(path, mmap_mode="r")
    if start + array.nbytes < path.stat().st_size:
        raise Refusal(_SEVERAL)
    return Contents({path.stem: lambda: from_numpy(array)})


def _npz(path: Path) -> Contents:
    def load(member: zipfile.ZipInfo) -> Any:
        with archive.open(member) as file:
            if _dtype(file).hasobject:
                return Unreadable("pickled objects")
            file.seek(0)
            return from_numpy(np.lib.format.read_array(file))

    archive = zipfile.ZipFile(path)
    return Contents.of(
        (member.filename.removesuffix(".npy"), functools.partial(load, member))
        for member in archive.infolist()
    )


def _dtype(file: IO[bytes]) -> np.dtype:
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)[2]

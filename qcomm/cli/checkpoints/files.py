"""Open one file with torch, safetensors or NumPy. Its first bytes, not its suffix, say which."""

import functools
import tarfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qcomm.cli.checkpoints.pickles import TORCHSCRIPT, torch_load, unpickle
from qcomm.cli.checkpoints.reading import SUPPORTED, BadFile, Contents, Loaders, from_numpy
from qcomm.metrics.entries import Skipped
from qcomm.metrics.text import counted

_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"
_SAFETENSORS = b"\0{"  # bytes 7 and 8: the top of the header's length, and the start of its JSON
_CONCATENATED = "holds several saves end to end; save them in one call, or to a file each"


def has_known_magic(path: Path) -> bool:
    """Return whether `path` is a file that starts like one of the supported kinds."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((_NPY, _ZIP, _PICKLE)) or start[7:] == _SAFETENSORS


def open_file(path: Path, verify: bool = False) -> Contents:
    """List a file's entries. `verify` tests the checksums of `torch.save`, which torch ignores."""
    if path.name.endswith(".metadata"):
        from qcomm.cli.checkpoints import distributed  # slow to import

        return distributed.open_metadata(path)
    if path.exists() and not path.is_file():
        raise BadFile("is a pipe or a device, which cannot be read twice; save it to a file")
    with path.open("rb") as file:
        start = file.read(40)
    if len(start) < 9:
        raise EOFError(f"it has {counted(len(start), 'byte')}")
    if start.startswith(_NPY):
        return _npy(path)
    if start[7:9] == _SAFETENSORS:
        return _safetensors(path)
    if start.startswith(_PICKLE) and not tarfile.is_tarfile(path):  # torch would unpack a tar
        return _legacy_torch(path)
    if start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            # Of two concatenated archives, zipfile and torch would each see only one.
            if names and archive.infolist()[0].header_offset:
                raise BadFile(_CONCATENATED)
            if any(name.endswith("/constants.pkl") for name in names):
                raise BadFile(TORCHSCRIPT)
            if any(name.endswith("/data.pkl") for name in names):
                return _torch(path, archive, verify)
        if all(name.endswith(".npy") for name in names):
            return _npz(path, names)
    if start.startswith(b"version https://git-lfs.github.com"):
        raise BadFile("is only a Git LFS pointer; run git lfs pull")
    if not any(start):
        raise EOFError("it starts with zeros")
    raise BadFile(f"is no kind of file that qcomm knows; {SUPPORTED}")


def _torch(path: Path, archive: zipfile.ZipFile, verify: bool) -> Contents:
    members = archive.infolist()
    # `torch.save` can be told to write no checksums, and then writes zeros.
    if verify and any(member.CRC for member in members) and (bad := archive.testzip()):
        raise zipfile.BadZipFile(f"Bad CRC-32 or header for {bad!r}")
    # torch would map compressed bytes as they are, and it trusts a path that ends in .safetensors.
    if any(member.compress_type for member in members) or path.suffix == ".safetensors":
        with path.open("rb") as file:
            return Contents(torch_load(file))
    return Contents(torch_load(path, mmap=True), is_mapped=True)


def _legacy_torch(path: Path) -> Contents:
    with path.open("rb") as file:
        if unpickle(file) != torch.serialization.MAGIC_NUMBER:
            raise BadFile(f"is a pickle that torch.save did not write; {SUPPORTED}")
        file.seek(0)
        loaders = torch_load(file)
        if file.read(1):
            raise BadFile(_CONCATENATED)
    return Contents(loaders)


def _safetensors(path: Path) -> Contents:
    try:
        from safetensors import safe_open
    except ImportError:
        raise BadFile("needs safetensors: pip install safetensors") from None

    def load(name: str) -> Any:
        dtype = file.get_slice(name).get_dtype()  # torch has no 6-bit floats
        return Skipped(dtype) if dtype.startswith("F6") else file.get_tensor(name)

    file = safe_open(path, framework="pt")
    loaders: Loaders = {name: functools.partial(load, name) for name in list(file.keys())}
    # `save_model` stores one of each set of tied tensors, and names the others in the metadata.
    tied = {
        name: functools.partial(Skipped, f"tied: {stored}")
        for name, stored in sorted((file.metadata() or {}).items())
        if stored in loaders and name not in loaders
    }
    return Contents(loaders | tied, is_mapped=True)


def _npy(path: Path) -> Contents:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        if "Python objects" in str(error):
            raise BadFile(
                "holds pickled objects, which need code; save an array of floats"
            ) from None
        raise
    if array.offset + array.nbytes < path.stat().st_size:
        raise BadFile(_CONCATENATED)
    return Contents({path.stem: lambda: from_numpy(array)})


def _npz(path: Path, members: list[str]) -> Contents:
    def load(member: str) -> Any:
        try:
            array = archive[member]
        except ValueError as error:
            if "Object arrays" in str(error):
                return Skipped("pickled objects")
            raise
        if isinstance(array, bytes):  # NumPy's result for a member without its header
            raise ValueError(f"{member} is not an array")
        return from_numpy(array)

    archive = np.load(path, allow_pickle=False)
    return Contents({m.removesuffix(".npy"): functools.partial(load, m) for m in members})

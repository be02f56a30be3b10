"""Read the tensors of a saved file one at a time, and never run code from it.

A file's first bytes say what it is, so .pth, .bin and .ckpt work as well as .pt.
"""

import contextlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qcomm.cli.errors import UsageError
from qcomm.metrics.compare import Unreadable, entries
from qcomm.metrics.text import counted

_KINDS = "qcomm reads .pt, .safetensors, .npy and .npz"
_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"

# The entries' names, and what loads one.
Contents = tuple[list[str], Callable[[str], Any]]


class TensorFile:
    """Iterates over (name, value). Whatever is wrong with the file raises UsageError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading():
            self.names, self._load = _open(path)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for name in self.names:
            with self._reading():
                value = self._load(name)
            yield name, value

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns before it refuses
                yield
        except UsageError as error:
            raise UsageError(f"{self._path} {error}") from None
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror}") from None
        except Exception as error:  # each library has many ways to fail on a damaged file
            reason = re.split(r"\n|\. ", str(error))[0] or type(error).__name__
            raise UsageError(
                f"{self._path} is truncated or damaged ({reason}); copy or save it again"
            ) from None


def _open(path: Path) -> Contents:
    if path.is_dir():
        raise UsageError(f"is a folder; name one file in it ({_KINDS})")
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise EOFError(f"it has {counted(len(start), 'byte')}")
    if start.startswith(_NPY):
        return _npy(path)
    if start[7:] == b"\0{":  # the end of the header's length, and the start of its JSON
        return _safetensors(path)
    if start.startswith(_PICKLE):
        return _torch(path, mmap=False)
    if start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if any(member.endswith("/constants.pkl") for member in members):
            raise UsageError("is a TorchScript program, which needs code; save its state_dict()")
        if any(member.endswith("/data.pkl") for member in members):
            return _torch(path, mmap=True)
        if all(member.endswith(".npy") for member in members):
            return _npz(path, members)
    raise UsageError(f"is no kind of file that qcomm knows; {_KINDS}")


def _torch(path: Path, mmap: bool) -> Contents:
    # Given a name that ends in .safetensors, torch would not look at what the file is.
    misnamed = path.suffix == ".safetensors"
    try:
        with path.open("rb") as file:
            source = file if misnamed else path
            root = torch.load(source, "cpu", weights_only=True, mmap=mmap and not misnamed)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        why = f"needs code ({needed[1]})" if needed else "cannot be read without running code"
        raise UsageError(
            f"is a pickle that {why}; save only tensors, with torch.save's "
            "defaults, as in torch.save(model.state_dict(), ...)"
        ) from None
    except RuntimeError as error:
        if "magic number" in str(error):
            raise UsageError(f"is a pickle that torch.save did not write; {_KINDS}") from None
        raise
    values = dict(entries(root))
    return list(values), values.__getitem__


def _safetensors(path: Path) -> Contents:
    try:
        from safetensors import safe_open
    except ImportError:
        raise UsageError("needs safetensors: pip install safetensors") from None
    file = safe_open(path, framework="pt")
    return list(file.keys()), file.get_tensor


def _npy(path: Path) -> Contents:
    with path.open("rb") as file:
        if _dtype(file).hasobject:
            raise UsageError("holds pickled objects, which need code; save an array of floats")
    return [path.stem], lambda _: _from_numpy(np.load(path, mmap_mode="r"))


def _npz(path: Path, members: list[str]) -> Contents:
    def load(name: str) -> Any:
        with archive.open(f"{name}.npy") as file:
            if _dtype(file).hasobject:
                return Unreadable("pickled objects")
            file.seek(0)
            return _from_numpy(np.lib.format.read_array(file))

    archive = zipfile.ZipFile(path)
    return list(dict.fromkeys(member.removesuffix(".npy") for member in members)), load


def _dtype(file: IO[bytes]) -> np.dtype:
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)[2]


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind != "f":
        return Unreadable(array.dtype.name)
    # torch has neither long doubles nor the other byte order.
    return torch.from_numpy(array.astype(f"=f{min(array.dtype.itemsize, 8)}", copy=False))

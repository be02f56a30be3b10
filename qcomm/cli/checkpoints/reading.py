"""What every reader returns, and how its failures become one line."""

import contextlib
import errno
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import Unreadable, distinct

KINDS = "qcomm reads .pt, .ckpt, .safetensors, .npy and .npz files, and checkpoint folders"
Loader = Callable[[], Any]


class Contents(NamedTuple):
    loaders: dict[str, Loader]  # by the name of each entry
    is_mapped: bool = False  # whether all its tensors share one mapping of the file

    @classmethod
    def of(cls, loaders: Iterable[tuple[str, Loader]], is_mapped: bool = False) -> "Contents":
        """From entries whose names may repeat."""
        named: dict[str, Loader] = {}
        for name, loader in loaders:
            named[distinct(name, named)] = loader
        return cls(named, is_mapped)


class Refusal(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its path."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns before it refuses
            yield
    except UsageError:
        raise
    except Refusal as error:
        raise UsageError(f"{path} {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except Exception as error:  # each library has many ways to fail on a damaged file
        # torch and safetensors give ENOMEM only as text.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise UsageError(
                f"there is not enough memory to read {path}; raise the limit, such as "
                "ulimit -v, or save the tensors in smaller files"
            ) from None
        reason = re.split(r"\n|\. ", str(error))[0] or type(error).__name__
        raise UsageError(
            f"{path} is truncated or damaged ({reason}); copy or save it again"
        ) from None


def from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind != "f":
        return Unreadable(array.dtype.name)
    # torch has neither long doubles nor the other byte order.
    return torch.from_numpy(array.astype(f"=f{min(array.dtype.itemsize, 8)}", copy=False))

"""What the readers share: their result, and the translation of their failures into one line."""

import contextlib
import errno
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qcomm.cli.errors import UsageError
from qcomm.metrics.entries import Skipped

SUPPORTED = "qcomm reads .pt, .ckpt, .safetensors, .npy and .npz files, and checkpoint folders"
Loaders = dict[str, Callable[[], Any]]  # for each entry's name, a function that loads its value


class Contents(NamedTuple):
    """The entries of one open file."""

    loaders: Loaders
    is_mapped: bool = False  # whether all tensors share one memory mapping of the file


class BadFile(Exception):
    """A file cannot be read. The message continues a sentence that starts with the file's path."""


@contextlib.contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """Turn any exception into a UsageError that names `path` and the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns before it rejects a file
            yield
    except UsageError:
        raise
    except BadFile as error:
        raise UsageError(f"{path} {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except Exception as error:  # each library has many ways to fail on a damaged file
        # torch and safetensors report ENOMEM only in the message.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise UsageError(
                f"there is not enough memory to read {path}; raise the limit, such as "
                "ulimit -v, or save the tensors in smaller files"
            ) from None
        reason = re.split(r"\n|\. ", str(error))[0] or type(error).__name__
        raise UsageError(
            f"{path} is truncated or damaged ({reason}); copy or save it again"
        ) from None


def from_numpy(array: np.ndarray) -> torch.Tensor | Skipped:
    if array.dtype.kind != "f":
        return Skipped(array.dtype.name)
    # torch supports neither long doubles nor a foreign byte order.
    return torch.from_numpy(array.astype(f"=f{min(array.dtype.itemsize, 8)}", copy=False))

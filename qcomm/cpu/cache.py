"""Numba's disk cache, extended to detect damaged files and replace them.

Numba runs whatever machine code it finds on disk, and never replaces a file that it cannot read.
Here the code is stored with its digest, and anything wrong counts as a miss.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from numba.core import caching, serialize

_PATIENCE = 60  # seconds to wait for another process to compile


@contextlib.contextmanager
def attached(compiler: Any, function: Any) -> Iterator[None]:
    """Give `function`'s dispatcher or `CFunc` a cache, if there is a folder to write to.

    Compile inside the `with` block. A lock makes ranks take turns: one compiles and the rest load.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError, OSError):
            compiler._cache = cache = _Cache(function)  # noqa: SLF001  # no public setter
            folder, name = Path(cache.cache_path), function.__qualname__
            if not any(folder.glob(f"*{name}*.nbc")):
                stack.enter_context(filelock.FileLock(folder / f"{name}.lock", _PATIENCE))
        yield


class _WithDigest(caching.CompileResultCacheImpl):
    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        code = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(code).digest(), code

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        digest, code = stored
        if hashlib.sha256(code).digest() != digest:
            return None
        return super().rebuild(context, pickle.loads(code))


class _Cache(caching.FunctionCache):
    _impl_class = _WithDigest

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise any exception
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # the disk is full
            self.flush()  # reset the index, which may be damaged and lists only this variant
            super().save_overload(signature, compiled)

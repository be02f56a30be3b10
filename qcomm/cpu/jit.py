"""Compile kernels with Numba, and keep them on disk between runs.

Numba's cache shares one index file among a function's variants, so ranks that start together can
store one variant's code under another's entry. It also misses edits outside the function's own
file. So each variant gets its own name, hashed from its key, the processor and the source of every
file that can affect it. Racing writers then write the same bytes.
"""

import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from qcomm.cpu import cache
from qcomm.cpu.simd.vector import F32, F64, I64, Lane, Vector, emitting

Staged = Callable[..., None]

_NUMBA_TYPES = {I64: numba.int64, F32: numba.float32, F64: numba.float64}
_routines: list[Any] = []  # keeps compiled functions alive, so that their addresses stay valid

# Compiles an ordinary function that only other Numba code calls.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def staged(body: Staged, parameters: Sequence[Lane]) -> Any:
    """Let Numba code run a staged function inline, as `f((a, b, ...))` with scalar arguments."""
    kind = _tuple_of(parameters)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with emitting(builder):
            body(*map(Vector, cgutils.unpack_tuple(builder, args[0]), parameters))
        return context.get_dummy_value()

    return intrinsic(lambda typing, arguments: (numba.void(kind), emit))


def kernel(key: str, body: Staged, parameters: Sequence[Lane]) -> Callable[[tuple[Any, ...]], None]:
    """Compile a staged function for Python to call with one tuple of scalars, without the GIL.

    `key` must tell this variant from every other. Tensors are passed as their `data_ptr()`.
    """
    entry = _variant(_kernel_entry, key, _body=staged(body, parameters))
    return _entry_point(entry, numba.void(_tuple_of(parameters)))


def function(plain: Callable[..., None], *parameters: Any) -> Callable[..., None]:
    """Compile an ordinary Numba function for exactly these argument types, without the GIL."""
    return _entry_point(_variant(plain, ""), numba.void(*parameters))


def routine(key: str, body: Staged) -> int:
    """Compile a staged function of seven int64 as a C function, and return its address."""
    return _c_function(_routine_entry, key, body)


def callback(key: str, body: Staged) -> int:
    """Compile a staged function of one address as a C function, and return its address."""
    return _c_function(_callback_entry, key, body)


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """In Numba code, `pointer(address, np.float32)` can be indexed, unchecked."""
    kind = numba.types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(numba.int64, dtype), emit


_body: Any = None  # `_variant` sets this in each entry function's own copy of the globals


def _kernel_entry(arguments: tuple[Any, ...]) -> None:
    _body(arguments)


def _routine_entry(a: int, b: int, c: int, d: int, e: int, f: int, g: int) -> None:
    _body((a, b, c, d, e, f, g))


def _callback_entry(a: int) -> None:
    _body((a,))


def _c_function(plain: Callable[..., None], key: str, body: Staged) -> int:
    count = plain.__code__.co_argcount
    entry = _variant(plain, key, _body=staged(body, [I64] * count))
    compiled = CFunc(entry, ((numba.int64,) * count, numba.void), locals={}, options={})
    with cache.attached(compiled, entry):
        compiled.compile()
    _routines.append(compiled)
    return cast(int, compiled.address)


def _tuple_of(parameters: Sequence[Lane]) -> Any:
    return numba.types.Tuple([_NUMBA_TYPES[lane] for lane in parameters])


def _variant(plain: Any, key: str, **names: Any) -> Any:
    copy = types.FunctionType(plain.__code__, {**plain.__globals__, **names})
    digest = hashlib.sha256(_fingerprint() + key.encode()).hexdigest()[:24]
    copy.__qualname__ = f"{plain.__name__}_{digest}"
    return copy


@functools.cache
def _fingerprint() -> bytes:
    package = Path(__file__).parent.parent
    sources = [
        path for part in ("cpu", "formats") for path in sorted(package.glob(f"{part}/**/*.py"))
    ]
    sources.append(package / "ref" / "segment_table.py")
    target = (numba.__version__, cpu_target.target_context.codegen().magic_tuple())
    return hashlib.sha256(repr(target).encode() + b"".join(map(Path.read_bytes, sources))).digest()


def _entry_point(entry: Any, signature: Any) -> Any:
    """Compile `entry` and return the overload itself, which skips Numba's dispatch on each call."""
    compiled = numba.njit(nogil=True, error_model="numpy")(entry)
    _routines.append(compiled)
    with cache.attached(compiled, entry):
        return compiled.compile(signature)

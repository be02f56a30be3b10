"""Speed up Triton's interpreter by removing work that changes no result.

As shipped, it patches `triton.language` again at each call within a kernel, rebuilds its table of
NumPy dtypes for each operation, and computes overflow checks that only debug mode asserts.
"""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_look_up_dtype = interpreter._get_np_dtype
_patched = set()  # the combinations of `tl` and `tl.core` that this launch has patched
_dtypes = {}  # NumPy's, by the name of Triton's


def _patch_once(function):
    seen = frozenset({id(tl), id(tl.core)}.intersection(map(id, function.__globals__.values())))
    if seen not in _patched:
        _patched.add(seen)
        return _patch_language(function)
    return None


def _launch_afresh(*args, **kwargs):
    _patched.clear()
    try:
        return _launch(*args, **kwargs)
    finally:
        _patched.clear()


def _numpy_dtype(dtype):
    name = dtype.scalar.name
    if name not in _dtypes:
        _dtypes[name] = _look_up_dtype(dtype)
    return _dtypes[name]


interpreter._get_np_dtype = _numpy_dtype
interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=_builder.options.debug)

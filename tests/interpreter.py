"""Take two kinds of idle work out of Triton's interpreter.

It patches the language again at each call within a kernel, and works out overflow checks whose
assertions run only in debug mode.
"""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()  # in this launch: which of the language's modules a function could see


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


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=_builder.options.debug)

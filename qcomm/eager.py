"""The ops of `ops.py` for a caller in Python: past the dispatcher if nobody could tell.

Checking and planning a call take ten times as long as launching its kernel, so the launch is kept.
A later call repeats it if it is alike in all that the checks and the plan depend on.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import _torch, backends, checks, ops

_MOST_KEYS = 1024  # and then all are forgotten, since ragged sizes never stop coming
_MOST_ALIKE = 8  # launches for one key, which leaves out dtypes, shapes and alignments
_CLASSES = (Tensor, torch.nn.Parameter)


class _Launch(NamedTuple):
    fits: Callable[..., bool]
    misalignment: tuple[int, int]  # of the two addresses
    source_span: int  # bytes
    out_span: int
    again: Callable[[Tensor, Tensor], None]


_launches: dict[Hashable, list[_Launch]] = {}


def run(op: ops.Op, source: Tensor, out: Tensor, *arguments: Any, name: Hashable = None) -> None:
    """Call `op`. A `name` lets the caller `repeat` it, and with the tensors settles `arguments`."""
    keeps = not any(isinstance(argument, Tensor) for argument in arguments)
    name = name or (op.launch, *arguments)
    if keeps and repeat(name, source, out):
        return
    if not ops.are_plain(source, out) or _torch.is_watched():
        op.dispatch(source, out, *arguments)
        return
    settings = backends.settings()
    again = op.launch(source, out, *arguments)
    if keeps and again and settings and source is not out:
        _keep((name, settings, source.numel()), source, out, again)


def repeat(name: Hashable, source: Any, out: Any) -> bool:
    """Launch the kernel of an earlier call of that name, if one fits. Arguments may be anything."""
    if torch.compiler.is_compiling() or _torch.is_watched() or type(source) not in _CLASSES:
        return False
    launches = _launches.get((name, backends.settings(), source.numel()), ())
    for fits, misalignment, source_span, out_span, again in launches:
        if fits(source, out):
            start, out_start = source.data_ptr(), out.data_ptr()
            apart = not -out_span < out_start - start < source_span
            if apart and (start & 15, out_start & 15) == misalignment:
                again(source, out)
                _torch.mark_written((out,))
                return True
    return False


def _keep(key: Hashable, source: Tensor, out: Tensor, again: Callable[..., None]) -> None:
    if len(_launches) >= _MOST_KEYS:
        _launches.clear()
    misalignment = source.data_ptr() & 15, out.data_ptr() & 15
    spans = checks.span(source), checks.span(out)
    launch = _Launch(_torch.likeness(source, out), misalignment, *spans, again)
    _launches[key] = [launch, *_launches.get(key, ())][:_MOST_ALIKE]

"""The ops of `ops.py` for a caller in Python: past the dispatcher if nobody could tell.

Checking and planning a call take ten times as long as launching its kernel, so the launch is kept.
A later call repeats it if it is alike in all that the checks and the plan depend on.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import _torch, checks
from qcomm.codec import backends, ops

_MOST_KEYS = 1024  # and then all are forgotten, since ragged sizes never stop coming
_MOST_ALIKE = 8  # launches for one key, which leaves out dtypes, shapes and alignments
_CLASSES = (Tensor, torch.nn.Parameter)


class _Launch(NamedTuple):
    fits: Callable[..., bool]  # takes the source, and `out` unless that is new
    misalignment: int  # of the source's address
    again: Callable[[Tensor, Tensor], None]
    out: tuple[Any, ...]  # its size and dtype if it is new; or its misalignment and both spans


_launches: dict[Hashable, list[_Launch]] = {}


def run(
    op: ops.Op,
    source: Tensor,
    out: Tensor,
    *arguments: Any,
    name: Hashable = None,
    is_new: bool = False,
) -> None:
    """Call `op`, and keep its launch.

    Args:
        name: for a caller that tries `repeat` before its own checks. With the tensors, it must
            settle those checks and `arguments`.
        is_new: `out` is flat, was made for this call, and follows from `name` and `source`.
    """
    keeps = not any(isinstance(argument, Tensor) for argument in arguments)
    if name is None:
        name, is_new = (op.launch, *arguments), False
        if keeps and repeat(name, source, out) is not None:
            return
    if not ops.are_plain(source, out) or _torch.tensors.is_watched():
        op.dispatch(source, out, *arguments)
        return
    settings = backends.settings()
    again = op.launch(source, out, *arguments)
    if keeps and again and settings:
        _keep((name, is_new, settings, source.numel()), source, out, is_new, again)


def repeat(name: Hashable, source: Any, out: Any) -> Tensor | None:
    """If an earlier call of that name fits, launch its kernel into `out` or else a new tensor.

    Returns that tensor. The arguments may be anything.
    """
    if torch.compiler.is_compiling() or _torch.tensors.is_watched() or type(source) not in _CLASSES:
        return None
    is_new = out is None
    launches = _launches.get((name, is_new, backends.settings(), source.numel()), ())
    for fits, misalignment, again, kept in launches:
        if is_new:
            if fits(source) and source.data_ptr() & 15 == misalignment:
                out = source.new_empty(kept[0], dtype=kept[1])
                again(source, out)
                return out
        elif fits(source, out):
            start, out_start = source.data_ptr(), out.data_ptr()
            out_misalignment, span, out_span = kept
            apart = not -out_span < out_start - start < span
            if apart and start & 15 == misalignment and out_start & 15 == out_misalignment:
                again(source, out)
                _torch.tensors.mark_written((out,))
                return out
    return None


def _keep(
    key: Hashable, source: Tensor, out: Tensor, is_new: bool, again: Callable[..., None]
) -> None:
    if len(_launches) >= _MOST_KEYS:
        _launches.clear()
    kept: tuple[Any, ...]
    if is_new:
        fits, kept = _torch.tensors.likeness(source), (out.numel(), out.dtype)
    else:
        fits = _torch.tensors.likeness(source, out)
        kept = out.data_ptr() & 15, checks.span(source), checks.span(out)
    launch = _Launch(fits, source.data_ptr() & 15, again, kept)
    _launches[key] = [launch, *_launches.get(key, ())][:_MOST_ALIKE]

"""The cache of prepared kernel launches, which the codecs and the norms share.

Checking and planning a call take ten times as long as launching its kernel. So a caller tries
`look_up` first, and on a miss checks its arguments, prepares a launch and passes that to `keep`.

Two calls share a launch if their options and backend are equal and their tensors match, as
`matcher` defines. No check or plan may depend on anything else. A launch must hold no tensor, so
that threads and streams can share it.
"""

from collections.abc import Callable, Hashable
from numbers import Real
from operator import itemgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qcomm import checks
from qcomm._torch.tensors import has_mode, is_watched, likeness, mark_written
from qcomm.codec import backends, ops

_MOST_KEYS = 4096  # then the cache is emptied, since ragged sizes never stop coming
_MOST_PER_KEY = 16  # a key has the first tensor's numel, but no shapes, dtypes or alignments
_CLASSES = (Tensor, torch.nn.Parameter)
_CONSTANTS = (type(None), int, float, str, torch.dtype, FunctionType, Real)

Matcher = Callable[[tuple[Any, ...]], bool]
# The key and the tensors of a call that missed the cache, or None if it must not be cached.
Miss = tuple[tuple[Any, ...], tuple[Any, ...]] | None

# Each update leaves the cache valid for other threads, so there is no lock.
_launches: dict[Hashable, list[tuple[Matcher, Any]]] = {}


def matcher(tensors: tuple[Any, ...]) -> Matcher:
    """Return a test of whether a launch prepared for `tensors` is valid for another tuple.

    The tuples match if they have None in the same places, and their tensors agree in:

    - class, dtype, device, shape, strides, `requires_grad` and dispatch keys;
    - address modulo 16, on which GPU kernels are specialized;
    - whether the first two overlap, and if so at what distance.

    A tuple that holds one tensor twice never matches. `tensors` must start with a tensor, and all
    must have plain memory. The test accepts any objects, and keeps no tensor alive.
    """
    count = len(tensors)
    absent = [i for i in range(count) if tensors[i] is None]
    present = [i for i in range(count) if tensors[i] is not None]
    select = itemgetter(*present) if len(present) > 1 else itemgetter(slice(1))
    same_metadata = likeness(*select(tensors))
    first_alignment = tensors[0].data_ptr() & 15
    later_alignments = [(i, tensors[i].data_ptr() & 15) for i in present if i > 1]
    has_second, second_alignment, low, high, overlap = 1 in present, 0, 0, 0, None
    if has_second:  # the two overlap if the distance between them is above `low` and below `high`
        second_alignment = tensors[1].data_ptr() & 15
        low, high = -checks.span(tensors[1]), checks.span(tensors[0])
        distance = tensors[1].data_ptr() - tensors[0].data_ptr()
        overlap = distance if low < distance < high else None

    def matches(others: tuple[Any, ...]) -> bool:
        if len(others) != count or not same_metadata(*(select(others) if absent else others)):
            return False
        first = others[0].data_ptr()
        if has_second:
            second = others[1].data_ptr()
            distance = second - first if low < second - first < high else None
            if second & 15 != second_alignment or distance != overlap:
                return False
        if absent or later_alignments:  # even an empty loop shows in a small codec call
            for i in absent:
                if others[i] is not None:
                    return False
            for i, alignment in later_alignments:
                if others[i].data_ptr() & 15 != alignment:
                    return False
        return first & 15 == first_alignment

    return matches


def look_up(
    options: tuple[Any, ...], tensors: tuple[Any, ...], is_seen: Callable[[], bool] = has_mode
) -> tuple[Any, Miss]:
    """Return (launch, None) on a hit, and otherwise None and the first argument for `keep`.

    The arguments need not have been checked. A call misses and is not kept if it is compiled or
    logged, if its first tensor is of a subclass, or if `is_seen()`. The codecs pass `is_watched`,
    so that the profiler sees their ops. A caller to which forward-mode AD matters must test for it.
    """
    first = tensors[0]
    if (
        is_compiling()
        or type(first) not in _CLASSES
        or is_seen()
        or (settings := backends.settings()) is None
    ):
        return None, None
    key = options, settings, first.numel()
    try:
        candidates = _launches.get(key, ())
    except TypeError:  # an option is unhashable: the caller's checks decide whether it is valid
        return None, None
    for matches, launch in candidates:
        if matches(tensors):
            return launch, None
    return None, (key, tensors)


def keep(miss: Miss, launch: Any) -> Any:
    """Cache `launch` for a call that missed, and return it. The call's tensors must be plain."""
    if miss is None:
        return launch
    key, tensors = miss
    options, settings, _ = key
    has_address = tensors[0].is_cpu or tensors[0].is_cuda
    # Another thread may have changed the backend while the launch was being prepared.
    if has_address and _is_constant(options) and settings == backends.settings():
        matches = matcher(tensors)
        if matches(tensors):  # false if a tensor is passed twice
            if len(_launches) >= _MOST_KEYS:
                _launches.clear()
            _launches[key] = [(matches, launch), *_launches.get(key, ())][:_MOST_PER_KEY]
    return launch


def _is_constant(option: Any) -> bool:
    """Whether an option is safe in a key. A tensor is not: it can change and keep its hash."""
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return isinstance(option, _CONSTANTS)


def run(op: ops.Op, source: Tensor, out: Tensor, *arguments: Any, miss: Miss = None) -> None:
    """Run a codec op, through the cache and without the dispatcher unless something observes it.

    Args:
        miss: from a caller that tried `look_up` before its own checks, with options that determine
            those checks and `arguments`. It looked up `(source, out)`, or `(source,)` if it then
            made `out`: flat, and of a size and dtype that follow from the same call. A later hit
            gives `launch(source, out or None)`, which returns the output.
    """
    if miss is None and Tensor not in map(type, arguments):
        launch, miss = look_up((op.launch, *arguments), (source, out), is_watched)
        if launch:
            launch(source, out)
            return
    if not ops.are_plain(source, out) or is_watched():
        op.dispatch(source, out, *arguments)
        return
    again = op.launch(source, out, *arguments)
    if again and miss:
        out_is_new = len(miss[1]) == 1
        keep(miss, _allocating(again, out.numel(), out.dtype) if out_is_new else _writing(again))


def _allocating(
    again: Callable[..., None], numel: int, dtype: torch.dtype
) -> Callable[..., Tensor]:
    """Return a launch that writes a new tensor."""

    def launch(source: Tensor, _: None) -> Tensor:
        out = source.new_empty(numel, dtype=dtype)
        again(source, out)
        return out

    return launch


def _writing(again: Callable[..., None]) -> Callable[..., Tensor]:
    """Return a launch that writes the caller's tensor."""

    def launch(source: Tensor, out: Tensor) -> Tensor:
        again(source, out)
        mark_written((out,))
        return out

    return launch

"""Keep what was checked and planned for a call, for later calls that are like it.

Two calls are alike if they have the same options and back end, and their tensors the same classes,
shapes, strides, dtypes, devices, dispatch keys, `requires_grad` and addresses modulo 16. No check
or plan may depend on anything else. A plan holds no tensor, so threads and streams can share it.
"""

from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from qcomm import _torch
from qcomm.codec import backends

MOST_KEYS = 2048  # and then all are forgotten, since sequence lengths may never stop coming
MOST_ALIKE = 8  # plans for one key, which has only the first tensor's shape

Call = tuple[tuple[Any, ...], tuple[Tensor | None, ...]] | None  # its key and its tensors


class _Kept(NamedTuple):
    fits: Callable[..., bool]
    misalignment: list[int | None]  # None for an absent tensor
    plan: Any


kept: dict[Hashable, list[_Kept]] = {}


def look_up(options: tuple[Any, ...], *tensors: Any) -> tuple[Any, Call]:
    """The plan for a call whose arguments are unchecked, or else None and what `keep` needs.

    A call that something traces, watches or logs has neither.
    """
    first = tensors[0]
    if (
        torch.compiler.is_compiling()
        or has_torch_function(tensors)
        or _torch.tensors.is_intercepted()
        or _torch.tensors.under_transform()
        or not isinstance(first, Tensor)
        or first.is_nested
        or (settings := backends.settings()) is None
    ):
        return None, None
    present = [each for each in tensors if each is not None]
    key = (options, settings, first.shape, len(present))
    try:
        candidates = kept.get(key, ())
    except TypeError:  # an option has no hash, which is for the checks to judge
        return None, None
    for fits, misalignment, plan in candidates:
        if fits(*present) and misalignment == _misalignment(tensors):
            return plan, None
    return None, (key, tensors)


def keep(call: Call, plan: Any) -> Any:
    """Return `plan`, and keep it for calls like this one, whose tensors must be plain."""
    if call is None:
        return plan
    key, tensors = call
    options, settings, *_ = key
    present = [each for each in tensors if each is not None]
    if not (present[0].is_cpu or present[0].is_cuda):  # others may have no address
        return plan
    fits = _torch.tensors.likeness(*present)  # which refuses a tensor that is passed twice
    if fits(*present) and _is_constant(options) and settings == backends.settings():
        if len(kept) >= MOST_KEYS:
            kept.clear()
        # Each step leaves `kept` sound for other threads, so there is no lock.
        kept[key] = [_Kept(fits, _misalignment(tensors), plan), *kept.get(key, ())][:MOST_ALIKE]
    return plan


def _misalignment(tensors: tuple[Tensor | None, ...]) -> list[int | None]:
    return [None if each is None else each.data_ptr() & 15 for each in tensors]


def _is_constant(option: Any) -> bool:
    """A tensor that stands for a number can change, and keep its hash."""
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, (int, float, str, torch.dtype, Real))

"""Keep what was checked and planned for a call, for later calls that are like it.

Two calls are alike if they have the same options and back end, and their tensors the same shapes,
strides, dtypes, devices, dispatch keys and alignment. No check or plan may depend on anything else.
A plan holds no tensor, and is complete before it is kept, so threads and streams can share it.
"""

from collections.abc import Hashable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from qcomm import _torch, _torch_norm, backends

MOST = 2048  # of a few KiB each. The layers of a model share theirs

Key = tuple[Hashable, ...] | None

kept: dict[Key, Any] = {}

_UNUSUAL = _torch_norm.unusual_keys()


def look_up(options: tuple[Any, ...], *tensors: Any) -> tuple[Key, Any]:
    """A call's key, unless something traces, wraps or logs it, and its plan, if one is kept.

    The arguments are unchecked. One of `tensors` that is not a tensor counts by its value.
    """
    if (
        torch.compiler.is_compiling()
        or has_torch_function(tensors)
        or _torch_norm.is_intercepted()
        or _torch.under_transform()
        or (settings := backends.settings()) is None
    ):
        return None, None
    traits = [options, settings]
    for each in tensors:
        if isinstance(each, Tensor):
            keys = _torch_norm.dispatch_keys(each)
            if keys & _UNUSUAL:
                return None, None
            each = (keys, each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16)
        traits.append(each)
    key = tuple(traits)
    try:
        return key, kept.get(key)
    except TypeError:  # something has no hash, which is for the checks to judge
        return None, None


def keep(key: Key, plan: Any) -> Any:
    """Return `plan`, and keep it for the calls of this key."""
    if key is not None and _is_constant(key[0]):
        if len(kept) >= MOST:
            kept.clear()  # in one step, which needs no lock
        kept[key] = plan
    return plan


def _is_constant(option: Any) -> bool:
    """A tensor that stands for a number can change, and keep its hash."""
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, (int, float, str, torch.dtype, Real))

"""Find and name everything inside nested containers, and say what cannot be measured."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qcomm.metrics.measure import check_measurable

CONTAINERS = (Mapping, list, tuple)
Parts = list[tuple[Any, Any]]  # (key, value); a key of None adds nothing to a name


class Unreadable(str):
    """Stands for an entry that is not loaded: its kind, then maybe a colon and a detail."""


def parts(value: Any) -> Parts:
    """What a container holds. Nothing for a list of plain numbers, which counts as one entry."""
    if isinstance(value, Mapping):
        return [
            (index if isinstance(key, Tensor) else str(key), each)
            for index, (key, each) in enumerate(value.items())
        ]
    if isinstance(value, list | tuple) and any(isinstance(v, (Tensor, *CONTAINERS)) for v in value):
        return list(enumerate(value))
    if isinstance(value, Tensor) and hasattr(value, "local_shards"):  # TorchRec's ShardedTensor
        shards = enumerate(value.local_shards())
        return [(index, getattr(shard, "tensor", shard)) for index, shard in shards]
    return []


def entries(root: Any, parts: Callable[[Any], Parts] = parts) -> Iterator[tuple[str, Any]]:
    """The leaves under `root`, with distinct names such as "state.0.exp_avg"."""
    stack: list[tuple[str, Any]] = [("", root)]
    opened: dict[int, tuple[str, Any]] = {}  # a container may come twice, or hold itself
    names: set[str] = set()
    while stack:
        path, value = stack.pop()
        if id(value) in opened:
            value = Unreadable(f"repeat: {opened[id(value)][0] or 'the whole'}")
        elif inside := parts(value):
            opened[id(value)] = path, value
            stack += [(joined(path, key), each) for key, each in inside[::-1]]
            continue
        elif isinstance(value, Mapping) and not value:
            continue
        names.add(name := distinct(path or "tensor", names))
        yield name, value


def joined(path: str, key: Any) -> str:
    if key is None:
        return path
    return f"{path}.{key}" if path else str(key)


def distinct(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "'"
    return name


def unmeasurable(value: Any) -> str:
    """What `value` is, in a word, unless it is a tensor that can be measured."""
    try:
        check_measurable("value", value)
    except TypeError:
        if not isinstance(value, Tensor) or hasattr(value, "local_shards"):
            return str(value) if isinstance(value, Unreadable) else type(value).__name__
        if value.is_meta or value.is_nested:
            return "meta" if value.is_meta else "nested"
        return torch_name(value.dtype if value.layout is torch.strided else value.layout)
    return ""


def torch_name(kind: object) -> str:
    """A dtype's or a layout's."""
    return str(kind).removeprefix("torch.")

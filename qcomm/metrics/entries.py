"""Flatten nested containers into named entries, and say why an entry cannot be measured."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qcomm.metrics.measure import check_measurable

CONTAINERS = (Mapping, list, tuple)
Children = list[tuple[Any, Any]]  # (key, value); a key of None adds nothing to a name


class Skipped(str):
    """A placeholder for an entry that is not loaded: its kind, as in "int64" or "tied: NAME"."""


def children(value: Any) -> Children:
    """Return a container's contents. A list of plain numbers has none, so it is one entry."""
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


def entries(root: Any, children: Callable[[Any], Children] = children) -> Iterator[tuple[str, Any]]:
    """Yield the leaves under `root`, with unique names such as "state.0.exp_avg"."""
    stack: list[tuple[str, Any]] = [("", root)]
    opened: dict[int, tuple[str, Any]] = {}  # a container may appear twice, or contain itself
    names: set[str] = set()
    while stack:
        path, value = stack.pop()
        if id(value) in opened:
            value = Skipped(f"repeat: {opened[id(value)][0] or 'the whole'}")
        elif inside := children(value):
            opened[id(value)] = path, value
            stack += [(join_name(path, key), each) for key, each in inside[::-1]]
            continue
        elif isinstance(value, Mapping) and not value:
            continue
        names.add(name := unique_name(path or "tensor", names))
        yield name, value


def join_name(path: str, key: Any) -> str:
    if key is None:
        return path
    return f"{path}.{key}" if path else str(key)


def unique_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "'"
    return name


def skip_reason(value: Any) -> str:
    """Return the kind of `value`, such as "int64", or "" if it is a measurable tensor."""
    try:
        check_measurable("value", value)
    except TypeError:
        if not isinstance(value, Tensor) or hasattr(value, "local_shards"):
            return str(value) if isinstance(value, Skipped) else type(value).__name__
        if value.is_meta or value.is_nested:
            return "meta" if value.is_meta else "nested"
        return torch_name(value.dtype if value.layout is torch.strided else value.layout)
    return ""


def torch_name(kind: object) -> str:
    """Return the short name of a dtype or a layout."""
    return str(kind).removeprefix("torch.")

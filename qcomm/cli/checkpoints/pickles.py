"""Unpickle without importing or calling anything that a file names.

`weights_only=True` refuses a file for one unknown class, and even with `safe_globals` for a
`defaultdict` or a newer protocol. So torch's reader gets an unpickler in which each class and
function is a `StandIn`, which only keeps what it is given. `_BUILDERS` lists the exceptions.
"""

import functools
import os
import pickle
import types
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from qcomm.cli.checkpoints.reading import Loader, Refusal, from_numpy
from qcomm.metrics import entries
from qcomm.metrics.entries import Parts, Unreadable

TORCHSCRIPT = "is a TorchScript program, which needs code; save its state_dict()"
_FORCED = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_MAX_REPEATS = 1 << 33  # values that a file does not store; each format takes 40 s for so many
_IN_MODULE = ("_parameters", "_buffers", "_modules")  # left out of names, as in a state_dict
_SCALARS = (str, int, float, bytes, type(None))
_OPTIONAL_PREFIXES = ("numpy.core.", "numpy._core.", "builtins.", "__builtin__.")


class StandIn:
    """An object in a pickle. Each name in the file gets an empty subclass."""

    name = ""
    unpickler: "Unpickler"
    args: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if build := _BUILDERS.get(cls.name):
            return build(cls, *args)
        return cls.holding(*args, *keywords.values())

    @classmethod
    def holding(cls, *args: Any) -> "StandIn":
        self = object.__new__(cls)
        self.args, self.state, self.items = args, None, []
        return self

    def __call__(self, *args: Any) -> "StandIn":
        return self.holding(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.items += enumerate(values, len(self.items))

    def __repr__(self) -> str:  # as a key, such as an enum's member
        return f"{type(self).__name__}({', '.join(map(repr, self.args))})"


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self.tensors: dict[int, Any] = {}  # and arrays, and what stands for either; by id

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)  # all that torch asks of it
        path = functools.reduce(str.removeprefix, _OPTIONAL_PREFIXES, f"{module}.{name}")
        return type(name, (StandIn,), {"name": path, "unpickler": self, "__module__": None})

    def found(self, tensor: Any, made_of: Any = None) -> Any:
        """Note a tensor, in place of those that it is `made_of`."""
        for _, part in entries.entries(made_of, _parts):
            self.tensors.pop(id(part), None)
        self.tensors[id(tensor)] = tensor
        return tensor


def _dense(cls: type[StandIn], *args: Any) -> Tensor:
    """torch's own function of that name, which `weights_only=True` would call too."""
    rebuild = pickle.Unpickler.find_class(cls.unpickler, *cls.name.rsplit(".", 1))
    return cls.unpickler.found(rebuild(*args))


def _skipped(kind: Callable[[Any], object]) -> Callable[..., Unreadable]:
    """For a tensor that is not dense. `kind` takes the first of its arguments."""
    return lambda cls, *args: cls.unpickler.found(
        Unreadable(entries.torch_name(kind(args[0]))), made_of=args
    )


def _subclass(cls: type[StandIn], rebuild: Any, subclass: Any, args: Any, state: Any) -> Any:
    """A tensor with a class or attributes. One that only wraps others holds them in `state`."""
    tensor = rebuild(*args)
    if id(tensor) in cls.unpickler.tensors:
        return tensor
    wrapper = subclass.holding(tensor)
    wrapper.state = state
    if subclass.__name__ == "DTensor":
        return cls.unpickler.found(dict(_parts(wrapper))["_local_tensor"], made_of=state)
    return wrapper


def _array(cls: type[StandIn], *args: Any) -> StandIn:
    return cls.unpickler.found(cls.holding(*args))  # its bytes come later, as its state


def _is_array(value: StandIn) -> bool:
    return _BUILDERS.get(value.name) is _array


def _class(cls: type[StandIn], _: Any, name: str, *rest: Any) -> Any:
    """What may be a class must be one, since pickle makes instances of nothing else."""
    return cls.unpickler.find_class("", name)


def _first(cls: type[StandIn], first: Any, *rest: Any) -> Any:
    return first


# By the names that libraries write into files, and so cannot change.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_sparse_tensor": _skipped(lambda layout: layout),
    "torch._utils._rebuild_qtensor": _skipped(lambda storage: storage.dtype),
    "torch._utils._rebuild_meta_tensor_no_storage": _skipped(lambda _: "meta"),
    "torch._utils._rebuild_nested_tensor": _skipped(lambda _: "nested"),
    "torch.nested._internal.nested_tensor._rebuild_njt": _skipped(lambda _: "nested"),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.serialization._get_layout": _first,
    "torch.Size": lambda cls, sizes: torch.Size(sizes),
    "multiarray._reconstruct": _array,
    "numeric._frombuffer": _array,
    "multiarray.scalar": lambda cls, *args: Unreadable("NumPy scalar"),
    "collections.OrderedDict": lambda cls, *args: OrderedDict(*args),
    "_codecs.encode": lambda cls, text, encoding: text.encode("latin1"),  # bytes, in protocol 2
    "getattr": _class,  # a nested class or a method, likewise
    "dill._dill._create_type": _class,
    "cloudpickle.cloudpickle._make_skeleton_class": _class,
}


def unpickle(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def torch_load(source: Path | IO[bytes], mmap: bool = False) -> Iterator[tuple[str, Loader]]:
    """The entries of what `torch.save` wrote. No tensor in it is left out."""
    root, tensors = _load(source, mmap)
    holders = _holders(root, tensors)

    def parts(value: Any) -> Parts:
        """Of an object, only what leads to a tensor."""
        if isinstance(value, StandIn):
            return [part for part in _parts(value) if id(part[1]) in holders]
        return _parts(value) if id(value) in holders else entries.parts(value)

    found = list(entries.entries(root, parts))
    named = {id(value) for _, value in found}
    # A tensor has no name if it is a key, in a set, or another tensor's attribute.
    unnamed = [each for key, each in tensors.items() if key not in named and not parts(each)]
    found += [(f"unnamed.{number}", value) for number, value in enumerate(unnamed)]
    repeats = 0
    for name, value in found:
        if isinstance(value, Tensor) and not entries.unmeasurable(value):
            repeats += max(value.numel() - value.untyped_storage().nbytes() // value.itemsize, 0)
        if repeats > _MAX_REPEATS:
            raise Refusal(
                f"has expanded tensors, such as {name}, with {repeats:,} more values than they "
                f"store, and the limit is {_MAX_REPEATS:,}; save them without expand()"
            )
        yield name, functools.partial(_value, value)


def _load(source: Path | IO[bytes], mmap: bool) -> tuple[Any, dict[int, Any]]:
    """What was saved, and each tensor in it by id."""
    if os.environ.get(_FORCED) in ("1", "y", "yes", "true"):  # then torch takes no other unpickler
        try:
            return torch.load(source, "cpu", weights_only=True, mmap=mmap), {}
        except pickle.UnpicklingError:
            raise Refusal(f"holds more than tensors, which {_FORCED} forbids; unset it") from None
    tensors: dict[int, Any] = {}

    class Sharing(Unpickler):
        def load(self) -> Any:
            self.tensors = tensors
            return super().load()

    module = types.SimpleNamespace(__name__=__name__, Unpickler=Sharing, load=unpickle)
    try:
        with warnings.catch_warnings():  # torch warns, and then hands such a file to torch.jit.load
            warnings.filterwarnings("error", ".*TorchScript")
            root = torch.load(source, "cpu", module, weights_only=False, mmap=mmap)
    except UserWarning:
        raise Refusal(TORCHSCRIPT) from None
    return root, tensors


def _parts(value: Any) -> Parts:
    """All that a container or an object holds."""
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if not isinstance(value, StandIn):
        return entries.parts(value)
    if _is_array(value):  # its state ends in bytes, or in a list of objects
        return _parts(value.state[-1]) if value.state else []
    inside: Parts = [
        (index if isinstance(key, Tensor) else str(key), each)
        for index, (key, each) in enumerate(value.items)
    ]
    # With __slots__, the state is a pair.
    states = value.state if type(value.state) is tuple else [value.state]
    for index, each in enumerate([*value.args, *states]):
        if type(each) is dict:
            inside += [(None if k in _IN_MODULE else k, v) for k, v in entries.parts(each)]
        elif each is not None:
            inside.append((index, each))
    return inside


def _holders(root: Any, tensors: dict[int, Any]) -> set[int]:
    """The id of everything from which a tensor or a bare storage can be reached."""
    owners: defaultdict[int, list[int]] = defaultdict(list)
    stack, reached = [root], list(tensors)
    while stack:
        value = stack.pop()
        if isinstance(value, Tensor) or torch.is_storage(value):
            reached.append(id(value))
        for _, each in _parts(value):
            if type(each) not in _SCALARS:
                if id(each) not in owners:
                    stack.append(each)
                owners[id(each)].append(id(value))
    holders = set()
    while reached:
        holders.add(key := reached.pop())
        reached += owners.pop(key, [])
    return holders


def _value(value: Any) -> Any:
    """A leaf as it is measured or skipped."""
    if isinstance(value, type):
        return Unreadable("class or function")
    if not isinstance(value, StandIn):
        return value
    if not _is_array(value):
        return Unreadable(type(value).__name__)
    order: Any
    if value.state:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    else:  # protocol 5
        data, dtype, shape, order = value.args[:4]
    if not isinstance(dtype.args[0], str):  # a dtype that is a class of its own
        return Unreadable("array")
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    if kind.kind != "f":
        return Unreadable(kind.name)
    if not np.prod(shape):  # protocol 2 has another way to write no bytes
        data = b""
    array = np.frombuffer(data, kind)
    if order == "K":  # its axes are in the order of memory, and a further argument restores theirs
        return from_numpy(array.reshape(shape).transpose(value.args[4]))
    return from_numpy(array.reshape(shape, order=order))

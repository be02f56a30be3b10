"""Call `torch.load` with an unpickler that imports and runs nothing that the file names.

Every class and function in the pickle becomes a `StandIn`, which only records its arguments and
state. `_BUILDERS` lists the few that are really built, such as dense tensors.

`weights_only=True` cannot replace this, even with stand-ins in `safe_globals`. It rejects dict
subclasses such as `defaultdict`, deques, anything from `os`, and pickle protocols 4 and 5.
`get_unsafe_globals_in_checkpoint` also rejects torch's legacy format, and neither reads the
metadata of a distributed checkpoint, which is a plain pickle.
"""

import functools
import os
import pickle
import types
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from qcomm.cli.checkpoints.reading import BadFile, Loaders, from_numpy
from qcomm.metrics import entries
from qcomm.metrics.entries import Children, Skipped

TORCHSCRIPT = "is a TorchScript program, which needs code; save its state_dict()"
_FORCED = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
# A tiny file can hold huge `expand`ed tensors. Measuring this many values takes 40 s per format.
_MAX_EXPANDED = 1 << 33
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")  # left out of names, as in a state_dict
_SCALARS = (str, int, float, bytes, type(None))
_OPTIONAL_PREFIXES = ("numpy.core.", "numpy._core.", "builtins.", "__builtin__.")


class StandIn:
    """An inert record of a pickled object. Each class or function gets a subclass of its own."""

    name = ""  # of the class or function, with its module
    unpickler: "Unpickler"
    args: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]  # the contents of a dict-like or list-like object

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if build := _BUILDERS.get(cls.name):
            return build(cls, *args)
        return cls.record(*args, *keywords.values())

    @classmethod
    def record(cls, *args: Any) -> "StandIn":
        self = object.__new__(cls)
        self.args, self.state, self.items = args, None, []
        return self

    def __call__(self, *args: Any) -> "StandIn":
        return self.record(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.items += enumerate(values, len(self.items))

    def __repr__(self) -> str:  # names a dict's key, such as an enum member
        return f"{type(self).__name__}({', '.join(map(repr, self.args))})"


class Unpickler(pickle.Unpickler):
    """Makes stand-ins, and adds every tensor and array, read or skipped, to `tensors` by id."""

    def __init__(
        self, file: IO[bytes], tensors: dict[int, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(file, **options)
        self.tensors = {} if tensors is None else tensors

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)  # torch reads only this attribute
        path = functools.reduce(str.removeprefix, _OPTIONAL_PREFIXES, f"{module}.{name}")
        return type(name, (StandIn,), {"name": path, "unpickler": self, "__module__": None})

    def register(self, tensor: Any, made_of: Any = None) -> Any:
        """Add `tensor` to `tensors`, and remove its components, which are in `made_of`."""
        for _, part in entries.entries(made_of, _children):
            self.tensors.pop(id(part), None)
        self.tensors[id(tensor)] = tensor
        return tensor


def _dense(cls: type[StandIn], *args: Any) -> Tensor:
    """Call torch's own rebuild function, as `weights_only=True` would."""
    rebuild = pickle.Unpickler.find_class(cls.unpickler, *cls.name.rsplit(".", 1))
    return cls.unpickler.register(rebuild(*args))


def _skipped(kind: Callable[[Any], object]) -> Callable[..., Skipped]:
    """Return a builder for a tensor that is not dense. `kind` names it from its first argument."""
    return lambda cls, *args: cls.unpickler.register(
        Skipped(entries.torch_name(kind(args[0]))), made_of=args
    )


def _subclass(cls: type[StandIn], rebuild: Any, subclass: Any, args: Any, state: Any) -> Any:
    """Build a tensor subclass, or a tensor with attributes. A wrapper's tensors are in `state`."""
    tensor = rebuild(*args)
    if id(tensor) in cls.unpickler.tensors:
        return tensor
    wrapper = subclass.record(tensor)
    wrapper.state = state
    if subclass.__name__ == "DTensor":
        return cls.unpickler.register(dict(_children(wrapper))["_local_tensor"], made_of=state)
    return wrapper


def _array(cls: type[StandIn], *args: Any) -> StandIn:
    return cls.unpickler.register(cls.record(*args))  # its data may arrive later, as its state


def _is_array(value: StandIn) -> bool:
    return _BUILDERS.get(value.name) is _array


def _class(cls: type[StandIn], _: Any, name: str, *rest: Any) -> Any:
    """Return a stand-in class for a call that may return a class, so that pickle can use it."""
    return cls.unpickler.find_class("", name)


def _first(cls: type[StandIn], first: Any, *rest: Any) -> Any:
    return first


# The keys are private names, but libraries write them into files and so cannot change them.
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
    "multiarray.scalar": lambda cls, *args: Skipped("NumPy scalar"),
    "collections.OrderedDict": lambda cls, *args: OrderedDict(*args),
    "_codecs.encode": lambda cls, text, encoding: text.encode("latin1"),  # protocol 2's bytes
    "getattr": _class,  # protocol 2's nested classes and methods
    "dill._dill._create_type": _class,
    "cloudpickle.cloudpickle._make_skeleton_class": _class,
}


def unpickle(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def torch_load(source: Path | IO[bytes], mmap: bool = False) -> Loaders:
    """Return the entries of what `torch.save` wrote, which include every tensor in it."""
    tensors: dict[int, Any] = {}
    root = _load(source, mmap, tensors)
    holders = _holders(root, tensors)

    def children(value: Any) -> Children:
        """Descend only toward tensors, so that an object with none is a single entry."""
        if isinstance(value, StandIn):
            return [part for part in _children(value) if id(part[1]) in holders]
        return _children(value) if id(value) in holders else entries.children(value)

    found = list(entries.entries(root, children))
    named = {id(value) for _, value in found}
    # A tensor has no name if it is a key, in a set, or another tensor's attribute.
    unnamed = [each for key, each in tensors.items() if key not in named and not children(each)]
    found += [(f"unnamed.{number}", value) for number, value in enumerate(unnamed)]
    expanded = 0
    for name, value in found:
        if isinstance(value, Tensor) and not entries.skip_reason(value):
            expanded += max(value.numel() - value.untyped_storage().nbytes() // value.itemsize, 0)
        if expanded > _MAX_EXPANDED:
            raise BadFile(
                f"has expanded tensors, such as {name}, with {expanded:,} more values than they "
                f"store, and the limit is {_MAX_EXPANDED:,}; save them without expand()"
            )
    return {name: functools.partial(_leaf_value, value) for name, value in found}


def _load(source: Path | IO[bytes], mmap: bool, tensors: dict[int, Any]) -> Any:
    if os.getenv(_FORCED, "").lower() in ("1", "y", "yes", "true"):  # torch takes no pickle_module
        try:
            return torch.load(source, "cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            raise BadFile(f"holds more than tensors, which {_FORCED} forbids; unset it") from None
    module = types.SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=unpickle)
    try:
        with warnings.catch_warnings():  # torch warns just before it passes a file to jit.load
            warnings.filterwarnings("error", ".*TorchScript")
            return torch.load(source, "cpu", module, weights_only=False, mmap=mmap, tensors=tensors)
    except UserWarning:
        raise BadFile(TORCHSCRIPT) from None


def _children(value: Any) -> Children:
    """Return the children of a container or a stand-in."""
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if not isinstance(value, StandIn):
        return entries.children(value)
    if _is_array(value):  # its state ends in bytes, or in a list of objects
        return _children(value.state[-1]) if value.state else []
    inside: Children = [
        (index if isinstance(key, Tensor) else str(key), each)
        for index, (key, each) in enumerate(value.items)
    ]
    # With __slots__, the state is a pair.
    states = value.state if type(value.state) is tuple else [value.state]
    for index, each in enumerate([*value.args, *states]):
        if type(each) is dict:
            inside += [(None if k in _MODULE_DICTS else k, v) for k, v in entries.children(each)]
        elif each is not None:
            inside.append((index, each))
    return inside


def _holders(root: Any, tensors: dict[int, Any]) -> set[int]:
    """Return the id of every object from which a tensor or a bare storage can be reached."""
    owners: defaultdict[int, list[int]] = defaultdict(list)
    stack, reached = [root], list(tensors)
    while stack:
        value = stack.pop()
        if isinstance(value, Tensor) or torch.is_storage(value):
            reached.append(id(value))
        for _, each in _children(value):
            if type(each) not in _SCALARS:
                if id(each) not in owners:
                    stack.append(each)
                owners[id(each)].append(id(value))
    holders = set()
    while reached:
        holders.add(key := reached.pop())
        reached += owners.pop(key, [])
    return holders


def _leaf_value(value: Any) -> Any:
    """Turn the stand-in of a NumPy array into a tensor, and any other stand-in into `Skipped`."""
    if isinstance(value, type):
        return Skipped("class or function")
    if not isinstance(value, StandIn):
        return value
    if not _is_array(value):
        return Skipped(type(value).__name__)
    order: Any
    if value.state:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    else:  # protocol 5
        data, dtype, shape, order = value.args[:4]
    if not isinstance(dtype.args[0], str):  # a user-defined dtype, such as ml_dtypes' bfloat16
        return Skipped("array")
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    if kind.kind != "f":
        return Skipped(kind.name)
    if not np.prod(shape):  # protocol 2 writes empty bytes as a call, which became a stand-in
        data = b""
    array = np.frombuffer(data, kind)
    if order == "K":  # the axes were saved in memory order, with the permutation that restores them
        return from_numpy(array.reshape(shape).transpose(value.args[4]))
    return from_numpy(array.reshape(shape, order=order))

"""What regions need of autograd, checkpointing, module hooks and Inductor that is private.

tests/test_torch_autograd_private.py has a test for each name here.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx
from torch.autograd.graph import Node
from torch.nn.modules import module as nn_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# torch numbers each hook anew, and compiled code would take a new number for another hook.
_HOOK_KEY = -1
_GLOBAL_HOOK_KEY = -2

DispatchMode = TorchDispatchMode

# The methods that are first given a checkpoint's function: as `recompute_fn`, and `run_function`.
CHECKPOINT = torch.utils.checkpoint._CheckpointFrame, "__init__"
REENTRANT_CHECKPOINT = torch.utils.checkpoint.CheckpointFunction, "forward"


def in_backward() -> bool:
    return backward_pass() != -1


def backward_pass() -> int:
    """The number of the one that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that this is called in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def thread_value(key: str) -> Any:
    """A thread-local value that autograd carries to the threads of a backward pass, or None."""
    return _get_in_thread(key)[0] if _is_in_thread(key) else None


def set_thread_value(key: str, value: Any) -> None:
    if value is None and hasattr(torch._C, "_remove_obj_from_tls"):  # which torch 2.11 lacks
        if _is_in_thread(key):
            torch._C._remove_obj_from_tls(key)
        return
    box = [value]
    references = sys.getrefcount(box)
    torch._C._stash_obj_in_tls(key, box)
    if sys.getrefcount(box) == references:  # torch 2.11 will drop a reference that it never took
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


_is_in_thread = torch._C._is_key_in_tls
_get_in_thread = torch._C._get_obj_in_tls


def push_mode(mode: TorchDispatchMode) -> None:
    """Unlike `with mode`, this changes only thread-local state, which autograd resets per node."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def flatten(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a value holds through tuples, lists and dicts, and a function that puts it back."""
    leaves, structure = _pytree.tree_flatten(value, _is_leaf)
    return leaves, lambda new: _pytree.tree_unflatten(new, structure)


def accumulating() -> Tensor | None:
    """The parameter whose gradient backward has just added up, while its hooks run."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def in_compiled_backward() -> bool:
    function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
    return hasattr(function, "_aot_id")


def is_built_in(node: Node) -> bool:
    """Whether it is the derivative of one of ATen's ops, and not a custom function's."""
    name = type(node).__name__
    return getattr(torch._C._functions, name, None) is type(node) and name != "CppFunction"


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def nodes_since(first: int, outputs: Iterable[Tensor]) -> Iterator[Node]:
    """The nodes behind `outputs` that this thread has made since `next_node_number` was `first`."""
    numbers, seen = range(first, next_node_number()), set()
    waiting: list[Any] = [each.grad_fn for each in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            yield node


def hook_every_module(before: Callable[..., None]) -> Callable[[], object]:
    """Register a global forward pre-hook, and return a function that removes it."""
    nn_module._global_forward_pre_hooks[_GLOBAL_HOOK_KEY] = before
    return lambda: nn_module._global_forward_pre_hooks.pop(_GLOBAL_HOOK_KEY)


def hook_around(
    module: Any, before: Callable[..., Any], after: Callable[..., Any]
) -> Callable[[], None]:
    """Run `before(module, args, kwargs)` ahead of a module's hooks, and `after` behind them.

    `after(module, args, output)` runs on an exception too. Returns a function that removes both.
    """
    entries = [
        (module._forward_pre_hooks, before),
        (module._forward_pre_hooks_with_kwargs, True),
        (module._forward_hooks, after),
        (module._forward_hooks_always_called, True),
    ]
    for table, value in entries:
        table[_HOOK_KEY] = value
    module._forward_pre_hooks.move_to_end(_HOOK_KEY, last=False)

    def remove() -> None:
        for table, _ in entries:
            del table[_HOOK_KEY]

    return remove


def edit_joint_graphs(
    edit: Callable[[fx.Graph], None], version: Callable[[], str]
) -> Callable[[], None]:
    """Have Inductor call `edit` on each graph of forward and backward, after any pass that it has.

    `version()` goes into its caches' keys. Returns a function that undoes this.
    """
    from torch._inductor import config

    theirs: Any = config.joint_custom_pre_pass
    others = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
    config.joint_custom_pre_pass = _pass_class()(others, edit, version)
    return lambda: setattr(config, "joint_custom_pre_pass", theirs)


@functools.cache
def _pass_class() -> Any:
    """Its base comes with Inductor, which takes a second to import."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __init__(self, others: list[Any], edit: Any, version: Callable[[], str]) -> None:
            self._others, self._edit, self._version = others, edit, version

        def __call__(self, graph: fx.Graph) -> None:
            for each in (*self._others, self._edit):
                each(graph)

        def uuid(self) -> Any:
            keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._others]
            return None if None in keys else (self._version(), *keys)

    return Pass


def is_incoming_gradient(node: fx.Node) -> bool:
    """Whether it is one of the inputs that backward gives to a joint graph."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def recompile_on_hooks() -> None:
    """Drop all compiled code. From now on, Dynamo compiles again when a module gains a hook."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    torch.compiler.reset()


def _is_leaf(value: object) -> bool:
    """An object such as a key-value cache must stay itself, though torch could take it apart."""
    return not isinstance(value, (tuple, list, dict))

"""torch's private API for autograd, checkpointing, module hooks and Inductor.

tests/private_api has a test for each name here.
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

# The keys of qcomm's module hooks. torch would give a hook a new key on each registration, and
# Dynamo would compile again for each new key.
_HOOK_KEY = -1
_GLOBAL_HOOK_KEY = -2


def checkpoint_method() -> tuple[type, str]:
    """The method that stores a non-reentrant checkpoint's function, as `recompute_fn`."""
    return torch.utils.checkpoint._CheckpointFrame, "__init__"


def reentrant_checkpoint_method() -> tuple[type, str]:
    """The method that stores a reentrant checkpoint's function, as `run_function`."""
    return torch.utils.checkpoint.CheckpointFunction, "forward"


def in_backward() -> bool:
    return backward_pass() != -1


def backward_pass() -> int:
    """The id of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the current backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def thread_value(key: str) -> Any:
    """The value that `set_thread_value` has stored under `key`, or None."""
    return torch._C._get_obj_in_tls(key)[0] if torch._C._is_key_in_tls(key) else None


def set_thread_value(key: str, value: Any) -> None:
    """Store a thread-local value, which autograd carries to the threads of a backward pass.

    A value that is set while a node of the graph runs lasts for that node alone.
    """
    if value is None and hasattr(torch._C, "_remove_obj_from_tls"):  # torch 2.11 lacks it
        if torch._C._is_key_in_tls(key):
            torch._C._remove_obj_from_tls(key)
        return
    box = [value]
    references = sys.getrefcount(box)
    torch._C._stash_obj_in_tls(key, box)
    # torch 2.11 takes no reference to the object, yet releases one when it drops the object. An
    # ordinary reference cannot make up for that, since it too is released in the end.
    if sys.getrefcount(box) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


def dispatch_mode(handler: Callable[..., Any]) -> Any:
    """A dispatch mode that runs `handler(mode, op, types, args, kwargs)` for each op.

    Compiled code stays compiled under it.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True
        __torch_dispatch__ = handler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # torch's wrapper would import Dynamo; `never_traced` does not

    return Mode()


def push_mode(mode: Any) -> None:
    """Enter a dispatch mode on this thread. In a backward pass, it lasts for the current node.

    `with mode` would also change global state, which autograd does not reset.
    """
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def flatten(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of nested tuples, lists and dicts, and a function that nests new leaves alike."""
    leaves, structure = torch.utils._pytree.tree_flatten(value, _is_leaf)
    return leaves, lambda new: torch.utils._pytree.tree_unflatten(new, structure)


def accumulating() -> Tensor | None:
    """The parameter whose gradient has just been accumulated, if its hooks are running."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def in_compiled_backward() -> bool:
    function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
    return hasattr(function, "_aot_id")


def is_built_in(node: Node) -> bool:
    """Whether a node is the derivative of an ATen op, and not of a custom function."""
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


def hook_every_module(before: Callable[..., None], slot: int = 0) -> Callable[[], object]:
    """Register a global forward pre-hook in a slot, and return a function that removes it."""
    nn_module._global_forward_pre_hooks[_GLOBAL_HOOK_KEY - slot] = before
    return lambda: nn_module._global_forward_pre_hooks.pop(_GLOBAL_HOOK_KEY - slot)


def hide_hooks_from_export() -> Callable[[], None]:
    """Let strict export work beside `hook_every_module`, and return a function that undoes this.

    It fails if it sees a global hook while it chooses the function to trace.
    """
    from torch._dynamo import convert_frame, functional_export

    original, hooks = convert_frame.get_traced_fn, nn_module._global_forward_pre_hooks

    def get_traced_fn(mod: Any) -> Any:
        ours = {key: hooks.pop(key) for key in list(hooks) if key <= _GLOBAL_HOOK_KEY}
        try:
            return original(mod)
        finally:
            hooks.update(ours)

    def use(function: Callable[[Any], Any]) -> None:
        for module in (convert_frame, functional_export):
            vars(module)["get_traced_fn"] = function

    use(get_traced_fn)
    return functools.partial(use, original)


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
    """Have Inductor call `edit` on each joint graph of forward and backward.

    Any custom pass of the user's runs first. `version()` goes into the keys of Inductor's caches.
    Returns a function that undoes this.
    """
    from torch._inductor import config

    existing: Any = config.joint_custom_pre_pass
    others = (
        list(existing) if isinstance(existing, list | tuple) else [existing] if existing else []
    )
    config.joint_custom_pre_pass = _pass_class()(others, edit, version)
    return lambda: setattr(config, "joint_custom_pre_pass", existing)


@functools.cache
def _pass_class() -> Any:
    """Define the pass on first use, because its base needs Inductor, which is slow to import."""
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
    """Whether a node of a joint graph is an input that holds the gradient of an output."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def recompile_on_hooks() -> None:
    """Drop all compiled code. From now on, Dynamo compiles again when a module gains a hook."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    torch.compiler.reset()


def _is_leaf(value: object) -> bool:
    """Keep objects such as key-value caches whole, because rebuilding one would copy it."""
    return not isinstance(value, (tuple, list, dict))

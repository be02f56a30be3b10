"""torch's private API, apart from the hooks'. tests/test_torch_private.py tests each name here.

Most are looked up when they are called, so that a change in torch breaks one feature, not all.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

# Tensors, autograd and the compiler


def under_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_wrapped(tensor: Tensor) -> bool:
    """Whether only the dispatcher can get at a tensor's values, or a mode wants to see the call."""
    return (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def likeness(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether as many other objects are distinct tensors just like these.

    It compares class, dtype, device, shape, strides, `requires_grad` and dispatch keys in one call,
    and sees tracing and transforms, but not what `is_watched` does. It keeps no tensor alive.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version(tensor: Tensor) -> int:
    """A count that changes whenever the tensor is written in place, except through `.data`."""
    return tensor._version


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


def is_watched() -> bool:
    """Whether the profiler, a dispatch mode or a function mode wants to see this thread's ops."""
    return is_profiling() or _dispatch_modes() > 0 or _has_function_mode()


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see this thread's ops."""
    return _dispatch_modes() > 0 or torch._C._is_tracing()


is_profiling = torch.autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled


mark_written = torch._C._increment_version  # takes a tuple, in half the public function's time


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def check_at_run_time(condition: bool) -> None:
    """In compiled code, require something of sizes that depend on data."""
    torch._check(condition)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the one value is nonzero. A GPU's host does not wait, and its next call fails."""
    torch._assert_async(condition, message)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one launch."""
    torch._foreach_copy_(targets, sources)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, value)


def wraps_tensors(kind: type) -> bool:
    """Whether it is a tensor subclass that holds other tensors, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def dense_parts(tensor: Any) -> list[Tensor]:
    """The tensor itself, or those that it wraps. Any without plain memory are left out."""
    if not wraps_tensors(type(tensor)):
        return [tensor] if torch._C._has_storage(tensor) else []
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP that torch is linked to. Without one, an AttributeError."""
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel


# Modules

BatchNormBase = _BatchNorm

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Names that stay the same with and without torch.compile and checkpoint wrappers."""
    for name, parameter in model.named_parameters():
        yield without_wrappers(name), parameter


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def every_child(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children`, with a child that has several names under each."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_members(modules: list[nn.Module]) -> list[Any]:
    """Each one's parameters and children, ten times as fast as `named_parameters` walks them."""
    members: list[Any] = []
    for module in modules:
        members += module._parameters.values()
        members += module._modules.values()
    return members


def cast_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    """`module.to(dtype)`, without its children."""
    module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def check_dimensions(batch_norm: _BatchNorm, input: Tensor) -> None:
    """Raise torch's own error if `input` has the wrong number of them for this class."""
    batch_norm._check_input_dim(input)


def let_ddp_take_on_cpu(kind: type[nn.SyncBatchNorm]) -> None:
    """DDP refuses a CPU model that holds any subclass of torch's GPU-only SyncBatchNorm.

    It has no option for this, so its check is wrapped to pass over `kind` and no other.
    """
    name = "_passing_sync_batchnorm_handle"
    check = getattr(DistributedDataParallel, name, None)
    if check is None:
        return

    def check_others(ddp: DistributedDataParallel, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        if not layers or not all(isinstance(layer, kind) for layer in layers):
            check(ddp, module)

    setattr(DistributedDataParallel, name, check_others)


# Process groups


def premultiplier(op: Any) -> float:
    """The factor of a `PREMUL_SUM`, which has no public name in torch 2.11."""
    return float(op.factor if hasattr(op, "factor") else op.__getstate__()[1])


def backend_options(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The live options of a group's gloo or NCCL back end."""
    backend: Any = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend).options  # TORCH_DISTRIBUTED_DEBUG wraps it


def timeout_of(options: Any) -> timedelta:
    return options._timeout


def gloo_backend(parent: Any, store: dist.Store, rank: int, global_ranks: list[int]) -> Any:
    """A new back end, with the interfaces and the timeout in the options `parent`."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = parent._devices, parent._timeout, 1
    options.global_ranks_in_group = global_ranks
    return dist.ProcessGroupGloo(store, rank, len(global_ranks), options)


def nccl_backend(parent: Any, store: dist.Store, rank: int, global_ranks: list[int]) -> Any:
    """A new back end, with the configuration and the timeout in the options `parent`."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config, options._timeout = parent.config, parent._timeout
    options.global_ranks_in_group = global_ranks
    return dist.ProcessGroupNCCL(store, rank, len(global_ranks), options)


def install_backend(
    group: dist.ProcessGroup, name: str, device: torch.device, backend: Any
) -> None:
    """Make a bare `ProcessGroup` run its collectives on `backend`, whose kind is `name`."""
    kind = dist.Backend.backend_type_map[name]
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)

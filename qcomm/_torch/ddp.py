"""DDP's private state. tests/private_api/test_ddp.py has a test for each name here."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

_hooked: weakref.WeakValueDictionary[int, DistributedDataParallel] = weakref.WeakValueDictionary()


@functools.cache
def record_hooked_models() -> None:
    """From now on, note each model that registers a communication hook.

    `register_comm_hook` itself cannot be wrapped: in `model.register_comm_hook(HookState(), ...)`,
    Python has looked it up before this runs. So this wraps the check that it starts with.
    """
    check = DistributedDataParallel._check_comm_hook

    @functools.wraps(check)
    def check_and_record(model: DistributedDataParallel, hook: Any) -> None:
        check(model, hook)
        _hooked[id(model)] = model

    DistributedDataParallel._check_comm_hook = check_and_record  # type: ignore[method-assign]


def hooked_models() -> list[DistributedDataParallel]:
    return list(_hooked.values())


def hook_states(model: DistributedDataParallel) -> list[object]:
    """Return the states of a model's communication hooks."""
    return [state for _, state in vars(model).get("_comm_hooks", [])]


def hook_name(model: DistributedDataParallel) -> str:
    """Name the communication hook that a model runs, or that its first forward will register."""
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in model._module_parameters):
        return "the hook of an optimizer that runs in backward"
    return str(model._get_ddp_logging_data().get("comm_hook", ""))


def delayed_parameters(model: DistributedDataParallel) -> list[Tensor]:
    """Return the parameters of `delay_all_reduce_named_params`, which no hook sees."""
    return model._delay_all_reduce_params


def wrapped_parameters(model: DistributedDataParallel) -> tuple[set[Tensor], int]:
    """Return the parameters that DDP wrapped, and how many of them needed a gradient then.

    This waits for a lock that DDP holds while it runs a communication hook.
    """
    return set(model._module_parameters), model._get_ddp_logging_data()["num_parameter_tensors"]


def hooks_autograd_nodes(model: DistributedDataParallel) -> bool:
    """If not, DDP hooks the parameters themselves, as under `optimize_ddp="python_reducer"`."""
    return not model._use_python_reducer


def tensor_parallel_meshes(model: DistributedDataParallel) -> list[DeviceMesh]:
    """Given `device_mesh=`, DDP turns DTensors into local tensors, and notes each one's mesh."""
    notes = [getattr(parameter, "_st_info", None) for parameter in model._module_parameters]
    return list(dict.fromkeys(note.device_mesh for note in notes if note is not None))


def has_met_join(model: DistributedDataParallel) -> bool:
    """Whether the model is under `Join`, where its hook may run on a rank with no data."""
    return model._join_config.enable


def divides_by_ranks_with_data(model: DistributedDataParallel) -> bool:
    """Whether a `Join` was given `divide_by_initial_world_size=False`. DDP leaves that to hooks."""
    return has_met_join(model) and not model._divide_by_initial_world_size


# The methods that precede the sums of a backward pass, and that stand in for them under `Join`.
BEFORE_FORWARD = DistributedDataParallel, "_pre_forward"
WITHOUT_DATA = DistributedDataParallel, "_match_all_reduce_for_bwd_pass"


def has_buckets(model: DistributedDataParallel) -> bool:
    """Whether DDP's C++ reducer runs."""
    return hasattr(model, "reducer") and hooks_autograd_nodes(model)


def bucket_version(model: DistributedDataParallel) -> object:
    """Return a value that changes when a forward pass has laid the buckets out anew."""
    return id(model.reducer), model._has_rebuilt_buckets


def bucket_parameters(model: DistributedDataParallel) -> list[list[Tensor]]:
    """Return each bucket's parameters, in the order of the sums. This briefly allocates buckets.

    The result is empty for a model that has sparse gradients.
    """
    try:
        return [bucket.parameters() for bucket in model.reducer._get_zeros_like_grad_buckets()]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return []


def is_torchrecs(model: object) -> bool:
    """Whether `model` is a `DistributedModelParallel`. This does not import TorchRec."""
    return hasattr(model, "_dmp_wrapped_module")


def torchrecs_wrapper(model: Any) -> nn.Module:
    """Return what a `DistributedModelParallel` has wrapped its dense part in."""
    return model._dmp_wrapped_module

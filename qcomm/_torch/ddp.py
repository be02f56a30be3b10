"""DDP's private state. tests/test_torch_ddp_private.py has a test for each name here."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel


def hook_states(model: DistributedDataParallel) -> list[object]:
    """The states of its communication hooks. A copy lists the original's, but runs none."""
    return [state for _, state in vars(model).get("_comm_hooks", [])]


def hook_name(model: DistributedDataParallel) -> str:
    """Of the communication hook that it runs, if any, or that its first forward will register."""
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in model._module_parameters):
        return "the hook of an optimiser that runs in backward"
    return str(model._get_ddp_logging_data().get("comm_hook", ""))


def delayed_parameters(model: DistributedDataParallel) -> list[Tensor]:
    """Those of `delay_all_reduce_named_params`, which no hook sees."""
    return model._delay_all_reduce_params


def wrapped_parameters(model: DistributedDataParallel) -> tuple[set[Tensor], int]:
    """Those that it found and did not ignore, and how many of them needed a gradient then.

    This waits for a lock that DDP holds while it runs a communication hook.
    """
    return set(model._module_parameters), model._get_ddp_logging_data()["num_parameter_tensors"]


def hooks_autograd_nodes(model: DistributedDataParallel) -> bool:
    """If not, it hooks the parameters themselves, as under `optimize_ddp="python_reducer"`."""
    return not model._use_python_reducer


def tensor_parallel_meshes(model: DistributedDataParallel) -> list[DeviceMesh]:
    """Given `device_mesh=`, it turns DTensors into their local parts, and notes each one's mesh."""
    notes = [getattr(parameter, "_st_info", None) for parameter in model._module_parameters]
    return list(dict.fromkeys(note.device_mesh for note in notes if note is not None))


def has_met_join(model: DistributedDataParallel) -> bool:
    """Whether it was given to a `Join`, under which its hook may run on a rank with no data."""
    return model._join_config.enable


def divides_by_ranks_with_data(model: DistributedDataParallel) -> bool:
    """Whether a `Join` was given `divide_by_initial_world_size=False`. DDP leaves that to hooks."""
    return has_met_join(model) and not model._divide_by_initial_world_size


# The methods that precede the sums of a backward pass, and that stand in for them under `Join`.
BEFORE_FORWARD = DistributedDataParallel, "_pre_forward"
WITHOUT_DATA = DistributedDataParallel, "_match_all_reduce_for_bwd_pass"


def has_buckets(model: DistributedDataParallel) -> bool:
    """Whether its reducer runs."""
    return hasattr(model, "reducer") and hooks_autograd_nodes(model)


def bucket_version(model: DistributedDataParallel) -> object:
    """It changes when a forward pass has laid the buckets out anew."""
    return id(model.reducer), model._has_rebuilt_buckets


def bucket_parameters(model: DistributedDataParallel) -> list[list[Tensor]]:
    """Those of each bucket, in the order of the sums. This briefly allocates all the buckets.

    DDP tells none of a model that has sparse gradients.
    """
    try:
        return [bucket.parameters() for bucket in model.reducer._get_zeros_like_grad_buckets()]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return []


def is_torchrecs(model: object) -> bool:
    """Whether it is a `DistributedModelParallel`. This does not import TorchRec."""
    return hasattr(model, "_dmp_wrapped_module")


def torchrecs_wrapper(model: Any) -> nn.Module:
    """What a `DistributedModelParallel` has wrapped its dense part in."""
    return model._dmp_wrapped_module

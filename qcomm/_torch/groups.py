"""torch's private API for the options of process groups, and for building their backends."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def premultiplier(op: Any) -> float:
    """The factor of a `PREMUL_SUM`, which has no public name in torch 2.11."""
    return float(op.factor if hasattr(op, "factor") else op.__getstate__()[1])


def backend_options(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The live options of a group's gloo or NCCL backend."""
    backend: Any = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend).options  # TORCH_DISTRIBUTED_DEBUG wraps it


def timeout_of(options: Any) -> timedelta:
    return options._timeout


def gloo_backend(parent: Any, store: dist.Store, rank: int, global_ranks: list[int]) -> Any:
    """A new gloo backend, with the network interfaces and timeout of the options `parent`."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = parent._devices, parent._timeout, 1
    options.global_ranks_in_group = global_ranks
    return dist.ProcessGroupGloo(store, rank, len(global_ranks), options)


def nccl_backend(parent: Any, store: dist.Store, rank: int, global_ranks: list[int]) -> Any:
    """A new NCCL backend, with the configuration and timeout of the options `parent`."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config, options._timeout = parent.config, parent._timeout
    options.global_ranks_in_group = global_ranks
    return dist.ProcessGroupNCCL(store, rank, len(global_ranks), options)


def install_backend(
    group: dist.ProcessGroup, name: str, device: torch.device, backend: Any
) -> None:
    """Make a bare `ProcessGroup` run its collectives on `backend`. `name` is "gloo" or the like."""
    kind = dist.Backend.backend_type_map[name]
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)

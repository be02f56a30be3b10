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


def gloo_backend(parent: Any, store: dist.Store, rank: int, ranks: list[int], name: str) -> Any:
    """A new gloo backend, with the network interfaces and timeout of the options `parent`."""
    kind: Any = dist.ProcessGroupGloo
    options = _options(kind._Options(), parent, ranks, name)
    is_gloos = isinstance(parent, kind._Options)
    options._devices = parent._devices if is_gloos else [kind.create_default_device()]
    options._threads = 1
    return kind(store, rank, len(ranks), options)


def nccl_backend(parent: Any, store: dist.Store, rank: int, ranks: list[int], name: str) -> Any:
    """A new NCCL backend, with the configuration and timeout of the options `parent`."""
    kind: Any = dist.ProcessGroupNCCL
    options = _options(kind.Options(), parent, ranks, name)
    if isinstance(parent, kind.Options):
        options.config = parent.config
    return kind(store, rank, len(ranks), options)


def _options(options: Any, parent: Any, global_ranks: list[int], name: str) -> Any:
    """Set what all backends' options have. Under TorchComms, `parent` has nothing more."""
    options._timeout = parent._timeout
    options.global_ranks_in_group, options.group_name = global_ranks, name
    return options


def install_backend(group: Any, kind: str, device: torch.device, backend: Any, name: str) -> None:
    """Make a bare `ProcessGroup` run its collectives on `backend`. `kind` is "gloo" or the like."""
    backend_type = dist.Backend.backend_type_map[kind]
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.type), backend_type, backend)
    group._set_group_name(name)
    group._set_group_desc("qcomm")

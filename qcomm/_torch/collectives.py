"""Synchronous collectives, in half the host time of torch.distributed's functions.

Those check their arguments and build their options in every call, and then call the same methods
of `ProcessGroup`. tests/private_api/test_collectives.py tests each name here.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def all_reduce(values: Tensor, op: Any, group: Any) -> None:
    _wait(group.allreduce([values], _options("AllreduceOptions", op)))


def reduce_scatter(out: Tensor, values: Tensor, op: Any, group: Any) -> None:
    call = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base  # 2.11's
    _wait(call(out, values, _options("ReduceScatterOptions", op)))


def all_gather(out: Tensor, values: Tensor, group: Any) -> None:
    call = getattr(group, "all_gather_single", None) or group._allgather_base  # 2.11's
    _wait(call(out, values, _options("AllgatherOptions")))


def all_to_all(
    out: Tensor, values: Tensor, received: Sequence[int], sent: Sequence[int], group: Any
) -> None:
    """Empty `received` and `sent` mean equal splits."""
    call = getattr(group, "all_to_all_single", None) or group.alltoall_base  # 2.11's
    _wait(call(out, values, received, sent, _options("AllToAllOptions")))


@functools.cache
def _options(kind: str, op: Any = None) -> Any:
    options = getattr(torch._C._distributed_c10d, kind)()
    options.asyncOp = False  # NCCL then runs on the current stream
    if op is not None:
        options.reduceOp = op
    return options


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()

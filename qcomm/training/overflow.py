"""Learn whether a step's gradients overflowed, without making the host wait for a GPU."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def in_any(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return one bool on `device`: whether any gradient holds NaN or Inf."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    real = [torch.view_as_real(each) if each.is_complex() else each for each in dense]
    on_cpu = [each for each in real if each.numel() and each.is_cpu]
    others = [each for each in real if each.numel() and not each.is_cpu]
    # A norm takes few launches for many tensors, but on the CPU several times as long.
    extremes = [extreme for each in on_cpu for extreme in each.aminmax()]
    found = torch.full((), not all(map(math.isfinite, extremes)), device=device)
    if others:
        found |= ~torch.nn.utils.get_total_norm(others, math.inf).isfinite().to(device)
    return found


def peak(gradient: Tensor) -> Tensor:
    """Return the largest magnitude, which is NaN or Inf if any value is. A GPU takes one launch."""
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient)
    if not gradient.numel():
        return gradient.new_zeros(())
    if gradient.is_cpu:  # where a norm takes several times as long
        return torch.stack(gradient.aminmax()).abs().amax()
    return torch.linalg.vector_norm(gradient, math.inf)


def levels_of(meshes: Iterable[DeviceMesh]) -> list[dist.ProcessGroup]:
    """Return a group for each set of several ranks that is a dimension of any of the meshes."""
    levels = [level for mesh in meshes for level in mesh.get_all_groups() if level.size() > 1]
    return list({tuple(dist.get_process_group_ranks(level)): level for level in levels}.values())


def on_any_rank(found: Tensor, levels: Sequence[dist.ProcessGroup]) -> Tensor:
    """Whether any rank `found` one. Tensor-parallel ranks count, to keep their replicas alike."""
    if not levels:
        return found
    found = found.to(torch.int32)
    for level in levels:
        dist.all_reduce(found, dist.ReduceOp.MAX, level)
    return found.bool()

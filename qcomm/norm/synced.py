"""Batch norm in training over the ranks of a process group: one collective in each direction."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm.norm import functional, native, ops, views
from qcomm.ref import norm as ref


def is_needed(module: Any) -> bool:
    """Whether `module` is training, and its `process_group` has several ranks."""
    started = module.training and dist.is_available() and dist.is_initialized()
    return started and dist.get_world_size(module.process_group) > 1


def goes_to_torch(input: Tensor, group: Any) -> bool:
    """Whether torch's `SyncBatchNorm` should take this CUDA input.

    If so, this refuses a single value per channel over all ranks, which torch would accept. Every
    rank must get the same answer. An empty batch counts as contiguous in any layout, so its layout
    is read from its strides.
    """
    view = views.of_channels(input, None)
    if native.takes_nhwc(view._replace(channels_last=True)) and not input.numel():
        view = view._replace(channels_last=input.stride(1) == 1 and view.channels > 1)
    if not native.is_wanted_for_batch_norm(input, view):
        return False
    count = torch.full((1,), view.set_size, device=input.device)
    dist.all_reduce(count, group=group)
    _check_count(count, input)
    return True


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
    group: Any,
) -> Tensor:
    """Normalize by the statistics of all ranks' values. A rank may hold any number, or none."""
    functional.check_batch_options(running_mean, running_var, True, momentum, eps)
    view = views.of_channels(
        input, None, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    x = input.detach()
    moments = ops.batch_norm_moments(x).double()
    ours = torch.cat((moments, torch.full_like(moments[:1], view.set_size)))
    gathered = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, ours, group=group)
    mean, variance, count = _merge_op(torch.stack(gathered), x)
    out = _Normalize.apply(input, weight, bias, eps, mean, variance, count, group)
    if running_mean is not None and running_var is not None:
        ref.track(running_mean, running_var, mean, variance, count, momentum)
    return out


def _merge(is_real: bool, gathered: Tensor, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, variance and count by channel, from [ranks, 4, channels] of statistics and counts."""
    rounded, remainders, variances, counts = gathered.unbind(1)
    count, means = counts.sum(0), rounded + remainders
    if is_real:
        _check_count(count, input)
    fractions = counts / count.clamp_min(1)
    mean = (fractions * means).sum(0)
    return mean, (fractions * (variances + (means - mean).square())).sum(0), count


def _check_count(count: Tensor, input: Tensor) -> None:
    """Refuse a single value per channel over all ranks.

    Reading `count` waits for the device, so only a rank that has at most one value reads it.
    """
    if input.shape[1] and input.numel() <= input.shape[1]:
        views.check_enough_values(int(count[0]), input, " and only 1 on all ranks together")


_merge_op = ops.register(
    "batch_norm_merge(Tensor gathered, Tensor input) -> (Tensor, Tensor, Tensor)", _merge
)


class _Normalize(torch.autograd.Function):
    """Apply statistics that all ranks share, with a gradient that accounts for them."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        group: Any,
    ) -> Tensor:
        out, statistics = ops.batch_norm(input, weight, bias, eps, mean, variance)
        ctx.save_for_backward(input, weight, statistics, count)
        ctx.eps, ctx.group = eps, group
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "SyncBatchNorm has no second derivative across ranks; drop create_graph=True, "
                "or use an unsynced norm"
            )
        input, weight, statistics, count = ctx.saved_tensors
        for_input, for_weight, for_bias, *_ = ctx.needs_input_grad
        shared = (grad, input, weight, statistics)
        unused = torch.zeros_like(statistics[:2])
        _, grad_weight, grad_bias = ops.batch_norm_backward(*shared, (False, True), ctx.eps, unused)
        sums = torch.stack((grad_weight, grad_bias))
        dist.all_reduce(sums, group=ctx.group)  # always, since another rank may need the sums
        grad_input = None
        if for_input:
            grad_input = ops.batch_norm_backward(*shared, (True, False), ctx.eps, sums / count)[0]
        # As in torch, the parameters' gradients are this rank's own sums, for DDP to average.
        parameters = (grad_weight if for_weight else None, grad_bias if for_bias else None)
        return grad_input, *parameters, None, None, None, None, None

"""What is timed: each collective, and a DDP step, in fp32, in torch's FP16 and in our formats."""

import functools
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.collectives.link import all_gather_single

FP32, FP16 = "torch fp32", "torch fp16"
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# name: (torch's function, ours, whether output and input are whole or one rank's share)
COLLECTIVES = {
    "all_reduce": (lambda _, x: dist.all_reduce(x), None, (True, True)),
    "reduce_scatter": (_reduce_scatter, qcomm.reduce_scatter_tensor, (False, True)),
    "all_gather": (all_gather_single, qcomm.all_gather_into_tensor, (True, False)),
    "all_to_all": (dist.all_to_all_single, qcomm.all_to_all_single, (True, True)),
}
WORKLOADS = [*COLLECTIVES, "ddp_step"]


def encoded_bytes(workload, numel, format):
    """What each rank must send, in the best case."""
    world = dist.get_world_size()
    passes = 2 if workload in ("all_reduce", "ddp_step") else 1
    return passes * (world - 1) * qcomm.encoded_size(numel // world, format)


def calls(workload, numel, formats, device):
    """{rival: call} for a whole tensor, or a model, of `numel` fp32 values."""
    if workload == "ddp_step":
        return {name: training(numel, name, device)[0] for name in (FP32, FP16, *formats)}
    theirs, ours, wholes = COLLECTIVES[workload]
    share = numel // dist.get_world_size()
    out, x = (torch.randn(share * dist.get_world_size() ** w, device=device) for w in wholes)
    if ours is None:
        out, ours = x, lambda _, x, format: qcomm.all_reduce(x, dist.ReduceOp.AVG, format=format)

    def in_fp16():
        """What torch's FP16 hook does: narrow, communicate, widen."""
        narrow = x.half()
        result = narrow if out is x else torch.empty_like(out, dtype=torch.float16)
        theirs(result, narrow)
        out.copy_(result)

    rivals = {FP32: functools.partial(theirs, out, x), FP16: in_fp16}
    rivals |= {name: functools.partial(ours, out, x, format=name) for name in formats}
    # Summing again and again would overflow, so an all-reduce starts from fresh values.
    fresh = x.clone() if out is x else None
    return rivals if fresh is None else {**rivals, "reset": lambda: x.copy_(fresh)}


def training(numel, rival, device, layers=4, batch=16, **options):
    """One SGD step of an MLP, past DDP's rebuilding of its buckets; and the hook's state."""
    width = math.isqrt(numel // layers)
    blocks = [(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(layers)]
    module = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    model, state = DistributedDataParallel(module, gradient_as_bucket_view=True), None
    if rival == FP16:
        model.register_comm_hook(None, fp16_compress_hook)
    elif rival != FP32:
        state = qcomm.compress_ddp(model, rival, **options)
    optimizer, x = (
        torch.optim.SGD(model.parameters(), 1e-3),
        torch.randn(batch, width, device=device),
    )

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimizer.step()

    step()
    return step, state

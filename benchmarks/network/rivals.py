"""What is timed: each collective, and a DDP step, in fp32, in 16 bits and in our formats."""

import functools
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.cli.bench.collectives import COLLECTIVES

FP32, FP16, BF16 = TORCH = "torch fp32", "torch fp16", "torch bf16"
SILENT = "no communication"
HOOKS = {
    FP16: default_hooks.fp16_compress_hook,
    # DDP refuses this hook by its name unless NCCL is there, but gloo sums bf16 too.
    BF16: lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket),
    SILENT: debugging_hooks.noop_hook,
}

WORKLOADS = [*COLLECTIVES, "ddp_step"]


def encoded_bytes(workload, numel, format, node_size):
    """What each node must send, in the best case."""
    nodes = dist.get_world_size() // node_size
    copies = {"all_reduce": 2, "all_to_all": node_size}.get(workload, 1)
    return copies * (nodes - 1) * qcomm.encoded_size(numel // nodes, format)


def calls(workload, numel, formats, device):
    """{rival: call} for a whole tensor, or a model, of `numel` fp32 values; and their reset."""
    if workload == "ddp_step":
        return {name: training(numel, name, device)[0] for name in (*TORCH, *formats)}, lambda: None
    collective, ranks = COLLECTIVES[workload], dist.get_world_size()
    theirs, ours = collective.theirs, collective.ours
    out, x = (torch.randn(n, device=device) for n in collective.lengths(numel // ranks, ranks))
    fresh = x
    if collective.in_place:
        x = out

    def narrowed(dtype):
        """What torch's 16-bit hooks do: narrow, communicate, widen."""
        narrow = x.to(dtype)
        result = narrow if out is x else torch.empty_like(out, dtype=dtype)
        theirs(result, narrow)
        out.copy_(result)

    rivals = {
        FP32: functools.partial(theirs, out, x),
        FP16: functools.partial(narrowed, torch.float16),
        BF16: functools.partial(narrowed, torch.bfloat16),
    }
    rivals |= {name: functools.partial(ours, out, x, format=name) for name in formats}
    # Summing again and again would overflow, so an all-reduce starts from fresh values.
    return rivals, (lambda: x.copy_(fresh)) if collective.in_place else lambda: None


def mlp(numel, device, layers=4):
    """A model of about `numel` parameters, whose step is nearly all communication; and a batch."""
    width = math.isqrt(numel // layers)
    blocks = [nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(layers)]
    return nn.Sequential(*blocks).to(device), torch.randn(16, width, device=device)


def training(numel, rival, device, **options):
    """One SGD step of the MLP under DDP, and the hook's state."""
    return ddp_step(*mlp(numel, device), rival, torch.optim.SGD, **options)


def ddp_step(module, x, rival, optimizer_type, **options):
    """One step, past DDP's rebuilding of its buckets; and the hook's state."""
    model, state = DistributedDataParallel(module, gradient_as_bucket_view=True), None
    if rival in HOOKS:
        model.register_comm_hook(None, HOOKS[rival])
    elif rival != FP32:
        state = qcomm.compress_ddp(model, rival, **options)
    optimizer = optimizer_type(model.parameters(), 1e-3)

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimizer.step()

    step()
    step()
    return step, state

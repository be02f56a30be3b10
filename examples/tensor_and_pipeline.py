"""Two pipeline stages, each tensor-parallel: profile a few steps, and train in a region.

torchrun --nproc-per-node 4 examples/tensor_and_pipeline.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qcomm

WIDTH, ROWS, MICROBATCHES = 64, 512, 2

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "tp"))
index = mesh["pp"].get_local_rank()

torch.manual_seed(index)
block = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))
parallelize_module(block.to(device), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
stage = PipelineStage(block, index, 2, device, group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.Adam(block.parameters(), 5e-3)
batches, losses = torch.Generator(device).manual_seed(0), []


def step():
    x = torch.randn(ROWS, WIDTH, generator=batches, device=device)
    optimizer.zero_grad()
    if index == 0:
        schedule.step(x)
    else:
        schedule.step(target=x, losses=(ours := []))
        losses.append(sum(ours).item() / MICROBATCHES)
    optimizer.step()


step()
with qcomm.profile():
    step()

# This rounds the block's activations and gradients. What the pipeline sends stays exact.
with qcomm.compress("rot8", mesh["tp"], layers=[block]):
    for _ in range(40):
        step()
    with qcomm.profile():
        step()

if dist.get_rank() == dist.get_world_size() - 1:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
dist.destroy_process_group()

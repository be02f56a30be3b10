"""A trainer sends its weights to rollout workers after each step, bit for bit, as their change.

torchrun --nproc-per-node 2 examples/weight_sync.py

Rank 0 trains in fp32 at a rate that is usual in reinforcement learning. The other ranks hold the
model in bf16, where such a step changes few of the weights.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import qcomm

STEPS, RATE, TRAINER = 12, 1e-6, 0

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
is_trainer = dist.get_rank() == TRAINER

torch.manual_seed(dist.get_rank())  # the workers start with other weights
model = nn.Sequential(nn.Linear(768, 1024), nn.GELU(), nn.Linear(1024, 768))
model.to(device, torch.float32 if is_trainer else torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), RATE) if is_trainer else None
sync = qcomm.WeightSync()

for step in range(STEPS):
    weights = model.state_dict()
    if is_trainer:
        x, target = torch.randn(2, 32, 768, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
        weights = {name: weight.bfloat16() for name, weight in weights.items()}

    before = sync.bytes_sent, sync.bytes_saved
    sync.broadcast(weights, src=TRAINER)  # a worker's model now has the trainer's bits
    if is_trainer:
        sent, saved = sync.bytes_sent - before[0], sync.bytes_saved - before[1]
        print(f"step {step}: {sent:,} bytes, {(sent + saved) / sent:.1f} times fewer than bf16")

dist.destroy_process_group()

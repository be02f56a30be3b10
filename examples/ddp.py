"""DDP with 4-bit gradients after a warm-up in 8 bits, and a checkpoint of the state.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import io
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qcomm

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
torch.manual_seed(dist.get_rank())

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
model = DistributedDataParallel(model)
state = qcomm.compress_ddp(model, {0: "rot8", 20: "rot4"}, overrides={"*.bias": "bf16"})
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

losses = []
for _ in range(100):
    x = torch.randn(64, 64, device=device)
    loss = nn.functional.mse_loss(model(x), x[:, :4].sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# Each rank has a state of its own. All gather them, for rank 0 to save with the model.
gathered = state.gather_state_dict()

if dist.get_rank() == 0:
    torch.save({"model": model.module.state_dict(), "qcomm": gathered}, io.BytesIO())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"sent {state.bytes_sent:,} bytes and saved {state.bytes_saved:,} against bf16")
dist.destroy_process_group()

"""FSDP2 in mixed precision, with gradients sent in 6.25 bits and parameters in 8.25.

torchrun --nproc-per-node 2 examples/fsdp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qcomm

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
dist.init_process_group("nccl" if on_gpu else "gloo")
mesh = init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True) for _ in range(2)]
model = nn.Sequential(*layers, nn.Linear(64, 4))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in [*layers, model]:
    fully_shard(module, mesh=mesh, mp_policy=policy)

# Gradients travel in 6 bits. Weights stay exact, and only their changes travel.
state = qcomm.compress_fsdp(model, "rot6")
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

torch.manual_seed(dist.get_rank())
losses = []
for _ in range(30):
    tokens = torch.randn(8, 8, 64, device=mesh.device_type)
    loss = nn.functional.mse_loss(model(tokens).float(), tokens[..., :4])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"sent {state.bytes_sent:,} bytes and saved {state.bytes_saved:,} against bf16")
dist.destroy_process_group()

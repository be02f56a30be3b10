"""One expert on each rank. Tokens travel to their experts and back in 8 bits, gradients too.

torchrun --nproc-per-node 2 examples/mixture_of_experts.py
"""

import functools
import os

import torch
import torch.distributed as dist
from torch import nn

import qcomm

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
world = dist.get_world_size()
exchange = functools.partial(qcomm.all_to_all, format="fp8", backward_format="fp8_bwd")


def through_experts(tokens, choices, expert):
    """Give each token to the expert on the rank that `choices` names."""
    order = choices.argsort()
    sent = choices.bincount(minlength=world)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    sent, received = sent.tolist(), received.tolist()  # uneven, and any may be zero
    outputs = expert(exchange(tokens[order], received, sent))
    return exchange(outputs, sent, received)[order.argsort()]


torch.manual_seed(dist.get_rank())
expert = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).to(device)
optimizer = torch.optim.Adam(expert.parameters(), 1e-2)

losses = []
for _ in range(100):
    tokens = torch.randn(64, 32, device=device)
    choices = tokens[:, :world].argmax(dim=1)
    target = tokens * (1 - 2 * (choices[:, None] % 2))  # each expert has its own job to learn
    loss = nn.functional.mse_loss(through_experts(tokens, choices, expert), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
dist.destroy_process_group()

"""Training in the manner of DiLoCo: ranks step alone, and now and then average in 3.25 bits.

torchrun --nproc-per-node 2 examples/diloco.py

What they average is how far each one's weights have moved. Averaging the weights themselves would
round them by more than that, and so lose the update; the last lines show both errors.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import qcomm

ROUNDS, INNER_STEPS, FORMAT = 12, 20, "rot3"

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)

torch.manual_seed(0)  # so that all ranks start with the same weights
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
weights = list(model.parameters())
shared = [weight.detach().clone() for weight in weights]  # as of the last average
inner = torch.optim.AdamW(weights, 1e-3)
outer = torch.optim.SGD(shared, 0.7, momentum=0.5, nesterov=True)
feedback = qcomm.ErrorFeedback()  # save its state_dict() with the optimizers'

torch.manual_seed(1 + dist.get_rank())
losses = []
for _ in range(ROUNDS):
    for _ in range(INNER_STEPS):
        x = torch.randn(64, 64, device=device)
        loss = nn.functional.mse_loss(model(x), x[:, :4].sum(dim=1, keepdim=True))
        inner.zero_grad()
        loss.backward()
        inner.step()
        losses.append(loss.item())

    with torch.no_grad():
        moves = [old - new for old, new in zip(shared, weights, strict=True)]
        own_move = parameters_to_vector(moves)  # a copy, only for the comparison below
        qcomm.all_reduce(moves, dist.ReduceOp.AVG, format=FORMAT, error_feedback=feedback)
        for old, move in zip(shared, moves, strict=True):
            old.grad = move
        outer.step()
        for old, new in zip(shared, weights, strict=True):
            new.copy_(old)

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"sent {feedback.bytes_sent:,} bytes and saved {feedback.bytes_saved:,} against bf16")
    for name, values in (("move", own_move), ("weights", parameters_to_vector(shared))):
        error = qcomm.measure_error(values, FORMAT).relative_l2_error * values.norm()
        print(f"rounding the {name} errs by {error / own_move.norm():.0%} of the last move")
dist.destroy_process_group()

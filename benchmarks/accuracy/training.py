"""One run of the study, as each of its ranks sees it."""

import copy
import math
import statistics
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.accuracy import recipes
from benchmarks.accuracy.workloads import Workload

CURVE_POINTS = 10


class Outcome(NamedTuple):
    loss: float  # on the validation set, with the final weights in an uncompressed model
    curve: list[float]  # the mean training loss in each tenth of the run
    bytes: float  # as a share of fp32's
    snr_db: float  # of the gradient that the optimiser gets; the median over sampled steps
    zeros_lost: float  # the share of the gradient that should be exactly zero and is not
    initial_loss: float | None  # before the first step; only the baseline spends time on it


def train(workload: Workload, recipe: str, seed: int) -> Outcome:
    """The seed fixes the initial weights and every batch, whatever the recipe."""
    torch.manual_seed(seed)
    module = workload.model().train()
    twin = copy.deepcopy(module)  # never compressed or sharded
    initial_loss = round(validation_loss(workload, twin), 7) if recipe == recipes.PLAIN else None
    model, share_of_bytes = recipes.apply(recipe, module)
    generator = torch.Generator().manual_seed(seed * 65537 + dist.get_rank())
    optimizer, steps = workload.optimizer(model), workload.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps + 1), (steps - step) / (0.9 * steps))
    )
    stride = steps // workload.snr_samples
    losses, errors = torch.zeros(steps), []
    for step in range(steps):
        batch = workload.batch(generator)
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        if step % stride == stride // 2:
            errors.append(_gradient_error(module, twin, batch))
        optimizer.step()
        schedule.step()
        losses[step] = loss.detach()

    _copy_weights(module, twin)
    curve = _mean_over_ranks(losses).view(CURVE_POINTS, -1).mean(1)
    snr_db, zeros_lost = map(statistics.median, zip(*errors, strict=True))
    return Outcome(
        round(validation_loss(workload, twin), 7),
        [round(point, 5) for point in curve.tolist()],
        round(share_of_bytes(), 4),
        round(snr_db, 1),
        round(zeros_lost, 4),
        initial_loss,
    )


@torch.no_grad()
def validation_loss(workload: Workload, model: nn.Module) -> float:
    ours = workload.validation.tensor_split(dist.get_world_size())[dist.get_rank()]
    model.eval()
    total = sum(model(part).double() * len(part) for part in ours.tensor_split(4))
    model.train()
    dist.all_reduce(total)
    return float(total) / len(workload.validation)


def _gradient_error(module: nn.Module, twin: nn.Module, batch: Tensor) -> tuple[float, float]:
    """Compare with the exact average at the same weights, so that every rounding counts."""
    _copy_weights(module, twin)
    gradients = torch.autograd.grad(twin(batch), list(twin.parameters()))
    signal = noise = lost = count = 0.0
    for parameter, local in zip(module.parameters(), gradients, strict=True):
        exact, arrived = _mean_over_ranks(local.contiguous()), _whole(parameter.grad)
        signal += float(exact.square().sum())
        noise += float((arrived - exact).square_().sum())
        lost += int(((exact == 0) & (arrived != 0)).count_nonzero())
        count += exact.numel()
    return 10 * math.log10(signal / noise) if noise else math.inf, lost / count


def _copy_weights(module: nn.Module, twin: nn.Module) -> None:
    twin.load_state_dict({name: _whole(value) for name, value in module.state_dict().items()})


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _mean_over_ranks(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())

"""One run of the study, as each of its ranks sees it."""

import copy
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.accuracy import recipes
from benchmarks.accuracy.workloads import Workload


class Outcome(NamedTuple):
    training: float  # the mean loss of the last fifth of the steps
    validation: float  # with the final weights, in an uncompressed model
    bits: float  # for each value sent, over the whole run, with padding and exponents
    initial: float | None  # validation loss before the first step; only the baseline takes it


def train(workload: Workload, recipe: str, seed: int) -> Outcome:
    """The seed fixes the initial weights and every batch, whatever the recipe."""
    torch.manual_seed(seed)
    module = workload.model().train()
    twin = copy.deepcopy(module)  # never compressed or sharded
    initial = validation_loss(workload, twin) if recipe == recipes.PLAIN else None
    job, steps = recipes.apply(recipe, module, workload.optimizer), workload.steps
    generator = torch.Generator().manual_seed(seed * 65537 + dist.get_rank())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        job.optimizer,
        lambda step: min((step + 1) / (0.1 * steps + 1), (steps - step) / (0.9 * steps)),
    )
    losses = torch.zeros(steps, dtype=torch.float64)
    for step in range(steps):
        job.optimizer.zero_grad()
        for microbatch in workload.batch(generator).chunk(workload.microbatches):
            loss = job.model(microbatch) / workload.microbatches
            loss.backward()
            losses[step] += loss.detach()
        job.optimizer.step()
        schedule.step()

    twin.load_state_dict({name: _whole(value) for name, value in module.state_dict().items()})
    training = _mean_over_ranks(losses[-steps // 5 :].mean())
    bits = _mean_over_ranks(torch.tensor(job.bits()))
    return Outcome(training, validation_loss(workload, twin), round(bits, 3), initial)


@torch.no_grad()
def validation_loss(workload: Workload, model: nn.Module) -> float:
    ours = workload.validation.chunk(dist.get_world_size())[dist.get_rank()]
    losses = [model.eval()(part).double() for part in ours.split(workload.batch_size)]
    return _mean_over_ranks(torch.stack(losses).mean())


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _mean_over_ranks(number: Tensor) -> float:
    dist.all_reduce(number)
    return round(float(number) / dist.get_world_size(), 7)

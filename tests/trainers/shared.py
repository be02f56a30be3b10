"""One small job for every framework."""

import os

import torch
from torch import nn

from tests.integrations.models import mlp, normal

WIDTH, STEPS = 64, 4
# Feedback and a start that is not step 0 show whether residuals and the step are resumed.
OPTIONS = {"error_feedback": True, "start_step": 1}


def as_torchrun_would(rank, world):
    """The frameworks take the process group that is there, if they find these."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "GROUP_RANK": 0}
    variables |= {"TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in variables.items()})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2, WIDTH)

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def rows(count):
    return [{"x": x} for x in normal((count, WIDTH), 0)]


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole])


def assert_trains_like(ours, twin):
    """rot4 has 18 dB after both roundings, or 12% of an update. Feedback only lessens that."""
    moved = (twin - weights(Model())).norm()
    assert 0 < (ours - twin).norm() < 0.15 * moved

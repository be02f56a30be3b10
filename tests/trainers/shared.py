"""One small job for every framework."""

import os

import pytest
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


def assert_logged(folder, prefix, steps, sent, saved):
    """Read TensorBoard's files of a run whose steps all send alike, and that logged twice."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (path,) = folder.rglob("events.out.*")
    events = EventAccumulator(str(path)).Reload()

    def values(name):
        scalars = events.Scalars(f"{prefix}qcomm/{name}")
        assert [each.step for each in scalars] == steps
        return [each.value for each in scalars]

    assert values("bytes_sent") == [sent / 2, sent]
    assert values("times_fewer_bytes") == pytest.approx([(sent + saved) / sent] * 2)
    first, second = values("communication_seconds")
    assert 0 < first < second
    assert all(0 < each < 1 for each in values("communication_share"))

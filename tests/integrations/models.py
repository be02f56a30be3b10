"""Small models whose gradients the tests can predict."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


class Given(nn.Module):
    """A parameter whose gradient is the input."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


class Several(nn.Module):
    """Takes {index: gradient}, and uses those parameters in that order."""

    def __init__(self, count, *shape):
        super().__init__()
        self.parts = nn.ModuleList(Given(*shape) for _ in range(count))

    def forward(self, gradients):
        return sum(self.parts[index](gradient) for index, gradient in gradients.items())


def mlp(layers=6, width=33):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def batch(rank, step, width=33):
    return torch.randn(8, width, generator=torch.Generator().manual_seed(100 * step + rank))


def fsdp_mesh(*shape):
    """Of [shards], or for HSDP of [replicas, shards]."""
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def flat_gradients(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    gradients = [g.full_tensor() if hasattr(g, "full_tensor") else g.to_dense() for g in gradients]
    return torch.cat([gradient.flatten() for gradient in gradients])


# A group's INT8 error is at most 1/510 of its range, so as a root mean square 1/(255 * sqrt(12)).
# Its range is at most 8 times its own root mean square. Gradients that cancel between ranks make
# the first rounding up to sqrt(3) times larger, next to the second: (sqrt(3 + 1) * 8) / 883.
INT8_ERROR = 0.018


def still_owed(state_dict, world):
    """What a rank's residuals will still add to the sum over all ranks, by parameter, flat."""
    layout, rank, owed = state_dict["layout"], state_dict["rank"], {}
    for entry in state_dict["residuals"]:
        first, seconds = entry["first"].double(), entry["second"].double()
        total = first
        if share := entry.get("share"):
            total = first.new_zeros(share["height"], sum(entry["widths"].values()))
            for start, stop in share["columns"]:
                total[share["rows"], start:stop] = first[:, : stop - start]
                first = first[:, stop - start :]
        # HSDP's second collective has just this rank's shard, already divided by the shards.
        of_replicas = (state_dict["kind"], entry.get("collective")) == ("FSDP2", "all_reduce")
        shards = layout[-1] if of_replicas else 1
        for start, stop in entry["owned"]:
            total[0, start:stop] += world / shards * seconds[: stop - start]
            seconds = seconds[stop - start :]
        if of_replicas:
            total = torch.cat([total * shards * (row == rank % shards) for row in range(shards)])
        pieces = total.split(list(entry["widths"].values()), dim=1)
        for name, piece in zip(entry["widths"], pieces, strict=True):
            owed[name] = owed.get(name, 0) + piece.flatten()
    return owed

"""Small models whose gradients the tests can predict."""

import functools
from zlib import crc32

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qcomm
from tests.ranks import device


class Given(nn.Module):
    """A parameter whose gradient is the input."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, device=device()))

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
    ).to(device())


def normal(shape, seed):
    """The same values on any device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device())


def batch(rank, step, width=33):
    return normal((8, width), 100 * step + rank)


@functools.cache
def fsdp_mesh(*shape):
    """Of [shards], or for HSDP of [replicas, shards]."""
    return init_device_mesh(
        device().type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]
    )


def flat_gradients(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    gradients = [g.full_tensor() if hasattr(g, "full_tensor") else g.to_dense() for g in gradients]
    return torch.cat([gradient.flatten() for gradient in gradients])


# A group's INT8 error is at most 1/510 of its range, so as a root mean square 1/(255 * sqrt(12)).
# Its range is at most 8 times its own root mean square. Gradients that cancel between ranks make
# the first rounding up to sqrt(3) times larger, next to the second: (sqrt(3 + 1) * 8) / 883.
INT8_ERROR = 0.018


def own_record(state_dict):
    """Of a `state_dict()`, which holds one rank's."""
    ((record,),) = filter(None, state_dict["ranks"].values())
    return record


def still_owed(state_dict):
    """What a rank's residuals will still add to the averaged gradient, by parameter, in float64."""
    record, owed = own_record(state_dict), {}
    for name, where in record["parameters"].items():
        shape, dim, count = list(where["local_shape"]), where["dim"], where["shards"]
        if count > 1:
            shape[dim] = -(-shape[dim] // count)
        shards = torch.zeros(count, *shape, dtype=torch.float64)
        for piece in record["residuals"].get(name, []):
            rows = piece["rows"] if piece["stage"] == "scatter" else [where["shard"]]
            columns = slice(piece["start"], piece["start"] + piece["values"].shape[1])
            shards.view(count, -1)[rows, columns] += piece["values"]
        whole = torch.cat(list(shards), dim) if count > 1 else shards[0]
        owed[name] = whole[tuple(map(slice, where["local_shape"]))]
    return owed


class Table(nn.Module):
    """Parameters by name. It takes {name: gradient}, and uses those in that order."""

    def __init__(self, shapes, dtype=torch.float32):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(
                name, nn.Parameter(torch.zeros(shape, dtype=dtype, device=device()))
            )

    def forward(self, gradients):
        return sum((getattr(self, name) * each).sum() for name, each in gradients.items())


def wrap(module, kind, bucket_cap_mb=25, **options):
    """Under "ddp", "fsdp" or "hsdp", which has two replicas."""
    world, module = dist.get_world_size(), module.to(device())
    if kind == "ddp":
        return DistributedDataParallel(module, bucket_cap_mb=bucket_cap_mb, **options)
    mesh = fsdp_mesh(world) if kind == "fsdp" else fsdp_mesh(2, world // 2)
    return fully_shard(module, mesh=mesh, **options)


def compress(model, format, **options):
    is_ddp = isinstance(model, DistributedDataParallel)
    return (qcomm.compress_ddp if is_ddp else qcomm.compress_fsdp)(model, format, **options)


def whole(tensor):
    tensor = tensor.to(device())  # FSDP may have offloaded it
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense().clone()


def gradients_of(model):
    """Of the whole model, by name. This is a collective under FSDP."""
    return {
        name.removeprefix("module."): whole(parameter.grad)
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def arriving(model, given, scale=lambda loss: loss):
    """What a `Table` gets for the gradients that this rank is `given`."""
    model.zero_grad()
    scale(model(given)).backward()
    return gradients_of(model)


def drawn(shapes, rank, step=0):
    """Gradients for a `Table`. Each depends on its name, and not on the others."""
    return {
        name: normal(shape, crc32(f"{name} {rank} {step}".encode()))
        for name, shape in shapes.items()
    }


def summable(*arguments):
    """`drawn`, in multiples of 3 / 2**16. Their mean on up to 4 ranks is exact in any order."""
    return {name: (x * 2**16 / 3).round() * 3 / 2**16 for name, x in drawn(*arguments).items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

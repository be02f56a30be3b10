"""A small job in each layout. Each gives a step, and the arguments of its region.

A step returns what the optimiser would see on this rank, or the weights where it takes one.
"""

import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.integrations.models import fsdp_mesh, mlp, normal

WIDTH = 256


def _flat(tensors):
    local = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
    return torch.cat([each.detach().flatten() for each in local])


def _step(model, x, parameters=None):
    def step():
        model.zero_grad()
        model(x).square().mean().backward()
        return _flat(p.grad for p in parameters or model.parameters())

    return step


def _batch(rank):
    return normal((8, WIDTH), rank)


def ddp(rank, world):
    model = DistributedDataParallel(mlp(4, WIDTH), bucket_cap_mb=0.4)
    return _step(model, _batch(rank)), {}


def zero(rank, world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(mlp(4, WIDTH))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0)
    start, backward = _flat(model.parameters()), _step(model, _batch(rank))

    def step():
        nn.utils.vector_to_parameters(start.clone(), model.parameters())
        backward()
        optimizer.step()
        return _flat(model.parameters()) - start

    return step, {}


def fsdp1(rank, world, **region):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    warnings.simplefilter("ignore", FutureWarning)
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(mlp(4, WIDTH), auto_wrap_policy=policy, device_id=torch.device("cpu"))
    return _step(model, _batch(rank)), region and {"group": dist.group.WORLD, **region}


def fsdp2(rank, world, replicas=1, **region):
    from torch.distributed.fsdp import fully_shard

    model = mlp(4, WIDTH)
    mesh = fsdp_mesh(world) if replicas == 1 else fsdp_mesh(replicas, world // replicas)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return _step(model, _batch(rank)), region and {"group": mesh, **region}


def tensor_parallel(rank, world, sequence=False, compiled=False):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (world,))
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))
    outside = Shard(0) if sequence else None
    plan = {"0": ColwiseParallel(input_layouts=outside), "2": RowwiseParallel(output_layouts=outside)}
    parallelize_module(model, mesh, plan)
    x = normal((128, WIDTH), rank * sequence).requires_grad_()
    model = torch.compile(model, fullgraph=True) if compiled else model

    def step():
        x.grad = None
        return _step(model, x, [x, *model.parameters()])()

    return step, {"group": mesh, "also": ("all_gather",) * sequence}


def pipeline(rank, world, schedule):
    from torch.distributed import pipelining

    module, x = mlp(world, WIDTH)[rank], normal((4 * 128, WIDTH), 0)
    stage = pipelining.PipelineStage(module, rank, world, torch.device("cpu"))
    run = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss).step

    def step():
        module.zero_grad()
        run(x) if rank == 0 else run(target=x) if rank == world - 1 else run()
        return _flat(p.grad for p in module.parameters())

    return step, {"group": dist.group.WORLD, "also": ("send",)}


class Recommender(nn.Module):
    def __init__(self):
        import torchrec

        super().__init__()
        table = torchrec.EmbeddingBagConfig(
            name="a", feature_names=["a"], num_embeddings=48, embedding_dim=WIDTH
        )
        self.tables = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
        self.dense = mlp(1, WIDTH)

    def forward(self, ids):
        return self.dense(self.tables(ids).values())


def recommender(rank, world, **options):
    """Row-wise sharded, with its batch and this rank's rows of the table."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    warnings.simplefilter("ignore", FutureWarning)
    module = Recommender()
    _apply_optimizer_in_backward(torch.optim.SGD, module.tables.parameters(), {"lr": 1000.0})
    plan = sharding_plan.construct_module_sharding_plan(
        module.tables, {"a": sharding_plan.row_wise()}, local_size=world, device_type="cpu"
    )
    plan = ShardingPlan({"tables": plan})
    model = DistributedModelParallel(module, plan=plan, device=torch.device("cpu"), **options)
    ids = torch.randint(48, (256,), generator=torch.Generator().manual_seed(rank))
    batch = torchrec.KeyedJaggedTensor(["a"], ids, lengths=torch.full((128,), 2))
    rows = model.state_dict()["tables.embedding_bags.a.weight"].local_shards()[0].tensor
    return model, batch, rows.copy_(normal(rows.shape, rank))


def row_wise(rank, world):
    model, batch, rows = recommender(rank, world)
    start, backward = rows.clone(), _step(model, batch, list(model.module.dense.parameters()))

    def step():
        rows.copy_(start)
        return _flat([backward(), rows - start])

    return step, {"group": dist.group.WORLD, "also": ("all_gather",)}


JOBS = {
    "ddp": ddp,
    "zero": zero,
    "fsdp1": fsdp1,
    "fsdp1-weights": functools.partial(fsdp1, also=("all_gather",)),
    "fsdp2": fsdp2,
    "fsdp2-weights": functools.partial(fsdp2, also=("all_gather",)),
    "hsdp": functools.partial(fsdp2, replicas=2),
    "tensor": tensor_parallel,
    "tensor-compiled": functools.partial(tensor_parallel, compiled=True),
    "sequence": functools.partial(tensor_parallel, sequence=True),
    "sequence-compiled": functools.partial(tensor_parallel, sequence=True, compiled=True),
    "gpipe": functools.partial(pipeline, schedule="ScheduleGPipe"),
    "1f1b": functools.partial(pipeline, schedule="Schedule1F1B"),
    "row-wise": row_wise,
}

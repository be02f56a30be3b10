"""A stack of linear layers in each parallel layout, on the CPU and over all ranks."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, parallel
from torch.nn.parallel import DistributedDataParallel

_CPU = torch.device("cpu")
_LAYERS = _MICROBATCHES = 4
_TABLE_ROWS = 48


class Size(NamedTuple):
    width: int
    rows: int  # of a rank's batch
    dtype: torch.dtype = torch.float32


class Job(NamedTuple):
    """Every step starts from the same weights, and gives this rank's gradients or its update."""

    step: Callable[[], list[Tensor]]
    model: nn.Module
    layers: Iterable[nn.Module] = ()  # whose activations a region may round


def ddp(size: Size) -> Job:
    layer_mib = size.width**2 * size.dtype.itemsize / 2**20
    model = DistributedDataParallel(_stack(size), bucket_cap_mb=1.5 * layer_mib)
    return Job(_backward(model, _batch(size)), model)


def zero(size: Size) -> Job:
    model = DistributedDataParallel(_stack(size))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0)
    backward = _backward(model, _batch(size))
    return Job(_update(model.parameters(), backward, optimizer.step), model)


def fsdp1(size: Size) -> Job:
    warnings.simplefilter("ignore", FutureWarning)
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(_stack(size), auto_wrap_policy=policy, device_id=_CPU)
    return Job(_backward(model, _batch(size)), model)


def fsdp2(size: Size, replicas: int | None = None) -> Job:
    world, model = dist.get_world_size(), _stack(size)
    shape = (replicas, world // replicas) if replicas else (world,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return Job(_backward(model, _batch(size)), model)


def tensor_parallel(size: Size, sequence: bool = False, compiled: bool = False) -> Job:
    model, mesh = _stack(size)[:2], init_device_mesh("cpu", (dist.get_world_size(),))
    outside = Shard(0) if sequence else None
    plan: dict[str, parallel.ParallelStyle] = {
        "0.0": parallel.ColwiseParallel(input_layouts=outside),
        "1.0": parallel.RowwiseParallel(output_layouts=outside),
    }
    parallel.parallelize_module(model, mesh, plan)
    x = _normal(size, size.rows, dist.get_rank() * sequence).requires_grad_()
    run: Any = torch.compile(model, fullgraph=True) if compiled else model
    step = _backward(run, x, [x, *model.parameters()])
    return Job(step, model, list(model.children()))


def pipeline(size: Size, schedule: str) -> Job:
    rank, world = dist.get_rank(), dist.get_world_size()
    microbatches = max(_MICROBATCHES, world)
    module, x = _stack(size, world)[rank], _normal(size, microbatches * size.rows, 0)
    stage = pipelining.PipelineStage(module, rank, world, _CPU)
    run = getattr(pipelining, schedule)(stage, microbatches, loss_fn=nn.functional.mse_loss).step

    def step() -> list[Tensor]:
        module.zero_grad()
        run(*[x] * (rank == 0), target=x if rank == world - 1 else None)
        return _gradients(module.parameters())

    return Job(step, module)


def row_wise(size: Size) -> Job:
    """TorchRec's table, then a layer. Its step gives the table's update."""
    model, ids, table = recommender(size)
    step = _update([table], _backward(model, ids, list(model.module.dense.parameters())))
    return Job(step, model)


def recommender(size: Size, **options: Any) -> tuple[Any, Any, Tensor]:
    """A `DistributedModelParallel`, a batch, and this rank's rows of the table. It is in fp32."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            table = torchrec.EmbeddingBagConfig(_TABLE_ROWS, size.width, "a", feature_names=["a"])
            self.tables = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
            self.dense = _stack(size, 1)

        def forward(self, ids: Any) -> Tensor:
            return self.dense(self.tables(ids).values())

    warnings.simplefilter("ignore", FutureWarning)
    size, rank = size._replace(dtype=torch.float32), dist.get_rank()
    module, places = Recommender(), {"a": sharding_plan.row_wise()}
    apply_optimizer_in_backward(torch.optim.SGD, module.tables.parameters(), {"lr": 1e3})
    plan = sharding_plan.construct_module_sharding_plan(
        module.tables, places, local_size=dist.get_world_size(), device_type="cpu"
    )
    model = DistributedModelParallel(
        module, plan=ShardingPlan({"tables": plan}), device=_CPU, **options
    )
    ids = torch.randint(
        _TABLE_ROWS, (2 * size.rows,), generator=torch.Generator().manual_seed(rank)
    )
    batch = torchrec.KeyedJaggedTensor(["a"], ids, lengths=torch.full((size.rows,), 2))
    table = model.state_dict()["tables.embedding_bags.a.weight"].local_shards()[0].tensor
    return model, batch, table.copy_(_normal(size, len(table), rank))


LAYOUTS: dict[str, Callable[[Size], Job]] = {
    "DDP": ddp,
    "ZeRO": zero,
    "FSDP1": fsdp1,
    "FSDP2": fsdp2,
    "HSDP": functools.partial(fsdp2, replicas=2),
    "Tensor parallel": tensor_parallel,
    "Sequence parallel": functools.partial(tensor_parallel, sequence=True),
    "GPipe": functools.partial(pipeline, schedule="ScheduleGPipe"),
    "1F1B": functools.partial(pipeline, schedule="Schedule1F1B"),
    "TorchRec row-wise": row_wise,
}


def _stack(size: Size, layers: int = _LAYERS) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(size.width, size.width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks).to(size.dtype)


def _normal(size: Size, rows: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, size.width, generator=generator).to(size.dtype)


def _batch(size: Size) -> Tensor:
    return _normal(size, size.rows, dist.get_rank())


def _backward(model: Any, x: Any, leaves: list[Any] | None = None) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        for leaf in leaves or model.parameters():
            leaf.grad = None
        model(x).square().mean().backward()
        return _gradients(leaves or model.parameters())

    return step


def _gradients(leaves: Iterable[Any]) -> list[Tensor]:
    local = [
        leaf.grad.to_local() if hasattr(leaf.grad, "to_local") else leaf.grad for leaf in leaves
    ]
    return [each.wait() if hasattr(each, "wait") else each for each in local]


def _update(weights: Iterable[Tensor], *stages: Callable[[], object]) -> Callable[[], list[Tensor]]:
    pairs = [(each.detach(), each.detach().clone()) for each in weights]

    def step() -> list[Tensor]:
        for weight, start in pairs:
            weight.copy_(start)
        for stage in stages:
            stage()
        return [weight - start for weight, start in pairs]

    return step

"""Train sharded TorchRec embeddings on two CPU ranks, with and without compressed exchanges.

    python examples/torchrec_embeddings.py [--forward int8] [--backward mx4] [--steps 20]

Needs TorchRec. One table lives on each rank, and a third is split by rows between them.
"""

import argparse
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import qcomm
from qcomm.integrations.torchrec import codec_registry

WORLD, BATCH, ROWS, DIM = 2, 64, 100, 32
PLACES = {"user": table_wise(0), "item": table_wise(1), "query": row_wise()}


def sharded_tables(registry):
    configs = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=ROWS, embedding_dim=DIM)
        for name in PLACES
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.2})

    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)  # qcomm comes in here

    plan = construct_module_sharding_plan(
        tables, PLACES, sharder=sharder, local_size=WORLD, device_type="cpu"
    )
    return DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def train(registry, steps):
    """Teach each table a fixed vector for every id. Returns the first and the last loss."""
    targets = torch.randn(len(PLACES), ROWS, DIM, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(dist.get_rank())
    model, losses = sharded_tables(registry), []
    for _ in range(steps):
        ids = torch.randint(ROWS, (len(PLACES), BATCH))
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        pooled = model(KeyedJaggedTensor(list(PLACES), ids.flatten(), lengths=lengths)).wait()
        errors = torch.stack([pooled[name] - targets[i, ids[i]] for i, name in enumerate(PLACES)])
        errors.square().sum().backward()  # which also steps the tables' optimizer
        losses.append(errors.square().mean().item())
    return losses[0], losses[-1]


def run(rank, store, args):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "`torch.distributed.*deprecated")  # TorchRec's own calls
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD)
    # The row-wise table's payloads are summed, which only float formats allow.
    compressed = codec_registry(args.forward, args.backward, reduce_scatter=("fp16", "bf16"))
    for forward, backward, registry in (
        ("fp32", "fp32", None),
        (args.forward, args.backward, compressed),
    ):
        first, last = train(registry, args.steps)
        if rank == 0:
            bits = [qcomm.get_format(format).bits_per_value for format in (forward, backward)]
            print(
                f"{forward} forward ({bits[0]:g} bits a value), {backward} backward ({bits[1]:g}): "
                f"loss {first:.4f} -> {last:.4f}"
            )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--forward", type=qcomm.get_format, default="int8")
    parser.add_argument("--backward", type=qcomm.get_format, default="mx4")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Forked ranks need not import TorchRec again.
        torch.multiprocessing.start_processes(
            run, (f"{folder}/store", args), nprocs=WORLD, start_method="fork"
        )


if __name__ == "__main__":
    main()

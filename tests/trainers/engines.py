"""Real DeepSpeed engines on the CPU. DeepSpeed is imported only in the ranks, and once in each."""

import functools
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs import freeze_imports
from tests.trainers.shared import as_torchrun_would

TOKENS, WIDTH = 37, 64  # an odd number of rows, so that ZeRO-3's shards end inside one
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@functools.cache
def deepspeed():
    as_torchrun_would(dist.get_rank(), dist.get_world_size())
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or else it compiles an extension for inference
    # DeepSpeed takes fp16 only on processors that are fast at it, but torch runs it on all.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo")
    freeze_imports()  # DeepSpeed collects garbage several times for each engine
    return deepspeed


def initialize(model, stage, dtype="bf16", optimizer=torch.optim.SGD, lr=0.1, zero=(), **config):
    """Matrices and vectors are in two groups. With no `optimizer`, the engine only evaluates."""
    zero = {"stage": stage, "reduce_bucket_size": 5000, **dict(zero)}
    if stage == 3:  # by default, parameters as small as these would stay gathered
        small = {"param_persistence_threshold": WIDTH, "prefetch_bucket_size": 5000}
        small |= {"max_reuse_distance": 0}
        zero = {f"stage3_{key}": value for key, value in small.items()} | zero
    if dtype != "fp32":
        config[dtype] = {"enabled": True, **config.get(dtype, {})}
    if dtype == "fp16":
        config[dtype] = {"initial_scale_power": 8, "hysteresis": 1, **config[dtype]}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **config,
    }
    if optimizer:
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [[p for p in trained if (len(shape(p)) > 1) == wide] for wide in (True, False)]
        optimizer = optimizer([{"params": some} for some in groups if some], lr=lr)
    return deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


class Net(nn.Module):
    """It has tied, frozen and unused parameters, and can checkpoint its activations."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.embed.weight = self.head.weight
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.unused = nn.Linear(WIDTH, 3)
        self.block = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 101), nn.Tanh(), nn.Linear(101, WIDTH)
        )
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens))
        if self.reentrant is None:
            x = x + self.block(x)
        else:
            x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x).float(), (3 * tokens + 1) % TOKENS)


def tokens(number):
    generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
    return torch.randint(TOKENS, (32,), generator=generator)


def train(engine, steps):
    """Return the losses. The batches follow from the engine's step."""
    losses, accumulated = [], engine.gradient_accumulation_steps()
    first = engine.global_steps * accumulated
    for number in range(first, first + steps * accumulated):
        loss = engine(tokens(number))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def shape(parameter):
    return getattr(parameter, "ds_shape", parameter.shape)


def weights(engine):
    """Return the weights that the model computes with."""
    with deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        return {name: each.detach().clone() for name, each in engine.module.named_parameters()}


def masters(engine):
    """Return the optimizer's fp32 weights, which DeepSpeed collects without qcomm."""
    trained = {n: p for n, p in engine.module.named_parameters() if p.requires_grad}
    optimizer = engine.optimizer
    if engine.zero_optimization():
        return {n: deepspeed().utils.safe_get_full_fp32_param(p) for n, p in trained.items()}
    found = {each: each.detach().float().clone() for each in trained.values()}
    for group, wide in zip(*_groups(optimizer), strict=True):
        parts = wide if isinstance(wide, list) else wide.split([each.numel() for each in group])
        found |= {p: w.detach().view(p.shape).clone() for p, w in zip(group, parts, strict=True)}
    return {name: found[each] for name, each in trained.items()}


def _groups(optimizer):
    wide = getattr(optimizer, "fp32_groups_flat", None) or getattr(optimizer, "fp32_groups", [])
    return getattr(optimizer, "fp16_groups", []), wide

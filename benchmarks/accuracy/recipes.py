"""How a run communicates, written as words: "ddp rot4 gather_format=rot6 error_feedback".

The first word is ddp, fsdp or all_to_all. The second is a format, or one of torch's own ways:
"plain" for fp32, "torch_bf16" for its bf16 hook, or "powersgd" with a rank. The rest are keyword
arguments of qcomm's call, except these:

    *.bias=rot8      an entry of `overrides`
    warm_up=rot8:25  the format of the first 25 steps, in a schedule
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import qcomm

PLAIN = "ddp plain"

NewOptimizer = Callable[[nn.Module], Optimizer]


class Job(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    bits: Callable[[], float]  # for each value sent so far


def apply(recipe: str, module: nn.Module, new_optimizer: NewOptimizer) -> Job:
    kind, format, *words = recipe.split()
    options: dict[str, Any] = {}
    for key, _, value in (word.partition("=") for word in words):
        if "*" in key:
            options.setdefault("overrides", {})[key] = value
        else:
            options[key] = int(value) if value.isdecimal() else value or True
    return _KINDS[kind](module, new_optimizer, format, **options)


def _ddp(module: nn.Module, new_optimizer: NewOptimizer, format: str, **options: Any) -> Job:
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, bucket_cap_mb=25)
    job = Job(model, new_optimizer(model), lambda: 32.0)
    return _RIVALS[format](job, **options) if format in _RIVALS else _hook(job, format, **options)


def _torch_bf16(job: Job) -> Job:
    """What torch's `bf16_compress_hook` does, which itself insists on NCCL."""

    def hook(_: None, bucket: dist.GradBucket) -> Future[Tensor]:
        narrow = bucket.buffer().bfloat16().div_(dist.get_world_size())
        summed = dist.all_reduce(narrow, async_op=True).get_future()
        return summed.then(lambda _: bucket.buffer().copy_(narrow))

    job.model.register_comm_hook(None, hook)
    return job._replace(bits=lambda: 16.0)


def _powersgd(job: Job, rank: int) -> Job:
    exact_steps = 2  # the fewest that it allows
    state = powerSGD_hook.PowerSGDState(None, rank, exact_steps, min_compression_rate=1)

    def hook(state: Any, bucket: dist.GradBucket) -> Future[Tensor]:
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()  # or, on gloo, two buckets' collectives could cross
        return future

    def bits() -> float:
        rate = state.compression_stats()[0]
        return 32 * (exact_steps + (state.iter - exact_steps) / rate) / state.iter

    job.model.register_comm_hook(state, hook)
    return job._replace(bits=bits)


def _hook(job: Job, format: str, warm_up: str = "", **options: Any) -> Job:
    state = qcomm.compress_ddp(job.model, _schedule(format, warm_up), **options)
    return job._replace(bits=lambda: _bits_sent(state))


def _schedule(format: str, warm_up: str) -> dict[int, str]:
    first, _, steps = warm_up.partition(":")
    return {0: first, int(steps): format} if warm_up else {0: format}


def _bits_sent(state: Any) -> float:
    return 16 * state.bytes_sent / (state.bytes_sent + state.bytes_saved)


def _fsdp(module: nn.Module, new_optimizer: NewOptimizer, format: str, **options: Any) -> Job:
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*module.blocks, module):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    state = qcomm.compress_fsdp(module, format, **options)
    return Job(module, new_optimizer(module), lambda: _bits_sent(state))


def _all_to_all(
    module: nn.Module, new_optimizer: NewOptimizer, format: str, backward_format: str | None = None
) -> Job:
    """Deal each block's tokens among the ranks for its MLP and back, as a mixture of experts does.

    Every rank has the same MLP and weight gradients travel in fp32, so the exchange's rounding is
    all that sets this apart from plain DDP.
    """

    def exchange(x: Tensor) -> Tensor:
        return qcomm.all_to_all(x, format=format, backward_format=backward_format)

    for block in module.blocks:
        block.up.register_forward_pre_hook(lambda _, inputs: exchange(*inputs))
        block.down.register_forward_hook(lambda _, inputs, output: exchange(output))
    bits = sum(qcomm.get_format(way).bits_per_value for way in (format, backward_format or format))
    return _ddp(module, new_optimizer, "plain")._replace(bits=lambda: bits / 2)


_RIVALS: dict[str, Callable[..., Job]] = {
    "plain": lambda job: job,
    "torch_bf16": _torch_bf16,
    "powersgd": _powersgd,
}
_KINDS: dict[str, Callable[..., Job]] = {"ddp": _ddp, "fsdp": _fsdp, "all_to_all": _all_to_all}

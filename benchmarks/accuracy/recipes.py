"""How a run communicates, written as words: "ddp rot4 gather_format=rot6 error_feedback".

The first word is ddp, fsdp or all_to_all. The second is a format, or one of torch's own ways:
"plain" for fp32, "torch_bf16" for its bf16 hook, or "powersgd" with a rank. The rest are keyword
arguments of qcomm's call, except these:

    *.bias=rot8      an entry of `overrides`
    warm_up=rot8:25  the format of the first 25 steps, after which `set_format` is called
    finish=rot3:200  the format from step 200 on
    damping=0.5      multiply the residuals by this after each step
    adam_scaled      divide each gradient by the root of Adam's second moment while it is rounded
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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
    before_step: Callable[[int], None] = lambda step: None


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


def _hook(
    job: Job,
    format: str,
    warm_up: str = "",
    finish: str = "",
    damping: str | None = None,
    adam_scaled: bool = False,
    **options: Any,
) -> Job:
    first_format, _, switch = warm_up.partition(":")
    last_format, _, last_switch = finish.partition(":")
    changes = {switch: format, last_switch: last_format}
    state = qcomm.HookState(first_format or format, **options)

    def scaled_hook(state: qcomm.HookState, bucket: dist.GradBucket) -> Future[Tensor]:
        moments = [job.optimizer.state[p].get("exp_avg_sq") for p in bucket.parameters()]
        if moments[0] is None:
            return qcomm.allreduce_hook(state, bucket)
        roots = [moment.sqrt().flatten() for moment in moments]
        # The floor is for values that have had no gradient so far.
        divisors = torch.cat([root.add_(0.01 * root.mean() + 1e-12) for root in roots])
        bucket.buffer().div_(divisors)
        return qcomm.allreduce_hook(state, bucket).then(lambda f: f.value().mul_(divisors))

    def before_step(step: int) -> None:
        if str(step) in changes:
            state.set_format(changes[str(step)])
        if damping:
            for feedback in state._reducer.residuals._distinct:  # qcomm has no such option
                feedback.before_sum.mul_(float(damping))
                feedback.after_sum.mul_(float(damping))

    job.model.register_comm_hook(state, scaled_hook if adam_scaled else qcomm.allreduce_hook)
    return job._replace(bits=lambda: _bits_sent(state), before_step=before_step)


def _bits_sent(state: Any) -> float:
    return 32 * state.bytes_sent / (state.bytes_sent + state.bytes_saved)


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

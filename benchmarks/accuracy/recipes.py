"""How a run communicates, written as words: "ddp int4 gather_format=mxfp8 error_feedback".

The first word is ddp, fsdp or all_to_all. The second is a format, "plain" for torch's own fp32
collectives, or "torch_fp16" for its FP16 hook. The rest are keyword arguments of qcomm's call,
except "spare=vectors" and "spare=embeddings", which send those tensors apart, in bf16, to show how
much of a format's harm comes through them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import qcomm

PLAIN = "ddp plain"
FEEDBACK = " error_feedback"  # always the last word

# The model to train, and a function that gives the bytes sent so far as a share of fp32's.
Wrapped = tuple[nn.Module, Callable[[], float]]


def apply(recipe: str, module: nn.Module) -> Wrapped:
    kind, format, *words = recipe.split()
    settings = (word.partition("=") for word in words)
    return _KINDS[kind](module, format, **{key: value or True for key, _, value in settings})


def _ddp(module: nn.Module, format: str, spare: str | None = None, **options: Any) -> Wrapped:
    spared = _send_apart(module, spare) if spare else 0.0
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    if format == "plain":
        return model, lambda: 1.0
    if format == "torch_fp16":
        model.register_comm_hook(None, fp16_compress_hook)
        return model, lambda: 0.5
    state = qcomm.compress_ddp(model, format, **options)
    return model, lambda: (1 - spared) * _share_sent(state) + spared / 2


def _send_apart(module: nn.Module, which: str) -> float:
    """Take some gradients from DDP and average them in bf16. Gives their share of the model."""
    tables = {each.weight for each in module.modules() if isinstance(each, nn.Embedding)}
    wanted = {"vectors": lambda p: p.dim() == 1, "embeddings": tables.__contains__}[which]
    chosen = {name: p for name, p in module.named_parameters() if wanted(p)}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, list(chosen))
    ready: list[Tensor] = []

    def average_once_all_are_ready(parameter: Tensor) -> None:
        ready.append(parameter.grad)
        if len(ready) == len(chosen):
            flat = torch.cat([gradient.flatten() for gradient in ready])
            qcomm.all_reduce(flat, dist.ReduceOp.AVG, format="bf16")
            for gradient, mean in zip(ready, flat.split([g.numel() for g in ready]), strict=True):
                gradient.copy_(mean.view_as(gradient))
            ready.clear()

    for parameter in chosen.values():
        parameter.register_post_accumulate_grad_hook(average_once_all_are_ready)
    return sum(p.numel() for p in chosen.values()) / sum(p.numel() for p in module.parameters())


def _share_sent(state: Any) -> float:
    return state.bytes_sent / (state.bytes_sent + state.bytes_saved)


def _fsdp(module: nn.Module, format: str, **options: Any) -> Wrapped:
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*module.blocks, module):
        fully_shard(part, mesh=mesh)
    if format == "plain":
        return module, lambda: 1.0
    state = qcomm.compress_fsdp(module, format, **options)
    return module, lambda: _share_sent(state)


def _all_to_all(module: nn.Module, format: str, backward_format: str | None = None) -> Wrapped:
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
    return _ddp(module, "plain")[0], lambda: bits / 64


_KINDS: dict[str, Callable[..., Wrapped]] = {"ddp": _ddp, "fsdp": _fsdp, "all_to_all": _all_to_all}

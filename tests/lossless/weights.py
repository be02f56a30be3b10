"""Weights that every rank can make, and an exact comparison for tensors of any dtype."""

from unittest import mock

import torch

from qcomm.collectives import packing


def small_slices(nbytes=4096, per_round=4):
    """Make small tensors take many slices and rounds."""
    sizes = {"SLICE": nbytes, "ROUND": nbytes * per_round}
    sizes = {f"{device}_{key}": size for key, size in sizes.items() for device in ("CPU", "GPU")}
    return mock.patch.multiple(packing, _LEAST_SLICE=nbytes, **sizes)


def trained(shape, step=0, rate=1e-6, seed=0, dtype=torch.bfloat16):
    """Weights of deviation 0.02 after some steps, each of `rate` in a random direction."""
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(shape, generator=generator) * 0.02
    for _ in range(step):
        weights += rate * torch.randn(shape, generator=generator).sign()
    return weights.to(dtype)


def around_adamw(numel, rate, steps=10):
    """Return bf16 weights of deviation 0.02 before and after the last of some steps."""
    weight = torch.nn.Parameter(trained(numel, dtype=torch.float32))
    optimizer = torch.optim.AdamW([weight], rate)
    for _ in range(steps):
        before, weight.grad = weight.detach().bfloat16(), torch.randn_like(weight)
        optimizer.step()
    return before, weight.detach().bfloat16()


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8)


def assert_same_bits(found, expected):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), index
        assert torch.equal(bits(ours), bits(theirs)), index

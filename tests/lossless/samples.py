"""Pairs of a tensor and its base, which between them reach every kind of group."""

import torch

from qcomm.codec import lossless
from qcomm.formats.lossless import GROUP, words_of

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int16, torch.int64)


def random_bits(numel, dtype, generator):
    size = (numel * dtype.itemsize,)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


def pairs(dtype, numel=GROUP, seed=0):
    """Return {name: (x, base)}."""
    generator = torch.Generator().manual_seed(seed)
    weights, other, update = torch.randn(3, numel, dtype=torch.float64, generator=generator)
    weights, other = weights * 0.02, other * 0.02
    chance = torch.rand(numel, generator=generator)
    noise, more_noise = (random_bits(numel, dtype, generator) for _ in range(2))

    def cast(x):
        return (x if dtype.is_floating_point else x * 2**14).to(dtype)

    base = cast(weights)
    return {
        "unchanged": (base.clone(), base),
        **{f"step {lr}": (cast(weights + lr * update), base) for lr in (1e-6, 2e-5, 3e-4, 5e-3)},
        "unrelated": (cast(other), base),
        "from zeros": (base, torch.zeros_like(base)),
        "half zeros": (cast(other.relu()), torch.zeros_like(base)),
        "to zeros": (torch.zeros_like(base), base),
        "a few replaced": (torch.where(chance < 0.03, noise, base), base),
        "outliers": (torch.where(chance < 0.02, noise, cast(weights + 3e-4 * update)), base),
        "noise": (noise, more_noise),
        "nudged noise": ((noise.view(torch.int16) + 1).view(dtype), noise),
    }


def mixed(dtype, tail=333, seed=0):
    """Return (x, base), with a group of each kind, and then `tail` values after a small step."""
    parts = [*pairs(dtype, seed=seed).values()]
    parts += [pairs(dtype, tail, seed)["step 0.0003"]] if tail else []
    return tuple(torch.cat(each) for each in zip(*parts, strict=True))


def message(x, base):
    """Return the message for `x`, from the current backend."""
    words, x = words_of(x.dtype), lossless.as_words(x)
    base = None if base is None else lossless.as_words(base)
    table = lossless.measure(x, base, words)
    result = table.new_empty(len(table) + int(lossless.body_length(table)))
    lossless.write(x, base, table, result, words)
    return result

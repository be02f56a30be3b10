"""The noise of stochastic formats. It depends only on the seed and the position, so every backend
and every number of threads gives the same bytes."""

import torch
from torch import Tensor

from qcomm.formats.tables import NOISE_MIXERS, NOISE_STEP

_LOW_32 = 0xFFFFFFFF


def for_groups(seed: Tensor, groups: int, bits: int) -> Tensor:
    """Return [groups, 1] integers, uniform in [0, 2**bits)."""
    key, numbers = _numbered(seed, groups)
    return _random_bits(~key, numbers, bits)


def for_values(seed: Tensor, groups: int, size: int, bits: int) -> Tensor:
    """Return [groups, size] integers, uniform in [0, 2**bits). Padding takes positions too."""
    key, numbers = _numbered(seed, groups)
    return _random_bits(key, numbers * size + torch.arange(size, device=seed.device), bits)


def _numbered(seed: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return (key, [groups, 1] group numbers). A 2-D `seed` holds the numbers, and its key is 0."""
    if seed.dim() == 2:
        return seed.new_zeros(()), seed.view(-1, 1)
    return seed.reshape(()), torch.arange(groups, device=seed.device)[:, None]


def _random_bits(key: Tensor, positions: Tensor, bits: int) -> Tensor:
    """A Weyl sequence through MurmurHash3's mixer. All arithmetic is modulo 2**32."""
    state = (positions * NOISE_STEP + key) & _LOW_32
    state = ((state ^ (state >> 16)) * NOISE_MIXERS[0]) & _LOW_32
    state = ((state ^ (state >> 13)) * NOISE_MIXERS[1]) & _LOW_32
    return state >> (32 - bits)

"""The noise of stochastic formats. It depends on the seed and the position alone, so every back
end and every number of threads gives the same bytes."""

import torch
from torch import Tensor

from qcomm.formats.tables import NOISE_MIXERS, NOISE_STEP

_LOW_32 = 0xFFFFFFFF


def random_bits(seed: Tensor, count: int, bits: int) -> Tensor:
    """`count` integers, uniform in [0, 2**bits): a Weyl sequence through MurmurHash3's mixer.

    Values are numbered through the payload, padding included, and use `seed`. Groups are numbered
    likewise and use `~seed`. All arithmetic is modulo 2**32.
    """
    state = (torch.arange(count, device=seed.device) * NOISE_STEP + seed.reshape(())) & _LOW_32
    state = ((state ^ (state >> 16)) * NOISE_MIXERS[0]) & _LOW_32
    state = ((state ^ (state >> 13)) * NOISE_MIXERS[1]) & _LOW_32
    return state >> (32 - bits)

"""The noise of stochastic formats. It depends on the seed and the position alone, so every back
end and every number of threads gives the same bytes."""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def random_bits(seed: Tensor, count: int, bits: int) -> Tensor:
    """`count` integers, uniform in [0, 2**bits): a Weyl sequence through MurmurHash3's mixer.

    Values are numbered through the payload, padding included, and use `seed`. Groups are numbered
    likewise and use `~seed`. All arithmetic is modulo 2**32.
    """
    state = (torch.arange(count, device=seed.device) * 0x9E3779B9 + seed.reshape(())) & _LOW_32
    state = ((state ^ (state >> 16)) * 0x85EBCA6B) & _LOW_32
    state = ((state ^ (state >> 13)) * 0xC2B2AE35) & _LOW_32
    return state >> (32 - bits)

"""Round only what is new in a buffer that also holds the average of earlier backward passes.

Rounding that average again in each pass would make the error grow with their number. So it is taken
out before the all-reduce, and put back afterwards. That is right only if every rank takes out the
same values, which the user may have changed. So ranks compare checksums, without the host waiting,
and take out nothing unless all match.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_WORDS = 1024  # of 64 bits, in each row that a checksum folds into one
ROW_BYTES = 8 * _WORDS
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, with bits that look random


class Earlier(NamedTuple):
    """What this rank's buffer held before its own passes were added."""

    values: Tensor | None = None  # flat, and then any zeros; None is all zeros
    abstains: bool = False  # this rank's buffer is not counted, so any values suit it
    share: float = 1  # of the values that the buffer holds, if it was divided for a plain sum

    def ballot(self, device: torch.device) -> Tensor:
        """The checksum and its complement. The largest complement is that of the least checksum."""
        if self.values is not None:
            ours = checksum(self.values)
            return torch.stack([ours, ~ours])
        if self.abstains:
            return torch.full((2,), -(2**63), dtype=torch.int64, device=device)
        return torch.arange(0, -2, -1, device=device)

    @contextlib.contextmanager
    def taken_out(self, buffer: Tensor, largest: Tensor) -> Iterator[None]:
        """`largest` holds the largest of all ranks' ballots."""
        if self.values is None:
            yield
            return
        values = self.values[: len(buffer)].masked_fill_(largest[0] != ~largest[1], 0)
        buffer.sub_(values, alpha=self.share)
        yield
        buffer.add_(values)


def checksum(values: Tensor) -> Tensor:
    """One int64 that depends on every bit of the flat `values` and its place. Zeros give 0."""
    while True:
        data = values.view(torch.uint8)
        if len(data) % ROW_BYTES:
            data = torch.nn.functional.pad(data, (0, -len(data) % ROW_BYTES))
        words = data.view(torch.int64).view(-1, _WORDS)
        values = (words >> 32).bitwise_xor_(words).mul_(_weights(words.device)).sum(1)
        if len(values) <= 1:
            return values.sum()


def _weights(device: torch.device) -> Tensor:
    """Made anew in each call, since a kept tensor would belong to one stream."""
    spread = torch.arange(1, _WORDS + 1, device=device).mul_(_MIXERS[0])
    return (spread >> 31).bitwise_xor_(spread).mul_(_MIXERS[1]).bitwise_or_(1)

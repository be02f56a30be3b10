"""A sender's copy of what it last sent, which is the base of its next message."""

import torch
from torch import Tensor

from qcomm.comm.tape import Scratch

_LEAST_BLOCK = 1 << 15  # words


class KeptCopy:
    """Holds the words of each slice in host memory, which for a GPU is pinned."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[Tensor]] = {}
        self._checksums: dict[int, int] = {}

    def fit(self, lengths: list[int]) -> None:
        """Drop the slices that do not have these numbers of words."""
        for index, blocks in list(self._blocks.items()):
            if index >= len(lengths) or sum(map(len, blocks)) != lengths[index]:
                del self._blocks[index]
                self._checksums.pop(index, None)

    def holds(self, index: int, checksum: int) -> bool:
        return self._checksums.get(index) == checksum

    def read(self, index: int, like: Tensor, scratch: Scratch) -> Tensor:
        """Return a slice's words on the device of `like`."""
        blocks = self._blocks[index]
        if like.is_cpu and len(blocks) == 1:
            return blocks[0]
        words = scratch.take(len(like), dtype=like.dtype)
        for part, block in zip(words.split([*map(len, blocks)]), blocks, strict=True):
            part.copy_(block, non_blocking=True)
        return words

    def keep(self, index: int, checksum: int, words: Tensor) -> None:
        self._checksums.pop(index, None)  # in case the copy is interrupted
        if index not in self._blocks:
            sizes = _powers_of_two(len(words)) if words.is_cuda else [len(words)]
            self._blocks[index] = [
                torch.empty(size, dtype=words.dtype, device="cpu", pin_memory=words.is_cuda)
                for size in sizes
            ]
        blocks = self._blocks[index]
        for part, block in zip(words.split([*map(len, blocks)]), blocks, strict=True):
            block.copy_(part, non_blocking=True)
        self._checksums[index] = checksum


def _powers_of_two(length: int) -> list[int]:
    """Cut a length into blocks. torch would round a single pinned block up to a power of two."""
    bits = reversed(range(length.bit_length()))
    sizes = [1 << bit for bit in bits if length >> bit & 1 and 1 << bit >= _LEAST_BLOCK]
    return sizes + [length % _LEAST_BLOCK] * (length % _LEAST_BLOCK > 0)

"""Cut tensors of any dtype and strides into slices of equal size, and code each losslessly.

The cuts depend only on dtypes and numbers of values, so ranks whose strides or devices differ make
the same ones. Small tensors share a slice.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from qcomm import _torch, checks
from qcomm.codec import lossless
from qcomm.comm.link import Link
from qcomm.comm.tape import Scratch
from qcomm.formats import round_up
from qcomm.formats.lossless import words_of

# Bytes before coding, all powers of two. A round is what all senders have on the wire at once.
CPU_SLICE, CPU_ROUND = 2 << 20, 16 << 20
GPU_SLICE, GPU_ROUND = 16 << 20, 64 << 20
_LEAST_SLICE = 256 << 10  # however many senders share a round
_ALIGNMENT = Link.alignment // 4  # of a message, in int32


class Slice:
    """Consecutive values of one dtype. `device` is where they are coded."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.pieces: list[Tensor] = []
        self.tensors: list[int] = []  # the index of the tensor that each piece is a view of
        self.nbytes, self._words, self.device = 0, words_of(dtype), device

    def read(self, scratch: Scratch) -> Tensor:
        """Return the slice's words: a view where there is one, and otherwise a packed copy."""
        if self._has_view():
            return lossless.as_words(self.pieces[0])
        words = self._take(scratch)
        if self.nbytes % 2:
            words[-1].zero_()
        sources = [lossless.as_words(each).view(torch.uint8)[: each.nbytes] for each in self.pieces]
        _torch.tensors.copy_each(self._split(words), sources)
        return words

    def take_message(self, scratch: Scratch) -> Tensor:
        """Return room for the slice's longest message."""
        most = self._words.most(math.ceil(self.nbytes / 2))
        return scratch.take(round_up(most, _ALIGNMENT), dtype=torch.int32)

    def encode(self, words: Tensor, base: Tensor | None, message: Tensor) -> Tensor:
        """Write the message for the slice's `words`. Return its aligned length, on the device."""
        table = lossless.measure(words, base, self._words)
        lossless.write(words, base, table, message, self._words)
        return lossless.body_length(table) + (len(table) + _ALIGNMENT - 1) & -_ALIGNMENT

    def decode(self, message: Tensor, is_change: bool, scratch: Scratch) -> Tensor:
        """Write a message's values into the tensors, and return their checksum."""
        with scratch:
            has_view = self._has_view()
            words = (self.read if is_change or has_view else self._take)(scratch)[None]
            lossless.decode(message[None], words if is_change else None, words, self._words)
            if not has_view:
                for piece, part in zip(self.pieces, self._split(words[0]), strict=True):
                    lossless.store(piece, part)
            return lossless.checksum(words)

    def _has_view(self) -> bool:
        first, *others = self.pieces
        return not others and first.device == self.device and lossless.has_word_view(first)

    def _take(self, scratch: Scratch) -> Tensor:
        return scratch.take(math.ceil(self.nbytes / 2), dtype=torch.int16)

    def _split(self, words: Tensor) -> list[Tensor]:
        sizes = [each.nbytes for each in self.pieces]
        return list(words.view(torch.uint8)[: self.nbytes].split_with_sizes(sizes))


def sizes(device: torch.device, senders: int) -> tuple[int, int]:
    """Return the bytes in a slice, and the slices that each sender has in a round."""
    most, total = (CPU_SLICE, CPU_ROUND) if device.type == "cpu" else (GPU_SLICE, GPU_ROUND)
    share = total >> (senders - 1).bit_length()
    return min(most, max(share, _LEAST_SLICE)), max(1, share // most)


def cut(tensors: Sequence[Tensor], nbytes: int, device: torch.device) -> list[Slice]:
    """Return slices of `nbytes`. The last of each dtype may be shorter."""
    slices: list[Slice] = []
    latest: dict[torch.dtype, Slice] = {}
    for index, tensor in enumerate(tensors):
        start, last = 0, latest.get(tensor.dtype)
        while start < tensor.numel():
            if last is None or last.nbytes == nbytes:
                last = latest[tensor.dtype] = Slice(tensor.dtype, device)
                slices.append(last)
            stop = min(tensor.numel(), start + (nbytes - last.nbytes) // tensor.itemsize)
            views = _views(tensor.view(-1) if tensor.is_contiguous() else tensor, start, stop)
            last.pieces += views
            last.tensors += [index] * len(views)
            last.nbytes += (stop - start) * tensor.itemsize
            start = stop
    return slices


def _views(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Return views that hold `tensor.flatten()[start:stop]`. Their shapes ignore its strides."""
    if stop - start == tensor.numel():
        return [tensor]
    if tensor.dim() == 1:
        return [tensor[start:stop]]
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), stop // row  # the whole rows
    if first > last:
        return _views(tensor[last], start % row, stop % row)
    head = _views(tensor[first - 1], start % row, row) if start % row else []
    tail = _views(tensor[last], 0, stop % row) if stop % row else []
    return head + [tensor[first:last]] * (first < last) + tail


def checksums(slices: Sequence[Slice], scratch: Scratch) -> Tensor:
    """Return the checksum of each slice. There must be at least one."""
    found = torch.empty(len(slices), dtype=torch.int64, device=slices[0].device)
    for index, each in enumerate(slices):
        with scratch:
            found[index : index + 1] = lossless.checksum(each.read(scratch)[None])
    return found


def copy(target: Tensor, source: Tensor) -> None:
    """Copy the bits of one tensor into another of its dtype and size, a slice at a time."""
    step = sizes(target.device, 1)[0] // target.itemsize
    source = source if source.shape == target.shape else source.reshape(target.shape)
    for start in range(0, target.numel(), step):
        span = start, min(start + step, target.numel())
        for ours, theirs in zip(_views(target, *span), _views(source, *span), strict=True):
            lossless.store(ours, lossless.as_words(theirs))


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of the tensors whose span of memory meets another's."""
    found: set[int] = set()
    furthest: dict[torch.device, tuple[int, int]] = {}  # the end of a span, and whose it is
    for start, index in sorted((t.data_ptr(), i) for i, t in enumerate(tensors) if t.numel()):
        tensor = tensors[index]
        end, other = furthest.get(tensor.device, (0, 0))
        if start < end:
            found |= {index, other}
        furthest[tensor.device] = max((end, other), (start + checks.span(tensor), index))
    return found


def run_rounds(rounds: Iterable[Callable[[], None]], link: Link) -> None:
    """Run rounds, each of which is sent as it is iterated over, and decoded when it is called.

    Where the link allows, the next round is encoded and sent before the last is decoded.
    """
    unfinished: list[Callable[[], None]] = []
    for each in rounds:
        unfinished.append(each)
        if len(unfinished) > link.overlaps:
            unfinished.pop(0)()
    for each in unfinished:
        each()

"""Error feedback: what quantization lost in one step is added to the next.

A rank keeps residuals only for the values that it quantizes itself. All residuals are in the units
of the finished gradient: averaged, and without the loss scale. So a parameter's total error is the
plain sum of its residuals over all ranks and stages, whatever the world size and the divisors.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.collectives.slicing import length
from qcomm.training.layout import Layout

# The stages that quantize: a reduce-scatter, and an all-reduce before and after its sum.
SCATTER, BEFORE_SUM, AFTER_SUM = STAGES = "scatter", "before_sum", "after_sum"


class Piece(NamedTuple):
    """Some of a parameter's residuals, apart from any buffer."""

    stage: str
    rows: Sequence[int]  # the shards that a reduce-scatter has them in; [0] for an all-reduce
    start: int  # in the parameter, or in each of those shards
    values: Tensor  # [rows, values]


class BufferResiduals(NamedTuple):
    """This rank's residuals for one padded buffer."""

    stage: str  # of `before_sum`
    widths: Mapping[str, int]  # the number of values of each parameter, in order
    starts: Sequence[int]  # the first column of each parameter
    rows: Sequence[int]  # the rows that this rank carries between nodes
    columns: Sequence[slice]  # the columns that it carries
    before_sum: Tensor  # what quantizing those lost, as [`rows`, `columns` end to end]
    owned: Sequence[slice]  # the columns that this rank sums and quantizes again
    after_sum: Tensor  # what that lost, for those columns end to end

    def before_sum_at(self, columns: slice) -> Tensor:
        return self.before_sum[:, _packed(self.columns, columns)]

    def after_sum_at(self, columns: slice) -> Tensor:
        return self.after_sum[None, _packed(self.owned, columns)]

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """Yield views of the residuals, by parameter. Padding has none."""
        rows = list(self.rows)
        for (name, width), start in zip(self.widths.items(), self.starts, strict=True):
            for span in _overlaps(self.columns, start, start + width):
                yield name, Piece(self.stage, rows, span.start - start, self.before_sum_at(span))
            for span in _overlaps(self.owned, start, start + width):
                yield name, Piece(AFTER_SUM, [0], span.start - start, self.after_sum_at(span))


class Residuals:
    """All of a rank's residuals: those in buffers, and loose pieces that have no buffer yet."""

    def __init__(self, loose: Mapping[str, list[Piece]] | None = None) -> None:
        self._buffers: dict[tuple[str, str], BufferResiduals] = {}  # by stage and parameter
        self._loose = dict(loose or {})
        self._distinct: list[BufferResiduals] = []  # each of `_buffers` once

    def copies(self) -> dict[str, list[Piece]]:
        """Return a copy of all the residuals on the CPU, by parameter."""
        pieces = {name: [_copy(each, "cpu") for each in some] for name, some in self._loose.items()}
        for buffer in self._distinct:
            for name, piece in buffer.pieces():
                pieces.setdefault(name, []).append(_copy(piece, "cpu"))
        return pieces

    def of(self, stage: str, layout: Layout) -> BufferResiduals | None:
        """Return the residuals that were made for this very layout, unless they were replaced."""
        buffer = self._buffers.get((stage, next(iter(layout.widths))))
        return buffer if buffer and buffer.widths is layout.widths else None

    def replace(self, buffer: BufferResiduals) -> list[tuple[str, Piece]]:
        """Hold a new buffer's residuals, and return the earlier pieces that belong in it."""
        stage = buffer.stage
        for name in buffer.widths:
            if old := self._buffers.get((stage, name)):
                for other in old.widths:
                    del self._buffers[stage, other]
                for other, piece in old.pieces():  # copies, so that the old buffer is freed
                    self._loose.setdefault(other, []).append(_copy(piece))
        self._buffers.update({(stage, name): buffer for name in buffer.widths})
        self._distinct = list({id(each): each for each in self._buffers.values()}.values())

        taken = []
        for name in buffer.widths:
            for piece in self._loose.pop(name, []):
                if (piece.stage == SCATTER) == (stage == SCATTER):
                    taken.append((name, piece))
                else:
                    self._loose.setdefault(name, []).append(piece)
        return taken

    def rename(self, names: Mapping[str, str]) -> None:
        """Give the loose pieces of some parameters other names."""
        self._loose = {names.get(name, name): pieces for name, pieces in self._loose.items()}

    def drop_if(self, condition: Tensor) -> None:
        """Zero all residuals if the one bool in `condition` holds. A GPU's host does not wait."""
        if condition.is_cpu and not condition:
            return
        for pieces in self._loose.values():  # loaded pieces are on the CPU until they are used
            pieces[:] = [each._replace(values=each.values.to(condition.device)) for each in pieces]
        tensors = [piece.values for pieces in self._loose.values() for piece in pieces]
        for buffer in self._distinct:
            tensors += buffer.before_sum, buffer.after_sum
        for tensor in tensors:
            tensor.masked_fill_(condition.to(tensor.device), 0)


def _copy(piece: Piece, device: torch.device | str | None = None) -> Piece:
    values = piece.values.to(device, copy=True, memory_format=torch.contiguous_format)
    return piece._replace(values=values)


def _overlaps(spans: Sequence[slice], start: int, stop: int) -> list[slice]:
    cuts = [slice(max(span.start, start), min(span.stop, stop)) for span in spans]
    return [cut for cut in cuts if length(cut) > 0]


def _packed(spans: Sequence[slice], columns: slice) -> slice:
    """Return where some columns of one span lie, once the spans are put end to end."""
    start = 0
    for span in spans:
        if span.start <= columns.start < span.stop:
            start += columns.start - span.start
            break
        start += length(span)
    return slice(start, start + length(columns))

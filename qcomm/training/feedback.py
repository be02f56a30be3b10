"""Error feedback: what rounding kept back in one step is added to the next.

A rank keeps residuals only for the values that it rounds itself. All are in the units of the
finished gradient, averaged and without the loss scale. So a parameter is owed the plain sum of its
residuals over all ranks and stages, whatever the world size and the divisors.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.collectives.slicing import length

# The stages that round: a reduce-scatter, and an all-reduce before and after its sum.
SCATTER, BEFORE_SUM, AFTER_SUM = STAGES = "scatter", "before_sum", "after_sum"


class Piece(NamedTuple):
    """Some of a parameter's residuals, apart from any buffer."""

    stage: str
    rows: Sequence[int]  # the shards that a reduce-scatter has them in; [0] for an all-reduce
    start: int  # in the parameter, or in each of those shards
    values: Tensor  # [rows, values]


class Feedback(NamedTuple):
    """The residuals of one buffer. Pickles of release 4212b55 hold the first five by position."""

    widths: Mapping[str, int]  # the values of each parameter, in order
    before_sum: Tensor  # what rounding this rank's values lost, as [`rows`, `columns` end to end]
    owned: Sequence[slice]  # the columns that this rank sums and rounds again
    after_sum: Tensor  # what that lost, for those columns end to end
    starts: Sequence[int] | None = None  # each parameter's first column, if there is padding
    stage: str = BEFORE_SUM  # of `before_sum`
    rows: Sequence[int] | None = None  # those that this rank carries between nodes; None is all
    columns: Sequence[slice] | None = None  # likewise

    def before_sum_at(self, columns: slice) -> Tensor:
        return self.before_sum[:, _packed(self.columns, columns) if self.columns else columns]

    def after_sum_at(self, columns: slice) -> Tensor:
        return self.after_sum[None, _packed(self.owned, columns)]

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """Views of the residuals, by parameter. Padding has none."""
        rows = list(range(len(self.before_sum)) if self.rows is None else self.rows)
        columns = [slice(0, self.before_sum.shape[1])] if self.columns is None else self.columns
        stop = 0
        for index, (name, width) in enumerate(self.widths.items()):
            start = stop if self.starts is None else self.starts[index]
            stop = start + width
            for span in _overlaps(columns, start, stop):
                yield name, Piece(self.stage, rows, span.start - start, self.before_sum_at(span))
            for span in _overlaps(self.owned, start, stop):
                yield name, Piece(AFTER_SUM, [0], span.start - start, self.after_sum_at(span))


class Residuals:
    """A rank's residuals: those of its buffers, and loose pieces that wait for theirs."""

    def __init__(self, loose: Mapping[str, list[Piece]] | None = None) -> None:
        self._buffers: dict[tuple[str, str], Feedback] = {}  # by stage and parameter
        self._loose = dict(loose or {})
        self._distinct: list[Feedback] = []  # each of `_buffers` once

    def __getstate__(self) -> dict[str, Any]:
        return {"pieces": {name: list(map(tuple, some)) for name, some in self.copies().items()}}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        pieces = fields.pop("pieces", {})
        self._loose = {name: [Piece(*each) for each in some] for name, some in pieces.items()}
        # Release 4212b55 had one other field. Its `HookState` goes on to convert the units.
        self._buffers = {
            (BEFORE_SUM, name): buffer for each in fields.values() for name, buffer in each.items()
        }
        self._list_buffers()

    def copies(self) -> dict[str, list[Piece]]:
        """All of them by parameter, on the CPU."""
        pieces = {name: [_copy(each, "cpu") for each in some] for name, some in self._loose.items()}
        for feedback in self._distinct:
            for name, piece in feedback.pieces():
                pieces.setdefault(name, []).append(_copy(piece, "cpu"))
        return pieces

    def of(self, stage: str, widths: Mapping[str, int]) -> Feedback | None:
        """Those that were made with this very `widths`, unless others have replaced them."""
        feedback = self._buffers.get((stage, next(iter(widths))))
        return feedback if feedback and feedback.widths is widths else None

    def replace(self, feedback: Feedback) -> list[tuple[str, Piece]]:
        """Hold a new buffer's residuals, and give up the pieces that belong in it."""
        stage = feedback.stage
        for name in feedback.widths:
            if old := self._buffers.get((stage, name)):
                for other in old.widths:
                    del self._buffers[stage, other]
                for other, piece in old.pieces():  # copies, so that the old buffer is freed
                    self._loose.setdefault(other, []).append(_copy(piece))
        self._buffers.update({(stage, name): feedback for name in feedback.widths})
        self._list_buffers()

        taken = []
        for name in feedback.widths:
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
        """Zero them all if the one bool in `condition` holds. On a GPU the host does not wait."""
        if condition.is_cpu and not condition:
            return
        for pieces in self._loose.values():  # loaded ones wait on the CPU
            pieces[:] = [each._replace(values=each.values.to(condition.device)) for each in pieces]
        tensors = [piece.values for pieces in self._loose.values() for piece in pieces]
        for feedback in self._distinct:
            tensors += feedback.before_sum, feedback.after_sum
        for tensor in tensors:
            tensor.masked_fill_(condition.to(tensor.device), 0)

    def _list_buffers(self) -> None:
        self._distinct = list({id(each): each for each in self._buffers.values()}.values())


def _copy(piece: Piece, device: torch.device | str | None = None) -> Piece:
    values = piece.values.to(device, copy=True, memory_format=torch.contiguous_format)
    return piece._replace(values=values)


def _overlaps(spans: Sequence[slice], start: int, stop: int) -> list[slice]:
    cuts = [slice(max(span.start, start), min(span.stop, stop)) for span in spans]
    return [cut for cut in cuts if length(cut) > 0]


def _packed(spans: Sequence[slice], columns: slice) -> slice:
    """Where some columns of one span lie, once the spans are put end to end."""
    start = 0
    for span in spans:
        if span.start <= columns.start < span.stop:
            start += columns.start - span.start
            break
        start += length(span)
    return slice(start, start + length(columns))

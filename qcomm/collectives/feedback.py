"""Error feedback: what rounding kept back in one step is added to the next.

A buffer holds parameters side by side in each of its rows. A rank keeps residuals only for the
values that it rounds itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm.collectives.slicing import length


class Share(NamedTuple):
    """Some rows and columns of a buffer."""

    height: int  # of the whole buffer
    rows: Sequence[int]
    columns: Sequence[slice]


class Feedback(NamedTuple):
    """The residuals of one buffer. Pickled models hold these fields by position."""

    widths: Mapping[str, int]  # the columns that each parameter takes, in order
    first: Tensor  # [rows, columns] of `share`: what the first rounding lost
    owned: Sequence[slice]  # the columns that this rank sums and rounds again
    second: Tensor  # what that lost, for those columns one after another
    share: Share | None = None  # None is the whole buffer

    def first_at(self, columns: slice) -> Tensor:
        return self.first[:, _packed(self.share.columns, columns) if self.share else columns]

    def second_at(self, columns: slice) -> Tensor:
        return self.second[_packed(self.owned, columns)]

    def owed(self, divisor: float) -> Tensor:
        """For the whole buffer, what this rank must still add to a sum that is then divided."""
        owed = self.first
        if self.share:
            owed = owed.new_zeros(self.share.height, sum(self.widths.values()))
            for span in self.share.columns:
                owed[list(self.share.rows), span] = self.first_at(span)
        for span in self.owned:
            owed[0, span].add_(self.second_at(span), alpha=divisor)
        return owed


class Residuals:
    """A rank's residuals. They follow their parameters into whichever buffer holds them."""

    def __init__(self) -> None:
        self._homes: dict[str, Feedback] = {}  # by parameter

    def of(
        self,
        widths: Mapping[str, int],
        height: int,
        share: Share | None,
        owned: Sequence[slice],
        divisor: float,
        device: torch.device,
    ) -> tuple[Feedback, Tensor | None]:
        """The residuals of a buffer, and any that this rank must carry to their new keepers.

        After the layout changes, a rank holds residuals outside its share. It adds them to its
        values before the sum inside its node, which loses nothing.
        """
        old = self._homes.get(next(iter(widths)))
        if old and (list(old.widths), old.share, old.owned) == (list(widths), share, owned):
            if old.first.device != device:
                old = self._keep(
                    old._replace(first=old.first.to(device), second=old.second.to(device))
                )
            return old, None

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=device)

        owed = None
        if any(name in self._homes for name in widths):
            pieces = [
                self._take_out(name, divisor).to(device)
                if name in self._homes
                else zeros(height, width)
                for name, width in widths.items()
            ]
            owed = torch.cat(pieces, dim=1)
        if share:
            first, carried = zeros(len(share.rows), _total(share.columns)), owed
        else:
            first, carried = zeros(height, sum(widths.values())) if owed is None else owed, None
        return self._keep(Feedback(widths, first, owned, zeros(_total(owned)), share)), carried

    def state(self) -> list[dict[str, Any]]:
        return [
            {
                "widths": dict(widths),
                "first": first.clone(),
                "owned": _pairs(owned),
                "second": second.clone(),
                "share": share and {**share._asdict(), "columns": _pairs(share.columns)},
            }
            for name, (widths, first, owned, second, share) in self._homes.items()
            if name == next(iter(widths))
        ]

    @classmethod
    def from_state(cls, state: Sequence[Mapping[str, Any]]) -> "Residuals":
        """Tensors wait on the CPU, so that a GPU's copies belong to the stream that uses them."""
        residuals = cls()
        for entry in state:
            first, second = (entry[key].to("cpu", torch.float32, copy=True) for key in _TENSORS)
            owned, share = _spans(entry["owned"]), entry.get("share")  # version 1 has no shares
            needed = (*first.shape[:1], sum(entry["widths"].values()))
            if share:
                share = Share(share["height"], list(share["rows"]), _spans(share["columns"]))
                needed = (len(share.rows), _total(share.columns))
            if (first.shape, second.shape) != (needed, (_total(owned),)) or first.dim() != 2:
                raise ValueError(
                    f"state_dict is damaged: the residuals of {', '.join(entry['widths'])} have "
                    f"shapes {tuple(first.shape)} and {tuple(second.shape)}, not {needed} and "
                    f"{(_total(owned),)}; load what state_dict() gave, unchanged"
                )
            residuals._keep(Feedback(dict(entry["widths"]), first, owned, second, share))
        return residuals

    def _keep(self, feedback: Feedback) -> Feedback:
        self._homes.update(dict.fromkeys(feedback.widths, feedback))
        return feedback

    def _take_out(self, name: str, divisor: float) -> Tensor:
        """Break up the buffer that a parameter was in, and give all that this rank owes on it."""
        old = self._homes[name]
        if old.owned or old.share or len(old.widths) > 1:
            pieces = old.owed(divisor).split(list(old.widths.values()), dim=1)
            for (other, width), piece in zip(old.widths.items(), pieces, strict=True):
                self._keep(Feedback({other: width}, piece.clone(), [], piece.new_empty(0)))
        return self._homes[name].first


_TENSORS = ("first", "second")


def _packed(spans: Sequence[slice], columns: slice) -> slice:
    """Where some columns of one span lie, once the spans are put end to end."""
    start = 0
    for span in spans:
        if span.start <= columns.start < span.stop:
            start += columns.start - span.start
            break
        start += length(span)
    return slice(start, start + length(columns))


def _total(spans: Sequence[slice]) -> int:
    return sum(map(length, spans))


def _pairs(spans: Sequence[slice]) -> list[list[int]]:
    return [[span.start, span.stop] for span in spans]


def _spans(pairs: Sequence[Sequence[int]]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairs]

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
    """The rows and columns of a buffer that this rank carries between nodes."""

    height: int  # of the whole buffer
    rows: Sequence[int]
    columns: Sequence[slice]


class Feedback(NamedTuple):
    """The residuals of one buffer. Pickled models hold these fields by position."""

    widths: Mapping[str, int]  # the columns that each parameter takes, in order
    before_sum: Tensor  # what rounding this rank's values lost, as [rows, columns] of `share`
    owned: Sequence[slice]  # the columns that this rank sums and rounds again
    after_sum: Tensor  # what that lost, for those columns one after another
    share: Share | None = None  # None is the whole buffer

    def before_sum_at(self, columns: slice) -> Tensor:
        return self.before_sum[:, _packed(self.share.columns, columns) if self.share else columns]

    def after_sum_at(self, columns: slice) -> Tensor:
        return self.after_sum[_packed(self.owned, columns)]

    def owed(self, divisor: float) -> Tensor:
        """Both residuals as one, over the whole buffer, for this rank to add to its next values.

        `after_sum` was lost from a sum that had been divided. The next sum is divided too, so it
        takes `divisor` times as much to repay it.
        """
        owed = self.before_sum
        if self.share:
            owed = owed.new_zeros(self.share.height, sum(self.widths.values()))
            for span in self.share.columns:
                owed[list(self.share.rows), span] = self.before_sum_at(span)
        for span in self.owned:
            owed[0, span].add_(self.after_sum_at(span), alpha=divisor)
        return owed


class Residuals:
    """A rank's residuals. They follow their parameters into whichever buffer holds them."""

    def __init__(self) -> None:
        self._by_parameter: dict[str, Feedback] = {}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        (self._by_parameter,) = fields.values()  # release 4212b55 pickled it under another name

    def of(
        self,
        widths: Mapping[str, int],
        height: int,
        share: Share | None,
        owned: Sequence[slice],
        divisor: float,
        device: torch.device,
    ) -> tuple[Feedback, Tensor | None]:
        """The residuals of a buffer, and any that this rank must add to its values just once.

        When DDP rebuilds its buckets, or the nodes change, a rank is left with residuals of values
        that another rank now rounds. It adds those to its own values before the exact sum inside
        its node, which hands them over with no loss.
        """
        old = self._by_parameter.get(next(iter(widths)))
        if old and (list(old.widths), old.share, old.owned) == (list(widths), share, owned):
            if old.before_sum.device != device:
                before, after = old.before_sum.to(device), old.after_sum.to(device)
                old = self._keep(old._replace(before_sum=before, after_sum=after))
            return old, None

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=device)

        owed = None
        if any(name in self._by_parameter for name in widths):
            pieces = [
                self._owed_on(name, divisor).to(device)
                if name in self._by_parameter
                else zeros(height, width)
                for name, width in widths.items()
            ]
            owed = torch.cat(pieces, dim=1)
        if share:
            before, carried = zeros(len(share.rows), _total(share.columns)), owed
        else:
            before, carried = zeros(height, sum(widths.values())) if owed is None else owed, None
        return self._keep(Feedback(widths, before, owned, zeros(_total(owned)), share)), carried

    def state(self) -> list[dict[str, Any]]:
        """An entry for each buffer. "first" and "second" are the two roundings' residuals."""
        return [
            {
                "widths": dict(each.widths),
                "first": each.before_sum.clone(),
                "owned": _pairs(each.owned),
                "second": each.after_sum.clone(),
                "share": each.share
                and {**each.share._asdict(), "columns": _pairs(each.share.columns)},
            }
            for name, each in self._by_parameter.items()
            if name == next(iter(each.widths))
        ]

    @classmethod
    def from_state(cls, state: Sequence[Mapping[str, Any]]) -> "Residuals":
        """Tensors wait on the CPU, so that a GPU's copies belong to the stream that uses them."""
        residuals = cls()
        for entry in state:
            before, after = (
                entry[key].to("cpu", torch.float32, copy=True) for key in ("first", "second")
            )
            owned, share = _spans(entry["owned"]), entry.get("share")  # version 1 has no shares
            needed = (*before.shape[:1], sum(entry["widths"].values()))
            if share:
                share = Share(share["height"], list(share["rows"]), _spans(share["columns"]))
                needed = (len(share.rows), _total(share.columns))
            if (before.shape, after.shape) != (needed, (_total(owned),)) or before.dim() != 2:
                raise ValueError(
                    f"state_dict is damaged: the residuals of {', '.join(entry['widths'])} have "
                    f"shapes {tuple(before.shape)} and {tuple(after.shape)}, not {needed} and "
                    f"{(_total(owned),)}; load what state_dict() gave, unchanged"
                )
            residuals._keep(Feedback(dict(entry["widths"]), before, owned, after, share))
        return residuals

    def _keep(self, feedback: Feedback) -> Feedback:
        self._by_parameter.update(dict.fromkeys(feedback.widths, feedback))
        return feedback

    def _owed_on(self, name: str, divisor: float) -> Tensor:
        """All that this rank owes on a parameter, whose old buffer is gone.

        That buffer's residuals are split up by parameter, to wait for each one's new buffer.
        """
        old = self._by_parameter[name]
        if old.owned or old.share or len(old.widths) > 1:
            pieces = old.owed(divisor).split(list(old.widths.values()), dim=1)
            for (other, width), piece in zip(old.widths.items(), pieces, strict=True):
                self._keep(Feedback({other: width}, piece.clone(), [], piece.new_empty(0)))
        return self._by_parameter[name].before_sum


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

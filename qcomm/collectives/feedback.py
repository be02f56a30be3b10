"""Error feedback: what rounding kept back in one step is added to the next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Feedback(NamedTuple):
    """The residuals of one buffer, which holds parameters side by side in each of its rows."""

    widths: Mapping[str, int]  # the columns that each parameter takes, in order
    first: Tensor  # [rows, columns]: what this rank's own encoding lost
    owned: Sequence[slice]  # the columns that this rank sums and encodes again
    second: Tensor  # what that lost, for those columns one after another
    scale: Tensor | None = None  # the loss scale, which residuals are stored without

    def seconds(self) -> Iterator[Tensor]:
        """`second`, cut as `owned` is."""
        return iter(self.second.split([span.stop - span.start for span in self.owned]))


class Residuals:
    """A rank's residuals. They follow their parameters into whichever buffer holds them."""

    def __init__(self) -> None:
        self._homes: dict[str, Feedback] = {}  # by parameter

    def of(
        self,
        widths: Mapping[str, int],
        rows: int,
        owned: Sequence[slice],
        divisor: float,
        device: torch.device,
    ) -> Feedback:
        """The residuals for a buffer whose sum over ranks is divided by `divisor`."""
        feedback = self._homes.get(next(iter(widths)))
        if feedback and (list(feedback.widths), feedback.owned) == (list(widths), owned):
            if feedback.first.device == device:
                return feedback
            first, second = feedback.first.to(device), feedback.second.to(device)
        else:
            pieces = [
                self._evict(name, width, rows, divisor, device) for name, width in widths.items()
            ]
            first = torch.cat(pieces, dim=1)
            second = first.new_zeros(sum(span.stop - span.start for span in owned))
        return self._house(Feedback(widths, first, owned, second))

    def state(self) -> list[dict[str, Any]]:
        return [
            {
                "widths": dict(feedback.widths),
                "first": feedback.first.clone(),
                "owned": [[span.start, span.stop] for span in feedback.owned],
                "second": feedback.second.clone(),
            }
            for name, feedback in self._homes.items()
            if name == next(iter(feedback.widths))
        ]

    @classmethod
    def from_state(cls, state: Sequence[Mapping[str, Any]]) -> "Residuals":
        """Tensors wait on the CPU, so that a GPU's copies belong to the stream that uses them."""
        residuals = cls()
        for entry in state:
            first, second = (entry[key].to("cpu", torch.float32, copy=True) for key in _TENSORS)
            owned = [slice(start, stop) for start, stop in entry["owned"]]
            needed = (sum(entry["widths"].values()), sum(span.stop - span.start for span in owned))
            if first.dim() != 2 or (first.shape[1], second.numel()) != needed:
                raise ValueError(
                    f"state_dict is damaged: the residuals of {', '.join(entry['widths'])} have "
                    f"shapes {tuple(first.shape)} and {tuple(second.shape)}, not {needed} columns; "
                    "load what state_dict() gave, unchanged"
                )
            residuals._house(Feedback(dict(entry["widths"]), first, owned, second))
        return residuals

    def _house(self, feedback: Feedback) -> Feedback:
        self._homes.update(dict.fromkeys(feedback.widths, feedback))
        return feedback

    def _evict(
        self, name: str, width: int, rows: int, divisor: float, device: torch.device
    ) -> Tensor:
        """Break up the buffer that a parameter was in, and give all that this rank owes on it."""
        old = self._homes.get(name)
        if old is None:
            return torch.zeros(rows, width, dtype=torch.float32, device=device)
        if old.owned or len(old.widths) > 1:
            # The chunks get new owners. What an old owner lost after dividing, it now sends before.
            for span, lost in zip(old.owned, old.seconds(), strict=True):
                old.first[0, span].add_(lost, alpha=divisor)
            pieces = old.first.split(list(old.widths.values()), dim=1)
            for (other, columns), piece in zip(old.widths.items(), pieces, strict=True):
                self._house(Feedback({other: columns}, piece.clone(), [], piece.new_empty(0)))
        return self._homes[name].first.to(device)


_TENSORS = ("first", "second")

"""The state that gives a direct `all_reduce` error feedback."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from qcomm.distributed.tensor_lists import name_of
from qcomm.training import checkpoint, placement
from qcomm.training.checkpoint import Record
from qcomm.training.gradients import Reducer
from qcomm.training.placement import Placement
from qcomm.training.policy import Policy
from qcomm.training.residuals import Piece
from qcomm.training.state import State


class ErrorFeedback(State):
    """Adds what quantization lost in one `all_reduce` to the next. Pass it as `error_feedback=`.

    It serves one tensor or list, whose shapes it learns in its first call; the format may change.
    The ranks of a node keep a little over four bytes for each value between them. Each call is a
    step, and one that gives NaN or Inf drops all residuals.
    """

    _kind = "all_reduce"

    def __init__(self) -> None:
        super().__init__(Policy(error_feedback=True))
        self._known: dict[str, Placement] = {}
        self._ranks: list[int] = []  # of the first call's group

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "ranks": self._ranks}

    def _unpickled(self, placements: dict[str, Placement], fields: Mapping[str, Any]) -> None:
        self._known, self._ranks = placements, fields["ranks"]

    def reducer_for(self, tensors: Sequence[Tensor], groups: list[dist.ProcessGroup]) -> Reducer:
        """For `all_reduce` alone."""
        ranks = sorted({rank for group in groups for rank in dist.get_process_group_ranks(group)})
        if self._ranks and ranks != self._ranks:
            raise ValueError(
                f"error_feedback has served ranks {self._ranks}, but group has {ranks}; use one "
                "ErrorFeedback for each group"
            )
        ours = {name_of(index): Placement.whole(t.shape) for index, t in enumerate(tensors)}
        self._check_serves(ours)
        self._known, self._ranks = ours, ranks
        return self._reducer

    def _check_serves(self, others: Mapping[str, Placement]) -> None:
        for name in {**self._known, **others} if self._known and others else ():
            known, other = (side.get(name) for side in (self._known, others))
            if known != other:
                was, now = (f"of shape {p.shape}" if p else "missing" for p in (known, other))
                raise ValueError(
                    f"error_feedback has {name} {was}, but here it is {now}; use one "
                    "ErrorFeedback for each tensor or list, and keep their order"
                )

    def _placements(self) -> Mapping[str, Placement]:
        return self._known

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        raise ValueError("state_dict has version 1, which only hooks saved; start without it")

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        known, pieces = self._known, dict[str, list[Piece]]()
        for record in records:
            checkpoint.check_pieces(record)
            if known and record.placements:
                placement.check_same_model(record.placements, known)
            known = known or dict(record.placements)
            for name, some in record.pieces.items():
                pieces.setdefault(name, []).extend(some)
        self._known = known
        return pieces

    def _first_rank(self, name: str) -> int:
        return min(self._ranks, default=0)

"""Rotation records: how values are mixed before they are scaled and rounded."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Hadamard:
    """The 32-point Walsh-Hadamard transform, which spreads an outlier over its neighbours.

    Value j is first negated if bit j of `flips` is set, so the mean does not land in one output.
    """

    flips: int

    @property
    def signs(self) -> list[int]:
        return [-1 if self.flips >> j & 1 else 1 for j in range(32)]

"""Cut what a rank sends into slices, so that kernels overlap with the transfer."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qcomm import ops
from qcomm.collectives.feedback import Feedback
from qcomm.collectives.link import Link
from qcomm.formats import Format

# Sees what a rank sends: (first column, [rows, columns] values, those values as they decode).
Observer = Callable[[int, Tensor, Tensor], None]


def unit(*formats: Format) -> int:
    """The values between cuts: whole groups, and a multiple of 16 for a GPU's wide loads."""
    return math.lcm(16, *(fmt.group_size for fmt in formats))


def cut(numel: int, step: int, nbytes: int, device: torch.device) -> list[slice]:
    """Cut `numel` values at multiples of `step`, given that they take `nbytes` encoded.

    Each slice costs a fixed time to launch, and a GPU's kernels are so quick that only large ones
    pay. The first one's encoding and the last one's decoding overlap with nothing, so the slices
    taper at both ends.
    """
    least, most = (3 << 17, 1 << 22) if device.type == "cpu" else (1 << 24, 1 << 26)
    count = max(1, min(8, nbytes // least), math.ceil(nbytes / most))
    ends = list(itertools.accumulate(min(k + 1, count - k, 3) for k in range(count)))
    edges = sorted({0, numel, *(numel * end // ends[-1] // step * step for end in ends[:-1])})
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


@dataclass(frozen=True)
class Source:
    """Rows of values to send, and what goes with them. It can be cut by columns."""

    values: Tensor
    residual: Tensor | None = None
    residual_scale: Tensor | None = None
    observer: Observer | None = None
    column: int = 0  # where `values` starts in the whole buffer

    @classmethod
    def of(cls, values: Tensor, feedback: Feedback | None, observer: Observer | None) -> "Source":
        if feedback is None:
            return cls(values, observer=observer)
        return cls(values, feedback.first, feedback.scale, observer)

    def columns(self, span: slice, values: Tensor | None = None) -> "Source":
        """Some columns, perhaps with other `values` in their place."""
        return Source(
            self.values[:, span] if values is None else values,
            None if self.residual is None else self.residual[:, span],
            self.residual_scale,
            self.observer,
            self.column + span.start,
        )

    def encode(self, fmt: Format, link: Link, out: Tensor) -> None:
        """Fill the start of `out`, each row padded to whole groups."""
        rows, length = self.values.shape
        out = out[: rows * fmt.nbytes(length)]
        seed = link.seed(fmt, out.device)
        ops.encode(
            self.values, out, fmt.spec, length, 1.0, self.residual, self.residual_scale, seed
        )
        if self.observer and length:
            decoded = torch.empty(rows, length, dtype=torch.float32, device=out.device)
            ops.decode(out, decoded, fmt.spec, length)
            self.observer(self.column, self.values, decoded)

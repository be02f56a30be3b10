"""Sum up each parameter's quantization error. `segment_table.py` defines the tally."""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qcomm.ref.segment_table import COLUMNS, EMPTY, FOLDS, MOSTS, Magnitudes, Totals

_FOLD: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}

Term = tuple[Tensor, Tensor]  # each value's contribution to a field, and a mask of those that count


def run(
    values: Tensor, decoded: Tensor, table: Tensor, first: int, limit: float, units: Tensor | None
) -> Tensor:
    width = values.shape[1]
    starts = table[:-1, COLUMNS.start] - first
    # `edges` cuts the columns into a parameter, its padding, the next parameter and so on.
    edges = torch.stack([starts, starts + table[:-1, COLUMNS.length]], 1).flatten().clamp(0, width)
    scales: list[Tensor | float] = [1.0] * len(MOSTS)
    if units is not None:
        owner = torch.bucketize(torch.arange(width, device=table.device), starts, right=True) - 1
        scales = [units[:, most].where(units[:, most] > 0, 1.0)[owner] for most in MOSTS]

    terms = _terms(values.double(), decoded.double(), limit, scales)
    fields = []
    for (term, counts), fold, empty in zip(terms, FOLDS, EMPTY, strict=True):
        term = term.where(counts, empty)
        columns = term[0] if len(term) == 1 else _FOLD[fold](term, 0)
        # Unlike a scatter, this adds in a fixed order. Checking `edges` would wait for a device.
        folded = torch.segment_reduce(columns, fold, offsets=edges, unsafe=True, initial=empty)
        fields.append(folded[::2])
    return torch.stack(fields, 1)


def _terms(x: Tensor, y: Tensor, limit: float, scales: list[Tensor | float]) -> Iterator[Term]:
    one, finite, arrived = x.new_ones(()), x.isfinite(), y.isfinite()
    kept, signal, error = finite & arrived, x.abs(), (y - x).abs()
    overflows = ((signal > limit) | y.isinf()) & (finite | arrived)
    yield from Totals(
        numel=(one, torch.ones_like(kept)),
        low=(x, finite),
        high=(x, finite),
        drift=((y - x) / scales[1], kept),
        nans=(one, x.isnan()),
        infs=(one, x.isinf()),
        non_finite_outputs=(one, ~arrived),
        overflows=(one, overflows),
        lost=(one, overflows & ~arrived),
    )
    relative, nonzero = (error / signal).clamp(max=sys.float_info.max), kept & (x != 0)
    spreads = (signal, kept), (error, kept), (relative, nonzero), (signal, nonzero & (y == 0))
    for (size, counts), scale in zip(spreads, scales, strict=True):
        scaled = size / scale
        yield from ((term, counts) for term in Magnitudes(one, size, size, scaled, scaled * scaled))

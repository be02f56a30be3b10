"""Sum a flat buffer of gradients whose rows and columns are unknown, and so cannot be balanced.

The values of a block share a scale, so a large gradient would swamp a small one in the same block.
Each rank marks the blocks where that would happen. A block that any rank marks travels apart from
the rest, as plain floats. The host must learn how many there are, so on a GPU it waits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qcomm.collectives import all_reduce, slicing
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.nodes import Route
from qcomm.collectives.reduce_scatter import reduce_scatter
from qcomm.collectives.slicing import length
from qcomm.formats import Format, get_format, keeping_zeros

_BLOCK = 32  # values; each block of a `rot` group has a scale of its own
_RUN = 8  # neighbouring values whose mean magnitude is taken, so that none is small by chance
# A run is swamped if its block has one that is so many times larger. That marks about one block in
# a hundred of GPT-2's matrices, and at half this ratio several times as many.
_CONTRAST = 16
_REACH, _RANGE = 7, 2.0**30  # a `rot` block that is 2**39 under one of its 7 neighbours is lost
_SWAMPED, _EXACT = 1, 2
_APART = {_SWAMPED: get_format("bf16"), _EXACT: get_format("fp32")}


def flat_sum(
    route: Route,
    output: Tensor,
    values: Tensor,
    fmt: Format,
    divisor: float,
    encoder: Encoder,
    exact: Sequence[slice],
) -> None:
    """An all-reduce if `output` is as long as `values`, and otherwise a reduce-scatter.

    The spans of `values` in `exact` are not rounded.
    """
    fmt, rows = keeping_zeros(fmt), values.view(-1, len(output))
    block = _BLOCK if fmt.codec == "rot" else math.lcm(_BLOCK, fmt.group_size)
    known = _known_marks(exact, len(rows), len(output), block).to(values.device, non_blocking=True)
    for window in slicing.windows(slice(0, len(output)), block, len(rows)):
        padded = torch.nn.functional.pad(rows[:, window], (0, -length(window) % block))
        blocks, first = padded.view(len(rows), -1, block), window.start // block
        ours = torch.maximum(_swamped(blocks), known[:, first : first + blocks.shape[1]])
        with route.scratch:
            shares = route.zeroed_shares(ours.numel())
            shares.view(-1)[: ours.numel()] = ours.view(-1)
            marks = route.largest(shares)[: ours.numel()].to("cpu", copy=True).view(ours.shape)

        apart = []
        for mark, wide in _APART.items():
            places = (marks == mark).nonzero()
            is_ours = (places[:, 0] == route.rank % len(rows)).nonzero()[:, 0]
            places, is_ours = (t.to(values.device, non_blocking=True) for t in (places, is_ours))
            taken = blocks[places[:, 0], places[:, 1]]
            blocks[places[:, 0], places[:, 1]] = taken.new_zeros(())
            _all_reduce(route, taken.view(-1), wide, divisor, Encoder())
            apart.append((places[is_ours, 1], taken[is_ours]))

        result = padded[0] if len(rows) == 1 else torch.empty_like(padded[0])
        if len(rows) == 1:
            _all_reduce(route, result, fmt, divisor, encoder)
        else:
            reduce_scatter(route, result, padded, slice(0, len(result)), fmt, divisor, encoder)
        for columns, sums in apart:
            result.view(-1, block)[columns] = sums
        output[window] = result[: length(window)]


def _all_reduce(
    route: Route, values: Tensor, fmt: Format, divisor: float, encoder: Encoder
) -> None:
    windows = all_reduce.plan(route, slice(0, len(values)), fmt, fmt)
    all_reduce.all_reduce(route, windows, values, divisor, encoder)


def _known_marks(exact: Sequence[slice], height: int, width: int, block: int) -> Tensor:
    marks = torch.zeros(height, math.ceil(width / block), dtype=torch.uint8, device="cpu")
    for span in exact:
        ends = span.start, span.stop - 1
        first, last = (end // width * marks.shape[1] + end % width // block for end in ends)
        marks.view(-1)[first : last + 1] = _EXACT
    return marks


def _swamped(blocks: Tensor) -> Tensor:
    """A mark for each of the [rows, blocks, values]. Runs of zeros are safe, and do not count."""
    magnitudes = blocks.abs().float()
    runs = magnitudes.unflatten(2, (-1, _RUN)).mean(3)
    peaks = runs.amax(2)
    nearby = torch.nn.functional.max_pool1d(peaks, 2 * _REACH + 1, 1, _REACH)
    least = torch.maximum(peaks / _CONTRAST, nearby / _RANGE)
    runs.masked_fill_(runs == 0, math.inf)
    marks = runs.amin(2) < least
    # A small gradient in the next block, or the last, may reach a few values into this one.
    marks[:, 1:] |= torch.maximum(runs[:, :-1, -1], magnitudes[:, 1:, 0] / 4) < least[:, 1:]
    marks[:, :-1] |= torch.maximum(runs[:, 1:, 0], magnitudes[:, :-1, -1] / 4) < least[:, :-1]
    marks[:, 0] = marks[:, -1] = True  # whose neighbours are out of sight
    return marks.to(torch.uint8)

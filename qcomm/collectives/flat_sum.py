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
from qcomm.collectives.reduce_scatter import reduce_scatter
from qcomm.collectives.slicing import length
from qcomm.comm.route import Route
from qcomm.formats import Format, get_format, keeping_zeros

_BLOCK = 32  # values; each block of a `rot` group has a scale of its own
_RUN = 8  # neighbouring values whose mean magnitude is taken, so that none is small by chance
# A run is swamped if its block has one that is so many times larger. That marks about one block in
# a hundred of GPT-2's matrices, and at half this ratio several times as many.
_CONTRAST = 16
_LEEWAY = 4  # times by which one value of a small gradient may pass its run's mean
_CACHED = 1 << 14  # runs that a CPU takes at a time
_RANGE = 2.0**30  # a `rot` block that is 2**39 under another of its group is lost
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

    The groups that touch a span of `exact` are not quantized. If the spans include every place
    where two parameters meet, no parameter's result depends on another's values. So one that
    tensor parallelism replicates, between others that it shards, stays the same on those ranks.
    """
    fmt, rows = keeping_zeros(fmt), values.view(-1, len(output))
    block = _BLOCK if fmt.codec == "rot" else math.lcm(_BLOCK, fmt.group_size)
    group = math.lcm(block, fmt.group_size)
    known = _known_marks(exact, len(rows), len(output), group).repeat_interleave(group // block, 1)
    known = known.to(values.device, non_blocking=True)
    for window in slicing.windows(slice(0, len(output)), group, len(rows)):
        count, first = math.ceil(length(window) / block), window.start // block
        with route.scratch:
            blocks = route.scratch.take(len(rows), count, block, dtype=values.dtype)
            blocks[:, -1] = 0
            blocks.flatten(1)[:, : length(window)] = rows[:, window]
            ours = _marks(blocks, known[:, first : first + count], reach=group // block - 1)
            room = route.room_for_largest(ours.numel())
            room[: ours.numel()] = ours.view(-1)
            route.largest(room)
            marks = room[: ours.numel()].cpu().view(ours.shape)
            output[window] = _sum(route, blocks, marks, fmt, divisor, encoder)[: length(window)]


def _sum(
    route: Route, blocks: Tensor, marks: Tensor, fmt: Format, divisor: float, encoder: Encoder
) -> Tensor:
    """Return this rank's row of the sum of `blocks`, [rows, blocks, values], which may change."""
    places, apart = marks.nonzero(), []
    for mark, wide in _APART.items():
        chosen = places[marks[places.unbind(1)] == mark]
        ours = (chosen[:, 0] == route.rank % len(blocks)).nonzero()[:, 0]
        chosen, ours = (each.to(blocks.device, non_blocking=True) for each in (chosen, ours))
        taken = blocks[chosen.unbind(1)]
        blocks[chosen.unbind(1)] = taken.new_zeros(())
        _all_reduce(route, taken.view(-1), wide, divisor, Encoder())
        apart.append((chosen[ours, 1], taken[ours]))

    rows = blocks.flatten(1)
    if len(rows) == 1:
        _all_reduce(route, result := rows[0], fmt, divisor, encoder)
    else:
        result = route.scratch.take(rows.shape[1], dtype=rows.dtype)
        reduce_scatter(route, result, rows, slice(0, len(result)), fmt, divisor, encoder)
    for columns, sums in apart:
        result.view(blocks.shape[1:])[columns] = sums
    return result


def _all_reduce(
    route: Route, values: Tensor, fmt: Format, divisor: float, encoder: Encoder
) -> None:
    windows = all_reduce.plan(route, slice(0, len(values)), fmt, fmt)
    all_reduce.all_reduce(route, windows, values, divisor, encoder)


def _known_marks(exact: Sequence[slice], height: int, width: int, group: int) -> Tensor:
    marks = torch.zeros(height, math.ceil(width / group), dtype=torch.uint8, device="cpu")
    for span in exact:
        ends = span.start, span.stop - 1
        first, last = (end // width * marks.shape[1] + end % width // group for end in ends)
        marks.view(-1)[first : last + 1] = _EXACT
    return marks


def _marks(blocks: Tensor, known: Tensor, reach: int) -> Tensor:
    """Return a mark for each block of [rows, blocks, values], given those that are `known`.

    A block may share a group with those within `reach` of it. Runs of zeros swamp nothing, and
    neither do blocks that travel apart in any case.
    """
    runs = _mean_magnitudes(blocks.view(-1, _RUN)).view(*blocks.shape[:2], -1)
    runs.masked_fill_(known[:, :, None] != 0, 0)
    peaks = runs.amax(2)
    nearby = torch.nn.functional.max_pool1d(peaks, 2 * reach + 1, 1, reach)
    least = torch.maximum(peaks / _CONTRAST, nearby / _RANGE)
    runs.masked_fill_(runs.logical_not(), math.inf)
    marks = runs.amin(2) < least
    first, last = (blocks[:, :, end].abs() / _LEEWAY for end in (0, -1))
    # A small gradient in the next block, or the last, may reach a few values into this one.
    marks[:, 1:] |= torch.maximum(runs[:, :-1, -1], first[:, 1:]) < least[:, 1:]
    marks[:, :-1] |= torch.maximum(runs[:, 1:, 0], last[:, :-1]) < least[:, :-1]
    marks[:, 0] = marks[:, -1] = True  # their neighbours lie outside this window
    return torch.maximum(marks.to(torch.uint8), known)


def _mean_magnitudes(runs: Tensor) -> Tensor:
    """On a CPU a product is several times as quick as `mean`, in pieces that stay in cache."""
    if not runs.is_cpu:
        return runs.abs().mean(1, dtype=torch.float32)
    means = runs.new_empty(len(runs), dtype=torch.float32)
    weights = means.new_full((_RUN,), 1 / _RUN)
    for some, out in zip(runs.split(_CACHED), means.split(_CACHED), strict=True):
        torch.mv(some.abs().float(), weights, out=out)
    return means

"""The bench's inputs, and the check of a result against float64.

Each rank's input repeats its own short run of Gaussian values. Every rank draws all the runs, so it
knows the true result at any size without communication.
"""

import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.cli.bench.collectives import Collective
from qcomm.comm.lane import lane_of
from qcomm.formats import Format

WINDOW = 1024  # the values over which an error is averaged; a share is whole windows
_PERIOD = 8191  # a prime, so that a chunk in the wrong place has the wrong values
_AT_ONCE = 1 << 18  # the values that are widened to float64 together
# Rounding to bf16 errs by at most 2^-8 of a value, and is uniform within that.
_BF16_ERROR = 2**-8 / math.sqrt(3)
_MARGIN = 1.5  # a window's RMS error has a standard deviation of about 4%


class Check(NamedTuple):
    error: float  # the RMS error of the worst window on any rank, over the true values' RMS
    error_limit: float
    check: str  # "ok", "WRONG" or "RANKS DIFFER"


class Truth:
    def __init__(self, device: torch.device) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        # NumPy's generator gives the same values on every kind of processor.
        runs = np.random.default_rng(0).standard_normal((self._ranks, _PERIOD), np.float32)
        self._runs = torch.from_numpy(runs).bfloat16().to(device)
        self._sum = self._runs.sum(0, keepdim=True, dtype=torch.float64)
        world: Any = dist.group.WORLD
        route = lane_of([world], device).run(lambda lane: lane.route)
        self._summed_in_bf16 = max(map(len, route.grid)) if route.whole else 1

    def input(self, length: int) -> Tensor:
        return self._runs[self._rank].repeat(math.ceil(length / _PERIOD))[:length]

    def check(self, collective: Collective, output: Tensor, fmt: Format | None) -> Check:
        """Check qcomm's result in `fmt`, or torch's if that is None. This is a collective."""
        sources = self._sum if collective.sums else self._runs
        rows = output.view(len(sources), -1)
        length, width = rows.shape[1], max(1, _AT_ONCE // len(rows) // WINDOW) * WINDOW
        offset = 0 if collective.same_output else self._rank * length
        repeated = sources.repeat(1, min(width, length) // _PERIOD + 2)
        worst = self._sum.new_zeros(())
        for index, part in enumerate(rows.split(width, 1)):
            truth = repeated.narrow(1, (offset + index * width) % _PERIOD, part.shape[1])
            squares = part.double().sub_(truth).square_().unflatten(1, (-1, WINDOW))
            worst = worst.maximum(squares.mean(2).max())
        variance = self._ranks if collective.sums else 1
        error = math.sqrt(worst.nan_to_num(math.inf, math.inf).item() / variance)

        crc = 0
        if collective.same_output:
            crc = zlib.crc32(output.cpu().view(torch.uint8).numpy().data)
        dist.all_reduce(most := worst.new_tensor([error, crc, -crc]), dist.ReduceOp.MAX)
        error, highest, minus_lowest = most.tolist()
        limit = error_limit(collective, fmt, self._ranks, self._summed_in_bf16)
        verdict = "WRONG" if error > limit else "RANKS DIFFER" if highest + minus_lowest else "ok"
        return Check(error, limit, verdict)


def error_limit(collective: Collective, fmt: Format | None, ranks: int, in_bf16: int = 1) -> float:
    """Independent errors add in squares, as do the ranks' values.

    So quantizing all the terms of a sum errs as much as quantizing the sum. torch copies exactly,
    and rounds to bf16 after each addition. qcomm does so among `in_bf16` ranks, which on NCCL are
    those of a node, and rounds once more at the end.
    """
    if fmt is None:
        return _MARGIN * _BF16_ERROR * math.sqrt(ranks - 1) if collective.sums else 0.0
    in_bf16 = in_bf16 if collective.sums else 1
    variance = collective.passes * _gaussian_error(fmt) ** 2 + in_bf16 * _BF16_ERROR**2
    return _MARGIN * math.sqrt(variance)


@functools.cache
def _gaussian_error(fmt: Format) -> float:
    """Return the error behind the SNR in docs/formats.md, from `ref` and not the timed kernels."""
    values = torch.from_numpy(np.random.default_rng(1).standard_normal(1 << 14, np.float32))
    values[::256] = 0  # a sum can be zero, which costs precision with `keep_zeros`
    errors = []
    with qcomm.use_backend("ref"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # all ranks need the same limit
        for x in (values * 2 ** (step / 4) for step in range(4)):  # a scale may be a power of two
            errors.append((qcomm.decode(qcomm.encode(x, fmt), fmt, len(x)) - x).norm() / x.norm())
    return float(max(errors))

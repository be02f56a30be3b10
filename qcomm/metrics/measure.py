"""The error that one format causes in one tensor."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcomm import checks, ops
from qcomm.formats import FLOAT32_MAX, Format, get_format
from qcomm.metrics.reports import ErrorReport, from_tally
from qcomm.metrics.slices import slices
from qcomm.metrics.tally import Tally, reduce


def measure_error(x: Tensor, format: str | Format) -> ErrorReport:
    """Report how `decode(encode(x, format), format)` differs from `x`.

    `x` is a float tensor of any shape, stride and device. It is read in slices, so this takes under
    64 MiB beside it. Stochastic formats get fixed seeds: torch's random numbers are left alone.

    Raises:
        TypeError: `x` is not a dense float tensor with values of its own. A DTensor needs
            `to_local()`.
    """
    fmt = get_format(format)
    check_measurable("x", x)
    return error_report(round_trip(x, fmt), fmt, fmt.nbytes(x.numel()))


def check_measurable(name: str, x: Any) -> None:
    checks.tensor(name, x)
    if hasattr(x, "to_local"):
        raise TypeError(f"{name} is a DTensor; pass {name}.to_local() or {name}.full_tensor()")
    if x.is_meta:
        raise TypeError(f"{name} is a meta tensor, which has no values; pass a real one")
    if x.dtype is torch.float4_e2m1fn_x2 or not x.dtype.is_floating_point:
        checks.floating(name, x)


def round_trip(x: Tensor, fmt: Format) -> Tally:
    rows = reduce(_decoded_slices(x, fmt), _limit(fmt))
    return sum((Tally.of(numel, sums.tolist()) for numel, sums in rows), Tally())


def _decoded_slices(x: Tensor, fmt: Format) -> Iterator[tuple[Tensor, Tensor]]:
    seeds, numel = random.Random(0), 0
    for values in slices(x, fmt.group_size):
        if len(values) != numel:  # the first slice and the last
            numel = len(values)
            payload = values.new_empty(fmt.nbytes(numel), dtype=torch.uint8)
            decoded = values.new_empty(numel, dtype=torch.float32)
        seed = torch.tensor(seeds.getrandbits(32), device=x.device) if fmt.is_stochastic else None
        ops.encode(values, payload, fmt.spec, numel, seed=seed)
        ops.decode(payload, decoded, fmt.spec, numel)
        yield values, decoded


def error_report(tally: Tally, fmt: Format, nbytes: int) -> ErrorReport:
    bits = 8 * nbytes / tally.numel if tally.numel else fmt.bits_per_value
    return from_tally(ErrorReport, tally, format=fmt.spec, bits_per_value=bits)


def _limit(fmt: Format) -> float:
    """The largest magnitude that the format does not clamp. Every format starts from float32."""
    return FLOAT32_MAX if fmt.keeps_non_finite else fmt.top

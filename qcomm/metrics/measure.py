"""The error that one format causes in one tensor."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import ops
from qcomm.formats import FLOAT32_MAX, Format, get_format
from qcomm.metrics.reports import ErrorReport, from_tally
from qcomm.metrics.slices import slices
from qcomm.metrics.tally import Tally, fetch, reduce
from qcomm.ref.segment_table import Entry


def measure_error(x: Tensor, format: str | Format) -> ErrorReport:
    """Report how `decode(encode(x, format), format)` differs from `x`.

    `x` is a float tensor of any shape, stride and device. It is read in slices, so this takes under
    64 MiB beside it. Stochastic formats get fixed seeds: torch's random numbers are left alone.
    Of a DTensor it measures this rank's shard, and does not communicate.

    Raises:
        TypeError: `x` is not a dense float tensor with values of its own.
    """
    fmt = get_format(format)
    check_measurable("x", x)
    tally = round_trip(x, fmt)
    return error_report(tally, fmt, fmt.nbytes(int(tally.numel)))


def check_measurable(name: str, x: Any) -> None:
    x = _local(x)
    if hasattr(x, "local_shards"):
        raise TypeError(f"{name} is a {type(x).__name__}; pass one of {name}.local_shards()")
    checks.tensor(name, x)
    if x.is_meta:
        raise TypeError(f"{name} is a meta tensor, which has no values; pass a real one")
    if not is_measurable(x.dtype):
        checks.floating(name, x)


def is_measurable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype is not torch.float4_e2m1fn_x2


def _local(x: Any) -> Any:
    """This rank's shard of a DTensor, and anything else as it is."""
    return x.to_local() if isinstance(x, Tensor) and hasattr(x, "to_local") else x


def round_trip(x: Tensor, fmt: Format) -> Tally:
    x, tally = _local(x), Tally()
    whole = torch.tensor([Entry(0, x.numel()), Entry(x.numel())], device=x.device)
    for values, decoded in _decoded_slices(x, fmt):
        (more,) = fetch([reduce(values[None], decoded[None], whole, 0, _limit(fmt))])
        tally += more
    return tally


def is_two_valued(x: Tensor, report: ErrorReport) -> bool:
    """Whether every finite value is the least or the greatest that `report` found in `x`."""
    low, high = report.min_value, report.max_value
    return not any(((low < values) & (values < high)).any() for values in slices(_local(x)))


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

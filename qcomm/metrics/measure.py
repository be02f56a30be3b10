"""Measure the error that one format causes in one tensor."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import ops
from qcomm.formats import FLOAT32_MAX, Format, get_format, round_up
from qcomm.metrics.reports import ErrorReport, from_tally
from qcomm.metrics.tally import Tally, fetch, tally_segments
from qcomm.ref.segment_table import Entry

# Shorter slices spend their time on call overhead, and longer ones do not fit in a CPU's cache.
_SLICE_LENGTH = 1 << 17


def measure_error(x: Tensor, format: str | Format) -> ErrorReport:
    """Report how `decode(encode(x, format), format)` differs from `x`.

    `x` is a float tensor of any shape, stride and device. It is read in slices, with under 64 MiB
    of extra memory. Stochastic formats get fixed seeds, so torch's random state does not change.
    For a DTensor, each rank measures its own shard without communicating.

    Raises:
        TypeError: `x` is not a dense float tensor, or is a meta tensor or a `ShardedTensor`.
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
    """Return this rank's shard of a DTensor, and any other value unchanged."""
    return x.to_local() if isinstance(x, Tensor) and hasattr(x, "to_local") else x


def round_trip(x: Tensor, fmt: Format) -> Tally:
    """Encode and decode `x`, and return the sums that describe the error."""
    x, tally = _local(x), Tally()
    whole = torch.tensor([Entry(0, x.numel()), Entry(x.numel())], device=x.device)
    for values, decoded in _decoded_slices(x, fmt):
        (more,) = fetch([tally_segments(values[None], decoded[None], whole, 0, _clamp_limit(fmt))])
        tally += more
    return tally


def is_two_valued(x: Tensor, report: ErrorReport) -> bool:
    """Return whether every finite value of `x` is its minimum or maximum, as in a mask."""
    low, high = report.min_value, report.max_value
    return not any(((low < values) & (values < high)).any() for values in _slices(_local(x)))


def _decoded_slices(x: Tensor, fmt: Format) -> Iterator[tuple[Tensor, Tensor]]:
    seeds, numel = random.Random(0), 0
    for values in _slices(x, fmt.group_size):
        if len(values) != numel:  # true for the first slice, and for a shorter last one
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


def _clamp_limit(fmt: Format) -> float:
    """Return the largest magnitude that `fmt` does not clamp. Every format casts to fp32 first."""
    return FLOAT32_MAX if fmt.keeps_non_finite else fmt.top


def _slices(x: Tensor, unit: int = 1) -> Iterator[Tensor]:
    """Yield flat slices of `x` in row-major order, cut at multiples of `unit`.

    Slices are float32 unless `x` is float64. They may share a buffer, so use each before the next.
    """
    length = round_up(_SLICE_LENGTH, unit)
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    x, numel = x.detach(), x.numel()
    if x.is_contiguous():
        x = x.view(-1)
        if x.dtype is dtype and not x.is_neg():
            yield from (x[start : start + length] for start in range(0, numel, length))
            return
    buffer = torch.empty(min(length, numel), dtype=dtype, device=x.device)
    for start in range(0, numel, length):
        piece = buffer[: numel - start]
        _fill(piece, x, start)
        yield piece


def _fill(out: Tensor, x: Tensor, start: int) -> None:
    """Copy `x.flatten()[start:]` until `out` is full, without flattening `x`."""
    row = x.numel() // len(x)
    while room := out.numel():
        index, offset = divmod(start, row)
        if offset or room < row:
            done = min(row - offset, room)
            _fill(out[:done], x[index], offset)
        else:
            rows = x[index : index + room // row]
            done = rows.numel()
            out[:done].view(rows.shape).copy_(rows)
        out, start = out[done:], start + done

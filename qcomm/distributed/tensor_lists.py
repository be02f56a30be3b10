"""All-reduce a list of tensors as the hooks do a model's gradients, with or without residuals."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.codec import backends
from qcomm.collectives import slicing
from qcomm.comm import agreement
from qcomm.comm.lane import Job, Lane
from qcomm.comm.route import Route
from qcomm.formats import Format
from qcomm.training import overflow
from qcomm.training.gradients import Reducer, Reduction
from qcomm.training.layout import Segment


class Bucket(NamedTuple):
    """Tensors of one dtype that travel together."""

    indices: list[int]
    segments: list[Segment]


def name_of(index: int) -> str:
    """Return the name of a tensor of the list in a `state_dict`."""
    return f"tensor[{index}]"


def job(
    tensors: Sequence[Tensor],
    formats: tuple[Format, Format],
    divisor: float,
    with_residuals: Reducer | None,
) -> Job:
    """Return a job that sums the detached `tensors` over the ranks and divides, in place."""
    backends.resolve(tensors[0])  # an unusable backend raises here, before anything is sent
    noisy = [fmt.spec for fmt in formats if fmt.is_stochastic]
    if noisy and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"format={noisy[0]!r} would repeat its noise in every replay of this CUDA graph; "
            "reduce one tensor without error_feedback, or use a deterministic format"
        )
    likes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
    buckets, summary = _plan(likes, *formats, slicing.WINDOW)
    settings = {
        "operation": "all_reduce",
        "format": formats[0].spec,
        "gather_format": formats[1].spec,
        "op": "SUM" if divisor == 1 else "AVG",
        "tensors": summary,
        "error_feedback": with_residuals is not None,
    }

    # Only inference mode can write both normal tensors and those that were made in that mode.
    @torch.inference_mode()
    def run(lane: Lane) -> None:
        lane.agree(settings)
        reducer = with_residuals or lane.cached(Reducer, *settings.values())
        _all_reduce(lane.route, reducer, buckets, tensors, divisor)

    return run


@functools.lru_cache(maxsize=256)
def _plan(
    likes: tuple[tuple[torch.Size, torch.dtype], ...], fmt: Format, gather_fmt: Format, most: int
) -> tuple[list[Bucket], str]:
    """Return buckets of at most `most` values or one tensor, and a summary for ranks to compare."""
    found: list[Bucket] = []
    filling: dict[torch.dtype, tuple[Bucket, int]] = {}
    for index, (shape, dtype) in enumerate(likes):
        if not shape.numel():
            continue
        bucket, numel = filling.get(dtype, (None, 0))
        if bucket is None or numel + shape.numel() > most:
            found.append(bucket := Bucket([], []))
            numel = 0
        like = torch.empty(shape, device="meta")
        bucket.indices.append(index)
        bucket.segments.append(Segment.of(name_of(index), like, fmt, gather_fmt))
        filling[dtype] = bucket, numel + shape.numel()
    values, digest = sum(shape.numel() for shape, _ in likes), agreement.digest(likes) % 2**32
    return found, f"{len(likes)} of {values} values (shapes and dtypes {digest:08x})"


def _all_reduce(
    route: Route,
    reducer: Reducer,
    buckets: Sequence[Bucket],
    tensors: Sequence[Tensor],
    divisor: float,
) -> None:
    """Reduce all the buckets, as one step of `reducer`."""
    peaks = []
    for indices, segments in buckets:
        some = [tensors[index] for index in indices]
        in_place = len(some) == 1 and some[0].is_contiguous() and not some[0].is_neg()
        if in_place:
            flat = some[0].view(-1)
        else:
            flat = some[0].new_empty(sum(each.numel() for each in some))
            parts = flat.split([each.numel() for each in some])
            views = [part.view(each.shape) for part, each in zip(parts, some, strict=True)]
            for view, each in zip(views, some, strict=True):
                view.copy_(each)
        reducer.all_reduce(route, flat, Reduction(segments, divisor, {"operation": "all_reduce"}))
        if not in_place:
            for view, each in zip(views, some, strict=True):
                each.copy_(view)
        if reducer.residuals:
            peaks.append(overflow.peak(flat))
    reducer.end_pass(~(torch.stack(peaks).amax() < math.inf) if peaks else None)
    reducer.go_to(reducer.step + 1)

"""Turn one of torch's own sums into a job, once a region knows that it holds gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.collectives import jobs
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.flat_sum import flat_sum
from qcomm.comm import meter
from qcomm.comm.lane import Job, Lane
from qcomm.formats import Format, get_format
from qcomm.training.accumulation import Earlier
from qcomm.training.gradients import Reducer, Reduction
from qcomm.training.layout import Segment

_VALUES_PER_EXPONENT = 32  # the fewest at which balancing a matrix is worth its bytes
_FP32 = get_format("fp32")


class Gradients(NamedTuple):
    """What is known of a buffer of gradients."""

    segments: Sequence[Segment] = ()  # of one rank's part of the result; their formats are ignored
    earlier: Earlier | None = None
    exact: Sequence[slice] = ()  # in a flat buffer: where parameters meet, and any gaps
    wrapper: str = ""  # "DDP" or "FSDP2", if qcomm has a hook for what sends it

    def layout(self, tensor: Tensor, shards: int) -> Sequence[Segment]:
        """Return the segments: one for a matrix, whose shape gives its rows; none if flat."""
        if self.segments or self.exact or tensor.dim() < 2 or len(tensor) % shards:
            return self.segments
        shard = torch.empty(len(tensor) // shards, *tensor.shape[1:], device="meta")
        segment = Segment.of("tensor", shard, _FP32, _FP32, shards=shards)
        if not segment.row_width:
            return []
        exponents = tensor.numel() // segment.row_width + segment.row_width // segment.taps
        return [segment] if exponents * _VALUES_PER_EXPONENT <= tensor.numel() else []


def job(
    known: Gradients, output: Tensor, input: Tensor, divisor: float, fmt: Format, encoder: Encoder
) -> Job:
    """An all-reduce if `output` is `input`, and otherwise a reduce-scatter."""
    shards = input.numel() // output.numel()
    segments = [each.in_formats(fmt, fmt) for each in known.layout(input, shards)]
    collective = "all_reduce" if output is input else "reduce_scatter"
    operation = collective if output is input else "reduce_scatter_tensor"
    settings = jobs.settings_of(operation, fmt, output, input, input.numel(), divisor)
    settings["contents"] = "gradients by parameter" if segments else "flat gradients"

    def algorithm(lane: Lane, out: Tensor, values: Tensor) -> None:
        if not (segments and lane.agreed):  # a reducer checks too, but only after finding the route
            lane.agree(settings)
        if not segments:
            route, before = lane.route, lane.route.sent
            flat_sum(route, out, values, fmt, divisor, encoder, known.exact)
            meter.total.add(route.sent - before, route.fewest_bytes(collective, values))
            return
        reducer = lane.cached(Reducer, *segments)
        reduction = Reduction(segments, divisor, settings, earlier=known.earlier)
        if shards == 1:
            reducer.all_reduce(lane.route, values, reduction)
        else:  # a reducer balances its input in place, which only FSDP2's own buffer allows
            reducer.reduce_scatter(
                lane.route, out, values if known.segments else values.clone(), reduction
            )
        reducer.go_to(reducer.step + 1)  # for new noise

    return jobs.on_flat_tensors(algorithm, output, input, spares_input=output is not input)

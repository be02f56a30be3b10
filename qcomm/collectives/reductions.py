"""All-reduce and reduce-scatter. Each chunk goes to an owner, who sums it in fp32."""

import functools
import math

import torch
from torch import Tensor

from qcomm import ops
from qcomm.collectives.feedback import Feedback
from qcomm.collectives.link import Link, Transfer
from qcomm.collectives.operation import Arrival, Steps
from qcomm.collectives.slicing import Observer, Source, cut, unit
from qcomm.formats import Format, get_format, round_up

_FP32 = get_format("fp32")
_EXACT = {fmt.dtype: fmt for fmt in map(get_format, ("fp16", "bf16"))}


def reduce_scatter(
    link: Link,
    output: Tensor,
    input: Tensor,
    fmt: Format,
    divisor: float,
    feedback: Feedback | None = None,
    observer: Observer | None = None,
) -> list[Steps]:
    """Sum row r of every rank's `input` into rank r's `output`. Both are flat."""

    def steps(source: Source, out: Tensor) -> Steps:
        sizes = [fmt.nbytes(out.numel())] * link.world
        transfer = link.swap(sizes, sizes, out.device, functools.partial(source.encode, fmt, link))
        yield Arrival(transfer, functools.partial(_sum_into, out, fmt, divisor, link.world))

    length = output.numel()
    link.traffic.plain += (link.world - 1) * length * input.element_size()
    whole = Source.of(input.view(link.world, length), feedback, observer)
    spans = cut(length, unit(fmt), link.world * fmt.nbytes(length), input.device)
    return [steps(whole.columns(span), output[span]) for span in spans]


class AllReduce:
    """An all-to-all of encoded chunks, a `recode` on each chunk's owner, and an all-gather.

    Every rank, the owner too, decodes the same bytes. Chunks and slices are whole groups of both
    formats, so the result does not depend on how the tensor is cut.

    With an `inner` link, the ranks of a node first share out the tensor and sum it exactly. Each
    then all-reduces its share over `link`, between nodes, and they gather the shares exactly.
    """

    def __init__(
        self, link: Link, inner: Link | None, fmt: Format, gather_fmt: Format, average: bool
    ) -> None:
        if inner and link.world == 1:  # one node: nothing crosses the network
            link, inner, fmt, gather_fmt = inner, None, _FP32, _FP32
        self.link, self.fmt, self.gather_fmt = link, fmt, gather_fmt
        self.inner = inner if inner and inner.world > 1 else None
        self.world = link.world * (inner.world if inner else 1)
        self.divisor = float(self.world if average else 1)
        self._unit = unit(fmt, gather_fmt)

    def slices(
        self, flat: Tensor, feedback: Feedback | None = None, observer: Observer | None = None
    ) -> list[Steps]:
        whole = Source.of(flat.view(1, -1), feedback, observer)
        seconds = feedback.seconds() if feedback else None
        steps = functools.partial(self._two_levels, self.inner) if self.inner else self._one_level
        return [
            steps(whole.columns(span), next(seconds) if seconds else None, flat.element_size())
            for span in self._spans(flat)
        ]

    def owned(self, flat: Tensor) -> list[slice]:
        """The chunk of each slice that this rank encodes a second time."""
        spans = self._spans(flat)
        for link in filter(None, (self.inner, self.link)):
            spans = [self._share(link, span) for span in spans]
        return spans

    def _spans(self, flat: Tensor) -> list[slice]:
        numel = flat.numel() if self.world > 1 else 0
        nbytes = self.fmt.nbytes(numel) * self.link.world // self.world
        return cut(numel, self._unit * self.world, nbytes, flat.device)

    def _chunk(self, link: Link, numel: int) -> int:
        """The room for each rank's chunk. The last chunks may leave some or all of it unused."""
        return round_up(max(1, math.ceil(numel / link.world)), self._unit)

    def _share(self, link: Link, span: slice) -> slice:
        chunk = self._chunk(link, span.stop - span.start)
        start = min(span.start + link.rank * chunk, span.stop)
        return slice(start, min(start + chunk, span.stop))

    def _scatter(self, link: Link, source: Source, fmt: Format) -> tuple[Transfer, int, slice]:
        """Send each chunk to its owner. Also gives the room for a chunk, and this rank's span."""
        numel = source.values.numel()
        chunk = self._chunk(link, numel)
        sizes = [fmt.nbytes(chunk)] * link.world
        fill = functools.partial(source.encode, fmt, link)
        transfer = link.swap(sizes, sizes, source.values.device, fill)
        return transfer, chunk, self._share(link, slice(0, numel))

    def _one_level(self, source: Source, second: Tensor | None, itemsize: int) -> Steps:
        link, fmt, out_fmt, values = self.link, self.fmt, self.gather_fmt, source.values
        scattered, chunk, ours = self._scatter(link, source, fmt)
        link.traffic.plain += 2 * (link.world - 1) * values.numel() * itemsize // link.world
        yield None

        numel = ours.stop - ours.start
        parts = scattered.wait().view(link.world, -1)[:, : fmt.nbytes(numel)]

        def recode(out: Tensor) -> None:
            out, seed = out[: out_fmt.nbytes(numel)], link.seed(out_fmt, out.device)
            feedback = (second, source.residual_scale)
            ops.recode(parts, out, fmt.spec, out_fmt.spec, numel, self.divisor, *feedback, seed)

        gathered = link.gather(out_fmt.nbytes(chunk), values.device, recode)
        scattered.release()
        yield Arrival(gathered, functools.partial(_sum_into, values, out_fmt, 1.0, 1))

    def _two_levels(
        self, inner: Link, source: Source, second: Tensor | None, itemsize: int
    ) -> Steps:
        values = source.values
        # This sends all of the residual, so none is stranded when a rank's share changes.
        unobserved = Source(values, source.residual, source.residual_scale)
        scattered, chunk, ours = self._scatter(inner, unobserved, _FP32)
        yield None

        share = values.new_empty(1, ours.stop - ours.start, dtype=torch.float32)
        _sum_into(share, _FP32, 1.0, inner.world, scattered.wait())
        scattered.release()
        for step in self._one_level(source.columns(ours, share), second, itemsize):
            yield None
            if step is not None:
                step.land()

        exact = _EXACT.get(values.dtype, _FP32)
        fill = functools.partial(Source(share).encode, exact, inner)
        gathered = inner.gather(exact.nbytes(chunk), values.device, fill)
        yield Arrival(gathered, functools.partial(_sum_into, values, exact, 1.0, 1))


def _sum_into(out: Tensor, fmt: Format, divisor: float, parts: int, received: Tensor) -> None:
    """Decode the start of each of `parts` equal runs of bytes, and sum them."""
    payloads = received.view(parts, -1)[:, : fmt.nbytes(out.numel())]
    ops.decode(payloads, out, fmt.spec, out.numel(), divisor)

"""All-gather a sharded model's weights, step after step. The FSDP2 hook adapts to this."""

from collections.abc import Sequence

from torch import Tensor

from qcomm.collectives.all_gather import all_gather
from qcomm.collectives.encoder import Encoder, no_wider
from qcomm.comm import tape
from qcomm.comm.route import Route
from qcomm.comm.traffic import ByteCount
from qcomm.training.layout import Segment, layouts


class WeightGather:
    """Gathers one buffer of shards, with each parameter quantized by itself in its own format.

    `like` has the buffer's dtype and device. The bytes of each call are added to `count`.
    """

    def __init__(
        self, route: Route, segments: Sequence[Segment], like: Tensor, count: ByteCount
    ) -> None:
        self.route, self._count, self._tape = route, count, tape.Tape()
        formats = (no_wider(segment.fmt, like.dtype) for segment in segments)
        as_sent = [s.in_formats(fmt, fmt) for s, fmt in zip(segments, formats, strict=True)]
        self._layouts = layouts(as_sent, like.device, route.size, height=1)

    def run(self, output: Tensor, input: Tensor) -> None:
        """Put rank r's flat `input` in row r of the flat `output`. Call it in a lane's job."""
        if self.route.can_be_taped:
            self._tape.run(None, self._gather, output, input)
        else:
            self._gather(output, input)

    def _gather(self, output: Tensor, input: Tensor) -> None:
        route, before = self.route, self.route.sent
        rows = output.view(route.size, len(input))
        for layout in self._layouts:
            with route.scratch:
                ours = layout.pad(input[None, layout.span], route)[0]
                padded = layout.room_for(rows[:, layout.span], route)
                for columns, fmt, _ in layout.by_format():
                    all_gather(route, padded[:, columns], ours[columns], fmt, Encoder())
                layout.unpad(padded, rows[:, layout.span])
        tape.do(self._count.add, route.sent - before, route.fewest_bytes("all_gather", output))

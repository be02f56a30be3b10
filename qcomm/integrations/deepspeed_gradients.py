"""Average a DeepSpeed engine's buckets through a reducer, with a segment for each parameter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.comm import agreement
from qcomm.comm.lane import Lane
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.training import overflow
from qcomm.training.gradients import Reducer, Reduction
from qcomm.training.layout import Segment
from qcomm.training.placement import Placement
from qcomm.training.policy import FP32, OFF, Aliases, Policy
from qcomm.training.residuals import SCATTER, Piece

HOOK = "the DeepSpeed hook"


class Frame(NamedTuple):
    """Where one rank's shard of a gradient lies in its segment.

    ZeRO-3 cuts the flattened parameter, often in the middle of a row. To be balanced, such a shard
    is *framed*: zeros before and after it complete the rows that it touches.
    """

    segment: Segment
    length: int  # of a shard, with DeepSpeed's padding

    @classmethod
    def of(cls, name: str, shape: Sequence[int], shards: int) -> "Frame":
        whole = Segment.of(name, torch.empty(shape, device="meta"), FP32, FP32)
        length, row = math.ceil(whole.width / shards), whole.row_width
        if shards == 1:
            return cls(whole, length)
        if 0 < row < whole.width:
            rows = max(math.ceil((rank * length % row + length) / row) for rank in range(shards))
            if rows * row <= 2 * length:
                return cls(whole._replace(width=rows * row), length)
            shards = 1  # a shard of about one row is balanced as a vector of its own
        return cls(
            Segment.of(name, torch.empty(length, device="meta"), FP32, FP32, 0, shards), length
        )

    def span(self, rank: int) -> slice:
        is_framed = self.segment.width > self.length
        start = rank * self.length % self.segment.row_width if is_framed else 0
        return slice(start, start + self.length)

    def unframed(self, piece: Piece) -> Piece:
        """Return residuals by their place in the shard, as a checkpoint has them."""
        if piece.stage != SCATTER or not piece.rows:
            return piece
        rows = [row[self.span(rank)] for rank, row in zip(piece.rows, piece.values, strict=True)]
        return piece._replace(values=torch.stack(rows))

    def framed(self, piece: Piece) -> Piece:
        if piece.stage != SCATTER:
            return piece
        framed = piece.values.new_zeros(len(piece.rows), self.segment.width)
        for rank, target, row in zip(piece.rows, framed, piece.values, strict=True):
            target[self.span(rank)][piece.start : piece.start + len(row)] = row
        return piece._replace(start=0, values=framed)


class Gradients:
    """DeepSpeed calls it on the stream that it reduces on, so it stays on the current one.

    A backward pass ends when a parameter comes a second time, or when its step does.
    `step()` gives the engine's step, and `scaled(x)` multiplies by its loss scale.
    """

    def __init__(
        self,
        lane: Lane,
        route: Route,
        reducer: Reducer,
        policy: Policy,
        aliases: Mapping[Tensor, Aliases],
        placements: Mapping[str, Placement],
        step: Callable[[], int],
        scaled: Callable[[Tensor], Tensor],
    ) -> None:
        self._lane, self._route, self._reducer, self.policy = lane, route, reducer, policy
        self._aliases, self._step, self._scaled = aliases, step, scaled
        self._frames = {
            parameter: Frame.of(name, placements[name].shape, placements[name].shards)
            for parameter, (name, *_) in aliases.items()
        }
        self._segments: dict[Tensor, Segment] = {}
        self._formats = OFF  # the policy that gave `_segments` their formats
        self._seen: set[Tensor] = set()  # the parameters that this pass has reduced
        self._peaks: list[Tensor] = []  # of this pass's results, under error feedback

    def knows(self, parameters: Sequence[Tensor | None]) -> bool:
        return all(each in self._frames for each in parameters)

    def all_reduce(
        self, parameters: Sequence[Tensor], flat: Tensor, divisor: float, is_cumulative: bool
    ) -> None:
        """Sum the gradients that lie end to end in `flat` over the ranks, and divide, in place.

        A buffer that `is_cumulative` also holds the averages of this step's earlier passes.
        Quantizing those again would make the error grow, so later passes are not quantized.
        """
        if len(flat):
            flat, reduction = flat.detach(), self._begin(parameters, divisor, is_cumulative)
            self._lane.run(
                lambda _: self._reducer.all_reduce(self._route, flat, reduction),
                JobLabel("all_reduce", flat, HOOK),
            )
            self._watch(flat)

    def reduce_scatter(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return this rank's shard of each gradient's mean, without DeepSpeed's padding."""
        route, frames = self._route, [self._frames[each] for each in parameters]
        widths = [frame.segment.width for frame in frames]
        rows, output = (
            gradients[0].new_zeros(route.size, sum(widths)),
            gradients[0].new_empty(sum(widths)),
        )
        shards = []
        for frame, gradient, block, result in zip(
            frames, gradients, rows.split(widths, 1), output.split(widths), strict=True
        ):
            flat = gradient.detach().reshape(-1)
            if block.numel() == len(flat):
                block.copy_(flat.view(block.shape))
            else:
                parts = flat.split(frame.length)  # the last ranks may have none
                targets = [block[r, frame.span(r)][: len(part)] for r, part in enumerate(parts)]
                _torch.tensors.copy_each(targets, list(parts))
            shards.append(
                result[frame.span(route.rank)][: max(len(flat) - route.rank * frame.length, 0)]
            )
        if len(output):
            reduction = self._begin(parameters, route.size, is_cumulative=False)
            self._lane.run(
                lambda _: self._reducer.reduce_scatter(route, output, rows.view(-1), reduction),
                JobLabel("reduce_scatter", rows, HOOK),
            )
            self._watch(output)
        return shards

    def end_pass(self) -> None:
        """This is a collective under error feedback, since only a shard's owner sees its NaN."""
        if not self._reducer.in_pass:
            return
        overflowed = None
        if self._peaks:
            overflowed = (~(torch.stack(self._peaks).amax() < math.inf)).to(torch.uint8)[None]
            self._lane.run(lambda _: self._route.largest_ints(overflowed))
        self._seen, self._peaks = set(), []
        self._reducer.end_pass(None if overflowed is None else overflowed[0].bool())

    def drop_residuals(self) -> None:
        if self._reducer.residuals:
            self._reducer.residuals.drop_if(
                torch.ones((), dtype=torch.bool, device=self._lane.device)
            )

    def _begin(
        self, parameters: Sequence[Tensor], divisor: float, is_cumulative: bool
    ) -> Reduction:
        reducer, device, step = self._reducer, self._lane.device, self._step()
        if step != reducer.step or not self._seen.isdisjoint(parameters):
            self.end_pass()
        if step != reducer.step:
            reducer.go_to(step)
        if not reducer.in_pass:
            reducer.begin_pass(device)
            self._seen, self._peaks = set(), []
            if reducer.residuals:
                reducer.loss_scale = self._scaled(
                    torch.ones((), dtype=torch.float32, device=device)
                )
        self._seen.update(parameters)

        policy = OFF if is_cumulative and reducer.passes else self.policy.at(step)
        if policy != self._formats or not self._segments:
            self._formats = policy
            self._segments = {
                each: frame.segment.in_formats(*policy.gradient_formats(self._aliases[each]))
                for each, frame in self._frames.items()
            }
        segments = [self._segments[each] for each in parameters]
        digest = agreement.digest([each.name for each in segments]) % 2**32
        settings = {"parameters with gradients": f"{segments[0].name}, ... ({digest:08x})"}
        return Reduction(segments, divisor, settings, policy=policy)

    def _watch(self, result: Tensor) -> None:
        if self._reducer.residuals:
            self._peaks.append(overflow.peak(result).float())

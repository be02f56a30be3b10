"""Gather a DeepSpeed engine's weights losslessly, so that only their changes cross between nodes.

ZeRO-1 and 2 gather into the weights themselves, which are therefore the base of a `Refresh`.

ZeRO-3 gathers into new memory, in groups that differ from pass to pass, so each parameter has a
`WeightCopy` of its own. The host must learn how long a change is. On the CPU each gather measures
its shards. On a GPU that would stall the host, so a forward pass begins with a *survey* of all of
them, and its gathers and backward's check on the device that a shard is still the one measured.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.collectives.kept import KeptCopy
from qcomm.collectives.refresh import Refresh
from qcomm.comm.lane import Job, Lane, Work
from qcomm.comm.meter import Metered
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.integrations.deepspeed_gradients import HOOK
from qcomm.integrations.fsdp_weights import CHANGED, Place, choose_place, shard_checksum
from qcomm.training.weights import WeightCopy

_WRONG = (
    "weights that qcomm sent losslessly arrived with the wrong checksum, so memory or a message "
    "was damaged; restart from a checkpoint"
)


class Weights:
    """Making it is a collective. `place` is None if DeepSpeed's own gathers are to run."""

    place: Place | None = None
    surveys = False

    def __init__(
        self, lane: Lane, route: Route, count: Metered, asked: Place | None, nbytes: int
    ) -> None:
        self._lane, self._route, self._count = lane, route, count
        if asked and nbytes:
            self.place, waits_always = choose_place(lane, route, asked, nbytes)
            self.surveys = bool(self.place and not waits_always)
        self._kept: dict[int, KeptCopy] = {}  # by the index of a flat buffer
        self._copies: dict[Tensor, tuple[WeightCopy, Tensor]] = {}  # with a survey's checksum
        self._surveyed: dict[Tensor, Sequence[int]] = {}  # the lengths of each one's change
        self._in_forward = False

    def count_plain(self, numel: int, dtype: torch.dtype) -> None:
        """Count a gather that DeepSpeed runs itself, of `numel` values in all."""
        whole = torch.empty(numel, dtype=dtype, device="meta")
        plain = self._route.fewest_bytes("all_gather", whole)
        self._count.add_torchs(self._route.ring_bytes(whole.nbytes), plain)

    def refresh(self, index: int, flat: Tensor) -> None:
        """Give every rank the r-th of the equal parts of `flat` as rank r has it."""
        route, kept = self._route, self._kept.setdefault(index, KeptCopy())

        def job() -> None:
            self._lane.agree({"operation": "DeepSpeed's gather", "length": len(flat)})
            refresh = Refresh(route, [[part] for part in flat.data.view(route.size, -1)], kept)
            refresh.run()
            _torch.tensors.assert_on_device(~refresh.is_wrong(), _WRONG)

        with torch.no_grad():
            self._lane.run(self._counted(job, [flat]), JobLabel("all_gather", flat, HOOK))

    def can_gather(self, parameter: Tensor, shard: Tensor) -> bool:
        """A copy keeps the dtype and size of the first shard that was offered."""
        if not (self.place and len(shard)):
            return False
        if parameter not in self._copies:
            with torch.inference_mode(False):
                checksum = shard.new_empty(1, dtype=torch.int64)
            self._copies[parameter] = WeightCopy(self._route, shard, self.place == "host"), checksum
        return self._copies[parameter][0].fits(shard)

    def may_change(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Forget what a survey found of these weights, or of all."""
        for parameter in list(self._surveyed) if parameters is None else parameters:
            self._surveyed.pop(parameter, None)

    def gather(
        self, parameters: Sequence[Tensor], shards: Sequence[Tensor]
    ) -> tuple[list[Tensor], Work]:
        """Start gathering each parameter's shards into a new flat tensor."""
        if not (self._in_forward or _torch.autograd.in_backward()):
            self.may_change()  # outside a pass, weights may change between any two gathers
        known = {each: self._surveyed[each] for each in parameters if each in self._surveyed}
        # A second gather finds the copy up to date.
        self._surveyed |= {each: [0] * len(lengths) for each, lengths in known.items()}
        outputs = [shard.new_empty(self._route.size * len(shard)) for shard in shards]

        @torch.inference_mode()  # the only mode that can write to inference and normal tensors
        def job() -> None:
            pairs = list(zip(parameters, shards, strict=True))
            lengths = known | self._measure([pair for pair in pairs if pair[0] not in known])
            for (parameter, shard), output in zip(pairs, outputs, strict=True):
                copy, checksum = self._copies[parameter]
                if parameter in known:
                    _torch.tensors.assert_on_device((shard_checksum(shard) == checksum)[0], CHANGED)
                copy.gather(output, shard, lengths[parameter])

        label = JobLabel("all_gather", shards[0], HOOK)
        return outputs, self._lane.start(self._counted(job, outputs), outputs, *shards, label=label)

    def begin_forward(
        self, parameters: Sequence[Tensor], shard_of: Callable[[Tensor], Tensor]
    ) -> None:
        """Survey the parameters. Shards are made one at a time, since they may be offloaded."""

        def shards() -> Iterator[tuple[Tensor, Tensor]]:
            for parameter in parameters:
                if self.can_gather(parameter, shard := shard_of(parameter)):
                    self._copies[parameter][1].copy_(shard_checksum(shard))
                    yield parameter, shard

        def job() -> None:
            self._surveyed = self._measure(shards())

        with torch.no_grad():
            self._lane.run(self._counted(job, []))
        self._in_forward = True

    def end_forward(self) -> None:
        self._in_forward = False

    def _measure(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[Tensor, Sequence[int]]:
        """Return the longest change that any rank has in each window. A GPU's host waits."""
        found = {each: self._copies[each][0].measure(shard) for each, shard in pairs}
        if not found:
            return {}
        numbers = torch.stack([length for some in found.values() for length in some])
        self._route.largest_ints(numbers)
        lengths = iter(numbers.tolist())
        return {each: list(itertools.islice(lengths, len(some))) for each, some in found.items()}

    def _counted(self, job: Callable[[], None], outputs: Sequence[Tensor]) -> Job:
        plain = sum(self._route.fewest_bytes("all_gather", each) for each in outputs)

        def counted(_: Lane) -> None:
            before = self._route.sent
            job()
            self._count.add(self._route.sent - before, plain)

        return counted

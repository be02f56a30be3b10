"""What FSDP2 calls in place of its all-gather, and where each node keeps its copy of the weights.

The host must learn how long a change's message is. On the CPU each gather measures its own shard.
On a GPU that would stall the host for every module, so the first gather of a forward or backward
pass *surveys* them all, and each later gather checks on the device that its shard is still the one
that was measured. A module whose shard changes within its first pass is left out of the surveys.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch
from qcomm._torch.fsdp import ShardedGroup
from qcomm.codec import lossless
from qcomm.comm import agreement, topology
from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.integrations.fsdp_collectives import HOOK, Context, is_users, warn_of_replacing
from qcomm.training.weights import WeightCopy

Place = Literal["auto", "device", "host"]
_Result = TypeVar("_Result")

_HOST_SHARE = 1 / 4  # the most of a node's memory that "auto" takes
CHANGED = (
    "a sharded weight changed in the middle of a forward or backward pass, after qcomm had "
    "measured it; change it between passes, or set QCOMM_CHECK=1 to measure at every gather"
)


def check_place(weight_copy: Any) -> None:
    if weight_copy is not None and weight_copy not in get_args(Place):
        kind = ValueError if isinstance(weight_copy, str) else TypeError
        raise kind(f'weight_copy={weight_copy!r:.200}; use "auto", "device", "host" or None')


def install(context: Context, groups: Sequence[ShardedGroup], weight_copy: Place | None) -> None:
    """Give every module an `AllGather`. This is a collective on each group of shards."""
    gathers = [AllGather(context, group) for group in groups if group.shards > 1]
    survey, by_route = _Survey(), dict[Route, list[AllGather]]()
    for gather in gathers:
        gather.sharded.set_all_gather(gather)
        gather.sharded.before_gathering(gather.prepare)
        # The user's own all-gather may give other weights than torch's, so "auto" leaves it alone.
        kind = type(gather.replaced)
        if gather.route.crosses and weight_copy and not (is_users(kind) and weight_copy == "auto"):
            warn_of_replacing(kind, stacklevel=4)
            by_route.setdefault(gather.route, []).append(gather)

    nbytes = sum(each.copy_bytes for some in by_route.values() for each in some)
    for some in by_route.values():
        place, waits_always = choose_place(some[0].lane, some[0].route, weight_copy, nbytes)
        for gather in some:
            gather.place = place
            if place and not waits_always and gather.copy_bytes:
                survey.add(gather)


def choose_place(
    lane: Lane, route: Route, asked: Place | None, nbytes: int
) -> tuple[Place | None, bool]:
    """Return where the ranks keep copies of `nbytes` each, and whether any host may always wait."""
    device, is_on_one_node = lane.device, lane.is_on_one_node
    neighbours = route.size if is_on_one_node else route.node_size
    needed = nbytes * max(neighbours, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    votes = torch.tensor([needed > _HOST_SHARE * memory, agreement.wanted(device)], device=device)
    lane.run(lambda _: route.largest_ints(votes.view(torch.uint8)))
    is_too_large, waits_always = votes.tolist()
    if asked != "auto":
        return asked, waits_always
    if device.type != "cpu" and is_on_one_node:  # its links are no slower than the host's
        return None, waits_always
    if is_too_large:
        warnings.warn(
            f"qcomm sends the weights uncompressed, since a copy of them ({needed / 2**30:.1f} GiB "
            "on this node) would take over a quarter of some node's memory; pass "
            'weight_copy="host" or "device" if there is room, or None to silence this',
            RuntimeWarning,
            stacklevel=5,
        )
        return None, waits_always
    # A job's peak on a GPU can come at any step, so no GPU memory is known to be spare.
    return "device" if device.type == "cpu" else "host", waits_always


class _Measured(NamedTuple):
    """What a survey found of one module's shard."""

    pass_: object
    lengths: Sequence[int]


class AllGather:
    """One module's all-gather. Without a copy it runs the one that it replaced, and counts that."""

    place: Place | None = None
    survey: "_Survey | None" = None
    measured: _Measured | None = None
    _copy: WeightCopy | None = None

    def __init__(self, context: Context, sharded: ShardedGroup) -> None:
        earlier = sharded.collectives[1]
        self.replaced: Any = earlier.replaced if isinstance(earlier, AllGather) else earlier
        self._context, self.sharded = context, sharded
        self.route = context.route(sharded.mesh, sharded.shard_group)
        self.lane = lane_of([sharded.shard_group], sharded.device)
        self._first_passes: dict[bool, object] = {}  # forward's and backward's
        with torch.inference_mode(False):
            self._checksum = torch.empty(1, dtype=torch.int64, device=sharded.device)

    @property
    def copy_bytes(self) -> int:
        return self.sharded.shard_bytes * len(self.route.carried(0))

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.replaced.allocate(size, dtype=dtype, device=device)

    def prepare(self) -> None:
        """Run on the model's own stream, so that a survey comes after any change to the weights."""
        if self.survey and self.sharded.collectives[1] is self and self._can_use_copy():
            self.survey.update(self)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        route, count = self._context.route(self.sharded.mesh, group), self._context.reducer.count
        plain = route.fewest_bytes("all_gather", output_tensor)
        if not (self.place and len(input_tensor) and self._can_use_copy()):
            count.add_torchs(route.ring_bytes(output_tensor.nbytes), plain)
            return self.replaced(
                output_tensor=output_tensor,
                input_tensor=input_tensor,
                group=group,
                async_op=async_op,
            )

        count.add(0, plain)
        copy = self._copy_for(input_tensor)
        measured = self.measured if self.survey else None
        is_trusted = measured is not None and measured.pass_ is not self._first_passes.setdefault(
            _torch.autograd.in_backward(), measured.pass_
        )

        @torch.inference_mode()  # the only mode that can write to inference and normal tensors
        def gather() -> None:
            if measured and is_trusted:
                _torch.tensors.assert_on_device(self._is_as_surveyed(input_tensor), CHANGED)
                lengths = measured.lengths
            else:
                lengths = self._measure_now(copy, input_tensor, was_surveyed=measured is not None)
            copy.gather(output_tensor, input_tensor, lengths)

        if measured:  # a second gather in this pass finds the copy up to date
            self.measured = measured._replace(lengths=[0] * len(measured.lengths))
        label = JobLabel("all_gather", input_tensor, HOOK)
        return self.lane.call(self.job(gather), [output_tensor], label=label, async_op=async_op)

    def job(self, function: Callable[[], _Result]) -> Callable[[Lane], _Result]:
        """Return a job that counts the bytes that `function` sends."""

        def counted(_: Lane) -> _Result:
            before, result = self.route.sent, function()
            self._context.reducer.count.add(self.route.sent - before, 0)
            return result

        return counted

    def measure_ahead(self) -> list[Tensor]:
        """Measure the shard that FSDP2 would gather now."""
        shard = self.sharded.next_shard()
        self._checksum.copy_(shard_checksum(shard))
        return self._copy_for(shard).measure(shard)

    def _can_use_copy(self) -> bool:
        """A gather that goes round the copy leaves it stale, which the next `measure` sees."""
        is_captured = (
            self.sharded.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        return not (is_captured or self.sharded.gathers_again)

    def _copy_for(self, shard: Tensor) -> WeightCopy:
        if self._copy is None or not self._copy.fits(shard):
            self._copy, self.measured = WeightCopy(self.route, shard, self.place == "host"), None
        return self._copy

    def _is_as_surveyed(self, shard: Tensor) -> Tensor:
        return (shard_checksum(shard) == self._checksum)[0]

    def _measure_now(self, copy: WeightCopy, shard: Tensor, was_surveyed: bool) -> Sequence[int]:
        has_moved = [self._is_as_surveyed(shard).logical_not().long()] if was_surveyed else []
        numbers = torch.stack(copy.measure(shard) + has_moved)
        self.route.largest_ints(numbers)
        lengths = numbers.tolist()
        if was_surveyed and lengths.pop():
            self.survey = None
        return lengths


class _Survey:
    """Measures a model's modules once in each pass, with one wait by the host."""

    def __init__(self) -> None:
        self._gathers: list[AllGather] = []
        self._backward: object = None  # stands for the backward pass that is running

    def add(self, gather: AllGather) -> None:
        self._gathers.append(gather)
        gather.survey = self

    def update(self, gather: AllGather) -> None:
        """Set `gather.measured`. Outside a pass, weights may change between any two gathers."""
        now = self._current_pass(gather.sharded)
        if now is None:
            gather.measured = None
        elif not _is_of(gather.measured, now):
            self._run(gather, now)

    def _current_pass(self, sharded: ShardedGroup) -> object:
        if not _torch.autograd.in_backward():
            self._end_backward()  # a backward pass that raised did not
            return sharded.forward_pass
        if self._backward is None:
            self._backward = object()
            _torch.autograd.after_backward(self._end_backward)
        return self._backward

    def _end_backward(self) -> None:
        self._backward = None

    def _run(self, first: AllGather, now: object) -> None:
        """Survey each module that may yet be gathered, if all of its ranks are in this gather."""
        first.sharded.wait_for_optimizer()
        here = topology.ranks_of(first.sharded.shard_group)
        by_route: dict[Route, list[AllGather]] = {}
        for each in self._gathers:
            if (
                each.survey
                and not _is_of(each.measured, now)
                and each.sharded.needs_gather
                and each.sharded.has_root_of(first.sharded)
                and topology.ranks_of(each.sharded.shard_group) <= here
            ):
                by_route.setdefault(each.route, []).append(each)

        counts: dict[AllGather, int] = {}

        def measure(gathers: Sequence[AllGather]) -> Tensor:
            measured = {each: each.measure_ahead() for each in gathers}
            counts.update((each, len(some)) for each, some in measured.items())
            lengths = torch.stack([length for some in measured.values() for length in some])
            gathers[0].route.largest_ints(lengths)
            return lengths

        found = [
            some[0].lane.run(some[0].job(functools.partial(measure, some)))
            for some in by_route.values()
        ]
        lengths = iter(torch.cat(found).tolist())
        for each, count in counts.items():
            each.measured = _Measured(now, list(itertools.islice(lengths, count)))


def _is_of(measured: _Measured | None, pass_: object) -> bool:
    return measured is not None and measured.pass_ is pass_


def shard_checksum(shard: Tensor) -> Tensor:
    return lossless.checksum(lossless.as_words(shard)[None])

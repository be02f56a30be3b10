"""`WeightSync`: a broadcast of a model's weights that sends only their change, losslessly."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm._torch.compiler import never_compiled
from qcomm.collectives import arguments, packing
from qcomm.collectives.arguments import Group
from qcomm.collectives.kept import KeptCopy
from qcomm.collectives.refresh import Refresh
from qcomm.comm import agreement, private_groups
from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.scope import JobLabel
from qcomm.comm.traffic import ByteCount
from qcomm.distributed.weight_lists import WeightList

_SHOWN = 8  # the most new or old tensors that an error's message names


class WeightSync:
    """Sends a model's weights from one rank to the others, bit for bit, as their change.

    Make one on every rank, and keep it from step to step. The source keeps a copy in host memory of
    the tensors that it last sent, so use one `WeightSync` for each model.

    Args:
        group: a process group or a 1-D `DeviceMesh`. None is the default group at each call.

    Raises:
        TypeError: `group` is not a group or mesh.
        ValueError: `group` is a mesh of several dimensions.
        RuntimeError: `group` is given before there is a process group.
    """

    def __init__(self, group: Group = None) -> None:
        if group is not None:
            arguments.groups(group)
        self._group, self._kept, self._count = group, KeptCopy(), ByteCount()

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other nodes; on one node, to other ranks."""
        return self._count.sent

    @property
    def bytes_saved(self) -> int:
        """This rank's part of the fewest bytes that a plain broadcast sends, less `bytes_sent`."""
        return self._count.saved

    @never_compiled
    def broadcast(self, tensors: Iterable[Tensor] | Mapping[Any, Tensor], src: int) -> None:
        """Give every rank's `tensors` the bits that they have on rank `src`, in place.

        Call it on every rank of the group. A receiver's tensors may hold anything beforehand.

        Args:
            tensors: a list or other iterable, matched by position, or a state dict, matched by key.
                They may have any dtype, strides and device.
            src: the source's global rank.

        Raises:
            TypeError: an entry is not a plain dense tensor, or `src` is not an integer.
            ValueError: the ranks' keys, shapes, dtypes or `src` differ; another rank has a bad
                argument; `src` is not in the group; or a tensor here cannot be written.
            RuntimeError: there is no process group, or a rank has died or timed out midway. The
                error's `new`, `old` and `damaged` then list this rank's keys or positions. A
                damaged tensor was partly written, and is filled with NaN if its dtype has one.
        """
        groups = arguments.groups(self._group)
        if not groups:
            warnings.warn("broadcast does nothing on a rank outside its group", stacklevel=3)
            return
        weights = WeightList(tensors, src, groups[0])
        if groups[0].size() > 1:
            device = private_groups.sending_device(groups[0], weights.tensors)
            like = torch.empty(0, dtype=_main_dtype(weights.tensors), device=device)
            call = _Call(weights, self._kept, self._count, groups[0].rank() == weights.sender)
            call.run(lane_of(groups, device), JobLabel("broadcast", like, "weight sync"))
        if weights.error:
            raise weights.error


class _Call:
    """One broadcast, and how far it has come."""

    def __init__(
        self, weights: WeightList, kept: KeptCopy, count: ByteCount, is_source: bool
    ) -> None:
        self._weights, self._kept, self._count, self._is_source = weights, kept, count, is_source
        self._refresh: Refresh | None = None
        self._firsts: list[int] = []  # for each tensor, the one that is sent in its place
        self._sent: list[int] = []
        self._uncopied: set[int] = set()  # tensors that the source ties and this rank does not

    @torch.inference_mode()  # the only mode that can write to both inference and normal tensors
    def run(self, lane: Lane, label: JobLabel) -> None:
        try:
            problem = lane.run(self._job, label)
        except agreement.Disagreement:
            if not self._weights.error:
                raise
        except Exception as error:
            raise self._failure(f"{type(error).__name__}: {error}") from error
        except BaseException as error:
            error.add_note(str(self._failure("it was interrupted")))
            raise
        else:
            if problem:
                raise self._failure(problem)

    def _job(self, lane: Lane) -> str | None:
        """Return what went wrong, if all ranks finished but one lacks the source's bits."""
        links = list(lane.links)
        try:
            self._firsts = self._weights.agree(lane)
            links += filter(None, (lane.route.inside, lane.route.across))
            return self._transfer(lane)
        except agreement.Disagreement:
            raise
        except BaseException:
            for link in links:  # a rank that waits for this one would wait out its timeout
                link.hang_up()
            raise

    def _transfer(self, lane: Lane) -> str | None:
        route, weights, firsts = lane.route, self._weights, self._firsts
        self._sent = [index for index, first in enumerate(firsts) if first == index]
        targets: list[Sequence[Tensor]] = [()] * route.size
        targets[weights.sender] = sent = [weights.tensors[index] for index in self._sent]
        self._refresh = refresh = Refresh(route, targets, self._kept if self._is_source else [])
        if not self._is_source:
            self._uncopied = set(weights.ties).difference(self._sent)
            torch.autograd.graph.increment_version(weights.tensors)

        before = route.sent
        refresh.run()
        if not self._is_source:
            for index in sorted(self._uncopied):
                packing.copy(weights.tensors[index], weights.tensors[firsts[index]])
                self._uncopied.remove(index)
            if weights.overlapping():
                refresh.take_checksums()
        # This last exchange also tells the source that every rank has finished.
        culprit = refresh.is_wrong().long().mul_(route.rank + 1).view(1)
        route.largest_ints(culprit)

        is_carrier = weights.sender in route.served(route.local_rank)[route.node]
        plain = sum(tensor.nbytes for tensor in sent) * (route.nodes - 1) * is_carrier
        self._count.add(route.sent - before, plain)
        (rank,) = culprit.tolist()
        if not rank:
            return None
        return (
            f"rank {dist.get_global_rank(lane.groups[0], rank - 1)} did not end with the source's "
            "bits. Check that nothing writes to the tensors during the call, and that those which "
            "share memory there do so on the source too"
        )

    def _states(self) -> list[str]:
        """Return whether each tensor is "new", "old" or "damaged" on this rank."""
        weights, progress = self._weights, self._refresh and self._refresh.progress()
        if self._is_source or not progress:
            return ["new" if self._is_source else "old"] * len(weights.tensors)
        stale, written = ({self._sent[index] for index in some} for some in progress)
        states = {
            index: "new" if first not in stale else "damaged" if first in written else "old"
            for index, first in enumerate(self._firsts)
        }
        states |= dict.fromkeys(self._uncopied, "old")
        if stale and written:  # a write to one view may have reached the others
            states |= dict.fromkeys(weights.overlapping(), "damaged")
        return [states[first] for first in weights.ties]

    def _failure(self, cause: str) -> RuntimeError:
        """Fill the partly written tensors with NaN, and return the error that names them."""
        weights = self._weights
        found: dict[str, list[Any]] = {"new": [], "old": [], "damaged": []}
        for key, tensor, state in zip(weights.keys, weights.tensors, self._states(), strict=True):
            found[state].append(key)
            if state == "damaged" and (tensor.is_floating_point() or tensor.is_complex()):
                with contextlib.suppress(RuntimeError):  # a 4-bit float has no NaN
                    tensor.fill_(math.nan)
        error = RuntimeError(
            f"the weight sync failed ({cause}). On this rank, the tensors are:\n"
            f"  new: {_listed(found['new'], _SHOWN)}\n  old: {_listed(found['old'], _SHOWN)}\n"
            f"  damaged, and filled with NaN if they are floats: {_listed(found['damaged'])}\n"
            "This error's new, old and damaged list them all. Broadcast again to repair them, on a "
            "new process group if a rank was lost"
        )
        vars(error).update(found)
        return error


def _listed(keys: Sequence[Any], most: int | None = None) -> str:
    shown = [repr(key) for key in keys[:most]]
    more = f" and {len(keys) - len(shown)} more" if len(keys) > len(shown) else ""
    return ", ".join(shown) + more or "none"


def _main_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return max(tensors, key=Tensor.numel).dtype if tensors else torch.uint8

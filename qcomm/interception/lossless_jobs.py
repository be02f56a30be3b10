"""A region's copies as jobs that send them losslessly, and the senders' copies that they keep.

Users enter a new region in each step, so a sender's copy belongs to its tensor's storage and its
process group, and is freed with either.
"""

import threading
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch, checks
from qcomm.collectives import packing
from qcomm.collectives.kept import KeptCopy
from qcomm.collectives.lossless_all_to_all import AllToAll
from qcomm.collectives.refresh import Refresh
from qcomm.comm.lane import Job, Lane
from qcomm.interception.calls import Call, Tensors

_WRONG = (
    "values that a qcomm region sent losslessly arrived with the wrong checksum; leave a "
    "collective's tensors alone until it has finished"
)

_Views = dict[tuple[int, int], KeptCopy]  # by the first byte and the end of a view of one storage
_kept: weakref.WeakKeyDictionary[
    dist.ProcessGroup, weakref.WeakKeyDictionary[torch.UntypedStorage, _Views]
] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def job(call: Call, outputs: Tensors, inputs: Tensors) -> Job:
    """Return the job for one piece of a call."""
    group, first = call.group, call.whole((outputs, inputs))[0]
    settings: dict[str, object]
    settings = {"operation": call.collective, "format": "lossless", "dtype": first.dtype}
    settings |= {} if call.peer is None else {"root": call.peer, "length": first.numel()}
    if call.collective == "broadcast":
        source = _kept_copy(group, first) if call.peer == group.rank() else list[Tensor]()
        targets = [[first] * (rank == call.peer) for rank in range(group.size())]
        return lambda lane: _refresh(lane, settings, targets, source)

    make = _all_gather if call.collective == "all_gather" else _all_to_all
    if call.peer is not None or len(outputs) > 1 or outputs[0].is_contiguous():
        return make(call, settings, outputs, inputs)

    def through_a_copy(lane: Lane) -> None:
        """Only a contiguous output can be cut into a part for each rank."""
        written = outputs[0].new_empty(outputs[0].shape)
        make(call, settings, [written], inputs)(lane)
        packing.copy(outputs[0], written)

    return through_a_copy


def _all_gather(call: Call, settings: dict[str, object], outputs: Tensors, inputs: Tensors) -> Job:
    group = call.group
    if len(outputs) == 1:
        outputs = outputs[0].view(group.size(), -1).unbind()
    rank, lengths = group.rank(), tuple(each.numel() for each in outputs)
    slot, targets = outputs[rank], [[each] for each in outputs]
    settings["length"] = lengths if len(set(lengths)) > 1 else lengths[0]
    if _is_same(slot, inputs[0]) and rank not in packing.overlapping(outputs):
        kept = _kept_copy(group, slot)
        return lambda lane: _refresh(lane, settings, targets, kept)

    def job(lane: Lane) -> None:
        (values,) = _apart(inputs, outputs)
        _refresh(lane, settings, targets, [values])
        packing.copy(slot, values)

    return job


def _refresh(
    lane: Lane,
    settings: dict[str, object],
    targets: Sequence[Tensors],
    source: KeptCopy | list[Tensor],
) -> None:
    lane.agree(settings)
    _run(Refresh(lane.route, targets, source))


def _all_to_all(call: Call, settings: dict[str, object], outputs: Tensors, inputs: Tensors) -> Job:
    ranks, nothing = call.group.size(), call.whole((outputs, inputs))[0].new_empty(0)
    splits = call.split_values() if call.collective == "all_to_all" else None

    def by_rank(tensors: Tensors, sizes: Sequence[int] | None) -> Tensors:
        if len(tensors) == ranks:
            return tensors
        if sizes is not None:
            return tensors[0].reshape(-1).split_with_sizes(sizes)
        # The tensor that goes to or comes from the root, or the list that only the root has.
        return [tensors[0] if tensors and r == call.peer else nothing for r in range(ranks)]

    def job(lane: Lane) -> None:
        lane.agree(settings, splits and splits._replace(row=0))
        targets = by_rank(outputs, splits and splits.received)
        sources = by_rank(_apart(inputs, outputs), splits and splits.sent)
        _run(AllToAll(lane.links[0], lane.scratch, targets, sources))

    return job


def _run(algorithm: Refresh | AllToAll) -> None:
    algorithm.run()
    _torch.tensors.assert_on_device(~algorithm.is_wrong(), _WRONG)


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one dtype and size have each value at the same address."""
    layouts = [t.is_contiguous() or (t.shape, t.stride()) for t in (one, other)]
    return one.data_ptr() == other.data_ptr() and layouts[0] == layouts[1]


def _apart(inputs: Tensors, outputs: Tensors) -> list[Tensor]:
    """Return the inputs, with a copy in place of any that writing the outputs could change."""
    overlapping = packing.overlapping([*inputs, *outputs])
    return [each.clone() if index in overlapping else each for index, each in enumerate(inputs)]


def _kept_copy(group: dist.ProcessGroup, tensor: Tensor) -> KeptCopy:
    """A new view's copy replaces those that it overlaps, so none outgrow their storage together."""
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    end = start + checks.span(tensor)
    with _lock:
        storages = _kept.setdefault(group, weakref.WeakKeyDictionary())
        if (start, end) not in storages.get(storage, ()):
            drop_resized()
            views = storages.get(storage, {}).items()
            others = {span: kept for span, kept in views if span[1] <= start or end <= span[0]}
            storages[storage] = {**others, (start, end): KeptCopy()}
        return storages[storage][start, end]


def drop_resized() -> None:
    """Drop the copies of storages that have shrunk, as FSDP's do when it frees them."""
    with _lock:
        for storages in _kept.values():
            for storage, views in list(storages.items()):
                if storage.nbytes() < max(end for _, end in views):
                    del storages[storage]

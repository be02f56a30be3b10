"""Learn from DDP and FSDP2 which parameters lie where in the buffers that they send.

This wraps their methods instead of registering a communication hook, which DDP cannot remove.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.comm import scope
from qcomm.comm.scope import Scope
from qcomm.integrations.fsdp_collectives import segments_of
from qcomm.integrations.fsdp_weights import AllGather
from qcomm.integrations.trainers import DDP, FSDP2
from qcomm.interception import patches, sources
from qcomm.interception.gradient_sums import Gradients
from qcomm.training.accumulation import Accumulation, Earlier
from qcomm.training.layout import Segment, bucket_layout
from qcomm.training.policy import FP32


class _Bucket(NamedTuple):
    parameters: list[Tensor]
    segments: list[Segment]
    numel: int


class _Buckets:
    """The buckets of a DDP model that has no communication hook, in the order of their sums."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.version, self.group = _torch.ddp.bucket_version(model), model.process_group
        self.all = [_bucket(each) for each in _torch.ddp.bucket_parameters(model)]
        self.parameters = {parameter for each in self.all for parameter in each.parameters}
        self.pending: list[_Bucket] = []  # not yet summed in this backward pass
        self.accumulation = Accumulation(self._before_adding)

    def _before_adding(self) -> bool:
        """Remove the parameters' hooks in the first backward pass outside a region.

        They stay until then, so that a region around each step need not register them again.
        """
        if not (scope.current() or Scope()).rules:
            self.accumulation.close()
            self.accumulation.syncs = True
        return False

    def take(self, tensor: Tensor) -> Gradients | None:
        """Match `tensor` with the next bucket of its size. Earlier ones may have stayed exact."""
        for index, bucket in enumerate(self.pending):
            if tensor.shape == (bucket.numel,):
                del self.pending[: index + 1]
                earlier = self.accumulation.take(bucket.parameters, tensor, is_row_major=False)
                held = Earlier(earlier, share=1 / self.group.size())
                return Gradients(bucket.segments, held, wrapper=DDP)
        return None


_models: weakref.WeakKeyDictionary[DistributedDataParallel, _Buckets] = weakref.WeakKeyDictionary()
_sharded: weakref.WeakKeyDictionary[Any, list[Segment]] = weakref.WeakKeyDictionary()


def ddp_bucket(tensor: Tensor, group: dist.ProcessGroup) -> Gradients | None:
    """The layout of an all-reduce's tensor, if that is one of DDP's buckets."""
    parameter = _torch.autograd.accumulating()
    for buckets in list(_models.values()):
        is_running = parameter is None or parameter in buckets.parameters
        if buckets.group is group and is_running and (found := buckets.take(tensor)):
            return found
    return None


def needed_patches() -> list[patches.Patch]:
    return [
        (patches.wrap, _torch.ddp.BEFORE_FORWARD, _before_forward),
        (patches.wrap, _torch.ddp.WITHOUT_DATA, _without_data),
        (patches.wrap, _torch.fsdp.reducing_method(), _post_backward),
        (patches.wrap, _torch.fsdp.gathering_method(), _unshard),
    ]


def _before_forward(method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = method(model, *args, **kwargs)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (now := scope.current()):
        for rule in now.rules:
            if not model.require_backward_grad_sync:  # nothing is sent under `no_sync`
                rule.should_warn = False
        known = _models.get(model)
        if known and known.version != _torch.ddp.bucket_version(model):
            _models.pop(model).accumulation.close()
        if buckets := _expect(model, model.require_backward_grad_sync):
            accumulation = buckets.accumulation
            if accumulation.syncs:  # the previous pass has reduced what was accumulated
                accumulation.forget()
            accumulation.syncs = model.require_backward_grad_sync
            if now.rules:
                accumulation.watch(buckets.parameters)
            else:  # a profile needs no earlier values
                accumulation.close()
    return inputs


def _without_data(method: Callable[..., Any], model: DistributedDataParallel) -> None:
    """Under `Join`, a rank that has run out of data sums zeros, in buckets that may be new."""
    if known := _models.pop(model, None):
        known.accumulation.close()
    _expect(model, syncs=True)
    with sources.entered(sources.BACKWARD, scope.current()):
        method(model)


@_torch.c10d.never_traced
def _expect(model: DistributedDataParallel, syncs: bool) -> _Buckets | None:
    """Prepare for a backward pass of the model. Return None if its buckets are not known."""
    if _torch.ddp.hook_states(model) or not _torch.ddp.has_buckets(model):
        return None
    if model not in _models:
        _models[model] = _Buckets(model)
    buckets = _models[model]
    buckets.pending = list(buckets.all) if syncs else []
    return buckets


def _bucket(parameters: Sequence[Tensor]) -> _Bucket:
    layouts = (bucket_layout(parameter, is_row_major=False) for parameter in parameters)
    segments = [Segment.of(f"#{index}", like, FP32, FP32) for index, like in enumerate(layouts)]
    return _Bucket(list(parameters), segments, sum(each.width for each in segments))


def _post_backward(method: Callable[..., Any], record: Any, *args: Any) -> None:
    """Run FSDP2's reduction of one parameter group, with its layout as the calls' source."""
    now = None if torch.compiler.is_compiling() else scope.current()
    if now is None:
        return method(record, *args)
    if record not in _sharded:
        group = _torch.fsdp.ShardedGroup(record, None)
        _sharded[record] = segments_of(group, [f"#{index}" for index in range(len(group.cuts))])
    segments = [_sharded[record][index] for index in _torch.fsdp.about_to_reduce(record)]
    with sources.entered(Gradients(segments, wrapper=FSDP2), now):
        return method(record, *args)


def _unshard(method: Callable[..., Any], record: Any, *args: Any, **options: Any) -> None:
    """Run FSDP2's gather of one parameter group, and tell profiles if the hook would shrink it."""
    now = None if torch.compiler.is_compiling() else scope.current()
    if now and now.watchers:
        group = _torch.fsdp.ShardedGroup(record, None)
        if group.needs_gather and not isinstance(group.collectives[1], AllGather):
            with scope.entered(now._replace(wrapper=FSDP2)):
                return method(record, *args, **options)
    return method(record, *args, **options)

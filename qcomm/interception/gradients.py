"""Tell whether a sum holds gradients, by where it comes from.

It does if DDP or FSDP2 starts it, if a backward pass does, or if its tensor is the memory of some
parameters' gradients. The parameters are those of every module that has run in a region.
"""

import warnings
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from qcomm import _torch
from qcomm.comm.scope import Scope
from qcomm.interception import buckets, patches, sources
from qcomm.interception.calls import Call, Piece
from qcomm.interception.gradient_sums import Gradients

_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# For each storage, the parameters whose gradients were in it at the latest search.
_owners: weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Tensor]]]
_owners = weakref.WeakKeyDictionary()


def find(now: Scope, call: Call, piece: Piece, is_activation: bool) -> Gradients | None:
    """Describe the gradients in one piece of a sum. None if it is not known to hold any."""
    (output, *_), inputs = piece
    source, first, parameter = sources.current(now), inputs[0], _torch.autograd.accumulating()
    if isinstance(source, Gradients):
        fits = output.numel() == sum(each.width for each in source.segments)
        return source if fits and len(inputs) == 1 else Gradients()
    in_backward = source == sources.BACKWARD
    # Under `create_graph=True`, only the parameter shows that DDP's hook is running.
    may_be_bucket = call.collective == "all_reduce" and (in_backward or parameter is not None)
    if may_be_bucket and (bucket := buckets.ddp_bucket(first, call.group)):
        return bucket
    if not in_backward and is_activation:
        return None
    if len(inputs) > 1:
        is_known = in_backward or all(_in_memory(each) == Gradients() for each in inputs)
        return Gradients() if is_known else None
    # A matrix that backward sums needs no search, because its shape gives its rows.
    if (not in_backward or first.dim() == 1) and (found := _in_memory(first)):
        return found
    if not in_backward or first.untyped_storage() in _weights:
        return None
    starts = _torch.fsdp.flat_parameter_starts(parameter, first.numel())
    return Gradients(exact=[_boundary(each) for each in starts if 0 < each < first.numel()])


def watch_modules() -> patches.Undo:
    """Record each module that runs, and the storage of its weights."""
    # torch warns that a global hook runs twice for a compiled module, which does no harm here.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hook")
    return _torch.autograd.hook_every_module(_record_module)


@_torch.c10d.never_traced
def _record_module(module: nn.Module, inputs: object) -> None:
    if (
        not torch.compiler.is_compiling()
        and isinstance(module, Hashable)
        and module not in _modules
    ):
        _modules.update(module.modules())
        for parameter in module.parameters():
            if not nn.parameter.is_lazy(parameter):
                _weights.update(
                    each.untyped_storage() for each in _torch.tensors.dense_parts(parameter)
                )


def _in_memory(tensor: Tensor) -> Gradients | None:
    """Describe the gradients in a tensor's memory, if any. Its other values stay exact."""
    spans = _spans(tensor)
    if not spans:
        _owners.clear()
        for member in _torch.modules.own_members(list(_modules)):
            for gradient in _gradients_of(member) if isinstance(member, nn.Parameter) else ():
                _owners.setdefault(gradient.untyped_storage(), []).append(weakref.ref(member))
        spans = _spans(tensor)
    if not spans:
        return None
    exact, covered, extent = [], 0, _extent(tensor)
    for start, stop in [*spans, (extent, extent)]:
        if start > covered:
            exact.append(slice(covered, start))
        elif 0 < start == covered < extent:
            exact.append(_boundary(start))
        covered = max(covered, stop)
    return Gradients(exact=tuple(exact)) if tensor.is_contiguous() or not exact else None


def _spans(tensor: Tensor) -> list[tuple[int, int]]:
    """Where gradients lie in a tensor's memory, in values from its start, in order."""
    memory, spans = tensor.untyped_storage(), []
    for owner in _owners.get(memory, ()):
        for gradient in _gradients_of(owner()):
            is_alike = gradient.untyped_storage() is memory and gradient.dtype is tensor.dtype
            if is_alike and _extent(gradient) == gradient.numel():
                start = int(gradient.storage_offset() - tensor.storage_offset())
                spans.append((max(start, 0), min(start + gradient.numel(), _extent(tensor))))
    return sorted((start, stop) for start, stop in spans if start < stop)


def _gradients_of(parameter: Tensor | None) -> Iterator[Tensor]:
    """A parameter's `grad`, and the `main_grad` that Megatron and Transformer Engine keep."""
    if parameter is not None:
        for gradient in (parameter.grad, getattr(parameter, "main_grad", None)):
            if isinstance(gradient, Tensor):
                yield from _torch.tensors.dense_parts(gradient)


def _extent(tensor: Tensor) -> int:
    """The number of values in memory from a tensor's first element to its last."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _boundary(start: int) -> slice:
    """The last value of one parameter, and the first of the next."""
    return slice(start - 1, start + 1)

"""Log each of torch's operators that launches a kernel. Its schema says what it writes."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from tests.streams import log

MOST_SPANS = 64  # a tensor in more pieces than this counts as touching its gaps too


class Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and importing the compiler takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode() or any(t.__name__ == "FakeTensor" for t in types):
            return op(*args, **kwargs)
        if any(t is not Tensor for t in types):
            return NotImplemented  # a DTensor unwraps itself, and comes back
        if op.namespace in ("qcomm", "c10d", "_c10d_functional"):
            keys, of_regions = (
                torch.DispatchKeySet(torch.DispatchKey.CUDA),
                torch.DispatchKey.BackendSelect,
            )
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), of_regions):
                keys = keys.add(of_regions)
            with self:  # look inside, where it may call torch
                return op.redispatch(keys, *args, **kwargs)

        launches = log.integer("runtime_launches")
        before = launches.value
        result = op(*args, **kwargs)
        if launches.value != before:
            schema = op._schema.arguments
            given = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
            written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
            stream = torch.cuda.current_stream().cuda_stream
            touched = spans(given), spans([written, result])
            log.add_kernel(log.Kind.TORCH_KERNEL, stream, *touched, name=op.name())
        return result


def hide_recorder():
    """qcomm gives up its kept launches under a dispatch mode, and those are what users run."""
    is_subclass_like = torch._C._dispatch_isTensorSubclassLike

    def other_modes():
        return sum(not isinstance(mode, Recorder) for mode in _get_current_dispatch_mode_stack())

    def is_subclass_like_anyway(tensor):
        with torch._C._DisableTorchDispatch():
            return is_subclass_like(tensor) or other_modes() > 0

    torch._C._len_torch_dispatch_stack = other_modes
    torch._C._dispatch_isTensorSubclassLike = is_subclass_like_anyway


def spans(values):
    """The device memory of every tensor in the nested `values`."""
    for tensor in tree_leaves(values):
        if not (isinstance(tensor, Tensor) and tensor.is_cuda and tensor.numel()):
            continue
        starts, run = [0], 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride <= run or len(starts) * size > MOST_SPANS:
                run += stride * (size - 1)
            else:
                starts = [start + stride * index for index in range(size) for start in starts]
        for start in starts:
            yield log.Span(tensor.data_ptr() + start * tensor.itemsize, run * tensor.itemsize)
